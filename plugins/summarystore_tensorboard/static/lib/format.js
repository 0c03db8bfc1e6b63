/** Numbers, flags and kinds as people read them. */

// The same numbers as in history.py.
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
  if (magnitude >= 1e5 || (magnitude < 1e-3 && magnitude > 0)) {
    return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  }
  return String(magnitude >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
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

/**
 * Tests names against a regular expression, as TensorBoard's own filters do, or as plain text.
 * @param {string} pattern
 * @returns {(name: string) => boolean}
 */
export function matcher(pattern) {
  const plain = (/** @type {string} */ name) => name.toLowerCase().includes(pattern.toLowerCase());
  try {
    const expression = new RegExp(pattern, "i");
    return (name) => plain(name) || expression.test(name);
  } catch {
    return plain;
  }
}
