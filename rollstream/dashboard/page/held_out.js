// The held-out rows of one version, or of two side by side: the choices, and asking for them.

import { pairFigures, versionFigures } from "./held_out_figures.js";
import { pairCard, rowCard } from "./held_out_rows.js";
import { address, ask, byId, element, fill, html, isNew } from "./shared.js";

const tab = byId("tab-held_out");
tab.append(html`
  <form id="held-out-choice" class="search">
    <label>View <select name="eval_view"><option value="">two versions</option><option value="rows">one version</option></select></label>
    <label>Set <select name="eval_set"></select></label>
    <label class="of-pair">Before <select name="eval_before"></select></label>
    <label><span id="held-out-which"></span> <select name="eval_version"></select></label>
  </form>
  <div id="held-out-figures"></div>
  <form id="held-out-filter" class="search">
    <label class="wide">Text in the row, a reply or an error <input name="eval_search" type="search" maxlength="1000"></label>
    <label class="of-pair">Rows <select name="eval_change"></select></label>
    <label class="of-one">Rows
      <select name="eval_only">
        <option value="">all</option>
        <option value="not_passed">not passed</option>
        <option value="passed">passed</option>
        <option value="left_out">left out</option>
      </select>
    </label>
    <label class="of-one">Order
      <select name="eval_order">
        <option value="">worst first</option>
        <option value="best">best first</option>
        <option value="row">as in the data</option>
      </select>
    </label>
  </form>
  <div id="held-out-rows"></div>
  <p id="held-out-pages" class="pages"></p>`);

const CHANGES = ["broken", "fixed", "worse", "better", "unchanged"];
const field = (name) => tab.querySelector(`[name=eval_${name}]`);
const chosen = (name) => address.get(`eval_${name}`);
let drawn = {};

export const applies = (run) => run.evaluates;

// Drawing the same options again would close an open list.
function offer(name, options) {
  if (isNew(`eval_${name}`, options)) fill(field(name), options.map(([value, label]) => element("option", { value }, label)));
  field(name).value = chosen(name);
}

// By default, the first and the last version of the newest setup, once that has two.
function usualOf(versions) {
  const current = versions.filter((each) => each.current);
  const among = current.length > 1 ? current : versions;
  return { before: among[0].version, version: among.at(-1).version };
}

function question(versions) {
  const usual = usualOf(versions);
  const [before, version] = ["before", "version"].map((name) => chosen(name) || String(usual[name]));
  const isPair = versions.length > 1 && chosen("view") !== "rows";
  const own = isPair
    ? { before, after: version, change: chosen("change") }
    : { version, only: chosen("only"), order: chosen("order") };
  const query = Object.entries({ ...own, set_name: chosen("set"), search: chosen("search"), offset: chosen("skip") }).filter(([, value]) => value);
  return { isPair, before, version, route: `held_out_${isPair ? "pair" : "rows"}?${new URLSearchParams(query)}` };
}

function showChoices(versions, { isPair, version }) {
  const usual = usualOf(versions);
  const label = (each) => [each.version, each.best && "best", !each.current && "earlier setup"].filter((part) => part !== false).join(", ");
  const numbers = versions.map((each) => [each.version, label(each)]);
  offer("before", [["", `first (${usual.before})`], ...numbers]);
  offer("version", [["", `newest (${usual.version})`], ...numbers]);
  const sets = Object.keys(versions.find((each) => String(each.version) === version)?.sets ?? {});
  if (chosen("set") && !sets.includes(chosen("set"))) sets.push(chosen("set"));
  offer("set", [["", "all"], ...sets.map((name) => [name, name])]);
  field("set").parentNode.hidden = !sets.length;
  field("view").parentNode.hidden = versions.length < 2;
  fill(byId("held-out-which"), [isPair ? "After" : "Version"]);
  for (const part of tab.querySelectorAll(".of-pair, .of-one")) part.hidden = part.matches(".of-pair") !== isPair;
}

function showChanges(found) {
  const counts = chosen("set") ? found?.sets[chosen("set")] : found?.all;
  const label = (name) => (counts ? `${name} (${counts[name].toLocaleString("en")})` : name);
  offer("change", [["", "all"], ...CHANGES.map((name) => [name, label(name)])]);
}

function showPages({ offset, total, page, rows }, { isPair, before, version }) {
  // A page belongs to its versions, also once a newer one is measured.
  const pinned = { eval_version: version, ...(isPair ? { eval_before: before } : { eval_view: "rows" }) };
  const turn = (label, skip) => element("button", { onclick: () => address.set({ ...pinned, eval_skip: skip || "" }) }, label);
  const [first, last, all] = [offset + 1, offset + rows.length, total].map((each) => each.toLocaleString("en"));
  fill(byId("held-out-pages"), [
    offset > 0 && turn("Previous", Math.max(0, Math.min(offset, total) - page)),
    rows.length > 0 && element("span", { className: "faint" }, `${first} to ${last} of ${all}`),
    offset + page < total && turn("Next", offset + page),
  ]);
}

function draw(found, asked) {
  const cards = found.rows.map((row) => (asked.isPair ? pairCard(row, found) : rowCard(row)));
  fill(byId("held-out-figures"), [(asked.isPair ? pairFigures : versionFigures)(found, chosen("set"))]);
  fill(byId("held-out-rows"), cards.length ? cards : [element("p", { className: "faint" }, "No row fits.")]);
  showPages(found, asked);
  if (asked.isPair) showChanges(found);
}

function drawRefusal(message) {
  for (const id of ["held-out-figures", "held-out-pages"]) fill(byId(id), []);
  fill(byId("held-out-rows"), [element("p", { className: "warning" }, message)]);
  showChanges(null);
}

export async function refresh() {
  const versions = await ask("held_out_versions");
  if (!versions.length) return;
  const asked = question(versions);
  const times = versions.filter((each) => [asked.before, asked.version].includes(String(each.version))).map((each) => each.time);
  const now = { hash: location.hash, content: `${asked.route} ${times}` };
  const isReading = byId("held-out-filter").getBoundingClientRect().bottom < 0;
  // A new evaluation does not replace the rows that somebody has scrolled down to.
  if (isReading && now.hash === drawn.hash) return;
  showChoices(versions, asked);
  if (now.content !== drawn.content) {
    byId("held-out-rows").ariaBusy = "true";
    try {
      draw(await ask(asked.route), asked);
    } catch (error) {
      if (error.status !== 400) throw error;
      drawRefusal(error.message);
    } finally {
      byId("held-out-rows").ariaBusy = null;
    }
    if (isReading) byId("held-out-filter").scrollIntoView();
  }
  drawn = now;
}

for (const each of tab.querySelectorAll("[name]")) {
  address.bind(each);
  each.addEventListener("input", () => address.set({ eval_skip: "" }, { replace: true }));
}
for (const form of tab.querySelectorAll("form")) form.onsubmit = (event) => event.preventDefault();
