/**
 * Paints a heatmap on its canvas: the colours and numbers, the marked cell, and the labels.
 *
 * A `Patch` is a region of the slice, fetched at one level of detail. heatmap.js decides which
 * patches are needed, and calls `paint` with them.
 */

import { get, getWindow } from "../lib/api.js";
import { markOf, themed } from "../lib/colours.js";
import { make } from "../lib/dom.js";
import { fitted, roundStride, short } from "../lib/format.js";

const CHARACTER_PIXELS = 6.7;
const LABEL_PIXELS = 12;
const NUMBERS_FROM_PIXELS = [40, 16];
const RINGS_BELOW_PIXELS = 8;
const MAX_STRINGS = 2 ** 14;
// More NaN and Inf than this are plain to see without a ring around each.
const MAX_RINGS = 300;
// A hole is striped in these two colours, as the legend's swatch is.
const HOLE = [
  [242, 166, 0, 255],
  [150, 150, 150, 255],
];

/** @typedef {import("../lib/camera.js").Camera} Camera */
/** @typedef {import("./heatmap.js").Shown} Shown */
/** @typedef {import("../lib/colours.js").Scale} Scale */
/** @typedef {(place: number[]) => number[]} ToPixel It takes a panel, a row and a column. */

/**
 * Returns the parameters that name a source's slice.
 * @param {Pick<Source, "params" | "arrangement">} source
 */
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
      isComplex: source.isComplex,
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
    /** @type {Float32Array | Float64Array | null} It is 1 for each cell with damaged values. */
    this.holes = null;
    this.isComplex = false;
    const counts = region.map(([start, stop], n) =>
      Math.ceil((stop - start) / (block[n - 1] ?? 1)),
    );
    this.panels = counts[0];
    this.rows = counts[1];
    this.columns = counts[2];
    /** @type {{scale: Scale, canvases: HTMLCanvasElement[]} | undefined} */
    this.painted = undefined;
    /** @type {number[]} These are the indices of the first few NaN and Inf in `cells`. */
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

  /** Returns the middle of each cell that gets a ring. */
  rings() {
    return this.nonfinite.length > MAX_RINGS ? [] : this.nonfinite.map((n) => this.middleOf(n));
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
      const text = this.isComplex && !this.holes?.[n] ? short(value, 7) : exact;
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

/** @param {Camera} camera */
export function showsNumbers(camera) {
  return camera.scale.every((pixels, n) => pixels >= NUMBERS_FROM_PIXELS[n]);
}

/** @param {Camera} camera */
export function showsRings(camera) {
  return Math.min(...camera.scale) < RINGS_BELOW_PIXELS;
}

/**
 * @param {CanvasRenderingContext2D} context
 * @param {Shown} shown
 * @param {Camera} camera
 * @param {number[] | null} marked A panel, row and column.
 */
export function paint(context, shown, camera, marked) {
  const { layout, scale, whole, detail } = shown;
  const { origin, viewport } = layout.framing;
  const [start, pixels] = [camera.toPixel([0, 0]), camera.scale];
  /** @type {ToPixel} */
  const toPixel = (place) => layout.pointOf(place).map((at, n) => start[n] + at * pixels[n]);
  /**
   * @param {number[]} place
   * @param {number[]} cells Across and down.
   * @param {number} margin
   */
  const outline = (place, cells, margin) => {
    const [left, top] = toPixel(place);
    context.strokeRect(
      left - margin,
      top - margin,
      cells[0] * pixels[0] + 2 * margin,
      cells[1] * pixels[1] + 2 * margin,
    );
  };
  Object.assign(context, {
    font: `11px ${themed("mono")}`,
    fillStyle: themed("quiet"),
    imageSmoothingEnabled: false,
  });
  if (!layout.labelled) drawRulers(context, shown, camera, toPixel);
  context.save();
  context.beginPath();
  context.rect(origin[0] - 1, origin[1] - 1, viewport[0] + 2, viewport[1] + 2);
  context.clip();
  for (const patch of [whole, ...detail]) patch.drawColours(context, toPixel, scale);
  Object.assign(context, {
    strokeStyle: themed("line"),
    lineWidth: 1,
    textAlign: "center",
    textBaseline: "middle",
  });
  for (let panel = 0; panel < layout.panels; panel++) outline([panel, 0, 0], layout.panel, 0.5);
  if (showsRings(camera))
    for (const patch of detail.length ? detail : [whole]) patch.drawRings(context, toPixel);
  if (showsNumbers(camera))
    for (const patch of detail)
      patch.drawNumbers(context, toPixel, scale, Math.floor((pixels[0] - 8) / CHARACTER_PIXELS));
  if (layout.labelled) drawLabels(context, shown, camera, toPixel);
  if (marked) {
    // White around black shows on any colour.
    const margin = Math.max(0, 6 - Math.min(...pixels) / 2);
    Object.assign(context, { strokeStyle: "#fff", lineWidth: 4 });
    outline(marked, [1, 1], margin);
    Object.assign(context, { strokeStyle: "#000", lineWidth: 2 });
    outline(marked, [1, 1], margin);
  }
  context.restore();
}

/**
 * @param {CanvasRenderingContext2D} context
 * @param {Shown} shown
 * @param {Camera} camera
 * @param {ToPixel} toPixel
 */
function drawRulers(context, { source, layout }, camera, toPixel) {
  const corner = toPixel([0, 0, 0]).map((at, n) => Math.max(at, layout.framing.origin[n]));
  const [low, high] = camera.visible();
  for (const n of [0, 1]) {
    if (source.arrangement.axes[2 - n] < 0) continue;
    const room = n
      ? source.arrangement.namesRows
        ? LABEL_PIXELS
        : 24
      : 16 + CHARACTER_PIXELS * String(layout.panel[0]).length;
    const stride = roundStride(Math.max(1, room / camera.scale[n]));
    Object.assign(
      context,
      n
        ? { textAlign: "right", textBaseline: "middle" }
        : { textAlign: "center", textBaseline: "bottom" },
    );
    for (
      let at = Math.max(0, Math.ceil((low[n] - 0.5) / stride) * stride);
      at + 0.5 < Math.min(high[n], layout.panel[n]);
      at += stride
    ) {
      const [x, y] = toPixel([0, at + 0.5, at + 0.5]);
      context.fillText(
        n ? source.arrangement.labelOf(1, at) : String(at),
        n ? corner[0] - 7 : x,
        n ? y : corner[1] - 5,
      );
    }
  }
}

/**
 * Draws each panel's label above it, or on its corner where that is out of sight or too tight.
 * @param {CanvasRenderingContext2D} context
 * @param {Shown} shown
 * @param {Camera} camera
 * @param {ToPixel} toPixel
 */
function drawLabels(context, { source: { arrangement }, layout }, camera, toPixel) {
  const { origin, viewport } = layout.framing;
  const [width, height] = layout.panel.map((cells, n) => cells * camera.scale[n]);
  const room = layout.pitch[0] * camera.scale[0];
  const [ink, page] = [themed("quiet"), themed("page")];
  Object.assign(context, { textAlign: "left", textBaseline: "bottom" });
  for (let panel = 0; panel < layout.panels; panel++) {
    const [left, top] = toPixel([panel, 0, 0]);
    if (left + width < origin[0] || top + height < origin[1]) continue;
    if (left > origin[0] + viewport[0] || top > origin[1] + viewport[1]) continue;
    const number = arrangement.firstPanel + panel;
    const label = arrangement.labelOf(0, number);
    const text = (label.length + 2) * CHARACTER_PIXELS < room ? label : String(number);
    const [x, y] = [Math.max(left, origin[0]), Math.max(top - 1, origin[1] + LABEL_PIXELS)];
    context.fillStyle = page;
    if (y > top)
      context.fillRect(x, y - LABEL_PIXELS, text.length * CHARACTER_PIXELS + 2, LABEL_PIXELS);
    context.fillStyle = ink;
    context.fillText(text, x, y);
  }
}
