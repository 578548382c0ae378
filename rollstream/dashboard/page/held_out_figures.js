// The tables above the held-out rows: one version's figures, or two versions' paired difference.

import { address, element } from "./shared.js";

const whole = (count) => count.toLocaleString("en");
// As the terminal prints it. Only sixteenths lie exactly between two results, and go to the even one.
const TIES = { minimumFractionDigits: 3, maximumFractionDigits: 3, roundingMode: "halfEven", useGrouping: false };
const fixed = (value) => (Number.isInteger(value * 16) ? value.toLocaleString("en", TIES) : value.toFixed(3));
const signed = (value) => `${value < 0 ? "-" : "+"}${fixed(Math.abs(value))}`;

function estimate(found, format = fixed) {
  if (!found) return "–";
  return [format(found.mean), " ", element("small", {}, `(${format(found.low)} to ${format(found.high)})`)];
}

function table(headings, rows) {
  const cells = (tag, row) => row.map((cell) => element(tag, {}, cell));
  const body = rows.map(({ isChosen, row }) => element("tr", { ariaCurrent: isChosen ? "true" : null }, cells("td", row)));
  const head = element("thead", {}, element("tr", {}, cells("th", headings)));
  return element("div", { className: "scroll", tabIndex: 0 }, element("table", {}, head, element("tbody", {}, body)));
}

// A line for all rows, and one for each set.
function bySet(sets, chosen, cellsOf) {
  const name = (set) => (sets.length ? address.link({ eval_set: set, eval_skip: "" }, set || "all") : "all");
  return ["", ...sets].map((set) => ({ isChosen: sets.length && set === chosen, row: [name(set), ...cellsOf(set)] }));
}

const metric = (measured, name, set) => measured.metrics[set ? `${name}/${set}` : name];

export function versionFigures({ measured: [own] }, chosen) {
  const sets = Object.keys(own.sets);
  const ofSet = (name) => sets.some((set) => name.endsWith(`/${set}`) && name.slice(0, -set.length - 1) in own.metrics);
  const names = Object.keys(own.metrics).filter((name) => !ofSet(name));
  const rows = bySet(sets, chosen, (set) => [whole(set ? own.sets[set] : own.rows), ...names.map((name) => estimate(metric(own, name, set)))]);
  const leftOut = Object.entries(own.left_out).map(([reason, count]) => `${whole(count)} ${reason}`).join(", ");
  return element("div", {},
    element("p", { className: "verdict" }, `Version ${own.version}`, own.best && ", the best so far", leftOut && `. Left out: ${leftOut}`),
    table(["Set", "Rows", ...names], rows),
    element("p", { className: "faint" }, "In brackets is the 95% interval."));
}

// Whether the paired interval shows a gain, a loss, or neither.
function direction({ low, high }, figure) {
  if (low <= 0 && high >= 0) return "same";
  return low > 0 === (figure === "reward") ? "better" : "worse";
}

export function pairFigures({ before, after, figure, all, sets, measured }, chosen) {
  // Under an earlier setup, the pair may be other measurements than each version's newest.
  const means = measured.every((each) => each.current) ? measured : [];
  const rows = bySet(Object.keys(sets), chosen, (set) => {
    const own = set ? sets[set] : all;
    return [
      element("span", { className: direction(own.difference, figure) }, estimate(own.difference, signed)),
      ...[own.fixed, own.broken, own.better, own.worse, own.unchanged].map(whole),
      ...means.map((each) => estimate(metric(each, figure, set))),
    ];
  });
  const headings = ["Set", `Change in ${figure}`, "Fixed", "Broken", "Better", "Worse", "Unchanged", ...means.map((each) => `Version ${each.version}`)];
  const own = sets[chosen] ?? all;
  const verdict = { same: "is not clearly different from", better: "is better than", worse: "is worse than" }[direction(own.difference, figure)];
  const where = `${whole(own.rows)} held-out rows${own === all ? "" : ` of ${chosen}`}`;
  return element("div", {},
    element("p", { className: "verdict" }, `Version ${after} ${verdict} version ${before} on ${where}`),
    table(headings, rows),
    element("p", { className: "faint" }, "A fixed row passes now and did not before, and a broken one is the reverse. In brackets is the 95% interval. The change is paired, over the rows that both versions scored."));
}
