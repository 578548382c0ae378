// Line charts in SVG. A second run's lines are dashed.

import { byId, element, figure, fill, html, isNew } from "./shared.js";

const CHARTS = {
  reward: "Reward",
  evaluation: "Evaluation",
  loss: "Loss",
  accuracy: "Accuracy",
  entropy: "Entropy of sampled tokens",
  lag_mean: "Lag, in versions",
  masked_share: "Masked share",
  logprob_gap_mean: "Log-prob gap to the sampler",
  drops: "Dropped groups a step",
  throughput: "Tokens a second",
  grad_norm: "Gradient norm",
};
const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [300, 140, 46, 292, 8, 120];
const COLOURS = 6;

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return fill(node, children);
}

function linesOf(chart, runs) {
  return runs.flatMap((run, number) =>
    Object.entries(run.curves)
      .filter(([name, points]) => name.split("/")[0] === chart && points.length)
      .sort(([a], [b]) => a.localeCompare(b))
      .slice(0, COLOURS)
      .map(([name, points]) => ({
        label: [runs.length > 1 && run.name, name.slice(chart.length + 1)].filter(Boolean).join(" "),
        points,
        other: number > 0,
      })),
  );
}

function draw(title, lines) {
  const all = lines.flatMap((line) => line.points);
  const last = Math.max(1, ...all.map(([version]) => version));
  const low = Math.min(0, ...all.map(([, value]) => value));
  const highest = Math.max(...all.map(([, value]) => value));
  const high = highest > low ? highest : low + 1;
  const x = (version) => LEFT + ((RIGHT - LEFT) * version) / last;
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * (value - low)) / (high - low);
  const style = (line, number) => `c${number % COLOURS}${line.other ? " other" : ""}`;

  const svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title });
  for (const value of [low, (low + high) / 2, high]) {
    svg.append(
      shape("line", { x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) }),
      shape("text", { x: LEFT - 5, y: y(value) + 3, "text-anchor": "end" }, figure(value)),
    );
  }
  for (const [version, anchor] of [[0, "start"], [last, "end"]]) {
    svg.append(shape("text", { x: x(version), y: HEIGHT - 5, "text-anchor": anchor }, version));
  }
  lines.forEach((line, number) => {
    const places = line.points.map(([version, value]) => `${x(version)},${y(value)}`);
    // The first place twice, so that a lone point shows as a dot.
    const kind = `${style(line, number)} ${places.length === 1 ? "lone" : ""}`;
    svg.append(shape("polyline", { points: [places[0], ...places].join(" "), class: kind }));
  });

  const legend = element("p", { className: "legend" });
  function read(version) {
    fill(legend, lines.map((line, number) => {
      const [at, value] = line.points.findLast(([each]) => each <= version) ?? line.points[0];
      const text = `${line.label} ${figure(value)} at ${at}`.trim();
      return element("span", { className: style(line, number) }, text);
    }));
  }
  svg.onpointermove = (event) => {
    const box = svg.getBoundingClientRect();
    const place = ((event.clientX - box.left) * WIDTH) / box.width;
    read(Math.round(((place - LEFT) * last) / (RIGHT - LEFT)));
  };
  svg.onpointerleave = () => read(last);
  read(last);
  return element("figure", {}, element("figcaption", {}, title), svg, legend);
}

function charts(runs) {
  return Object.entries(CHARTS)
    .map(([chart, title]) => [title, linesOf(chart, runs)])
    .filter(([, lines]) => lines.length)
    .map(([title, lines]) => draw(title, lines));
}

byId("charts-section").append(html`<h2>Curves <small>by version</small></h2><div id="curves"></div>`);

export const applies = () => true;

export async function refresh(runs) {
  if (isNew("curves", runs.map((each) => each.curves))) {
    const drawn = charts(runs);
    fill(byId("curves"), drawn.length ? drawn : ["Nothing has been measured yet."]);
  }
}
