/** A region of a slice, fetched at one level of detail and ready to draw. */

import { get, getWindow } from "../lib/api.js";
import { markOf } from "../lib/colours.js";
import { make } from "../lib/dom.js";
import { fitted, short } from "../lib/format.js";

const MAX_STRINGS = 2 ** 14;
// More than this many are plain to see without help.
const MAX_RINGS = 300;
// Stripes, like the swatch for damage.
const HOLE = [
  [242, 166, 0, 255],
  [150, 150, 150, 255],
];

/**
 * @typedef {object} Source
 * @property {Params} params Name the array.
 * @property {import("./arrangement.js").Arrangement} arrangement
 * @property {boolean} complex Whether what is drawn is only a part of each value.
 * @property {Promise<boolean>} damaged Whether the slice has holes.
 */

/** @typedef {import("../lib/colours.js").Scale} Scale */
/** @typedef {(place: number[]) => number[]} ToPixel From a panel, row and column. */

/** @param {Pick<Source, "params" | "arrangement">} source */
export function sliceParams({ params, arrangement }) {
  return { ...params, index: arrangement.index().join(), axes: arrangement.axes.join() };
}

export class Patch {
  /**
   * @param {Source} source
   * @param {Region} region
   * @param {number[]} block
   * @param {boolean} withText
   */
  static async load(source, region, block, withText) {
    const count = region.reduce((product, [start, stop]) => product * (stop - start), 1);
    const [cells, strings, holes] = await Promise.all([
      getWindow(sliceParams(source), region, block),
      withText && count <= MAX_STRINGS
        ? get("values", { ...source.params, index: source.arrangement.index(region).join() })
        : null,
      source.damaged.then((damaged) =>
        damaged ? getWindow({ ...sliceParams(source), part: "lost" }, region, block) : null,
      ),
    ]);
    const strides = source.arrangement.strides(region);
    return Object.assign(new Patch(region, block, cells, strings, strides), {
      holes,
      complex: source.complex,
    });
  }

  /**
   * @param {Region} region
   * @param {number[]} block
   * @param {Float32Array | Float64Array} cells
   * @param {string[] | null} strings The exact values, in storage order.
   * @param {number[]} strides
   */
  constructor(region, block, cells, strings, strides) {
    this.region = region;
    this.block = block;
    this.cells = cells;
    this.strings = strings;
    this.strides = strides;
    /** @type {Float32Array | Float64Array | null} 1 for each cell with lost values. */
    this.holes = null;
    this.complex = false;
    const counts = region.map(([start, stop], n) =>
      Math.ceil((stop - start) / (block[n - 1] ?? 1)),
    );
    this.panels = counts[0];
    this.rows = counts[1];
    this.columns = counts[2];
    /** @type {{scale: Scale, canvases: HTMLCanvasElement[]} | undefined} */
    this.painted = undefined;
    /** @type {number[]} Where the first few NaN and Inf are in `cells`. */
    this.nonfinite = [];
    for (let n = 0; n < cells.length && this.nonfinite.length <= MAX_RINGS; n++) {
      if (!Number.isFinite(cells[n])) this.nonfinite.push(n);
    }
  }

  /**
   * @param {CanvasRenderingContext2D} context
   * @param {ToPixel} toPixel
   * @param {Scale} scale
   */
  drawColours(context, toPixel, scale) {
    if (this.painted?.scale !== scale) this.painted = { scale, canvases: this.paint(scale) };
    const [[firstPanel], rows, columns] = this.region;
    // The last block may be a partial one.
    const [width, height] = [
      (columns[1] - columns[0]) / this.block[1],
      (rows[1] - rows[0]) / this.block[0],
    ];
    for (const [n, canvas] of this.painted.canvases.entries()) {
      const [left, top] = toPixel([firstPanel + n, rows[0], columns[0]]);
      const [right, bottom] = toPixel([firstPanel + n, rows[1], columns[1]]);
      context.drawImage(canvas, 0, 0, width, height, left, top, right - left, bottom - top);
    }
  }

  /** The middle of each of the first cells with NaN or Inf. */
  nonfinitePlaces() {
    return this.nonfinite.map((n) => this.middleOf(n));
  }

  /** The places of the rings. */
  rings() {
    return this.nonfinite.length > MAX_RINGS ? [] : this.nonfinitePlaces();
  }

  /**
   * Rings each NaN and Inf, as a single pixel is easy to miss.
   * @param {CanvasRenderingContext2D} context
   * @param {ToPixel} toPixel
   */
  drawRings(context, toPixel) {
    if (this.nonfinite.length > MAX_RINGS) return;
    Object.assign(context, { strokeStyle: "#000", lineWidth: 1.5 });
    for (const n of this.nonfinite) {
      const [x, y] = toPixel(this.middleOf(n));
      context.fillStyle = markOf(this.cells[n]);
      context.beginPath();
      context.arc(x, y, 4, 0, 2 * Math.PI);
      context.fill();
      context.stroke();
    }
  }

  /**
   * @param {CanvasRenderingContext2D} context
   * @param {ToPixel} toPixel
   * @param {Scale} scale
   * @param {number} characters How many fit in a cell.
   */
  drawNumbers(context, toPixel, scale, characters) {
    const { strings, strides } = this;
    if (!strings) return;
    for (const [n, value] of this.cells.entries()) {
      const exact =
        strings[this.offsetsOf(n).reduce((sum, offset, role) => sum + offset * strides[role], 0)];
      const [x, y] = toPixel(this.middleOf(n));
      context.fillStyle = this.holes?.[n] ? "#000" : scale.ink(value);
      // A cell's number is what its colour shows.
      const text = this.complex && !this.holes?.[n] ? short(value, 7) : exact;
      context.fillText(fitted(text, value, characters), x, y + 0.5);
    }
  }

  /**
   * @private
   * @param {number} n An index of `cells`.
   */
  offsetsOf(n) {
    return [
      Math.floor(n / this.columns / this.rows),
      Math.floor(n / this.columns) % this.rows,
      n % this.columns,
    ];
  }

  /**
   * @private
   * @param {number} n
   */
  middleOf(n) {
    return this.offsetsOf(n).map((offset, role) => {
      const [start, stop] = this.region[role];
      return role
        ? Math.min(start + (offset + 0.5) * this.block[role - 1], stop - 0.5)
        : start + offset;
    });
  }

  /**
   * @private
   * @param {Scale} scale
   */
  paint(scale) {
    const size = this.rows * this.columns;
    const image = new ImageData(this.columns, this.rows);
    const stripe = Math.ceil(Math.max(this.rows, this.columns) / 100);
    return Array.from({ length: this.panels }, (_, n) => {
      const canvas = make("canvas", { width: this.columns, height: this.rows });
      scale.paint(this.cells.subarray(n * size, (n + 1) * size), image);
      for (let at = 0; this.holes && at < size; at++) {
        if (!this.holes[n * size + at] || !Number.isFinite(this.cells[n * size + at])) continue;
        const diagonal = Math.floor(at / this.columns) + (at % this.columns);
        image.data.set(HOLE[Math.floor(diagonal / stripe) % 2], 4 * at);
      }
      canvas.getContext("2d")?.putImageData(image, 0, 0);
      return canvas;
    });
  }
}
