/**
 * Works out which axes of an array are panels, rows and columns, and where the others stand.
 *
 * These three are an axis's possible roles, numbered 0 to 2. A place is a panel, a row and a column
 * on screen, and coordinates are the array's own index of the same cell.
 */

import { bracketed, clamp } from "../lib/format.js";
import { parseNumbers } from "../lib/state.js";

export const PANELS_A_PAGE = 256;
const MAX_LABEL_CHARACTERS = 24;

export class Arrangement {
  /**
   * @param {Summary} summary
   * @param {State} state
   */
  constructor(summary, state) {
    const { shape } = summary;
    this.shape = shape;
    this.axisNames = axisNames(summary);
    /** If the array is a batch of named items, these label its first axis. */
    this.itemNames = summary.names;
    const axes = parseNumbers(state.axes, 3);
    /** These are the axes of the panels, rows and columns, with -1 for none. */
    this.axes = axes && suits(axes, shape.length) ? axes : defaultAxes(summary);
    /** This is a position on every axis. On that of the panels, it picks the page. */
    this.at = shape.map((size, axis) =>
      clamp(Math.floor(parseNumbers(state.at, shape.length)?.[axis] ?? 0), 0, size - 1),
    );
    this.firstPanel =
      this.axes[0] < 0 ? 0 : this.at[this.axes[0]] - (this.at[this.axes[0]] % PANELS_A_PAGE);
    /** There are this many panels, rows and columns. */
    this.size = this.axes.map((axis) => (axis < 0 ? 1 : shape[axis]));
    this.size[0] = Math.min(PANELS_A_PAGE, this.size[0] - this.firstPanel);
  }

  /** @returns {Region} */
  get whole() {
    return [
      [0, this.size[0]],
      [0, this.size[1]],
      [0, this.size[2]],
    ];
  }

  /** Whether the slice is the whole array. */
  get isWhole() {
    return this.index().every((part) => part === ":");
  }

  /** This is what `transpose` takes to put the slice in the order on screen, or null if it is so. */
  get transposition() {
    const shown = this.axes.filter((axis) => axis >= 0);
    const stored = shown.toSorted((a, b) => a - b);
    return shown.join() === stored.join() ? null : shown.map((axis) => stored.indexOf(axis));
  }

  /** Whether the rows are items that have names. */
  get namesRows() {
    return this.axes[1] === 0 && this.itemNames !== null;
  }

  /** The longest label of a row has this many characters. */
  get rowLabelLength() {
    const names = (this.namesRows && this.itemNames) || [];
    const longest = Math.max(
      String(this.size[1]).length,
      ...names.map((name) => name?.length ?? 0),
    );
    return Math.min(longest, MAX_LABEL_CHARACTERS);
  }

  /**
   * Returns the label of a panel or a row: its item's name, or else its number.
   * @param {number} role
   * @param {number} number
   */
  labelOf(role, number) {
    const axis = this.axes[role];
    const name = axis === 0 ? this.itemNames?.[number] : undefined;
    if (!name) return `${role === 0 ? (this.axisNames[axis] ?? "") : ""} ${number}`.trim();
    // The end of a long name says the most.
    return name.length > MAX_LABEL_CHARACTERS ? `…${name.slice(1 - MAX_LABEL_CHARACTERS)}` : name;
  }

  /**
   * Spells a cell's coordinates and value, and the name of its item.
   * @param {number[]} coordinates
   * @param {string} value
   */
  describeCell(coordinates, value) {
    const name = this.itemNames?.[coordinates[0]];
    return `${bracketed(coordinates)} = ${value}${name ? ` (${name})` : ""}`;
  }

  /**
   * Returns the array's index of a region, written as in Python.
   * @param {Region} [region]
   */
  index(region = this.whole) {
    return this.shape.map((size, axis) => {
      const role = this.axes.indexOf(axis);
      if (role < 0) return String(this.at[axis]);
      const [start, stop] = region[role].map((edge) => edge + (role ? 0 : this.firstPanel));
      return start === 0 && stop === size ? ":" : `${start}:${stop}`;
    });
  }

  /**
   * Returns how far apart a region's panels, rows and columns are among its values in storage order.
   * @param {Region} region
   */
  strides(region) {
    return this.axes.map((axis) =>
      region.reduce(
        (stride, [start, stop], role) =>
          this.axes[role] > axis ? stride * (stop - start) : stride,
        1,
      ),
    );
  }

  /** @param {number[]} place A panel, row and column. */
  coordinatesOf(place) {
    return this.at.map((at, axis) => {
      const role = this.axes.indexOf(axis);
      return role < 0 ? at : place[role] + (role ? 0 : this.firstPanel);
    });
  }

  /**
   * Returns the panel, row and column of some coordinates, whatever they say of the other axes.
   * @param {number[] | null} coordinates
   */
  placeOf(coordinates) {
    const place =
      coordinates &&
      this.axes.map((axis, role) =>
        axis < 0 ? 0 : coordinates[axis] - (role ? 0 : this.firstPanel),
      );
    return place?.every((at, role) => Number.isInteger(at) && at >= 0 && at < this.size[role])
      ? place
      : null;
  }

  /**
   * Returns the axes after one takes a role. If it had another, the two roles swap.
   * @param {number} role
   * @param {number} axis
   */
  with(role, axis) {
    return this.axes.map((other, n) =>
      n === role ? axis : other === axis && axis >= 0 ? this.axes[role] : other,
    );
  }
}

/**
 * @param {Summary} summary
 * @returns {(string | undefined)[]}
 */
export function axisNames({ attrs: { axes }, shape }) {
  const names = Array.isArray(axes) ? axes.map(String) : [];
  // Axes that vmap added come first, and have no names.
  return shape.map((_, axis) => names[axis - shape.length + names.length] || undefined);
}

/**
 * @param {number[]} axes
 * @param {number} rank
 */
function suits(axes, rank) {
  const used = axes.filter((axis) => axis !== -1);
  return (
    used.every((axis) => Number.isInteger(axis) && axis >= 0 && axis < rank) &&
    new Set(used).size === used.length
  );
}

const NAMES = {
  rows: /^(h|y|q|i|(height|rows?|quer(y|ies)|q_.*|lat(itude)?|freq(uency)?))$/i,
  columns: /^(w|x|k|j|(width|col(umn)?s?|keys?|kv?_.*|lon(gitude)?))$/i,
  panels: /^(c|ch|(channel|head|filter|expert|layer)s?|n(um)?_heads)$/i,
  batch: /^(b|n|batch(es)?|batch_size|examples?|samples?|devices?)$/i,
};

/**
 * Chooses the roles by the axes' names, and otherwise by their sizes. Panels are shown if they are quick.
 * @param {Summary} summary
 */
function defaultAxes(summary) {
  const { shape } = summary;
  const names = axisNames(summary);
  const long = [...shape.keys()].filter((axis) => shape[axis] !== 1);
  const axes = long.length ? long : [...shape.keys()];
  const named = (/** @type {RegExp} */ pattern) =>
    axes.filter((axis) => pattern.test(names[axis] ?? ""));
  const [down, across] = [named(NAMES.rows).at(-1), named(NAMES.columns).at(-1)];
  const aside = [...named(NAMES.batch), ...named(NAMES.panels)].slice(
    0,
    Math.max(0, axes.length - 2),
  );
  const plane = axes.filter((axis) => !aside.includes(axis));
  const [rows, columns] =
    down !== undefined && across !== undefined ? [down, across] : planeOf(summary, plane);
  const rest = axes.filter((axis) => axis !== rows && axis !== columns);
  const panels = rest.findLast((axis) => named(NAMES.panels).includes(axis)) ?? rest.at(-1) ?? -1;
  const quick =
    panels >= 0 && shape[panels] <= 64 && shape[panels] * shape[rows] * shape[columns] <= 2 ** 20;
  return [quick ? panels : -1, rows, columns];
}

/**
 * Returns the last two of `axes`, unless they look like pictures with channels last.
 * @param {Summary} summary
 * @param {number[]} axes
 */
function planeOf({ shape, kind, batch, onlyItem }, axes) {
  const [height, width, channels] = axes.slice(-3).map((axis) => shape[axis]);
  const pictures =
    (kind === "image" || kind === "video") &&
    shape.length - Number(batch && onlyItem === null) - Number(kind === "video") === 3;
  const channelsLast =
    axes.length >= 3 &&
    (pictures ? shape.at(-1) !== 1 : (height === width && axes.length > 3) || channels <= 4);
  const [columns = -1, rows = -1] = (channelsLast ? axes.slice(0, -1) : axes).slice(-2).reverse();
  return [rows, columns];
}
