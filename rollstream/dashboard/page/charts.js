// The overview's charts, with their zoom, smoothing and added metrics, which the address keeps.

import { Chart } from "./chart.js";
import { Cursor } from "./chart_input.js";
import { makePicker } from "./chart_picker.js";
import { showComparison } from "./comparison.js";
import { address, ask, attempt, byId, element, fill, html, inTurn, isNew } from "./shared.js";

const WEIGHTS = [0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999];
const MOST_ADDED = 24;

byId("charts-section").append(html`
  <div id="chart-tools">
    <h2>Curves <small id="chart-state"></small></h2>
    <label>Smoothing <input id="smooth" type="range" min="0" max="10" value="0"><output id="smooth-value"></output></label>
    <div>
      <label>Steps <input id="first" type="number" min="0" aria-label="First step"></label>
      <label>to <input id="last" type="number" min="0" aria-label="Last step"></label>
      <button id="unzoom">All</button>
    </div>
    <div id="picker">
      <input id="metric" role="combobox" aria-controls="metrics" aria-expanded="false" aria-label="Add a metric"
        placeholder="Add a metric" maxlength="1000" autocomplete="off" spellcheck="false">
      <ul id="metrics" role="listbox" aria-label="Metrics" hidden></ul>
    </div>
  </div>
  <p id="chart-help" class="faint" hidden>
    <span class="for-mouse">Click to pin a step, drag to zoom, and double-click for all steps.
      Keys: ← → move, with Shift further; + − zoom; 0 shows all; Esc unpins.</span>
    <span class="for-touch">Tap or slide to read a step, and pinch to zoom.</span>
  </p>
  <p id="no-curves" class="faint" hidden></p>
  <div id="curves"></div>`);

const cursor = new Cursor();
const charts = new Map();
let drawing = { charts: [], names: [], extent: null };
let drawnFor = null;
let values = { step: null, runs: [], drawnFor };

// A list in the address has commas between its names.
const listIn = (key) => address.get(key).split(",").filter(Boolean).map((name) => name.replace(/%2C|%25/g, decodeURIComponent));

function toggle(key, name) {
  const names = listIn(key).includes(name) ? listIn(key).filter((each) => each !== name) : [name, ...listIn(key)];
  address.set({ [key]: names.map((each) => each.replace(/[,%]/g, encodeURIComponent)).join(",") });
}

const stepIn = (text) => (/^\d{1,15}$/.test(text) ? Number(text) : null);

// Either end may be open, and an open last end follows a live run.
function zoom() {
  const [first, last] = address.get("zoom").split("-").map(stepIn);
  return [first, last > (first ?? 0) ? last : null];
}

function setZoom(first, last) {
  address.set({ zoom: first == null && last == null ? "" : `${first ?? ""}-${last ?? ""}` });
}

function whole() {
  const [first, last] = drawing.extent ?? [0, 1];
  return [first > 1 ? first : 0, last];
}

const range = () => zoom().map((end, side) => end ?? whole()[side]);

function zoomTo(first, last) {
  const [start, end] = whole();
  setZoom(first <= start ? null : Math.min(first, end - 1), last >= end ? null : last);
}

const weight = () => WEIGHTS.findLast((each) => each <= Number(address.get("smooth"))) ?? 0;

function query([first, last]) {
  const added = JSON.stringify(listIn("metric").slice(0, MOST_ADDED));
  return new URLSearchParams(Object.entries({ first, last, smooth: weight(), added }).filter(([, value]) => value != null));
}

// A long curve is drawn by some of its points, so the server is asked for those at the cursor.
const readValues = inTurn(async () => {
  const asked = { step: cursor.within(...range()) ?? zoom()[1], drawnFor };
  const isKnown = asked.step === values.step && drawnFor === values.drawnFor;
  if (asked.step == null || isKnown || !drawing.charts.some((chart) => chart.lines.some((line) => line.is_thinned))) return;
  values = { ...asked, runs: await ask(`values?${query([null, asked.step])}`) };
  for (const chart of charts.values()) chart.showCursor();
});

function readAt(line, step) {
  const point = line.points.at(-1);
  if (step >= point[0] && point[0] === line.extent[1]) return { point, smooth: line.smooth?.at(-1) };
  return step === values.step ? values.runs[line.run]?.[line.name] : undefined;
}

function newChart({ id, title, is_added }) {
  const log = element("button", { className: "log", title: "Logarithmic axis", onclick: () => toggle("log", id) }, "log");
  const remove = is_added && element("button", { ariaLabel: `Remove ${title}`, onclick: () => toggle("metric", title) }, "×");
  const chart = new Chart({ title, tools: [log, remove], cursor, onZoom: zoomTo });
  chart.node.dataset.chart = id;
  return Object.assign(chart, { log });
}

function drawCharts(runs) {
  const keyOf = (each) => `${each.id} ${each.title}`;
  const keys = drawing.charts.map(keyOf);
  for (const [key, chart] of charts) if (!keys.includes(key) && charts.delete(key)) chart.remove();
  // A chart that is in its place is not moved, which would take the focus from it.
  drawing.charts.forEach((each, place) => {
    if (!charts.has(keys[place])) charts.set(keys[place], newChart(each));
    const [{ node }, there] = [charts.get(keys[place]), byId("curves").children[place]];
    if (node !== there) byId("curves").insertBefore(node, there ?? null);
  });
  for (const each of drawing.charts) {
    const lines = each.lines.map((line) => ({
      ...line,
      ...(runs.length > 1 && { label: runs[line.run]?.label, colour: line.run }),
      readAt: line.is_thinned && ((step) => readAt(line, step)),
    }));
    const [chart, log] = [charts.get(keyOf(each)), listIn("log").includes(each.id)];
    const more = each.left_out > 0 && `${each.left_out} more are under “Add a metric”.`;
    chart.log.ariaPressed = log;
    chart.draw(lines, { range: range(), log, note: lines.length ? more : "No step has this metric yet." });
  }
}

function showTools() {
  byId("smooth").value = WEIGHTS.indexOf(weight());
  fill(byId("smooth-value"), [weight() || "off"]);
  const isChanged = isNew("zoom", zoom());
  ["first", "last"].forEach((id, side) => {
    if (isChanged) byId(id).value = zoom()[side] ?? "";
    byId(id).placeholder = whole()[side];
  });
  byId("unzoom").disabled = !address.get("zoom");
}

export const applies = () => true;

export async function refresh(runs) {
  const wanted = query(zoom());
  const state = JSON.stringify([`${wanted}`, runs.map((run) => [run.reading, run.revision, run.label])]);
  const isChanged = state !== drawnFor;
  if (isChanged) {
    drawing = await ask(`curves?${wanted}`);
    drawnFor = state;
  }
  if (isNew("log", address.get("log")) || isChanged) drawCharts(runs);
  const isRead = runs.every((run) => run.caught_up);
  fill(byId("chart-state"), [!isRead && "still reading"]);
  fill(byId("no-curves"), ["Nothing has been measured yet."]).hidden = charts.size > 0 || !isRead;
  byId("chart-help").hidden = !charts.size;
  showTools();
  await attempt("values", readValues);
  await showComparison(runs);
}

byId("smooth").oninput = (event) => address.set({ smooth: WEIGHTS[event.target.value] || "" }, { replace: true });
byId("first").onchange = byId("last").onchange = () => setZoom(stepIn(byId("first").value), stepIn(byId("last").value));
byId("unzoom").onclick = () => setZoom(null, null);
makePicker(byId("metric"), byId("metrics"), () => drawing.names.filter((name) => !listIn("metric").includes(name)), (name) => toggle("metric", name));

cursor.addEventListener("move", () => attempt("values", readValues));

// Not at each move: browsers limit how often the address may change, and a held key repeats.
const keepCursor = () => address.set({ step: cursor.pinned }, { replace: true });
byId("curves").onkeyup = byId("curves").onpointerup = keepCursor;
const restoreCursor = () => isNew("step", address.get("step")) && cursor.pin(stepIn(address.get("step")));
addEventListener("hashchange", restoreCursor);
restoreCursor();
