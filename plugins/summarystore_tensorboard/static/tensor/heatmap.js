/** The zoomable picture of a slice: colours from afar, numbers from close by. */

import { explain, get, serially } from "../lib/api.js";
import { Camera, arrowOf } from "../lib/camera.js";
import { themed } from "../lib/colours.js";
import { h, onResize, prepareCanvas } from "../lib/dom.js";
import { bracketed, clamp, roundStride } from "../lib/format.js";
import { change, current, parseNumbers, remember } from "../lib/state.js";
import { hideTooltip, showTooltip } from "../lib/tooltip.js";
import { Layout, blockFor } from "./layout.js";
import { Patch } from "./patch.js";

const NUMBERS_FROM_PIXELS = [40, 16];
const AT_CELL_PIXELS = [58, 28];
const CHARACTER_PIXELS = 6.7;
const RINGS_BELOW_PIXELS = 8;

/**
 * @typedef {object} Shown
 * @property {import("./patch.js").Source} source
 * @property {Layout} layout
 * @property {import("../lib/colours.js").Scale} scale
 * @property {string} panelName
 * @property {Patch} whole Stands in while the detail for a new position is on its way.
 * @property {Patch[]} detail
 */

export class Heatmap {
  /** @param {(message: string) => void} onTrouble */
  constructor(onTrouble) {
    /** @type {Shown | undefined} */
    this.shown = undefined;
    /** @type {PointerEvent | null} */
    this.pointer = null;
    this.canvas = h("canvas", { class: "layer" });
    const label = "Heatmap. Plus and minus zoom; Shift and an arrow key moves the marked cell.";
    this.element = h(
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
   * Keeps the old picture until all of the new one has come.
   * @param {import("./patch.js").Source} source
   * @param {Promise<import("../lib/colours.js").Scale>} scaled
   * @param {string} panelName
   */
  async show(source, scaled, panelName) {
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
    this.shown = { source, layout: this.frame(source), scale, panelName, whole, detail };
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
    if (!arrow || !event.shiftKey || !this.shown) return this.camera.onKey(event);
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
   * @private
   * @param {import("./patch.js").Source} source
   */
  frame({ arrangement }) {
    const layout = new Layout(arrangement.size, arrangement.axes[0] >= 0, [
      this.element.clientWidth,
      this.element.clientHeight,
    ]);
    this.camera.frame(layout.framing);
    return layout;
  }

  /**
   * @private
   * @param {import("./patch.js").Source} source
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

  /** @private */
  get showsNumbers() {
    return this.camera.scale.every((pixels, n) => pixels >= NUMBERS_FROM_PIXELS[n]);
  }

  /**
   * @private
   * @param {import("./patch.js").Source} source
   * @param {Layout} layout
   */
  async loadDetail(source, layout) {
    const block = blockFor(this.camera.scale);
    if (!this.showsNumbers && block.join() === blockFor(layout.framing.fit).join()) return [];
    const regions = layout.regionsIn(this.camera.visible(), block);
    return Promise.all(
      regions.map((region) => Patch.load(source, region, block, this.showsNumbers)),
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
   * The element that is drawn at a point. From afar, that is the most extreme of a block.
   * @private
   * @param {number[]} point
   * @returns {Promise<{index: number[], value: string, block: number[]} | null>}
   */
  async peakAt(point) {
    const place = this.shown?.layout.placeAt(point);
    if (!this.shown || !place) return null;
    const { params, arrangement } = this.shown.source;
    const block = blockFor(this.camera.scale);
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
    if (!peak || !this.pointer || !this.element.isConnected) return hideTooltip();
    const pooled = peak.block.some((size) => size > 1);
    showTooltip(
      this.pointer,
      `${bracketed(peak.index)} = ${peak.value}`,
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
    if (!this.shown) return;
    const { source, layout, scale, whole, detail } = this.shown;
    const { origin, viewport } = layout.framing;
    const [start, pixels] = [this.camera.toPixel([0, 0]), this.camera.scale];
    /** @type {import("./patch.js").ToPixel} */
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
    if (!layout.labelled) this.drawRulers(context, this.shown, toPixel);
    context.save();
    context.beginPath();
    context.rect(origin[0] - 1, origin[1] - 1, viewport[0] + 2, viewport[1] + 2);
    context.clip();
    if (layout.labelled) this.drawLabels(context, this.shown, toPixel);
    for (const patch of [whole, ...detail]) patch.drawColours(context, toPixel, scale);
    Object.assign(context, {
      strokeStyle: themed("line"),
      lineWidth: 1,
      textAlign: "center",
      textBaseline: "middle",
    });
    for (let panel = 0; panel < layout.panels; panel++) outline([panel, 0, 0], layout.panel, 0.5);
    if (Math.min(...pixels) < RINGS_BELOW_PIXELS)
      for (const patch of detail.length ? detail : [whole]) patch.drawRings(context, toPixel);
    if (this.showsNumbers)
      for (const patch of detail)
        patch.drawNumbers(context, toPixel, scale, Math.floor((pixels[0] - 8) / CHARACTER_PIXELS));
    const marked = this.markedPlace(source);
    for (const [strokeStyle, lineWidth] of marked
      ? [
          ["#fff", 4],
          ["#000", 2],
        ]
      : []) {
      Object.assign(context, { strokeStyle, lineWidth });
      outline(/** @type {number[]} */ (marked), [1, 1], Math.max(0, 6 - Math.min(...pixels) / 2));
    }
    context.restore();
  }

  /**
   * @private
   * @param {CanvasRenderingContext2D} context
   * @param {Shown} shown
   * @param {import("./patch.js").ToPixel} toPixel
   */
  drawRulers(context, { source, layout }, toPixel) {
    const corner = toPixel([0, 0, 0]).map((at, n) => Math.max(at, layout.framing.origin[n]));
    const [low, high] = this.camera.visible();
    for (const n of [0, 1]) {
      if (source.arrangement.axes[2 - n] < 0) continue;
      const room = n ? 24 : 16 + CHARACTER_PIXELS * String(layout.panel[0]).length;
      const stride = roundStride(Math.max(1, room / this.camera.scale[n]));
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
        context.fillText(String(at), n ? corner[0] - 7 : x, n ? y : corner[1] - 5);
      }
    }
  }

  /**
   * @private
   * @param {CanvasRenderingContext2D} context
   * @param {Shown} shown
   * @param {import("./patch.js").ToPixel} toPixel
   */
  drawLabels(context, { source, layout, panelName }, toPixel) {
    const [width, height] = [
      layout.panel[0] * this.camera.scale[0],
      layout.gap[1] * this.camera.scale[1],
    ];
    if (height < 12) return;
    const prefix = (panelName.length + 4) * CHARACTER_PIXELS < width ? `${panelName} ` : "";
    Object.assign(context, { textAlign: "left", textBaseline: "bottom" });
    for (let panel = 0; panel < layout.panels; panel++) {
      const [x, y] = toPixel([panel, 0, 0]);
      context.fillText(`${prefix}${source.arrangement.firstPanel + panel}`.trim(), x, y - 2);
    }
  }
}
