// The table of compared runs: the settings in which they differ, and their figures.

import { swatch } from "./chart.js";
import { ask, byId, element, fill, html, isNew } from "./shared.js";

byId("comparison").append(html`
  <h2>Runs <small id="differences"></small></h2>
  <div class="scroll" tabindex="0"><table></table></div>`);

export async function showComparison(runs) {
  byId("comparison").hidden = runs.length < 2;
  if (runs.length < 2) return;
  const { table, settings } = await ask("comparison");
  if (!isNew("comparison", table)) return;
  const [headings, ...rows] = table;
  const kind = (column) => (column >= headings.length - settings ? "setting" : "");
  const row = ([name, ...cells], number) =>
    element("tr", {},
      element("th", { scope: "row", title: name }, swatch(number), " ", name),
      cells.map((cell, column) => element("td", { title: cell, className: kind(column + 1) }, cell)));
  fill(byId("differences"), [settings === 1 ? "1 setting differs" : `${settings || "no"} settings differ`]);
  fill(byId("comparison").querySelector("table"), [
    element("thead", {}, element("tr", {}, headings.map((text, column) => element("th", { scope: "col", className: kind(column) }, text)))),
    element("tbody", {}, rows.map(row)),
  ]);
}
