// A pass rate as a figure, a tag and a line.

import { element } from "./shared.js";

export const STATUSES = {
  never: { title: "Never solved", tag: "never", tone: "bad" },
  sometimes: { title: "Sometimes solved", tag: "sometimes", tone: "mixed" },
  always: { title: "Always solved", tag: "always", tone: "good" },
  unscored: { title: "Every rollout failed", tag: "all failed", tone: "" },
};
const [WIDTH, HEIGHT, MARGIN] = [120, 24, 3];

// Only none is 0% and only all is 100%.
export function percent(share) {
  if (share == null) return "–";
  return share > 0 && share < 0.005 ? "<1%" : share < 1 && share >= 0.995 ? ">99%" : `${Math.round(100 * share)}%`;
}

export function statusTag({ status }) {
  return element("span", { className: `tag ${STATUSES[status].tone}` }, STATUSES[status].tag);
}

// The arguments of a chart's `draw`.
export function rateLine(points) {
  const isMerged = points.some((each) => each.version !== each.last_version);
  const note = isMerged ? "A point covers the versions since the one before it." : "";
  return [[{ label: "pass rate", points: points.map((each) => [each.last_version, each.pass_rate]) }], { note }];
}

function shape(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

// Every row has the same axes: versions from 0 to `lastVersion`, and rates from 0 to 1.
export function sparkline(history, lastVersion) {
  const x = (point) => MARGIN + ((WIDTH - 2 * MARGIN) * (point.version + point.last_version)) / 2 / lastVersion;
  const y = (point) => MARGIN + (HEIGHT - 2 * MARGIN) * (1 - point.pass_rate);
  const label = history.map((each) => `${percent(each.pass_rate)} at version ${each.last_version}`).join(", ");
  const svg = shape("svg", { class: "sparkline", width: WIDTH, height: HEIGHT, role: "img", "aria-label": label || "no rate" });
  svg.append(
    shape("rect", { width: WIDTH, height: HEIGHT, rx: 3 }),
    shape("polyline", { points: history.map((each) => `${x(each)},${y(each)}`).join(" ") }),
    ...(history.length > 8 ? history.slice(-1) : history).map((each) => shape("circle", { cx: x(each), cy: y(each), r: 2 })),
  );
  return svg;
}
