// Scales with round ticks, and how a chart writes its numbers.

const SUFFIXES = [[1e12, "T"], [1e9, "B"], [1e6, "M"], [1e3, "k"]];

const tidy = (value) => Number(value.toPrecision(14));

// One step's value. A whole number keeps all its digits.
export function exact(value) {
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e15)) return Number(value.toPrecision(5)).toExponential();
  return value.toLocaleString("en", size < 1e4 ? { maximumSignificantDigits: 5 } : { maximumFractionDigits: 0 });
}

// 1, 2 or 5 times a power of ten, near `rough`.
function roundStep(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return power * [[1.5, 1], [3.2, 2], [7.2, 5], [Infinity, 10]].find(([edge]) => rough / power < edge)[1];
}

function multiples(step, low, high) {
  const [first, last] = [Math.ceil(low / step - 1e-9), Math.floor(high / step + 1e-9)];
  return Array.from({ length: Math.min(last - first + 1, 50) }, (_, n) => tidy((first + n) * step) + 0);
}

// Labels with the same decimals and suffix, and just enough digits to tell the ticks apart.
function labelled(ticks, step) {
  const largest = Math.max(...ticks.map(Math.abs));
  const [unit, suffix] = SUFFIXES.find(([size]) => largest >= 10 * size && step >= size / 10) ?? [1, ""];
  const digits = Math.min(Math.max(0, -Math.floor(Math.log10(step / unit) + 1e-9)), 20);
  const label = (tick) => {
    if (largest < 1e-3 || largest >= 1e15) return tick.toExponential();
    return (tick / unit).toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits }) + suffix;
  };
  return ticks.map((tick) => [tick, tick ? label(tick) : "0"]);
}

// A scale has `ticks`, as [value, label], and `share(value)`, which runs from 0 to 1 along the axis.
export function stepScale(first, last, count) {
  const step = Math.max(1, roundStep((last - first) / count));
  return { ticks: labelled(multiples(step, first, last), step), share: (value) => (value - first) / (last - first) };
}

export function linearScale(lowest, highest, count, { whole = false } = {}) {
  let [low, high] = [Math.max(lowest, -1e307), Math.min(highest, 1e307)];
  const size = Math.max(Math.abs(low), Math.abs(high));
  if (size < 1e-300) [low, high] = [0, 1];
  else if (high - low < size * 1e-9) [low, high] = [Math.min(0, 1.2 * low), Math.max(0, 1.2 * high)];
  const step = Math.max(whole ? 1 : 0, roundStep((high - low) / count));
  // The axis ends at a tick, unless the values have only just passed the one before.
  const outward = (value) => (value / step - Math.floor(value / step) < 0.3 ? value : Math.ceil(value / step - 1e-9) * step);
  [low, high] = [-outward(-low), outward(high)];
  return { ticks: labelled(multiples(step, low, high), step), share: (value) => (value - low) / (high - low) };
}

// Of values above 0.
export function logScale(lowest, highest, count) {
  const low = Math.floor(Math.log10(lowest) + 1e-9);
  const high = Math.max(Math.ceil(Math.log10(highest) - 1e-9), low + 1);
  const powers = multiples(Math.ceil((high - low) / count), low, high);
  const factors = high - low > 2 ? [1] : [1, 2, 5];
  const ticks = powers.flatMap((power) => (power < high ? factors : [1]).map((factor) => Number(`${factor}e${power}`)));
  const label = (tick) => (tick >= 1e-3 && tick < 1e5 ? exact(tick) : tick.toExponential());
  return { ticks: ticks.map((tick) => [tick, label(tick)]), share: (value) => (Math.log10(value) - low) / (high - low) };
}
