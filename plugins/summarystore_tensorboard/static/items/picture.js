/**
 * Draws one side of the lightbox: an image or a clip's frame, its overlays, and its stored values.
 *
 * The browser's pixels are only an 8-bit drawing, so every number on screen is fetched from the log.
 */

import { get, refer, request, urlOf } from "../lib/api.js";
import { make, prepareCanvas, render } from "../lib/dom.js";
import { bracketed, clamp, fitted, numberOf } from "../lib/format.js";
import { current } from "../lib/state.js";
import { levelsOf } from "./levels.js";

const MAX_KEPT_FRAMES = 32;
const NUMBERS_FROM_PIXELS = 44;

export class Picture {
  constructor() {
    /** @type {Pick<Item, "summary" | "item"> | undefined} */
    this.shown = undefined;
    /** @type {Drawing | undefined} */
    this.drawing = undefined;
    /** @type {import("./overlays.js").Overlays | undefined} */
    this.overlays = undefined;
    /** @type {number | undefined} */
    this.frame = undefined;
    /** The picture is this many pixels across and down. */
    this.size = [1, 1];
    /** @type {Map<string, Promise<HTMLImageElement>>} The most recently used address is the last. */
    this.decoded = new Map();
    this.image = make("img", { alt: "", draggable: "false" });
    this.boxes = make("canvas", { class: "layer boxes" });
    this.numbers = make("canvas", { class: "layer numbers" });
    this.element = make("div", { class: "layer" });
  }

  /**
   * Takes an item. The old picture stays on screen until `show` is called.
   * @param {Pick<Item, "summary" | "item">} shown
   * @param {import("./overlays.js").OverlayLegend} legend
   * @param {(error: unknown) => undefined} onTrouble It gets what is wrong with the overlays.
   */
  async load(shown, legend, onTrouble) {
    const params = { ...refer(shown.summary), item: shown.item };
    const isOverlaid = shown.summary.arrays.some((name) => /^(masks|boxes)\//.test(name));
    /** @type {[Drawing, import("./overlays.js").Overlays | undefined]} */
    const [drawing, overlays] = await Promise.all([
      get("drawing", { ...params, levels: levelsOf(current()) }),
      isOverlaid ? legend.load(params).catch(onTrouble) : undefined,
    ]);
    Object.assign(this, { shown, drawing, overlays });
    return drawing;
  }

  /**
   * Fetches and decodes a frame, so that it can be shown at once.
   * @param {number} [wanted] A shorter clip stays on its last frame.
   */
  async decode(wanted = 0) {
    const { summary, item } = /** @type {Item} */ (this.shown);
    const frames = this.drawing?.frames;
    const frame = frames ? Math.min(wanted, frames - 1) : undefined;
    const src = urlOf("picture", { ...refer(summary), item, frame, levels: levelsOf(current()) });
    const image = this.decoded.get(src) ?? decodeImage(src);
    this.decoded.delete(src);
    this.decoded.set(src, image);
    image.catch(() => this.decoded.delete(src));
    if (this.decoded.size > (frames ? MAX_KEPT_FRAMES : 1))
      this.decoded.delete([...this.decoded.keys()][0]);
    return { frame, image: await image };
  }

  /** @param {{frame: number | undefined, image: HTMLImageElement}} decoded */
  show({ frame, image }) {
    [this.frame, this.size] = [frame, [image.naturalWidth, image.naturalHeight]];
    if (this.image.src !== image.src) this.image.src = image.src;
    const hasBoxes = Boolean(this.overlays?.found.boxes.length);
    render(this.element, this.image, this.overlays?.masks, hasBoxes && this.boxes, this.numbers);
  }

  /**
   * Places the picture under the camera. One of another size is stretched over the camera's world.
   * @param {import("../lib/camera.js").Camera} camera
   */
  place(camera) {
    const { world, viewport } = camera.framing;
    const corner = camera.toPixel([0, 0]);
    const scale = this.size.map((size, n) => (camera.scale[n] * world[n]) / size);
    for (const image of [this.image, ...(this.overlays?.masks ?? [])])
      image.style.transform = `translate(${corner[0]}px, ${corner[1]}px) scale(${scale.join()})`;
    this.image.classList.toggle("pixelated", scale[0] >= 1);
    prepareCanvas(this.numbers, viewport[0], viewport[1]);
    const context = prepareCanvas(this.boxes, viewport[0], viewport[1]);
    this.overlays?.strokeBoxes(
      context,
      (point) => point.map((at, n) => corner[n] + at * scale[n]),
      true,
    );
  }

  /** Of another writer's animation, only the first frame is an array. */
  get hasValues() {
    return this.shown?.summary.kind === "video" || !this.frame;
  }

  /**
   * Spells the stored values and the masks' classes at a point of the camera's world.
   * @param {number[]} point
   * @param {number[]} world
   */
  async describePixel(point, world) {
    const [x, y] = this.size.map((size, n) => Math.floor((point[n] * size) / world[n]));
    const [values, classes = []] = await Promise.all([
      this.fetchValues(`${y},${x}`),
      this.overlays?.classesAt(/** @type {Item} */ (this.shown), `${y},${x}`),
    ]);
    const pixel = values.length > 1 ? `(${values.join(", ")})` : values[0];
    return [`${bracketed([y, x])} = ${pixel}`, ...classes].join("  ·  ");
  }

  /**
   * Writes each pixel's values on it, once there is room.
   * @param {import("../lib/camera.js").Camera} camera
   */
  async writeNumbers(camera) {
    const [scale] = camera.scale;
    const { world, viewport } = camera.framing;
    if (scale < NUMBERS_FROM_PIXELS || this.size.join() !== world.join() || !this.hasValues) return;
    const [start, end] = camera.visible();
    const [left, top] = start.map((at, n) => clamp(Math.floor(at), 0, world[n]));
    const [right, bottom] = end.map((at, n) => clamp(Math.ceil(at), 0, world[n]));
    const values = await this.fetchValues(`${top}:${bottom},${left}:${right}`);
    // The camera may have zoomed out meanwhile, and then there is no room for them.
    if (camera.scale[0] !== scale) return;
    const context = prepareCanvas(this.numbers, viewport[0], viewport[1]);
    Object.assign(context, { font: "11px monospace", textAlign: "center", textBaseline: "middle" });
    Object.assign(context, {
      fillStyle: "#fff",
      strokeStyle: "#000a",
      lineWidth: 2.5,
      lineJoin: "round",
    });
    const width = right - left;
    const channels = values.length / width / (bottom - top);
    for (const [n, exact] of values.entries()) {
      const pixel = Math.floor(n / channels);
      const [x, y] = camera.toPixel([
        left + (pixel % width) + 0.5,
        top + Math.floor(pixel / width) + 0.5,
      ]);
      const line = y + 11.5 * ((n % channels) - (channels - 1) / 2);
      const text = fitted(exact, numberOf(exact), Math.floor(scale / 7));
      context.strokeText(text, x, line);
      context.fillText(text, x, line);
    }
  }

  /**
   * @private
   * @param {string} index Rows and columns.
   * @returns {Promise<string[]>}
   */
  fetchValues(index) {
    const { summary, item } = /** @type {Item} */ (this.shown);
    const place = summary.kind === "video" ? `${this.frame},${index}` : index;
    return get("values", { ...refer(summary), only_item: item, index: place });
  }
}

/** @param {string} src */
async function decodeImage(src) {
  const image = make("img", { src });
  await image.decode().catch(async () => {
    // If the server refused, its reason is the better message.
    await request(src);
    throw new Error("This browser cannot show the item. Try it as an array.");
  });
  return image;
}
