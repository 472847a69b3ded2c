// Axes: where a value lies, from 0 to 1, and the round values to label.

const STEPS = 4; // about this many on a linear axis

/** Widens the range to round ends, but not past `most`. */
export function linear(low, high, most = Infinity) {
  if (high - low < 1e-9) {
    const room = Math.abs(low) * 0.01 || 1;
    [low, high] = [Math.max(low - room, 0), high + room];
  }
  high = Math.min(high, most);
  const step = roundStep((high - low) / STEPS);
  const [first, last] = [Math.floor(low / step + 1e-9), Math.ceil(high / step - 1e-9)];
  const at = (value) => (value / step - first) / (last - first);
  return { at, ticks: range(first, last).map((index) => index * step) };
}

export function logarithmic(low, high) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const every = Math.ceil((last - first) / 6);
  const powers = range(first, last).filter((power) => power % every === 0);
  const at = (value) => (Math.log10(value) - first) / (last - first);
  return { at, ticks: powers.map((power) => 10 ** power) };
}

/** Epochs, from 1 to exactly `last`. */
export function whole(last, count) {
  const step = Math.max(roundStep(last / count), 1);
  const multiples = range(1, Math.floor(last / step)).map((index) => index * step);
  const at = (value) => (last > 1 ? (value - 1) / (last - 1) : 0.5);
  return { at, ticks: step > 2 ? [1, ...multiples] : multiples };
}

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least * (1 - 1e-9));
}

const range = (first, last) => Array.from({ length: last - first + 1 }, (_, at) => first + at);
