// Draws a sweep's scores against its settings, and shows which row of the tree a point belongs to.
"use strict";

const MAX_LABEL = 14;
const MAX_SLANTED = 12;
const LABEL_PX = 7; // For each character.
const marking = document.head.appendChild(document.createElement("style")); // It outlasts changes to the rows.

class ScoreChart extends Chart {
  path = "scores";

  kindOf({ log, x_log }) {
    return `scores ${log} ${x_log}`;
  }

  newPlot({ log, x_log }) {
    const { plot, sources, layer } = blankPlot([], log, x_log);
    plot.xaxes[0].setv({ ticker: new Bokeh.FixedTicker(), formatter: new Bokeh.BasicTickFormatter() });
    const spots = { x: field("x"), y: field("y") };
    plot.multi_line({ xs: field("xs"), ys: field("ys"), ...layer("lines"), color: "#c3c8d1" });
    plot.scatter({ ...spots, ...layer("points"), marker: field("marker"), size: 8, fill_color: field("fill"), line_width: 1.6 });
    plot.scatter({ ...spots, ...layer("rings"), size: 17, fill_color: null, line_width: 1.6 });
    return { plot, sources };
  }

  listeners() {
    return {
      mousemove: (pointer) => this.showReadout(pointer),
      mouseleave: () => markTrial(null),
      tap: (pointer) => rowOf(this.pointAt(pointer)?.name)?.querySelector("a")?.click(),
    };
  }

  fill({ points, lines, labels, x_range, x_log, lower_is_better }) {
    const edge = heightAt(this.data, lower_is_better ? 0.97 : 0.03);
    this.points = points.map((point) => ({ ...point, y: point.y ?? edge, marker: point.y === null ? "x" : "circle" }));
    const fill = column(points, ({ is_final, colour }) => (is_final ? colour : "white"));
    this.sources.points.data = { ...spotsOf(this.points), marker: column(this.points, ({ marker }) => marker), fill };
    const along = (index) => lines.map((line) => column(line, (spot) => spot[index]));
    this.sources.lines.data = { xs: along(0), ys: along(1) };
    this.ring(this.marked);

    const axis = this.plot.xaxes[0];
    const names = new Map(labels?.map(([x, text]) => [x, text.length > MAX_LABEL ? `${text.slice(0, MAX_LABEL - 1)}…` : text]));
    // What a formatter returns stays text.
    const labelsBy = (label) => (ticks) => ticks.map(label);
    if (labels) axis.formatter.doFormat = labelsBy((tick) => names.get(tick) ?? "");
    else axis.formatter.doFormat = x_log && x_range[0] < 1e-4 ? labelsBy((tick) => tick.toExponential()) : tickLabels;
    axis.ticker.ticks = labels ? [...names.keys()].sort((one, other) => one - other) : (x_log ? logTicks : evenTicks)(...x_range);
    const widest = Math.max(0, ...[...names.values()].map((text) => text.length));
    const isSlanted = widest * names.size * LABEL_PX > this.place.clientWidth - 80;
    axis.major_label_orientation = isSlanted ? 0.9 : "horizontal";
    // Bokeh would take slanted neighbours to overlap.
    axis.major_label_policy = isSlanted && names.size <= MAX_SLANTED ? new Bokeh.AllLabels() : new Bokeh.NoOverlap();
  }

  ring(name) {
    this.marked = name;
    const ringed = this.points.filter((point) => point.is_best || point.name === name);
    this.sources.rings.data = spotsOf(ringed.map((point) => (point.name === name ? point : { ...point, colour: "#1f2430" })));
  }

  pointAt({ sx, sy }) {
    const { x_scale, y_scale } = this.view.frame;
    const distance = ({ x, y }) => Math.hypot(x_scale.compute(x) - sx, y_scale.compute(y) - sy);
    return this.points.filter((point) => distance(point) <= NEAR_PX).sort((one, other) => distance(other) - distance(one)).pop();
  }

  showReadout(pointer) {
    const point = this.pointAt(pointer);
    const readout = this.emptyReadout(pointer.sx);
    for (const texts of point?.told ?? []) {
      const row = readout.insertRow();
      for (const text of texts) row.insertCell().textContent = text;
    }
    markTrial(point?.name);
  }
}

const rowOf = (name) => document.getElementById(`trial-${name}`);

function markTrial(name) {
  marking.textContent = name ? `#${CSS.escape(`trial-${name}`)} td { background: #e3edfb !important; }` : "";
  for (const chart of charts.values()) if (chart.points && chart.plot && chart.marked !== name) chart.ring(name);
}

screenRoot.addEventListener("mouseover", ({ target }) => target.closest("#scores") || markTrial(target.closest(".trial")?.dataset.trial));
drawStale();
