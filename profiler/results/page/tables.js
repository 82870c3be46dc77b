"use strict";
// Text from the store reaches the page only as text nodes, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const FAILURES = ["wrong", "compile_failed", "not_applied", "run_failed"];
const byId = (id) => document.getElementById(id);
const rounded = (value) => (value == null ? "" : String(Number(value.toPrecision(4))));
const gflops = (operation, ms) => (ms ? operation.flops / ms / 1e6 : null);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Returns a function that goes to the first page of `count` items.
function pager(parent, size, show) {
  let start = 0, total = 0;
  const place = element("span", {});
  const turn = (to) => {
    start = to;
    place.textContent = `${Math.min(start + 1, total)}–${Math.min(start + size, total)} of ${total}`;
    previous.disabled = start === 0;
    next.disabled = start + size >= total;
    show(start, start + size);
  };
  const previous = element("button", { onclick: () => turn(start - size) }, "Previous");
  const next = element("button", { onclick: () => turn(start + size) }, "Next");
  parent.append(previous, next, place);
  return (count) => { total = count; turn(0); };
}

// Only a page of rows is ever in the document, which keeps a large store quick.
function table(parent, headings, rows, selectedBy = "Status") {
  const statusColumn = headings.indexOf(selectedBy);
  const texts = new Map(rows.map((row) => [row, row.join(" ").toLowerCase()]));
  const filter = element("input", { type: "search", placeholder: "Filter by words", ariaLabel: "Filter" });
  const statuses = [`any ${selectedBy.toLowerCase()}`, "any failure", ...new Set(rows.map((row) => row[statusColumn]))];
  const status = element("select", { ariaLabel: selectedBy }, ...statuses.map((each) => new Option(each)));
  status.options[1].hidden = selectedBy !== "Status";
  const controls = element("div", { className: "controls" }, filter, status);
  const body = element("tbody", {});
  let shown = rows;
  const cell = (value) =>
    typeof value === "number" ? element("td", { className: "number" }, rounded(value)) : element("td", {}, value ?? "");
  const line = (row) =>
    element("tr", { className: FAILURES.includes(row[statusColumn]) ? "failed" : "" }, ...row.map(cell));
  const restart = pager(controls, 100, (from, to) => body.replaceChildren(...shown.slice(from, to).map(line)));
  const refresh = () => {
    const words = filter.value.toLowerCase().split(/\s+/);
    const wanted = [statuses, FAILURES][status.selectedIndex] ?? [status.value];
    shown = rows.filter((row) => wanted.includes(row[statusColumn]) && words.every((word) => texts.get(row).includes(word)));
    restart(shown.length);
  };
  const sortBy = (column) => {
    const sign = heads[column].ariaSort === "ascending" ? -1 : 1;
    heads.forEach((head, index) => (head.ariaSort = index !== column ? null : sign > 0 ? "ascending" : "descending"));
    rows.sort(({ [column]: a }, { [column]: b }) => (a == null || b == null ? (a == null) - (b == null) : sign * ((a > b) - (a < b))));
    refresh();
  };
  const heads = headings.map((text, column) => element("th", {}, element("button", { onclick: () => sortBy(column) }, text)));
  filter.oninput = status.onchange = refresh;
  const whole = element("table", {}, element("thead", {}, element("tr", {}, ...heads)), body);
  parent.append(controls, element("div", { className: "scrolling" }, whole));
  refresh();
}

async function inflated(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).text();
}

function winnerDetails({ name, winner }) {
  const mlir = element("pre", {});
  const title = element("summary", {}, element("b", {}, name), ` ${winner.label}, ${rounded(winner.ms)} ms, ${winner.status}`);
  const ontoggle = async () => (mlir.textContent ||= await inflated(winner.deflated_mlir));
  return element("details", { ontoggle }, title, element("pre", {}, winner.command), mlir);
}

function headline(label, ratios) {
  const known = ratios.filter(Boolean);
  if (!known.length) return "";
  const mean = Math.exp(known.reduce((sum, ratio) => sum + Math.log(ratio), 0) / known.length);
  return element("div", {}, element("b", {}, `${mean.toFixed(2)}×`), `${label} (geometric mean of ${known.length})`);
}

const winners = data.operations.filter((operation) => operation.winner);
// A model's searches try only the default, which says nothing of the best mode.
const bestStock = ({ numpy, cuBLAS, ...modes }) => (Object.keys(modes).length > 1 ? Math.min(...Object.values(modes)) : NaN);
byId("setting").textContent = `IREE ${data.iree_version} · ${data.timing} · ${data.trials.length} trials`;
byId("notes").append(...data.notes.map((note) => element("li", {}, note)));
for (const { name, builds, winner } of data.models.filter((model) => model.builds.default)) {
  const ratio = element("b", {}, `${(builds.default / builds[winner]).toFixed(2)}×`);
  byId("headlines").append(element("div", {}, ratio, `IREE's default, on ${name}`));
}
if (!data.models.length) byId("headlines").append(
  headline("IREE's default", winners.map(({ rivals, winner }) => winner.speedup ?? rivals.default / winner.ms)),
  headline("its best stock mode", winners.map(({ rivals, winner }) => bestStock(rivals) / winner.ms)),
  headline("numpy's BLAS", winners.map(({ rivals, winner }) => rivals.numpy / winner.ms)),
  headline("cuBLAS", winners.map(({ rivals, winner }) => rivals.cuBLAS / winner.ms)),
);
table(
  byId("trials"),
  ["Operation", "Config", "Status", "ms", "GFLOP/s", "Phase", "Tags", "Reason"],
  data.trials.map((trial) => {
    const operation = data.operations[trial.operation];
    return [operation.name, trial.label, trial.status, trial.ms, gflops(operation, trial.ms), trial.phase, trial.tags, trial.reason];
  }),
);
table(
  byId("workloads"),
  ["Name", "Kind", "Status", "ms", "GFLOP/s", "× eager", "Compile (s)", "Reason"],
  data.workloads.map((w) => [w.name, w.kind, w.status, w.runtime_ms, w.gflops, w.speedup, w.compile_seconds, w.reason]),
);
for (const operation of winners) byId("winners").append(winnerDetails(operation));
const contents = { rivals: winners, roofline: winners, operation: data.operations, winners, models: data.models, workloads: data.workloads, trials: data.trials };
for (const [name, items] of Object.entries(contents)) byId(`${name}-section`).hidden = !items.length;
