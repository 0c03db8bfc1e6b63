/** Spells numbers, flags and names as people read them, and matches names as people type them. */

// These flags mark a write. library.py has the same numbers.
export const NAN = 1;
export const INF = 2;
export const REPEATED = 4;
export const DAMAGED = 8;

/** Compares names so that "layer2" comes before "layer10". */
export const compareNames = new Intl.Collator("en", { numeric: true }).compare;

/** @param {string} kind */
export function hasPictures(kind) {
  return kind === "image" || kind === "video";
}

/** @param {number} flags */
export function describeFlags(flags) {
  /** @type {[number, string][]} */
  const names = [
    [NAN, "NaN"],
    [INF, "Inf"],
    [REPEATED, "written more than once"],
    [DAMAGED, "damaged"],
  ];
  return names.filter(([flag]) => flags & flag).map(([, name]) => name);
}

/** @param {number} flags A write that has both counts as NaN, and one with neither gives "". */
export function nonfiniteOf(flags) {
  return flags & NAN ? "NaN" : flags & INF ? "Inf" : "";
}

/**
 * @param {number} value
 * @param {number} low
 * @param {number} high
 */
export function clamp(value, low, high) {
  return Math.max(low, Math.min(high, value));
}

/**
 * Rounds a number to a few significant digits.
 * @param {number} value
 */
export function short(value, digits = 3) {
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "Inf");
  const magnitude = Math.abs(value);
  if (magnitude >= 10 ** Math.max(5, digits) || (magnitude < 1e-3 && magnitude > 0)) {
    return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  }
  return String(magnitude >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
}

/**
 * Parses a value as the server spells it.
 * @param {string} exact
 */
export function numberOf(exact) {
  return { Inf: Infinity, "-Inf": -Infinity, True: 1, False: 0 }[exact] ?? Number(exact);
}

/**
 * Returns an exact value if it fits in `width` characters, and otherwise as many digits as do.
 * @param {string} exact
 * @param {number} value
 * @param {number} width
 */
export function fitted(exact, value, width) {
  if (exact.length <= width) return exact;
  for (let digits = Math.min(width, 7); digits >= 1; digits--) {
    const text = short(value, digits);
    if (text.length <= width) return text;
  }
  return "…";
}

/** @param {(number | string)[]} numbers A shape or coordinates. */
export function bracketed(numbers) {
  return `[${numbers.join(", ")}]`;
}

/**
 * Spells a count with commas between its thousands.
 * @param {number} count
 */
export function grouped(count) {
  return count.toLocaleString("en");
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number} count */
export function bytes(count) {
  const power = clamp(Math.floor(Math.log2(count) / 10), 0, 4);
  return `${short(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/**
 * Rounds up to 1, 2 or 5 times a power of ten.
 * @param {number} least
 */
export function roundStride(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * ([1, 2, 5].find((factor) => power * factor >= least) ?? 10);
}

/**
 * Drops the case of a text, and composes its accents, which macOS saves apart from their letters.
 * @param {string} text
 */
function fold(text) {
  return text.toLowerCase().normalize();
}

/**
 * Tests names against a regular expression, as TensorBoard's own filters do, or as plain text.
 * @param {string} [pattern] Without one, every name passes.
 * @returns {(name: string) => boolean}
 */
export function matcher(pattern) {
  if (!pattern) return () => true;
  const plain = (/** @type {string} */ name) => fold(name).includes(fold(pattern));
  try {
    const expression = new RegExp(pattern.normalize(), "i");
    return (name) => plain(name) || expression.test(name.normalize());
  } catch {
    return plain;
  }
}

/** @param {Cell} cell */
export function magnitudeOf({ min, max }) {
  return min === undefined || max === undefined ? undefined : Math.max(-min, max);
}

/**
 * Returns the lines of a tooltip about a cell of statistics.
 * @param {Cell} cell
 */
export function describeCell({ min, max, mean, flags }) {
  const lines = [describeFlags(flags).join(", ")];
  if (min === undefined || max === undefined) return lines;
  if (min === max) return [short(min, 6), ...lines];
  return [
    `${short(min, 4)} to ${short(max, 4)}`,
    mean === undefined ? "" : `mean ${short(mean, 4)}`,
    ...lines,
  ];
}

/**
 * @param {string} tag
 * @param {string | null} layer
 */
export function atLayer(tag, layer) {
  return layer === null ? tag : `${tag} at layer ${layer}`;
}
