/** Makes the axes of charts: where a value lies along one, and which ticks it has. */

import { clamp, roundStride, short } from "../lib/format.js";

/**
 * @typedef {object} Axis
 * @property {(value: number) => number} fraction It says how far along a value is, from 0 to 1.
 * @property {(room: number) => [value: number, text: string][]} ticks It gives about `room` at most.
 */

/**
 * @param {number} low
 * @param {number} high
 * @returns {Axis}
 */
export function linearAxis(low, high) {
  if (!(low <= high)) [low, high] = [0, 1];
  if (low === high) {
    const margin = Math.abs(low) / 4 || 1;
    [low, high] = [
      Math.max(low - margin, -Number.MAX_VALUE),
      Math.min(high + margin, Number.MAX_VALUE),
    ];
  }
  // The ends are halved, so that the span of two huge float64 values stays finite.
  const halfSpan = high / 2 - low / 2 || Number.MIN_VALUE;
  return {
    fraction: (value) => (value / 2 - low / 2) / halfSpan,
    ticks(room) {
      const stride = roundStride(halfSpan / (room / 2));
      // A label has as many digits as it takes to tell it from its neighbours.
      const digits = clamp(Math.ceil(Math.log10(Math.max(-low, high) / stride)) + 1, 2, 16) || 2;
      return multiples(low, high, stride).map((value) => [value, short(value, digits)]);
    },
  };
}

/**
 * @param {number} low Above zero.
 * @param {number} high
 * @returns {Axis}
 */
export function logAxis(low, high) {
  if (!(low < high)) [low, high] = low === high ? [low / 2, high * 2] : [1, 10];
  const [start, end] = [Math.log10(low), Math.log10(high)];
  return {
    fraction: (value) => (Math.log10(value) - start) / (end - start),
    ticks(room) {
      if (end - start < 1) return linearAxis(low, high).ticks(room);
      const factors = end - start < room / 3 ? [1, 2, 5] : [1];
      return multiples(Math.floor(start), end, roundStride(Math.max(1, (end - start) / room)))
        .flatMap((power) => factors.map((factor) => Number(`${factor}e${power}`)))
        .filter((value) => value >= low && value <= high)
        .map((value) => [value, short(value)]);
    },
  };
}

/**
 * Returns an axis of distances from the first step, since a JavaScript number would round the steps.
 * @param {string[]} steps The first and last are among them.
 * @returns {Axis & {span: number, valueOf: (step: string) => number}}
 */
export function stepAxis(steps) {
  const sorted = steps.map(BigInt).sort((a, b) => Number(a - b));
  const first = sorted[0] ?? 0n;
  const span = Number((sorted.at(-1) ?? 0n) - first);
  return {
    span,
    valueOf: (step) => Number(BigInt(step) - first),
    fraction: (value) => (span ? value / span : 0.5),
    ticks(room) {
      const stride = BigInt(roundStride(Math.max(1, span / room)));
      const start = first + ((stride - (first % stride)) % stride);
      return Array.from({ length: Math.ceil(room) + 1 }, (_, n) => start + BigInt(n) * stride)
        .filter((step) => step - first <= span)
        .map((step) => [Number(step - first), String(step)]);
    },
  };
}

/**
 * @param {number} end In seconds from the start.
 * @returns {Axis}
 */
export function timeAxis(end) {
  const [unit, name] = unitOfTime(end);
  const axis = linearAxis(0, end / unit || 1);
  return {
    fraction: (seconds) => axis.fraction(seconds / unit),
    ticks: (room) => axis.ticks(room).map(([value, text]) => [value * unit, `${text} ${name}`]),
  };
}

/**
 * @param {number} seconds
 * @returns {[seconds: number, name: string]}
 */
export function unitOfTime(seconds) {
  if (seconds >= 3 * 86400) return [86400, "d"];
  if (seconds >= 3 * 3600) return [3600, "h"];
  return seconds >= 180 ? [60, "min"] : [1, "s"];
}

/**
 * Returns the least and greatest of any number of values.
 * @param {number[]} values
 * @returns {[number, number]}
 */
export function extent(values) {
  return [
    values.reduce((a, b) => Math.min(a, b), Infinity),
    values.reduce((a, b) => Math.max(a, b), -Infinity),
  ];
}

/**
 * @param {number} low
 * @param {number} high
 * @param {number} stride
 */
function multiples(low, high, stride) {
  const all = Array.from({ length: 40 }, (_, n) => (Math.ceil(low / stride) + n) * stride);
  return [...new Set(all)].filter((value) => value <= high);
}
