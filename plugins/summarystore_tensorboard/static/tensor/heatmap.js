/**
 * Shows a slice as a picture that can be zoomed, with colours from afar and numbers from close by.
 *
 * It follows the pointer and the keys, and fetches only the detail that the camera can see.
 * layout.js places the panels, and painting.js draws them.
 */

import { explain, get, serially } from "../lib/api.js";
import { Camera, arrowOf } from "../lib/camera.js";
import { make, onResize, prepareCanvas } from "../lib/dom.js";
import { clamp } from "../lib/format.js";
import { hideTooltip, showTooltip } from "../lib/popups.js";
import { change, current, parseNumbers, remember } from "../lib/state.js";
import { Layout, blockFor } from "./layout.js";
import { Patch, paint, showsNumbers, showsRings } from "./painting.js";

const AT_CELL_PIXELS = [58, 28];
const SNAP_PIXELS = 10;

/**
 * @typedef {object} Shown
 * @property {Source} source
 * @property {Layout} layout
 * @property {import("../lib/colours.js").Scale} scale
 * @property {Patch} whole It stands in while the detail for a new position is on its way.
 * @property {Patch[]} detail
 */

export class Heatmap {
  /** @param {(message: string) => void} onTrouble */
  constructor(onTrouble) {
    /** @type {Shown | undefined} */
    this.shown = undefined;
    /** @type {PointerEvent | null} */
    this.pointer = null;
    this.canvas = make("canvas", { class: "layer" });
    const label = "Heatmap. Plus and minus zoom; Shift and an arrow key moves the marked cell.";
    this.element = make(
      "div",
      { class: "viewport heatmap", tabindex: 0, role: "img", "aria-label": label },
      this.canvas,
    );
    const refine = serially(() => this.fetchDetail().catch((error) => onTrouble(explain(error))));
    this.refine = async () => {
      this.element.ariaBusy = "true";
      await refine();
      this.element.ariaBusy = "false";
    };
    this.probe = serially(() => this.showValue().catch(hideTooltip));
    this.camera = new Camera(
      this.element,
      () => this.moved(),
      (point) => this.mark(point),
    );
    this.camera.snap = (pixel) => this.ringNear(pixel);
    this.element.onpointermove = this.element.onpointerleave = (event) => {
      this.pointer = event.type === "pointermove" && !event.buttons ? event : null;
      this.probe();
    };
    onResize(this.element, () => {
      if (!this.shown) return;
      this.shown.layout = this.frame(this.shown.source);
      this.draw();
      this.refine();
    });
  }

  /**
   * Shows a slice. The old picture stays until all of the new one has come.
   * @param {Source} source
   * @param {Promise<import("../lib/colours.js").Scale>} scaled
   */
  async show(source, scaled) {
    const layout = this.frame(source);
    const marked = this.markedPlace(source);
    this.camera.restore(current().zoom);
    if (current().zoom === "cell" && marked) {
      this.camera.lookAt(
        layout.pointOf(marked).map((at) => at + 0.5),
        AT_CELL_PIXELS,
      );
    }
    const [whole, detail, scale] = await Promise.all([
      Patch.load(source, source.arrangement.whole, blockFor(layout.framing.fit), false),
      this.loadDetail(source, layout),
      scaled,
    ]);
    this.shown = { source, layout: this.frame(source), scale, whole, detail };
    this.draw();
    if (this.shown.layout.framing.viewport.join() !== layout.framing.viewport.join())
      await this.refine();
    this.probe();
  }

  clear() {
    this.shown = undefined;
    this.draw();
  }

  /** @param {KeyboardEvent} event */
  onKey(event) {
    const arrow = arrowOf(event);
    if (!arrow || !event.shiftKey || !this.shown) return this.camera.onKey(event, this.focus());
    const { source, layout } = this.shown;
    const from = this.markedPlace(source);
    const [panel, row, column] = from ??
      layout.regionsIn(this.camera.visible(), [1, 1])[0]?.map(([start]) => start) ?? [0, 0, 0];
    const [, rows, columns] = source.arrangement.size;
    const moved = from ? [panel, row + arrow[1], column + arrow[0]] : [panel, row, column];
    // Past a panel's side lies the next panel.
    const beside = Math.floor(moved[2] / columns);
    const place =
      beside && panel + beside >= 0 && panel + beside < layout.panels
        ? [panel + beside, row, beside > 0 ? 0 : columns - 1]
        : [panel, clamp(moved[1], 0, rows - 1), clamp(moved[2], 0, columns - 1)];
    const point = layout.pointOf(place).map((at) => at + 0.5);
    const [low, high] = this.camera.visible();
    if (point.some((at, n) => at < low[n] || at > high[n])) this.camera.lookAt(point);
    change({ cell: source.arrangement.coordinatesOf(place).join(), zoom: this.camera.save() });
    return true;
  }

  /**
   * Returns the pixel that a key zooms at: the pointer's, or else the marked cell's.
   * @private
   */
  focus() {
    if (this.pointer) return this.camera.pixelOf(this.pointer);
    const marked = this.shown && this.markedPlace(this.shown.source);
    const point = marked && this.shown?.layout.pointOf(marked).map((at) => at + 0.5);
    const [low, high] = this.camera.visible();
    return point?.every((at, n) => at > low[n] && at < high[n])
      ? this.camera.toPixel(point)
      : undefined;
  }

  /**
   * Returns the point of a ringed NaN or Inf near a pixel, as the cell itself is too small to hit.
   * @private
   * @param {number[]} pixel
   */
  ringNear(pixel) {
    if (!this.shown || !showsRings(this.camera)) return null;
    const { layout, whole, detail } = this.shown;
    const rings = (detail.length ? detail : [whole]).flatMap((patch) => patch.rings());
    const near = rings
      .map((place) => layout.pointOf(place))
      .map((point) => ({
        point,
        gap: Math.hypot(...this.camera.toPixel(point).map((at, n) => at - pixel[n])),
      }))
      .filter(({ gap }) => gap <= SNAP_PIXELS);
    return near.sort((a, b) => a.gap - b.gap)[0]?.point ?? null;
  }

  /**
   * @private
   * @param {Source} source
   */
  frame({ arrangement }) {
    const layout = new Layout(arrangement, [this.element.clientWidth, this.element.clientHeight]);
    this.camera.frame(layout.framing);
    return layout;
  }

  /**
   * @private
   * @param {Source} source
   */
  markedPlace({ arrangement }) {
    return arrangement.placeOf(parseNumbers(current().cell, arrangement.shape.length));
  }

  /** @private */
  moved() {
    remember({ zoom: this.camera.save() });
    this.draw();
    this.refine();
    this.probe();
  }

  /**
   * @private
   * @param {Source} source
   * @param {Layout} layout
   */
  async loadDetail(source, layout) {
    const block = blockFor(this.camera.scale);
    if (!showsNumbers(this.camera) && block.join() === blockFor(layout.framing.fit).join())
      return [];
    const regions = layout.regionsIn(this.camera.visible(), block);
    return Promise.all(
      regions.map((region) => Patch.load(source, region, block, showsNumbers(this.camera))),
    );
  }

  /** @private */
  async fetchDetail() {
    const { shown } = this;
    if (!shown) return;
    const { source, layout } = shown;
    const block = blockFor(layout.framing.fit);
    if (block.join() !== shown.whole.block.join())
      shown.whole = await Patch.load(source, source.arrangement.whole, block, false);
    shown.detail = await this.loadDetail(source, layout);
    this.draw();
  }

  /**
   * Fetches the element that is drawn at a point. From afar, that is the most extreme of a block.
   * @private
   * @param {number[]} point
   * @returns {Promise<{index: number[], value: string, block: number[]} | null>}
   */
  async peakAt(point) {
    const place = this.shown?.layout.placeAt(this.ringNear(this.camera.toPixel(point)) ?? point);
    if (!this.shown || !place) return null;
    const { source, whole, detail } = this.shown;
    const [{ params, arrangement }, { block }] = [source, detail[0] ?? whole];
    const region = place.map((at, role) => {
      const size = block[role - 1] ?? 1;
      return [at - (at % size), Math.min(at - (at % size) + size, arrangement.size[role])];
    });
    const index = arrangement.index(/** @type {Region} */ (region)).join();
    return { ...(await get("peak", { ...params, index })), block };
  }

  /** @private */
  async showValue() {
    const peak =
      this.pointer && (await this.peakAt(this.camera.toCell(this.camera.pixelOf(this.pointer))));
    if (!peak || !this.pointer || !this.shown || !this.element.isConnected) return hideTooltip();
    const pooled = peak.block.some((size) => size > 1);
    showTooltip(
      this.pointer,
      this.shown.source.arrangement.describeCell(peak.index, peak.value),
      pooled && `the most extreme of ${peak.block.join(" × ")}`,
    );
  }

  /**
   * @private
   * @param {number[]} point
   */
  async mark(point) {
    const peak = await this.peakAt(point);
    change({ cell: peak?.index.join(), zoom: this.camera.save() });
  }

  /** @private */
  draw() {
    const context = prepareCanvas(this.canvas, this.element.clientWidth, this.element.clientHeight);
    if (this.shown) paint(context, this.shown, this.camera, this.markedPlace(this.shown.source));
  }
}
