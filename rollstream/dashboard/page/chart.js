// A line chart in SVG, with the values at the cursor beneath it.
//
// A line is {label, points: [[step, value], ...]}, and may have:
//   colour     a number, which is otherwise its place among the lines
//   smooth     points that are drawn over its own, which then fade
//   intervals  [[step, low, high], ...]. Such a line is drawn with dots.
//   best       the step to mark as the best
//   readAt     if it lacks some of its points: a step's {point, smooth}, or undefined until that is known

import { exact, linearScale, logScale, stepScale } from "./chart_axes.js";
import { Cursor, listen } from "./chart_input.js";
import { element, fill } from "./shared.js";

const [TOP, RIGHT, BOTTOM, CHARACTER] = [12, 14, 22, 6.6];
const NAMED_COLOURS = 10;
const MOST_DOTS = 60;

export function colourOf(number) {
  if (number < NAMED_COLOURS) return `var(--line-${number})`;
  return `oklch(${[0.58, 0.72, 0.65][number % 3]} 0.14 ${(number * 137.508) % 360})`;
}

export function swatch(number) {
  const node = element("i", { className: "swatch" });
  node.style.color = colourOf(number);
  return node;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return fill(node, children.flat());
}

// The line's point and smoothed point at this step, or else the last ones before it.
function readAt(line, step) {
  const before = (points) => points?.findLast(([each]) => each <= step);
  const point = before(line.points);
  const smooth = before(line.smooth);
  if (line.readAt && (point?.[0] !== step || (line.smooth && smooth?.[0] !== step))) return line.readAt(step);
  return { point, smooth };
}

export class Chart {
  lines = [];
  range = [0, 1];
  #options = {};
  #box = null;
  #redraw = () => this.showCursor();
  #sizes = new ResizeObserver(() => this.#drawLines());

  // `onZoom` is called with the first and last step that the reader asks for.
  constructor({ title, unit = "step", tools = [], cursor = new Cursor(), onZoom = null }) {
    Object.assign(this, { title, unit, cursor, onZoom });
    this.svg = shape("svg", { "aria-hidden": true });
    this.plot = element("div", { className: "plot", tabIndex: 0, role: "slider", ariaLabel: title }, this.svg);
    this.at = element("span", { className: "at" });
    this.legend = element("ul", { className: "legend" });
    this.note = element("p", { className: "faint" });
    const head = element("div", { className: "head" }, element("figcaption", { title }, title), this.at, tools);
    this.node = element("figure", { className: "chart" }, head, this.plot, this.legend, this.note);
    this.marks = shape("g", { class: "marks" });
    this.selection = shape("rect", { class: "selection", y: TOP });
    listen(this);
    cursor.addEventListener("move", this.#redraw);
    this.#sizes.observe(this.plot);
  }

  remove() {
    this.cursor.removeEventListener("move", this.#redraw);
    this.#sizes.disconnect();
    this.node.remove();
  }

  // `range` is the first and last step on the axis.
  draw(lines, { range, log = false, note = "" } = {}) {
    const ends = lines.flatMap(({ points }) => (points.length ? [points[0][0], points.at(-1)[0]] : []));
    const [first, last] = range ?? (ends.length ? [Math.min(...ends), Math.max(...ends)] : [0, 1]);
    this.range = [first, Math.max(last, first + 1)];
    this.lines = lines.map((line, colour) => ({ colour, ...line }));
    this.#options = { log };
    fill(this.note, [note]).hidden = !note;
    this.#drawLines();
  }

  shareAt(clientX) {
    const { left, width } = this.#box;
    return (clientX - this.plot.getBoundingClientRect().left - left) / width;
  }

  stepAt(clientX) {
    const [first, last] = this.range;
    return first + Math.min(Math.max(this.shareAt(clientX), 0), 1) * (last - first);
  }

  // The steps at which the cursor may rest, or null for any.
  #stops() {
    if (this.lines.some((line) => line.readAt)) return null;
    const steps = new Set(this.lines.flatMap((line) => this.#shown(line.points).map(([step]) => step)));
    return steps.size ? [...steps].sort((a, b) => a - b) : null;
  }

  nearest(step) {
    const closer = (best, each) => (Math.abs(each - step) < Math.abs(best - step) ? each : best);
    return this.#stops()?.reduce(closer) ?? Math.round(step);
  }

  // The first stop that is `by` steps further, or more.
  next(step, by) {
    const [stops, wanted] = [this.#stops(), step + by];
    if (!stops) return Math.min(Math.max(wanted, this.range[0]), this.range[1]);
    return by > 0 ? (stops.find((each) => each >= wanted) ?? stops.at(-1)) : (stops.findLast((each) => each <= wanted) ?? stops[0]);
  }

  zoomTo(first, last) {
    this.onZoom?.(Math.round(first), Math.max(Math.round(last), Math.round(first) + 1));
  }

  // Shades what lies between two places on the screen.
  select(places) {
    const [a, b] = places && this.onZoom ? places.map((place) => this.#box.x(this.stepAt(place))) : [0, 0];
    this.selection.setAttribute("x", Math.min(a, b));
    this.selection.setAttribute("width", Math.abs(a - b));
  }

  #shown(points = []) {
    return points.filter(([step]) => step >= this.range[0] && step <= this.range[1]);
  }

  #fits = (value) => value != null && (!this.#options.log || value > 0);

  #valueScale(count) {
    const points = this.lines.flatMap((line) => [...line.points, ...(line.smooth ?? []), ...(line.intervals ?? [])]);
    let values = points.flatMap(([, ...own]) => own).filter(this.#fits);
    if (!values.length) values = [1];
    const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));
    return this.#options.log ? logScale(low, high, count) : linearScale(low, high, count, { whole: values.every(Number.isInteger) });
  }

  #drawLines() {
    const [outerWidth, outerHeight] = [this.plot.clientWidth || 300, this.plot.clientHeight || 170];
    const height = outerHeight - TOP - BOTTOM;
    const values = this.#valueScale(Math.max(2, Math.round(height / 40)));
    const left = Math.round(10 + CHARACTER * Math.max(this.unit.length, ...values.ticks.map(([, label]) => label.length)));
    const width = Math.max(outerWidth - left - RIGHT, 20);
    const steps = stepScale(...this.range, Math.max(2, width / (this.range[1] < 1000 ? 60 : 85)));
    const x = (step) => Math.round(10 * (left + width * steps.share(step))) / 10;
    const y = (value) => Math.round(10 * (TOP + height * (1 - values.share(value)))) / 10;
    this.#box = { left, width, height, x, y };
    this.selection.setAttribute("height", height);

    const floor = TOP + height;
    const across = values.ticks.map(([value, label]) => [
      shape("line", { x1: left, x2: left + width, y1: y(value), y2: y(value), class: value ? "grid" : "axis" }),
      shape("text", { x: left - 7, y: y(value) + 4, class: "y" }, label),
    ]);
    const along = steps.ticks.map(([step, label]) => [
      shape("line", { x1: x(step), x2: x(step), y1: floor, y2: floor + 4, class: "axis" }),
      shape("text", { x: Math.min(x(step), outerWidth - (CHARACTER * label.length) / 2), y: floor + 17, class: "x" }, label),
    ]);
    // An inner <svg> clips the lines that lead to points outside the range.
    const [clipX, clipWidth] = [left - 4, width + 8];
    const clip = { x: clipX, width: clipWidth, height: floor + 5, viewBox: `${clipX} 0 ${clipWidth} ${floor + 5}` };
    fill(this.svg, [
      ...across.flat(), ...along.flat(),
      shape("line", { x1: left, x2: left + width, y1: floor, y2: floor, class: "axis" }),
      shape("text", { x: 0, y: floor + 17, class: "unit" }, this.unit),
      shape("svg", clip, this.lines.map((line) => this.#line(line)).reverse()),
      ...this.lines.map((line) => this.#best(line)),
      this.selection, this.marks,
    ]);
    this.showCursor();
  }

  #line(line) {
    const { x, y } = this.#box;
    const places = (points) => points.filter(([, value]) => this.#fits(value)).map(([step, value]) => `${x(step)},${y(value)}`);
    const path = (points, kind) => shape("polyline", { points: places(points).join(" "), class: kind });
    const bounded = (line.intervals ?? []).filter(([, low]) => this.#fits(low));
    const edge = (side) => places(bounded.map((each) => [each[0], each[side]]));
    const dotted = this.#shown(line.points).filter(([, value]) => this.#fits(value));
    const hasDots = dotted.length <= (line.intervals ? MOST_DOTS : 1);
    const group = shape("g", { class: "line" },
      bounded.length > 1 && shape("polygon", { points: [...edge(1), ...edge(2).reverse()].join(" "), class: "band" }),
      hasDots && bounded.map(([step, low, high]) => shape("line", { x1: x(step), x2: x(step), y1: y(low), y2: y(high), class: "interval" })),
      path(line.points, line.smooth ? "faded" : line.points.length > this.#box.width / 2 ? "dense" : ""),
      line.smooth && path(line.smooth, "smooth"),
      hasDots && dotted.map(([step, value]) => shape("circle", { cx: x(step), cy: y(value), r: 2.5 })),
    );
    group.style.color = colourOf(line.colour);
    return group;
  }

  #best(line) {
    const { x, y, left, width } = this.#box;
    const point = this.#shown(line.points).find(([step, value]) => step === line.best && this.#fits(value));
    if (!point) return null;
    const [cx, cy] = [x(point[0]), y(point[1])];
    const label = { x: Math.min(Math.max(cx, left + 14), left + width - 2), y: cy < TOP + 12 ? cy + 20 : cy - 10 };
    const mark = shape("g", { class: "best", "data-step": point[0] }, shape("circle", { cx, cy, r: 6 }), shape("text", label, "best"));
    mark.style.color = colourOf(line.colour);
    return mark;
  }

  // Without a cursor in its range, it shows each line's last values.
  showCursor() {
    if (!this.#box) return;
    const { x, y, height } = this.#box;
    const [first, last] = this.range;
    const ends = this.lines.flatMap((line) => this.#shown(line.points).slice(-1)).map(([step]) => step);
    const pointed = this.cursor.within(first, last);
    const step = pointed ?? (ends.length ? Math.max(...ends) : last);
    const readings = this.lines.map((line) => readAt(line, step));
    const dots = readings.map((reading, number) => {
      const [at, value] = reading?.point ?? [];
      if (at !== step || !this.#fits(value)) return null;
      const dot = shape("circle", { cx: x(step), cy: y(value), r: 3.5 });
      dot.style.color = colourOf(this.lines[number].colour);
      return dot;
    });
    const rule = shape("line", { x1: x(step), x2: x(step), y1: TOP, y2: TOP + height, class: step === this.cursor.pinned ? "pinned" : "" });
    fill(this.marks, pointed == null ? [] : [rule, ...dots]);
    fill(this.at, [`${this.unit} ${step.toLocaleString("en")}`]);
    fill(this.legend, this.lines.map((line, number) => entry(line, readings[number], step, this.unit)));
    this.legend.classList.toggle("columns", this.lines.length > 3 && !this.lines.some((line) => line.intervals || line.smooth));
    const text = [this.at, ...this.legend.children].map((each) => each.textContent).join(", ");
    Object.assign(this.plot, { ariaValueMin: first, ariaValueMax: last, ariaValueNow: step, ariaValueText: text });
  }
}

// A value of an earlier step says so.
function entry(line, reading, step, unit) {
  const [at, value] = reading?.point ?? [];
  const interval = line.intervals?.find(([each]) => each === at);
  const notes = [
    at != null && at !== step && `at ${unit} ${at.toLocaleString("en")}`,
    at != null && at === line.best && "best",
    interval && `95%: ${interval.slice(1).map((each) => exact(Number(each.toPrecision(3)))).join(" to ")}`,
    reading?.smooth && `smoothed ${exact(Number(reading.smooth[1].toPrecision(3)))}`,
  ];
  const shown = value == null ? element("b", {}, reading ? "–" : "…") : element("data", { value, title: value }, exact(value));
  const label = element("span", { className: "label", title: line.label ?? "" }, line.label);
  return element("li", {}, swatch(line.colour), label, " ", element("small", {}, notes.filter(Boolean).join(" · ")), " ", shown);
}
