/** Turns values into colours. Every scale suits colour-blind eyes, and avoids those of NaN and Inf. */

import { INF, NAN, clamp } from "./format.js";

const LEVELS = 255;
const DIVERGING_LIGHT = [
  "#0b3d73",
  "#2f79b5",
  "#92c0de",
  "#f7f7f7",
  "#f4b083",
  "#cf5a2a",
  "#7f2704",
];
const DIVERGING_DARK = [
  "#b5dcff",
  "#4f9fe0",
  "#27567f",
  "#1c1c1e",
  "#80401c",
  "#e07b32",
  "#ffd3a6",
];
// This is viridis without its ends, which would look like Inf and like the dark theme's page.
const SEQUENTIAL = ["#54429a", "#3d5e9c", "#2a7a8e", "#1f978b", "#2eb37c", "#65cb5e", "#aadc32"];

// Each of these shows on both themes.
const LINES = [
  "#ee7733",
  "#3a9bdc",
  "#009988",
  "#cc3311",
  "#aa4499",
  "#999933",
  "#8877dd",
  "#888888",
];

/**
 * Returns the colour of one line among others. No two lines get the same.
 * @param {number} number
 */
export function lineColour(number) {
  // Turning by the golden angle puts each hue far from the last few.
  return (
    LINES[number] ?? `oklch(${[0.56, 0.76, 0.66][number % 3]} 0.14 ${(number * 137.508) % 360})`
  );
}

const MARKS = { nan: "#ff1fce", positive: "#ffe600", negative: "#00e5c0" };

/** @param {number} value A NaN or an infinity. */
export function markOf(value) {
  return value > 0 ? MARKS.positive : value < 0 ? MARKS.negative : MARKS.nan;
}

/** @param {number} flags They give a colour only if they say NaN or Inf. */
export function markOfFlags(flags) {
  return flags & NAN ? MARKS.nan : flags & INF ? MARKS.positive : undefined;
}

function isDark() {
  return document.documentElement.classList.contains("dark");
}

/** @param {string} name A custom property of the style sheet, without its dashes. */
export function themed(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
}

export class Scale {
  /**
   * @param {number} low
   * @param {number} high
   * @param {boolean} diverging It centres the colours on zero; `low` or `high` may then be 0.
   */
  constructor(low, high, diverging) {
    this.low = low;
    this.high = high;
    this.diverges = diverging;
    const reach = Math.max(-low, high);
    // The ends are halved, so that the span of two huge float64 values stays finite.
    this.halfStart = (diverging ? -reach : low) / 2;
    this.halfSpan = (diverging ? reach : high / 2 - low / 2) || 1;
    this.table = tableOf(diverging ? (isDark() ? DIVERGING_DARK : DIVERGING_LIGHT) : SEQUENTIAL);
  }

  /** @param {number} value A finite one. */
  level(value) {
    return Math.round(clamp((value / 2 - this.halfStart) / this.halfSpan, 0, 1) * (LEVELS - 1));
  }

  /** @param {number} value */
  css(value) {
    if (!Number.isFinite(value)) return markOf(value);
    const at = 4 * this.level(value);
    return `rgb(${this.table.subarray(at, at + 3).join()})`;
  }

  /**
   * Returns the colour in which text reads best on a value's colour.
   * @param {number} value
   */
  ink(value) {
    if (!Number.isFinite(value)) return "#000";
    const [red, green, blue] = this.table.subarray(4 * this.level(value));
    return 0.299 * red + 0.587 * green + 0.114 * blue > 135 ? "#000" : "#fff";
  }

  /**
   * @param {Float32Array | Float64Array} values
   * @param {ImageData} image It gets a pixel for each value.
   */
  paint(values, image) {
    const pixels = new Uint32Array(image.data.buffer);
    const colours = new Uint32Array(this.table.buffer);
    const [nan, positive, negative] = new Uint32Array(
      Uint8Array.from(Object.values(MARKS).flatMap(rgba)).buffer,
    );
    for (let n = 0; n < values.length; n++) {
      const value = values[n];
      if (Number.isFinite(value)) pixels[n] = colours[this.level(value)];
      else pixels[n] = value > 0 ? positive : value < 0 ? negative : nan;
    }
  }

  gradient() {
    const stops = Array.from(
      { length: 13 },
      (_, n) => this.low * (1 - n / 12) + this.high * (n / 12),
    );
    return `linear-gradient(to right, ${stops.map((value) => this.css(value)).join()})`;
  }
}

/** @param {string[]} stops */
function tableOf(stops) {
  const colours = stops.map(rgba);
  return Uint8ClampedArray.from({ length: 4 * LEVELS }, (_, n) => {
    const place = ((n >> 2) / (LEVELS - 1)) * (stops.length - 1);
    const [before, after] = [Math.floor(place), Math.ceil(place)].map(
      (stop) => colours[stop][n % 4],
    );
    return before + (after - before) * (place % 1);
  });
}

/** @param {string} hex */
function rgba(hex) {
  return [...[1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16)), 255];
}
