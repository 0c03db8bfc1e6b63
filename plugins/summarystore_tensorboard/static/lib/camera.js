/** Pans and zooms over a rectangle of cells, by pointer and by keys, for a heatmap or a picture. */

import { iconButton } from "./controls.js";
import { h } from "./dom.js";
import { clamp } from "./format.js";
import { parseNumbers } from "./state.js";

const DRAG_FROM_PIXELS = 4;

/**
 * Each pair is across, then down.
 * @typedef {object} Framing
 * @property {number[]} origin Where the viewport starts in the element, in pixels.
 * @property {number[]} viewport Its size in pixels.
 * @property {number[]} world The size in cells.
 * @property {number[]} fit Pixels a cell when zoomed out.
 * @property {number[]} closest Pixels a cell when zoomed in.
 */

export class Camera {
  /**
   * @param {HTMLElement} element
   * @param {() => void} onMove It is called when a person moves the camera.
   * @param {(point: number[]) => void} [onClick] It gets the place in cells.
   */
  constructor(element, onMove, onClick) {
    this.element = element;
    this.onMove = onMove;
    /** @type {Framing} */
    this.framing = {
      origin: [0, 0],
      viewport: [1, 1],
      world: [1, 1],
      fit: [1, 1],
      closest: [1, 1],
    };
    this.zoom = 1;
    /** It is kept as fractions of the world, so that the view survives a change of window size. */
    this.centre = [0.5, 0.5];
    /** @type {{pixel: number[], point: number[]} | null} The last zoom kept this in place. */
    this.held = null;
    /** @type {(pixel: number[]) => number[] | null} It gives a point near a pixel to zoom at. */
    this.snap = () => null;
    element.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    element.addEventListener("dblclick", (event) => this.zoomBy(3, this.pixelOf(event)));
    element.addEventListener("pointerdown", (event) => this.drag(event, onClick));
  }

  /** A cell is this many pixels across and down. */
  get scale() {
    const { fit, closest } = this.framing;
    return both((n) => Math.min(fit[n] * this.zoom, Math.max(fit[n], closest[n])));
  }

  /** @param {Framing} framing */
  frame(framing) {
    this.framing = framing;
    this.constrain();
  }

  /** @param {number[]} point In cells. */
  toPixel(point) {
    const { origin, viewport, world } = this.framing;
    const scale = this.scale;
    return both(
      (n) =>
        Math.round(origin[n] + viewport[n] / 2 - this.centre[n] * world[n] * scale[n]) +
        point[n] * scale[n],
    );
  }

  /** @param {number[]} pixel */
  toCell(pixel) {
    const [start, scale] = [this.toPixel([0, 0]), this.scale];
    return both((n) => (pixel[n] - start[n]) / scale[n]);
  }

  /** @param {{clientX: number, clientY: number}} event */
  pixelOf({ clientX, clientY }) {
    const { left, top } = this.element.getBoundingClientRect();
    return [clientX - left, clientY - top];
  }

  /** Returns the viewport's top left and bottom right corners, in cells. */
  visible() {
    const { origin, viewport } = this.framing;
    return [this.toCell(origin), this.toCell(both((n) => origin[n] + viewport[n]))];
  }

  /**
   * @param {number[]} point In cells.
   * @param {number[]} [scale] The least pixels a cell.
   */
  lookAt(point, scale = [0, 0]) {
    const { world, fit } = this.framing;
    this.zoom = Math.max(this.zoom, ...both((n) => scale[n] / fit[n]));
    this.centre = both((n) => point[n] / world[n]);
    this.held = null;
    this.constrain(true);
  }

  /** Returns the zoom and the centre as the state holds them. */
  save() {
    return this.zoom > 1
      ? [this.zoom, ...this.centre].map((n) => Number(n.toPrecision(9))).join()
      : undefined;
  }

  /** @param {string | undefined} saved */
  restore(saved) {
    if (saved !== this.save()) this.held = null;
    [this.zoom, ...this.centre] = parseNumbers(saved, 3) ?? [1, 0.5, 0.5];
    this.constrain();
  }

  /**
   * @param {number} factor
   * @param {number[]} [pixel] It stays over the same place, and is by default the middle.
   */
  zoomBy(factor, pixel = both((n) => this.framing.origin[n] + this.framing.viewport[n] / 2)) {
    // Pixels are rounded, so asking anew at each turn of the wheel would let the place creep away.
    const last = this.held;
    const still = last && Math.hypot(...both((n) => pixel[n] - last.pixel[n])) < DRAG_FROM_PIXELS;
    const point = this.snap(pixel) ?? (still ? last.point : this.toCell(pixel));
    const { origin, viewport, world } = this.framing;
    this.zoom *= factor;
    this.constrain();
    const scale = this.scale;
    this.centre = both(
      (n) => (point[n] - (pixel[n] - origin[n] - viewport[n] / 2) / scale[n]) / world[n],
    );
    this.constrain(factor < 1);
    this.held = factor < 1 ? null : { pixel, point };
    this.onMove();
  }

  /** @param {number[]} pixels */
  pan(pixels) {
    const scale = this.scale;
    this.centre = both((n) => this.centre[n] - pixels[n] / scale[n] / this.framing.world[n]);
    this.held = null;
    this.constrain();
    this.onMove();
  }

  /**
   * @param {KeyboardEvent} event
   * @param {number[]} [pixel] What to zoom at.
   */
  onKey(event, pixel) {
    return onZoomKey(event, (factor) => this.zoomBy(factor, pixel));
  }

  buttons() {
    return zoomButtons((factor) => this.zoomBy(factor));
  }

  /**
   * @private
   * @param {boolean} [filled] It leaves no margin that the world could fill.
   */
  constrain(filled = false) {
    const { viewport, world, fit, closest } = this.framing;
    this.zoom = clamp(this.zoom, 1, Math.max(1, ...both((n) => closest[n] / fit[n])));
    const scale = this.scale;
    this.centre = both((n) => {
      const half =
        filled || this.zoom === 1 ? Math.min(0.5, viewport[n] / scale[n] / world[n] / 2) : 0;
      return clamp(this.centre[n], half, 1 - half);
    });
  }

  /**
   * @private
   * @param {WheelEvent} event
   */
  wheel(event) {
    event.preventDefault();
    // A pinch on a touchpad arrives as small steps with ctrlKey set.
    const speed = event.deltaMode ? 0.1 : event.ctrlKey ? 0.02 : 0.004;
    this.zoomBy(2 ** clamp(-event.deltaY * speed, -1, 1), this.pixelOf(event));
  }

  /**
   * @private
   * @param {PointerEvent} down
   * @param {(point: number[]) => void} [onClick]
   */
  drag(down, onClick) {
    if (down.button !== 0) return;
    const over = new AbortController();
    let last = down;
    this.element.setPointerCapture(down.pointerId);
    /** @param {PointerEvent} event */
    const move = (event) => {
      const moved = [event.clientX - last.clientX, event.clientY - last.clientY];
      if (last === down && Math.hypot(...moved) < DRAG_FROM_PIXELS) return;
      last = event;
      this.pan(moved);
    };
    const release = () => last === down && onClick?.(this.toCell(this.pixelOf(down)));
    this.element.addEventListener("pointermove", move, { signal: over.signal });
    this.element.addEventListener("pointerup", release, { signal: over.signal });
    this.element.addEventListener("lostpointercapture", () => over.abort(), { once: true });
  }
}

/** @param {(factor: number) => void} zoomBy A factor of 0 shows everything. */
export function zoomButtons(zoomBy) {
  return h(
    "span",
    { class: "group" },
    iconButton("minus", "Zoom out", () => zoomBy(0.5), "-"),
    iconButton("plus", "Zoom in", () => zoomBy(2), "+"),
    iconButton("fit", "Show everything", () => zoomBy(0), "0"),
  );
}

/**
 * Says whether the key was one that zooms.
 * @param {KeyboardEvent} event
 * @param {(factor: number) => void} zoomBy
 */
export function onZoomKey({ key }, zoomBy) {
  const factor = { "+": 2, "=": 2, "-": 0.5, 0: 0 }[key];
  if (factor !== undefined) zoomBy(factor);
  return factor !== undefined;
}

/**
 * Returns the move that an arrow key asks for, across and down.
 * @param {KeyboardEvent} event
 */
export function arrowOf({ key }) {
  return { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[key];
}

/** @param {(axis: number) => number} make */
function both(make) {
  return [make(0), make(1)];
}
