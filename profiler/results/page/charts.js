const COLOURS = { tuned: "#1769c4", numpy: "#e08a1e", cuBLAS: "#e08a1e", data_tiling: "#66768a", o3: "#97a4b3", default: "#c3ccd6" };
const HEAT = [[0, "#1769c4"], [0.15, "#9cc3ec"], [0.4, "#f6efe0"], [1, "#d9603b"]];
const MOST_VALUES = 12;
// Plotly reads tags in its labels.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
const brief = (name) => plain(name.replace(/_(\w+?)t_\1t_\1t/, "_$1"));
const ascending = (a, b) => (typeof a === typeof b ? (a > b) - (a < b) : typeof a === "number" ? -1 : 1);
const distinct = (values) => [...new Set(values)].sort(ascending);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);

function draw(place, traces, height, layout) {
  const frame = {
    height,
    margin: { t: 30, r: 20, b: 50, l: 60 },
    font: { family: "system-ui, sans-serif", size: 12 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
  };
  Plotly.react(place, traces, { ...frame, ...layout }, { displayModeBar: false, responsive: true });
}

function drawBars(place, names, series, unit) {
  const traces = series.map(([name, colour, values]) => ({
    type: "bar", orientation: "h", name, x: values, y: names, marker: { color: colour },
    text: values.map((value) => (value ? Number(value.toPrecision(3)) : "")), textposition: "outside",
    cliponaxis: false, constraintext: "none", textfont: { size: 10 },
  }));
  draw(place, traces, 100 + names.length * (13 * series.length + 18), {
    xaxis: { title: { text: unit } },
    yaxis: { type: "category", autorange: "reversed", automargin: true, ticklabelstandoff: 8 },
  });
}

function drawRivals(from, to) {
  const page = winners.slice(from, to);
  const speeds = (name) => page.map((op) => gflops(op, name === "tuned" ? op.winner.ms : op.rivals[name]));
  const series = Object.entries(COLOURS).map(([name, colour]) => [name, colour, speeds(name)]);
  drawBars("rivals", page.map((op) => brief(op.name)), series.filter((each) => each[2].some(Boolean)), "GFLOP/s");
}

function drawRoofline() {
  const intensities = winners.map((op) => op.flops / op.bytes);
  const points = (name, times) => ({
    name, mode: "markers", x: intensities, y: winners.map((op, index) => gflops(op, times[index])),
    text: winners.map((op) => brief(op.name)), marker: { color: COLOURS[name], size: 10, line: { color: "#fff", width: 1 } },
  });
  const traces = [points("default", winners.map((op) => op.rivals.default)), points("tuned", winners.map((op) => op.winner.ms))];
  const { peak, bandwidth } = data.ceilings;
  if (peak && bandwidth) {
    const ridge = peak / bandwidth;
    const x = [Math.min(least(intensities), ridge) / 3, ridge, Math.max(...intensities, ridge) * 2];
    const name = `peak ${peak.toFixed(0)} GFLOP/s, memory ${bandwidth.toFixed(1)} GB/s`;
    traces.push({ name, mode: "lines", x, y: [x[0] * bandwidth, peak, peak], line: { color: "#1d2733" } });
  }
  const axis = (text) => ({ type: "log", dtick: "D2", minorloglabels: "complete", title: { text } });
  draw("roofline", traces, 380, { xaxis: axis("FLOPs a byte"), yaxis: axis("GFLOP/s") });
}

function drawHeat(place, ratios, labels, axes, layout) {
  const trace = {
    type: "heatmap", z: ratios, text: labels, texttemplate: "%{text}", hovertemplate: "%{z:.3f}× the best<extra></extra>",
    hoverongaps: false, colorscale: HEAT, zmin: 1, zmax: 1.5, xgap: 2, ygap: 2, showscale: false, ...axes,
  };
  draw(place, [trace], 400, { margin: { t: 6, r: 6, b: 45, l: 70 }, ...layout });
}

const ofOperation = data.operations.map(() => []);
for (const trial of data.trials) ofOperation[trial.operation].push(trial);
// A later measurement of a config replaces the earlier.
const timed = () => [...new Map(ofOperation[byId("operation").selectedIndex].map((t) => [t.label, t])).values()].filter((t) => t.ms);
const ofRecipe = () => timed().filter((trial) => trial.config.recipe === byId("recipe").value);
const valueOf = (trial, knob) => trial.config[knob] ?? 0;
const offer = (id, values) => byId(id).replaceChildren(...values.map((value) => new Option(value)));
const categories = (text) => ({ type: "category", showgrid: false, title: { text } });

// A knob's values in order. Of very many, only those of the fastest trials are shown.
function valuesOf(trials, knob) {
  const fastestFirst = new Set([...trials].sort((a, b) => a.ms - b.ms).map((trial) => valueOf(trial, knob)));
  return distinct([...fastestFirst].slice(0, MOST_VALUES));
}

function slowdownWhere(trials, best, wanted) {
  const times = trials.filter((trial) => wanted.every(([knob, value]) => valueOf(trial, knob) === value)).map((t) => t.ms);
  return times.length ? least(times) / best : null;
}

function drawPair() {
  const trials = ofRecipe(), best = least(timed().map((trial) => trial.ms));
  const [across, down] = [byId("across").value, byId("down").value];
  const [x, y] = [across, down].map((knob) => valuesOf(trials, knob));
  const ratios = y.map((row) => x.map((column) => slowdownWhere(trials, best, [[across, column], [down, row]])));
  const labels = ratios.map((row) => row.map((ratio) => (ratio ? ratio.toFixed(2) : "")));
  drawHeat("pair", ratios, labels, { x: x.map(String), y: y.map(String) }, { xaxis: categories(across), yaxis: categories(down) });
}

function drawKnobs() {
  const trials = ofRecipe(), best = least(timed().map((trial) => trial.ms));
  const knobs = distinct(trials.flatMap((trial) => Object.keys(trial.config))).filter((knob) => valuesOf(trials, knob).length > 1);
  byId("knobs-part").hidden = knobs.length < 1;
  byId("pair-part").hidden = knobs.length < 2;
  if (!knobs.length) return;
  const values = knobs.map((knob) => valuesOf(trials, knob));
  const columns = Array.from({ length: Math.max(0, ...values.map((each) => each.length)) });
  const ratios = knobs.map((knob, row) => columns.map((_, at) => slowdownWhere(trials, best, [[knob, values[row][at]]])));
  const labels = ratios.map((each, row) => each.map((ratio, at) => (ratio ? `<b>${values[row][at]}</b><br>${ratio.toFixed(2)}` : "")));
  drawHeat("knobs", ratios, labels, { y: knobs }, { xaxis: { visible: false }, yaxis: { ...categories(""), autorange: "reversed" } });
  const variety = (knob) => values[knobs.indexOf(knob)].length;
  const mostVaried = [...knobs].sort((a, b) => variety(b) - variety(a));
  ["across", "down"].forEach((id, index) => {
    offer(id, knobs);
    byId(id).value = mostVaried[index] ?? mostVaried[0];
  });
  if (knobs.length > 1) drawPair();
}

function drawProgress() {
  const index = byId("operation").selectedIndex, operation = data.operations[index];
  const searched = ofOperation[index].filter((trial) => trial.search && trial.ms);
  const trials = searched.filter((trial) => trial.search === searched.at(-1).search);
  const x = trials.map((trial) => trial.elapsed), y = trials.map((trial) => gflops(operation, trial.ms));
  const standing = new Map();
  let best = 0;
  const bests = trials.map((trial, at) => {
    const wasBest = standing.get(trial.label) === best; // More samples may take the lead from it.
    standing.set(trial.label, y[at]);
    return (best = wasBest ? Math.max(...standing.values()) : Math.max(best, y[at]));
  });
  const traces = [
    { name: "trial", mode: "markers", x, y, text: trials.map((trial) => trial.label), marker: { color: COLOURS.o3 } },
    { name: "best so far", mode: "lines", x, y: bests, line: { shape: "hv", color: COLOURS.tuned } },
  ];
  const annotations = trials.length ? [] : [{ text: "This operation has not been through <i>tune</i>.", showarrow: false, xref: "paper", yref: "paper", x: 0.5, y: 0.5 }];
  const axis = (text) => ({ rangemode: "tozero", title: { text } });
  draw("progress", traces, 300, { xaxis: axis("seconds"), yaxis: axis("GFLOP/s"), annotations });
}

function drawOperation() {
  const counts = new Map();
  for (const { config } of timed()) counts.set(config.recipe, (counts.get(config.recipe) ?? 0) + 1);
  offer("recipe", [...counts.keys()].sort((a, b) => counts.get(b) - counts.get(a)));
  drawKnobs();
  drawProgress();
}

function chartUnder(caption) {
  const chart = element("div", {});
  byId("models").append(element("p", {}, caption), chart);
  return chart;
}

function drawProfile({ dispatches }) {
  const totals = new Map();
  for (const row of dispatches) totals.set(row.operation ?? row.name, (totals.get(row.operation ?? row.name) ?? 0) + row.total_ms);
  const rows = [...totals].sort((a, b) => b[1] - a[1]), others = rows.splice(MOST_VALUES);
  if (others.length) rows.push([`${others.length} more`, others.reduce((sum, [, ms]) => sum + ms, 0)]);
  const chart = chartUnder("Where the winner's time goes, as it runs.");
  drawBars(chart, rows.map(([name]) => brief(name)), [["time", COLOURS.tuned, rows.map(([, ms]) => ms)]], "ms");
}

function drawSizes(byBuild) {
  const traces = Object.entries(byBuild).map(([name, times]) => ({
    name, x: Object.keys(times).map(plain), y: Object.values(times), line: { color: COLOURS[name] },
  }));
  const yaxis = { type: "log", title: { text: "ms" } };
  draw(chartUnder("Time against size."), traces, 320, { xaxis: { type: "category", automargin: true }, yaxis });
}

function drawPrecision({ precision, peers, profile }) {
  const exactMs = profile.runtime_ms * (precision.speedup_vs_exact?.ratio ?? 1);
  const points = (name, colour, symbol, size, rows) => ({
    name, mode: "markers", x: rows.map(([error]) => error), y: rows.map(([, ms]) => ms), text: rows.map((row) => row[2] ?? ""),
    marker: { color: colour, symbol, size }, cliponaxis: false,
  });
  const tried = precision.trials.map(({ error, speedup, parts }) => [error, exactMs / speedup, `${parts} parts narrowed`]);
  const traces = [
    points("plans tried", COLOURS.o3, "circle-open", 9, tried),
    points("exact", COLOURS.data_tiling, "square", 10, [[0, exactMs]]),
    points("delivered", COLOURS.tuned, "star", 15, [[precision.error, profile.runtime_ms]]),
    ...Object.entries(peers).map(([name, ratio]) => points(plain(name), COLOURS.numpy, "diamond", 11, [[0, profile.runtime_ms * ratio]])),
  ];
  const at = precision.max_error, line = { dash: "dot", color: COLOURS.data_tiling };
  const bound = { type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1, line, label: { text: "bound", textangle: 0, textposition: "end", xanchor: "right" } };
  const caption = "Time against error. A tried plan's error is measured, and its time is added up from those of its parts.";
  draw(chartUnder(caption), traces, 340, {
    xaxis: { rangemode: "tozero", title: { text: precision.is_metric ? "error by the given metric" : "relative L2 error" } },
    yaxis: { rangemode: "tozero", title: { text: "ms" } },
    shapes: at == null ? [] : [bound],
  });
}

function listParts({ parts }) {
  const place = chartUnder("The precision of each part, and what it saves.");
  const rows = parts.map((part) => [part.nodes[0], part.name, part.precision, part.saved_ms, part.error]);
  table(place, ["Node", "Part", "Precision", "Saves (ms)", "Error alone"], rows, "Precision");
}

function drawModel(model) {
  const ops = model.ops.filter((op) => op.default_ms).slice(0, MOST_VALUES);
  const builds = Object.entries(model.builds).map(([name, seconds]) => `${name} ${rounded(seconds * 1e3)} ms`);
  byId("models").append(element("h3", {}, model.name), element("p", {}, `Whole builds: ${builds.join(", ")}. The winner: ${model.winner}.`));
  if (model.profile && model.precision?.error != null) drawPrecision(model);
  if (model.precision) listParts(model.precision);
  if (model.profile) drawProfile(model.profile);
  if (Object.keys(model.sizes_ms ?? {}).length) drawSizes(model.sizes_ms);
  drawBars(chartUnder("The heaviest ops on their own, times their counts."), ops.map((op) => `${op.count} × ${brief(op.name)}`), [
    ["before", COLOURS.default, ops.map((op) => op.count * op.default_ms)],
    ["after", COLOURS.tuned, ops.map((op) => op.runtime_ms && op.count * op.runtime_ms)],
  ], "ms");
}

if (winners.length) {
  pager(byId("rivals-pages"), 12, drawRivals)(winners.length);
  byId("rivals-pages").style.display = winners.length > 12 ? "" : "none";
  drawRoofline();
}
if (data.operations.length) {
  offer("operation", data.operations.map((operation) => operation.name));
  byId("operation").onchange = drawOperation;
  byId("recipe").onchange = drawKnobs;
  byId("across").onchange = byId("down").onchange = drawPair;
  drawOperation();
}
data.models.forEach(drawModel);
