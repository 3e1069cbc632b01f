// Runs in Omniboard's page: puts a run's name and metrics first in the table, and gives each curve an axis of its own.
// It also keeps an edit of tags or notes from undoing one that was made since the page was loaded.
// Omniboard has no setting for these, so this reaches into two of its React components. If it finds others than
// those of version 2.16, it does nothing.
const ARRANGED = "milepost|columnOrder";
const CHOSEN_CURVES = "undefined|MetricsPlotView|default"; // Omniboard never passes the name that it means to put first.
const NON_FINITE = " (non-finite)";
const FIRST_PANELS = 6;
const PANEL_HEIGHT = 190;
const METRIC_WIDTH = 175; // It shows every digit, and a narrower column would cut off the exponent.
const WIDTHS = { run_name: 190, status: 130, step: 80, verdict: 95, incidents: 100, duration: 95, tags: 200 };

// The board keeps all metrics there, the most interesting first.
const metricOrder = () =>
  fetch("/sacred/api/v1/Omniboard.Settings")
    .then((answer) => answer.json())
    .then((settings) => settings.find((one) => one.name === "milepost.metrics")?.value ?? []);

function componentAbove(element, stateKey) {
  let fiber = element[Object.keys(element).find((key) => key.startsWith("__reactInternalInstance"))];
  while (fiber && !(stateKey in (fiber.stateNode?.state ?? {}))) fiber = fiber.return;
  return fiber?.stateNode;
}

// Omniboard would store all tags, or the whole note, as this page has them. It gets only what the edit has changed.
function keepOtherEdits(table) {
  const merging = (label, update, merge) => async (id, edited, row) => {
    const shown = table.state.sortedData.getObjectAt(row)[label];
    const stored = await fetch(`/sacred/api/v1/Runs/${id}?select=omniboard`)
      .then((answer) => answer.json())
      .then((run) => run.omniboard[label])
      .catch(() => undefined); // Omniboard's own request will fail too, and say so.
    update(id, merge(edited, shown, stored ?? shown), row);
  };
  table.updateTags = merging("tags", table.updateTags, (edited, shown = [], stored = []) => {
    const kept = stored.filter((tag) => edited.includes(tag) || !shown.includes(tag));
    return [...new Set([...kept, ...edited.filter((tag) => !shown.includes(tag))])];
  });
  table.updateNotes = merging("notes", table.updateNotes, (edited, shown, stored) =>
    stored === shown || stored === edited ? edited : [stored, edited].filter(Boolean).join("\n\n"),
  );
}

function adjustTable(table) {
  keepOtherEdits(table);
  let isFirstVisit = table.state.columnOrder.length === 0;
  let hasAskedForColumns = false;
  const didUpdate = table.componentDidUpdate;
  table.componentDidUpdate = function (...details) {
    didUpdate.apply(this, details);
    const { columnOrder, columnWidths, data, isTableLoading, metricColumns, metricAndCustomColumns } = this.state;
    if (!data?.length || isTableLoading || !columnOrder.includes("_id")) return;

    // A page that remembers its columns would not show those that the board has added since.
    const known = metricAndCustomColumns.map((column) => column.name);
    if (!hasAskedForColumns && metricColumns.some((column) => !known.includes(column.name))) {
      hasAskedForColumns = true;
      this._handleNewColumnAddition();
    }
    // Omniboard appends a new column. Any other change is the user's, and from then on the order is theirs.
    const before = JSON.parse(localStorage.getItem(ARRANGED));
    const hasGrown = before?.length < columnOrder.length && before.every((key, place) => key === columnOrder[place]);
    if (isFirstVisit || hasGrown) {
      const arranged = arrangedColumns(this.state);
      localStorage.setItem(ARRANGED, JSON.stringify(arranged));
      const widths = { ...columnWidths };
      for (const key of columnOrder.slice(isFirstVisit ? 0 : before.length)) {
        widths[key] = metricColumns.some((column) => column.name === key) ? METRIC_WIDTH : WIDTHS[key] ?? widths[key];
      }
      // Hiding or showing a column puts all of them in the order of that menu.
      const place = ({ value }) => (arranged.includes(value) ? arranged.indexOf(value) : arranged.length);
      const dropdownOptions = [...this.state.dropdownOptions].sort((one, other) => place(one) - place(other));
      this.setState({ columnOrder: arranged, columnWidths: widths, dropdownOptions });
      isFirstVisit = false;
    }
  };
}

function arrangedColumns({ columnOrder, data, metricColumns }) {
  const isPlain = (key) => data.every((run) => typeof run[key] !== "object" || run[key] === null);
  const differs = (key) => new Set(data.map((run) => run[key]).filter((value) => value !== undefined)).size > 1;
  const settings = columnOrder.filter((key) => key.startsWith("c_") && key !== "c_name" && isPlain(key) && differs(key));
  // A run is scored late, so a board that has seen it begin has added the columns of its scores last.
  const isLeading = (column) => /^(loss|eval)\//.test(column.metric_name);
  const metrics = [...metricColumns.filter(isLeading), ...metricColumns].map((column) => column.name);
  const first = ["_id", "run_name", "status", "step", "verdict", "incidents", ...metrics, ...settings, "experiment_name"];
  first.push("tags", "notes", "duration", "start_time");
  return [...new Set([...first.filter((key) => columnOrder.includes(key)), ...columnOrder])];
}

async function adjustPlot(view) {
  let order = [];
  const render = view.render;
  view.render = function () {
    const tree = render.call(this);
    const plot = propsOfPlot(tree);
    if (plot) splitIntoPanels(plot, inOrder(this._getSelectedMetrics(this.state.metricNameOptions), order));
    return tree;
  };
  const hasChosen = JSON.parse(localStorage.getItem(CHOSEN_CURVES))?.metricNameOptions?.some((one) => one.selected);
  const options = view.state.metricNameOptions;
  const select = (names) => options.map((option) => ({ ...option, selected: names.includes(option.value) }));
  if (!hasChosen) view.setState({ metricNameOptions: select([]) }); // Or all would be drawn during the wait.
  order = await metricOrder().catch(() => []);
  const names = inOrder(options.map((option) => option.value), order);
  view.setState(hasChosen ? {} : { metricNameOptions: select(firstCurves(names, order)) });
}

function inOrder(names, order) {
  return [...order.filter((name) => names.includes(name)), ...names.filter((name) => !order.includes(name))];
}

// The two that lead, the first of each group (ema/, grad_norm/), and then the next; and where any of them is NaN.
function firstCurves(names, order) {
  const curves = names.filter((name) => !name.endsWith(NON_FINITE));
  const ranked = curves.some((name) => order.includes(name)) ? curves.filter((name) => order.includes(name)) : curves;
  const groups = ranked.map((name) => name.split("/")[0]);
  const leaders = ranked.filter((_, place) => place < 2 || groups.indexOf(groups[place]) === place);
  const chosen = [...new Set([...leaders, ...ranked])].slice(0, FIRST_PANELS);
  return [...chosen, ...names.filter((name) => name.endsWith(NON_FINITE)).slice(0, FIRST_PANELS / 2)];
}

function propsOfPlot(element) {
  if (element?.props?.layout) return element.props;
  return [element?.props?.children ?? []].flat().map(propsOfPlot).find(Boolean);
}

// Omniboard makes these objects anew for each drawing, so they can be changed in place.
function splitIntoPanels({ data, layout }, metrics) {
  if (metrics.length < 2) return;
  const columns = metrics.length <= 4 ? 2 : 3;
  const rows = Math.ceil(metrics.length / columns);
  const numbered = (axis, place) => (place ? `${axis}${place + 1}` : axis);
  const scale = layout.yaxis;
  layout.title = "";
  layout.height = Math.max(layout.height, rows * PANEL_HEIGHT);
  layout.margin = { t: 30, r: 10, b: 30, l: 50 };
  layout.annotations = metrics.map((metric, place) => {
    const left = (place % columns) / columns;
    const top = 1 - Math.floor(place / columns) / rows;
    const across = [left, left + 0.8 / columns];
    layout[numbered("xaxis", place)] = { domain: across, anchor: numbered("y", place), nticks: 5 };
    const down = [Math.max(top - (rows > 1 ? 0.72 : 1) / rows, 0), top];
    layout[numbered("yaxis", place)] = { ...scale, domain: down, anchor: numbered("x", place), nticks: 5 };
    const corner = { xref: "paper", yref: "paper", x: left, y: top, xanchor: "left", yanchor: "bottom" };
    return { ...corner, text: metric.replaceAll("<", "&lt;"), showarrow: false };
  });

  // Each curve comes as a faint trace and a smoothed one. In a comparison, a run's label stands before their names.
  const longestFirst = [...metrics].sort((one, other) => other.length - one.length);
  const palette = [...new Set(data.map((trace) => trace.marker.color))];
  const runs = [];
  for (let index = 0; index < data.length; index += 2) {
    const [faint, smoothed] = data.slice(index, index + 2);
    const metric = longestFirst.find((one) => smoothed.name.endsWith(one));
    const run = smoothed.name.slice(0, -metric.length).replace(/-$/, "");
    smoothed.showlegend = run !== "" && !runs.includes(run);
    smoothed.name = run || metric;
    if (!runs.includes(run)) runs.push(run);
    const place = metrics.indexOf(metric);
    const marker = { color: palette[runs.indexOf(run) % palette.length] };
    for (const trace of [faint, smoothed]) {
      Object.assign(trace, { xaxis: numbered("x", place), yaxis: numbered("y", place), marker, legendgroup: run });
      if (trace.x.length === 1) trace.mode = "markers"; // A line through one point would not be seen.
    }
  }
  if (scale.type !== "log") metrics.forEach((_, place) => frameConstant(data, layout, numbered("y", place)));
}

// Plotly draws a constant between itself ± 1, where a learning rate reads as 0.
function frameConstant(data, layout, axis) {
  const values = data.filter((trace) => trace.yaxis === axis).flatMap((trace) => trace.y);
  const half = Math.abs(values[0]) / 2;
  if (half && values.every((value) => Math.abs(value - values[0]) < half * 1e-9)) {
    Object.assign(layout[axis.replace("y", "yaxis")], { autorange: false, range: [values[0] - half, values[0] + half] });
  }
}

const adjusted = new WeakSet();
const ADJUSTMENTS = [
  [".table-wrapper", "columnOrder", adjustTable],
  [".metrics-plot-view", "metricNameOptions", adjustPlot],
];
new MutationObserver(() => {
  for (const [selector, stateKey, adjust] of ADJUSTMENTS) {
    for (const element of document.querySelectorAll(selector)) {
      const component = componentAbove(element, stateKey);
      if (component && !adjusted.has(component)) {
        adjusted.add(component);
        adjust(component);
      }
    }
  }
}).observe(document.body, { childList: true, subtree: true });
