// Draws the charts that are in view. The server gives each a version, which changes with its points or the view.
// Users' text never reaches Bokeh, which would read $…$ as maths.
"use strict";

const MAX_READOUT = 8;
const MARGIN_PX = 150;
const UNZOOMED = { start: "", stop: "", zoomed: "" };
const charts = new Map();
let isDrawing = false;

const numbers = (values) => Float64Array.from(values, (value) => value ?? NaN); // JSON has null for NaN.
const column = (items, pick) => items.map(pick);
const brief = (value) => String(Number(value.toPrecision(6)));

class Chart {
  constructor(figure) {
    this.figure = figure;
    this.place = figure.querySelector(".plot");
    this.sources = {};
  }

  async update() {
    this.version = this.figure.dataset.version;
    try {
      const text = await ask("chart", { name: JSON.parse(this.figure.dataset.name) });
      if (text !== this.text) await this.draw(JSON.parse(text));
      this.text = text;
      this.say(this.data.problems.join(" "));
    } catch (error) {
      console.error(error);
      this.version = undefined;
      this.failedAt = Date.now();
      this.say(error.message);
    }
  }

  say(text) {
    this.figure.querySelector(".note").textContent = text;
  }

  async draw(data) {
    const isNew = !this.plot || this.data.log !== data.log; // A plot keeps the kind of its axes.
    this.data = data;
    if (isNew) this.build();
    for (const [name, columns] of Object.entries(layersOf(data))) this.sources[name].data = columns;
    this.showRange(...data.x_range);
    this.plot.y_range.setv({ start: data.y_range[0], end: data.y_range[1] });
    if (data.log) this.plot.yaxes[0].ticker.ticks = logTicks(...data.y_range);
    if (isNew) {
      this.place.replaceChildren();
      this.view = await Bokeh.Plotting.show(this.plot, this.place);
    }
  }

  showRange(start, end) {
    this.plot.x_range.setv({ start, end });
  }

  build() {
    this.view?.remove();
    const zoom = new Bokeh.BoxZoomTool({ dimensions: "width" });
    const plot = Bokeh.Plotting.figure({
      sizing_mode: "stretch_both",
      x_range: new Bokeh.Range1d(),
      y_range: new Bokeh.Range1d(),
      y_axis_type: this.data.log ? "log" : "linear",
      tools: [zoom],
      toolbar_location: null,
      outline_line_color: null,
      min_border_right: 22,
      lod_threshold: null,
    });
    plot.toolbar.active_drag = zoom;
    for (const axis of plot.axes) {
      axis.setv({ axis_line_color: "#c3c8d1", major_tick_line_color: "#c3c8d1", minor_tick_line_color: null });
      axis.formatter = new Bokeh.BasicTickFormatter({ power_limit_high: 7 });
    }
    plot.xaxes[0].ticker.desired_num_ticks = 4;
    plot.xgrids[0].visible = false;
    if (this.data.log) {
      const ticker = new Bokeh.FixedTicker();
      plot.yaxes[0].setv({ ticker, formatter: new Bokeh.PrintfTickFormatter({ format: "%.6g" }) });
      plot.ygrids[0].ticker = ticker;
    }

    const field = (name) => ({ field: name });
    const layer = (name) => {
      this.sources[name] = new Bokeh.ColumnDataSource();
      return { source: this.sources[name], color: field("colour") };
    };
    const lines = { xs: field("xs"), ys: field("ys") };
    const spots = { x: field("x"), y: field("y") };
    plot.vspan(field("x"), { ...layer("marks"), line_dash: { value: [2, 3] } });
    plot.patches({ ...lines, ...layer("bands"), fill_alpha: 0.2, line_alpha: 0 });
    plot.multi_line({ ...lines, ...layer("faint"), alpha: field("alpha") });
    plot.multi_line({ ...lines, ...layer("bold"), line_width: field("width") });
    plot.multi_line({ ...lines, ...layer("tails"), color: "#30343c", line_dash: { value: [3, 3] } });
    plot.scatter({ ...spots, ...layer("dots"), size: 4 });
    plot.scatter({ ...spots, ...layer("crosses"), marker: "x", size: 9, line_width: 2 });

    const on = (event, execute) => (plot.js_event_callbacks[event] = [{ execute: (happened) => execute(happened) }]);
    on("rangesupdate", ({ x0, x1 }) => zoomTo(this.data.axis, x0, x1));
    on("mousemove", (pointer) => this.showReadout(pointer));
    this.plot = plot;
  }

  // The points of the runs that pass nearest to the pointer.
  showReadout({ x, y, sx }) {
    const height = this.data.log ? Math.log : (value) => value;
    const near = this.data.series.flatMap((series) => {
      let at = -1;
      series.x.forEach((place, index) => {
        if (series.y[index] !== null && (at < 0 || Math.abs(place - x) < Math.abs(series.x[at] - x))) at = index;
      });
      return at < 0 ? [] : [{ series, at, distance: Math.abs(height(series.y[at]) - height(y)) }];
    });
    const rows = near.sort((one, other) => one.distance - other.distance).slice(0, MAX_READOUT);
    const readout = this.figure.querySelector(".readout");
    readout.classList.toggle("left", sx > this.place.clientWidth / 2);
    readout.replaceChildren();
    for (const { series, at } of rows) {
      const row = readout.insertRow();
      row.insertCell().append(Object.assign(document.createElement("i"), { style: `background: ${series.colour}` }));
      for (const text of [series.label, brief(series.y[at]), `at ${series.x[at].toLocaleString("en")}`]) {
        row.insertCell().textContent = text;
      }
    }
  }

  onKey(event) {
    const { start, end } = this.plot.x_range;
    const quarter = (end - start) / 4;
    const moves = { "+": [1, -1], "=": [1, -1], "-": [-2, 2], ArrowLeft: [-1, -1], ArrowRight: [1, 1] };
    const move = moves[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (move) zoomTo(this.data.axis, start + move[0] * quarter, end + move[1] * quarter);
    else if (event.key === "0" || event.key === "Escape") change(UNZOOMED);
    else return;
    event.preventDefault();
  }
}

// Within two decades Bokeh's own are evenly spaced, which leaves the lower half of a log scale bare.
function logTicks(low, high) {
  const decades = Math.log10(high / low);
  if (decades < 0.8) return new Bokeh.BasicTicker().get_ticks_no_defaults(low, high, NaN, 4).major;
  const multiples = decades < 2.2 ? [1, 2, 5] : decades < 3.5 ? [1, 3] : [1];
  const ticks = [];
  for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power += Math.ceil(decades / 7)) {
    ticks.push(...multiples.map((multiple) => Number(`${multiple}e${power}`)));
  }
  return ticks;
}

function layersOf({ series, marks, y_range: [low, high], log }) {
  const lines = (items) => ({
    xs: column(items, ({ x }) => numbers(x)),
    ys: column(items, ({ y }) => numbers(y)),
    colour: column(items, ({ colour }) => colour),
    width: column(items, () => (series.length > 20 ? 1 : 1.6)),
    alpha: column(items, () => (series.length > 20 ? 0.12 : 0.3)),
  });
  const spots = (items) => ({
    x: column(items, ({ x }) => x),
    y: column(items, ({ y }) => y),
    colour: column(items, ({ colour }) => colour),
  });
  const each = (pick) => series.flatMap((one) => pick(one).map((part) => ({ colour: one.colour, ...part })));
  const top = log ? high / (high / low) ** 0.02 : high - (high - low) * 0.02;
  return {
    marks: spots(marks),
    bands: lines(each(({ outline }) => (outline ? [outline] : []))),
    faint: lines(series.filter(({ trend }) => trend)),
    bold: lines(each((one) => [one.trend ?? one])),
    tails: lines(each(({ tails }) => tails)),
    dots: spots(each(({ x, y, dots }) => dots.map((index) => ({ x: x[index], y: y[index] })))),
    crosses: spots(each(({ x, y }) => x.filter((_, index) => y[index] === null).map((x) => ({ x, y: top })))),
  };
}

// All charts follow at once, and then fetch the finer points.
function zoomTo(axis, start, stop) {
  const digits = Math.min(17, 4 + Math.ceil(Math.log10(Math.max(Math.abs(start), Math.abs(stop)) / (stop - start))));
  if (!(start < stop && digits < 17)) return;
  for (const chart of charts.values()) if (chart.data?.axis === axis) chart.showRange(start, stop);
  const rounded = (place) => Number(place.toPrecision(digits));
  change({ start: rounded(start), stop: rounded(stop), zoomed: axis === "step" ? "" : axis });
}

function isInView(figure) {
  const { top, bottom } = figure.getBoundingClientRect();
  return figure.checkVisibility() && bottom > -MARGIN_PX && top < innerHeight + MARGIN_PX;
}

// One at a time, and the one that has waited longest first, so that none starves while runs are live.
async function drawStale() {
  if (isDrawing) return;
  isDrawing = true;
  for (;;) {
    for (const [figure, chart] of charts) {
      if (figure.isConnected) continue;
      chart.view?.remove();
      charts.delete(figure);
    }
    const inView = [...screenRoot.querySelectorAll("figure.chart")].filter(isInView);
    for (const figure of inView) if (!charts.has(figure)) charts.set(figure, new Chart(figure));
    const stale = inView
      .map((figure) => charts.get(figure))
      .filter((chart) => chart.version !== chart.figure.dataset.version && !(Date.now() - chart.failedAt < POLL_MS));
    if (!stale.length) break;
    const [chart] = stale.sort((one, other) => (one.updatedAt ?? 0) - (other.updatedAt ?? 0));
    await chart.update();
    chart.updatedAt = Date.now();
  }
  isDrawing = false;
}

const chartAt = (event) => charts.get(event.target.closest("figure.chart"));
screenRoot.addEventListener("keydown", (event) => chartAt(event)?.plot && chartAt(event).onKey(event));
screenRoot.addEventListener("dblclick", (event) => chartAt(event) && change(UNZOOMED));
for (const name of ["refreshed", "scroll", "toggle"]) screenRoot.addEventListener(name, drawStale, { capture: true });
addEventListener("resize", drawStale);
drawStale();
