/** Numbers, flags and kinds as people read them. */

// The same numbers as in library.py.
export const NAN = 1;
export const INF = 2;
export const REPEATED = 4;
export const DAMAGED = 8;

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

/**
 * @param {number} value
 * @param {number} low
 * @param {number} high
 */
export function clamp(value, low, high) {
  return Math.max(low, Math.min(high, value));
}

/** @param {number} value */
export function short(value, digits = 3) {
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "Inf");
  const magnitude = Math.abs(value);
  if (magnitude >= 10 ** Math.max(5, digits) || (magnitude < 1e-3 && magnitude > 0)) {
    return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  }
  return String(magnitude >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
}

/** @param {string} exact A value as the server spells it. */
export function numberOf(exact) {
  return { Inf: Infinity, "-Inf": -Infinity, True: 1, False: 0 }[exact] ?? Number(exact);
}

/**
 * An exact value if it fits in `width` characters, and otherwise as many digits as do.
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
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number} count */
export function bytes(count) {
  const power = clamp(Math.floor(Math.log2(count) / 10), 0, 4);
  return `${short(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} least */
export function roundStride(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * ([1, 2, 5].find((factor) => power * factor >= least) ?? 10);
}

/** @param {string} text Without case, and with accents composed: macOS saves them apart. */
export function fold(text) {
  return text.toLowerCase().normalize();
}

/**
 * Tests names against a regular expression, as TensorBoard's own filters do, or as plain text.
 * @param {string} pattern
 * @returns {(name: string) => boolean}
 */
export function matcher(pattern) {
  const plain = (/** @type {string} */ name) => fold(name).includes(fold(pattern));
  try {
    const expression = new RegExp(pattern.normalize(), "i");
    return (name) => plain(name) || expression.test(name.normalize());
  } catch {
    return plain;
  }
}

/** @param {Cell} cell */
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
