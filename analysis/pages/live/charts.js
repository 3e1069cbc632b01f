// Draws the charts that are in view. The server gives each a version, which changes with its points or the view.
// Users' text never reaches Bokeh, which would read $…$ as maths.
"use strict";

const MAX_READOUT = 8;
const MARGIN_PX = 150;
const NEAR_PX = 10;
const INCIDENT_COLOURS = { open: "#737b88", transient: "#e07b00", reproducible: "#c00000" };
const UNZOOMED = { start: "", stop: "", zoomed: "" };
const charts = new Map();
const updating = new Set();
// Bokeh never frees a plot, even a removed one, so plots are used again. These are by their kind.
const sparePlots = {};
// Bokeh loads after this script, so that the first points are on their way meanwhile.
const bokehLoaded = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));

const numbers = (values) => Float64Array.from(values, (value) => value ?? NaN); // JSON has null for NaN.
const column = (items, pick) => items.map(pick);
const field = (name) => ({ field: name });
const brief = (value) => String(Number(value.toPrecision(6)));
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 15 });

// Curves. Other kinds of chart replace `path`, and the methods from `kindOf` on.
class Chart {
  path = "chart";

  constructor(figure) {
    this.figure = figure;
    this.place = figure.querySelector(".plot");
    this.updatedAt = 0;
  }

  get isStale() {
    if (this.hasFailed) return Date.now() - this.updatedAt >= POLL_MS;
    return this.version !== this.figure.dataset.version;
  }

  async update() {
    this.version = this.figure.dataset.version;
    try {
      const text = await ask(this.path, { name: JSON.parse(this.figure.dataset.name) });
      await bokehLoaded;
      if (text !== this.text) await this.draw(JSON.parse(text));
      this.text = text;
      this.hasFailed = false;
      this.say(this.data.problems.join(" "));
    } catch (error) {
      console.error(error);
      this.hasFailed = true;
      this.say(error.message);
    }
    this.updatedAt = Date.now();
  }

  say(text) {
    this.figure.querySelector(".note").textContent = text;
  }

  async draw(data) {
    if (this.plot && this.kindOf(this.data) !== this.kindOf(data)) this.giveBackPlot(); // A plot keeps the kind of its axes.
    this.data = data;
    if (!this.plot) this.takePlot();
    this.fill(data);
    this.showRange(...data.x_range);
    this.plot.y_range.setv({ start: data.y_range[0], end: data.y_range[1] });
    this.plot.yaxes[0].visible = !data.is_blank;
    if (data.log) this.plot.yaxes[0].ticker.ticks = logTicks(...data.y_range);
    this.view ??= await Bokeh.Plotting.show(this.plot, this.place);
    if (this.view.el.parentNode !== this.place) this.place.append(this.view.el);
  }

  showRange(start, end) {
    this.plot.x_range.setv({ start, end });
  }

  takePlot() {
    Object.assign(this, sparePlots[this.kindOf(this.data)]?.pop() ?? this.newPlot(this.data));
    for (const [event, execute] of Object.entries(this.listeners())) this.plot.js_event_callbacks[event] = [{ execute }];
  }

  giveBackPlot() {
    const { plot, sources, view } = this;
    if (view) (sparePlots[this.kindOf(this.data)] ??= []).push({ plot, sources, view });
    view?.el.remove();
    this.plot = this.view = undefined;
  }

  emptyReadout(sx) {
    const readout = this.figure.querySelector(".readout");
    readout.classList.toggle("left", sx > this.place.clientWidth / 2);
    readout.replaceChildren();
    return readout;
  }

  kindOf({ log }) {
    return `curves ${log}`;
  }

  newPlot({ log }) {
    return plotOfCurves(log);
  }

  listeners() {
    return {
      rangesupdate: ({ x0, x1 }) => zoomTo(this.data.axis, x0, x1),
      mousemove: (pointer) => this.showReadout(pointer),
    };
  }

  fill(data) {
    for (const [name, columns] of Object.entries(layersOf(data))) this.sources[name].data = columns;
  }

  // The points of the runs that pass nearest to the pointer, and the incidents at its place.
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
    const readout = this.emptyReadout(sx);
    for (const { series, at } of rows) {
      const row = readout.insertRow();
      row.insertCell().append(Object.assign(document.createElement("i"), { style: `background: ${series.colour}` }));
      for (const text of [series.label, brief(series.y[at]), `at ${series.x[at].toLocaleString("en")}`]) {
        row.insertCell().textContent = text;
      }
    }
    const reach = (NEAR_PX * (this.plot.x_range.end - this.plot.x_range.start)) / this.plot.inner_width;
    for (const { text } of this.data.incidents.filter((one) => Math.abs(one.x - x) <= reach).slice(0, 2)) {
      Object.assign(readout.insertRow().insertCell(), { textContent: text, colSpan: 4, className: "told" });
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

// `layer` makes a source of that name, and gives the arguments that draw from it.
function blankPlot(tools, log, xLog = false) {
  const plot = Bokeh.Plotting.figure({
    sizing_mode: "stretch_both",
    x_range: new Bokeh.Range1d(),
    y_range: new Bokeh.Range1d(),
    y_axis_type: log ? "log" : "linear",
    x_axis_type: xLog ? "log" : "linear",
    tools,
    toolbar_location: null,
    outline_line_color: null,
    min_border_right: 22,
    lod_threshold: null,
  });
  for (const axis of plot.axes) {
    axis.setv({ axis_line_color: "#c3c8d1", major_tick_line_color: "#c3c8d1", minor_tick_line_color: null });
    axis.formatter.doFormat = tickLabels; // A CustomJSTickFormatter needs eval, which the page forbids.
  }
  plot.xaxes[0].major_label_policy = new Bokeh.NoOverlap();
  plot.xaxes[0].ticker.desired_num_ticks = 4;
  plot.xgrids[0].visible = false;
  if (log) {
    const ticker = new Bokeh.FixedTicker();
    plot.yaxes[0].setv({ ticker, formatter: plot.xaxes[0].formatter });
    plot.ygrids[0].ticker = ticker;
  }

  const sources = {};
  const layer = (name) => {
    sources[name] = new Bokeh.ColumnDataSource();
    return { source: sources[name], color: field("colour") };
  };
  return { plot, sources, layer };
}

function plotOfCurves(log) {
  const zoom = new Bokeh.BoxZoomTool({ dimensions: "width" });
  const { plot, sources, layer } = blankPlot([zoom], log);
  plot.toolbar.active_drag = zoom;
  const lines = { xs: field("xs"), ys: field("ys") };
  const spots = { x: field("x"), y: field("y") };
  plot.vspan(field("x"), { ...layer("marks"), line_dash: { value: [2, 3] } });
  plot.patches({ ...lines, ...layer("bands"), fill_alpha: 0.15, line_alpha: 0.25 });
  plot.multi_line({ ...lines, ...layer("faint"), alpha: field("alpha") });
  plot.multi_line({ ...lines, ...layer("bold"), line_width: field("width") });
  plot.multi_line({ ...lines, ...layer("tails"), color: "#30343c", line_dash: { value: [3, 3] } });
  plot.scatter({ ...spots, ...layer("dots"), size: 4 });
  plot.scatter({ ...spots, ...layer("crosses"), marker: "x", size: 9, line_width: 2 });
  const incidents = layer("incidents");
  plot.vspan(field("x"), { ...incidents, line_alpha: 0.35 });
  plot.scatter({ ...spots, ...incidents, marker: "star", size: 12, fill_color: field("fill") });
  return { plot, sources };
}

// Bokeh's own would write two billion tokens as 2.000e+9.
function tickLabels(ticks) {
  const values = ticks.map((tick) => Number(tick.toPrecision(15)));
  const isExtreme = (size) => size >= 1e15 || (size > 0 && size < 1e-4);
  const written = (format) => values.map((one) => (isExtreme(Math.abs(one)) ? one.toExponential() : format(one)));
  const [plain, short] = [written(String), written(compact.format)];
  return values.some((one) => Math.abs(one) >= 1e4) && short.join().length < plain.join().length ? short : plain;
}

const evenTicks = (low, high) => new Bokeh.BasicTicker().get_ticks_no_defaults(low, high, NaN, 4).major;

// Within two decades Bokeh's own are evenly spaced, which leaves the lower half of a log scale bare.
function logTicks(low, high) {
  const decades = Math.log10(high / low);
  if (decades < 0.8) return evenTicks(low, high);
  const multiples = decades < 2.2 ? [1, 2, 5] : decades < 3.5 ? [1, 3] : [1];
  const ticks = [];
  for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power += Math.ceil(decades / 7)) {
    ticks.push(...multiples.map((multiple) => Number(`${multiple}e${power}`)));
  }
  return ticks;
}

const heightAt = ({ y_range: [low, high], log }, share) => (log ? low * (high / low) ** share : low + (high - low) * share);

const spotsOf = (items) => ({
  x: column(items, ({ x }) => x),
  y: column(items, ({ y }) => y),
  colour: column(items, ({ colour }) => colour),
});

function layersOf(data) {
  const { series, marks, incidents } = data;
  const lines = (items) => ({
    xs: column(items, ({ x }) => numbers(x)),
    ys: column(items, ({ y }) => numbers(y)),
    colour: column(items, ({ colour }) => colour),
    width: column(items, () => (series.length > 20 ? 1 : 1.6)),
    alpha: column(items, () => (series.length > 20 ? 0.12 : 0.3)),
  });
  const each = (pick) => series.flatMap((one) => pick(one).map((part) => ({ colour: one.colour, ...part })));
  const crosses = (x, indices, share) => indices.map((index) => ({ x: x[index], y: heightAt(data, share) }));
  const gaps = ({ x, y }) => crosses(x, [...y.keys()].filter((index) => y[index] === null), 0.98);
  const stars = spotsOf(incidents.map(({ x, kind }) => ({ x, y: heightAt(data, 0.92), colour: INCIDENT_COLOURS[kind] })));
  return {
    marks: spotsOf(marks),
    incidents: { ...stars, fill: column(incidents, ({ kind }) => (kind === "reproducible" ? INCIDENT_COLOURS[kind] : "white")) },
    bands: lines(each(({ outline }) => (outline ? [outline] : []))),
    faint: lines(series.filter(({ trend }) => trend)),
    bold: lines(each((one) => [one.trend ?? one])),
    tails: lines(each(({ tails }) => tails)),
    dots: spotsOf(each(({ x, y, dots }) => dots.map((index) => ({ x: x[index], y: y[index] })))),
    crosses: spotsOf(each(({ x, above, below, tails }) => [crosses(x, above, 0.98), crosses(x, below, 0.02), ...tails.map(gaps)].flat())),
  };
}

// All charts follow at once, and then fetch the finer points.
function zoomTo(axis, start, stop) {
  const digits = Math.min(17, 4 + Math.ceil(Math.log10(Math.max(Math.abs(start), Math.abs(stop)) / (stop - start))));
  if (!(start < stop && digits < 17)) return;
  for (const chart of charts.values()) if (chart.plot && chart.data.axis === axis) chart.showRange(start, stop);
  const rounded = (place) => Number(place.toPrecision(digits));
  change({ start: rounded(start), stop: rounded(stop), zoomed: axis === "step" ? "" : axis });
}

const chartIn = (figure) => (figure.matches(".scores") ? new ScoreChart(figure) : new Chart(figure));

function isInView(figure) {
  const { top, bottom } = figure.getBoundingClientRect();
  return figure.checkVisibility() && bottom > -MARGIN_PX && top < innerHeight + MARGIN_PX;
}

// The server works on one chart while another is drawn. The one that has waited longest goes first, so that none
// starves while runs are live.
function drawStale() {
  for (const [figure, chart] of charts) {
    if (figure.isConnected || updating.has(chart)) continue;
    chart.giveBackPlot();
    charts.delete(figure);
  }
  const inView = [...screenRoot.querySelectorAll("figure.chart")].filter(isInView);
  for (const figure of inView) if (!charts.has(figure)) charts.set(figure, chartIn(figure));
  const stale = inView.map((figure) => charts.get(figure)).filter((chart) => chart.isStale && !updating.has(chart));
  for (const chart of stale.sort((one, other) => one.updatedAt - other.updatedAt).slice(0, 2 - updating.size)) {
    updating.add(chart);
    chart.update().then(() => {
      updating.delete(chart);
      drawStale();
    });
  }
}

const chartAt = (event) => charts.get(event.target.closest("figure.chart"));
screenRoot.addEventListener("keydown", (event) => chartAt(event)?.plot && chartAt(event).onKey(event));
screenRoot.addEventListener("dblclick", (event) => chartAt(event) && change(UNZOOMED));
for (const name of ["refreshed", "scroll", "toggle"]) screenRoot.addEventListener(name, drawStale, { capture: true });
addEventListener("resize", drawStale);
if (!screenRoot.querySelector(".scores")) drawStale(); // Those wait for sweeps.js.
