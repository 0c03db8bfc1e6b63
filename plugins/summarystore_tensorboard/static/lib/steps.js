/**
 * Holds and parses steps. They are int64, which a JavaScript number would round, so they are passed
 * around as decimal strings and compared as BigInt.
 */

import { get } from "./api.js";
import { clamp } from "./format.js";

/** This is a sorted list of steps, stored as stretches of equal stride. */
export class Steps {
  /** @param {[first: string, stride: string, count: number][]} stretches */
  constructor(stretches) {
    this.length = 0;
    this.stretches = stretches.map(([first, stride, count]) => {
      const start = this.length;
      this.length += count;
      return { first: BigInt(first), stride: BigInt(stride), start };
    });
  }

  /**
   * @param {Params} params
   * @param {string} stamp
   */
  static async load(params, stamp) {
    const stretches = await get("steps", params, stamp);
    if (!parsed.has(stretches)) parsed.set(stretches, new Steps(stretches));
    return /** @type {Steps} */ (parsed.get(stretches));
  }

  /** @param {number} index It is clamped to the list. */
  at(index) {
    if (!this.length) return "0";
    const place = clamp(index, 0, this.length - 1);
    const stretch =
      this.stretches[lastWhere(this.stretches.length, (n) => this.stretches[n].start <= place)];
    return String(stretch.first + stretch.stride * BigInt(place - stretch.start));
  }

  /**
   * Returns the index of the last step up to `step`, or else 0. Without a valid step, it is the last.
   * @param {string | undefined} step
   */
  indexOf(step) {
    if (!isStep(step)) return Math.max(0, this.length - 1);
    return lastWhere(this.length, (n) => BigInt(this.at(n)) <= BigInt(step));
  }

  /** @param {string | undefined} step */
  nearest(step) {
    return this.at(this.indexOf(step));
  }

  /** @param {string | undefined} step */
  has(step) {
    return this.length > 0 && this.nearest(step) === step;
  }
}

/** @type {WeakMap<object, Steps>} */
const parsed = new WeakMap();

/**
 * @param {string | undefined} text
 * @returns {text is string}
 */
export function isStep(text) {
  return /^-?\d+$/.test(text ?? "");
}

/**
 * Returns the step that a person typed, such as "12,000", "12_000", "1.2e4" or "12k", or null.
 * @param {string} text
 */
export function typedStep(text) {
  const plain = text
    .replace(/[\s,_]/g, "")
    .replace(/k$/i, "e3")
    .replace(/m$/i, "e6");
  if (/^-?\d+$/.test(plain)) return String(BigInt(plain));
  const number = /^-?\d*\.?\d+(e\d\d?)?$/i.test(plain) ? Number(plain) : NaN;
  return Number.isSafeInteger(number) ? String(number) : null;
}

/**
 * Returns the column that holds `step`, or the one before it. Outside all columns, it returns -1.
 * @param {Columns} columns
 * @param {string} step
 */
export function columnOf({ first, last }, step) {
  const value = BigInt(step);
  if (!first.length || value < BigInt(first[0]) || value > BigInt(last[last.length - 1])) return -1;
  return lastWhere(first.length, (n) => BigInt(first[n]) <= value);
}

/**
 * Finds, by bisection, the last index at which a test holds.
 * @param {number} count
 * @param {(index: number) => boolean} holds It is true up to some index, and false after it.
 */
function lastWhere(count, holds) {
  let [low, high] = [0, count - 1];
  while (low < high) {
    const middle = Math.ceil((low + high) / 2);
    if (holds(middle)) low = middle;
    else high = middle - 1;
  }
  return low;
}
