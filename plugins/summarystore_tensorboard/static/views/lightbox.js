/** One picture, close up, with its stored values and a slider against another. */

import { explain, get, refer, request, serially, urlOf } from "../lib/api.js";
import { Camera, arrowOf } from "../lib/camera.js";
import { comparisonControls, comparisonInputs, distinguish, otherSide } from "../lib/comparison.js";
import { h, onResize, prepareCanvas, replace, replaceIfChanged } from "../lib/dom.js";
import { bracketed, clamp, fitted, short } from "../lib/format.js";
import { iconButton } from "../lib/icons.js";
import { extractCommand, summaryLine } from "../lib/snippets.js";
import { current, remember, visit } from "../lib/state.js";

const NUMBERS_FROM_PIXELS = 44;
const CLOSEST_PIXELS = 128;
const PAN_PIXELS = 64;

/** @typedef {Item & {image: HTMLImageElement}} Picture */

export class Lightbox {
  /** @param {(by: number) => void} browse Opens a neighbouring item. */
  constructor(browse) {
    this.browse = browse;
    /** @type {Picture[]} The item, and the one it is compared with. */
    this.pictures = [];
    /** @type {number[] | null} The pointer's place in the viewport. */
    this.pointer = null;
    this.layers = [h("div", { class: "layer" }), h("div", { class: "layer" })];
    this.numbers = h("canvas", { class: "layer" });
    this.viewport = h(
      "div",
      { class: "viewport", tabindex: 0, "aria-label": "Picture" },
      ...this.layers,
      this.numbers,
    );
    this.camera = new Camera(this.viewport, () => {
      remember({ zoom: this.camera.save() });
      this.draw();
    });
    this.split = h("input", {
      class: "split",
      type: "range",
      max: 1000,
      value: 500,
      "aria-label": "Before and after",
      oninput: () => this.draw(),
    });
    this.divider = h("div", { class: "divider" });
    this.labels = h("div", { class: "sides" });
    this.comparison = h("div", { class: "comparison" }, this.divider, this.labels, this.split);
    this.controls = h("span", { class: "fields" });
    this.readout = h("output", { class: "mono", "aria-label": "Pixel" });
    this.magnification = h("span", { class: "quiet" });
    // A value that cannot be read is left out: the picture is still worth seeing.
    this.drawNumbers = serially(() => this.fetchNumbers().catch(() => {}));
    this.readPixel = serially(() =>
      this.fetchPixel().catch((error) => replace(this.readout, explain(error))),
    );
    this.viewport.onpointermove = (event) => {
      this.pointer = this.camera.pixelOf(event);
      this.readPixel();
    };
    onResize(this.viewport, () => this.frame());
    this.element = h(
      "div",
      { class: "lightbox", role: "dialog", "aria-label": "Item" },
      h(
        "div",
        { class: "toolbar" },
        h(
          "span",
          { class: "group" },
          iconButton("up", "Previous item", () => browse(-1), "↑"),
          iconButton("down", "Next item", () => browse(1), "↓"),
        ),
        this.controls,
        h("span", { class: "spacer" }),
        iconButton("close", "Close", close, "Esc"),
      ),
      h("div", { class: "layers" }, this.viewport, this.comparison),
      h(
        "div",
        { class: "toolbar legend" },
        this.readout,
        h("span", { class: "spacer" }),
        this.magnification,
        this.camera.buttons(),
      ),
    );
  }

  /**
   * @param {Scene} scene
   * @param {Item} item
   * @returns {Promise<Takeaway>}
   */
  async update(scene, item) {
    const { summary } = item;
    if (!this.pictures.length) this.viewport.focus();
    replaceIfChanged(this.controls, [comparisonInputs(scene), summary.tag], () =>
      comparisonControls(scene, summary, "Compare with"),
    );
    const [mine, theirs] = await Promise.all([
      this.load(item),
      this.loadOther(scene, item).catch(explain),
    ]);
    const other = typeof theirs === "string" ? null : theirs;
    this.pictures = other ? [mine, other] : [mine];
    for (const [n, layer] of this.layers.entries()) {
      if (layer.firstChild !== this.pictures[n]?.image) replace(layer, this.pictures[n]?.image);
    }
    this.comparison.hidden = !other;
    if (other) {
      const sides = [distinguish(other.summary, summary), distinguish(summary, other.summary)];
      replace(this.labels, ...sides.map((text) => h("span", {}, text)));
    }
    this.frame();
    this.camera.restore(current().zoom);
    this.draw();
    if (typeof theirs === "string") replace(this.readout, h("span", { class: "bad" }, theirs));
    else await Promise.all([this.readPixel(), this.drawNumbers()]);

    const index = summary.batch ? String(item.item) : "";
    return {
      downloads: [
        {
          label: summary.kind,
          url: urlOf("content", { ...refer(summary), item: item.item, download: "" }),
        },
        { label: "array", url: urlOf("npy", { ...refer(summary), index }) },
      ],
      python: `${summaryLine(scene.runs, summary)}.read(${index})`,
      command: extractCommand(scene.run, [summary.tag], summary.step),
    };
  }

  /** @param {KeyboardEvent} event */
  onKey(event) {
    const arrow = arrowOf(event);
    if (event.key === "Escape") close();
    else if (arrow && event.shiftKey) {
      // With no pointer to go by, the readout follows the middle of the picture.
      this.pointer = this.camera.framing.viewport.map((size) => size / 2);
      this.camera.pan(
        arrow.map((direction) => -direction * Math.max(PAN_PIXELS, this.camera.scale[0])),
      );
      this.readPixel();
    } else if (arrow?.[1]) this.browse(arrow[1]);
    else return this.camera.onKey(event);
    return true;
  }

  /**
   * @private
   * @param {Item} item
   * @returns {Promise<Picture>}
   */
  async load(item) {
    const src = urlOf("content", { ...refer(item.summary), item: item.item });
    const shown = this.pictures.find((picture) => picture.image.src === src)?.image;
    const image = h("img", { src, alt: item.name ?? item.summary.tag, draggable: "false" });
    if (shown && shown === this.pictures[0].image && current().vs_step === undefined)
      return { ...item, image: shown };
    await image.decode().catch(async () => {
      await request(src);
      throw new Error("This browser cannot show the item. Try it as an array.");
    });
    return { ...item, image };
  }

  /**
   * @private
   * @param {Scene} scene
   * @param {Item} item
   */
  async loadOther(scene, { summary, item, name }) {
    const other = await otherSide(scene, summary, name);
    return other && this.load(await get("item", { ...other.params, item, name }, other.stamp));
  }

  /** @private */
  frame() {
    if (!this.pictures.length) return;
    const world = sizeOf(this.pictures[0]);
    const viewport = [this.viewport.clientWidth, this.viewport.clientHeight];
    const room = Math.min(viewport[0] / world[0], viewport[1] / world[1], CLOSEST_PIXELS);
    // A whole number keeps every pixel the same size.
    const fit = room >= 2 ? Math.floor(room) : room;
    this.camera.frame({
      origin: [0, 0],
      viewport,
      world,
      fit: [fit, fit],
      closest: [CLOSEST_PIXELS, CLOSEST_PIXELS],
    });
    this.draw();
  }

  /** @private */
  get splitPixels() {
    return this.pictures.length > 1
      ? (this.split.valueAsNumber / 1000) * this.viewport.clientWidth
      : 0;
  }

  /** @private */
  draw() {
    const { camera } = this;
    const [left, top] = camera.toPixel([0, 0]);
    for (const picture of this.pictures) {
      // A picture of another size is stretched over the first.
      const scale = sizeOf(picture).map(
        (size, n) => (camera.scale[n] * camera.framing.world[n]) / size,
      );
      picture.image.style.transform = `translate(${left}px, ${top}px) scale(${scale.join()})`;
      picture.image.classList.toggle("pixelated", scale[0] >= 1);
    }
    this.layers[0].style.clipPath = `inset(0 0 0 ${this.splitPixels}px)`;
    this.layers[1].style.clipPath = `inset(0 calc(100% - ${this.splitPixels}px) 0 0)`;
    this.divider.style.left = `${this.splitPixels}px`;
    replace(
      this.magnification,
      `${camera.framing.world.join(" × ")} at ${short(100 * camera.scale[0])}%`,
    );
    prepareCanvas(this.numbers, this.viewport.clientWidth, this.viewport.clientHeight);
    this.drawNumbers();
  }

  /**
   * Values come from the server, as the browser's pixels are only 8 bits of a drawing of them.
   * @private
   */
  async fetchPixel() {
    const { pictures, pointer, camera } = this;
    const { world } = camera.framing;
    const point = pointer && camera.toCell(pointer);
    if (
      !point ||
      point.some((at, n) => at < 0 || at >= world[n]) ||
      pictures[0]?.summary.kind !== "image"
    ) {
      return replace(this.readout);
    }
    const lines = pictures.map(async (picture) => {
      const [x, y] = sizeOf(picture).map((size, n) => Math.floor((point[n] * size) / world[n]));
      const values = await valuesOf(picture, `${y},${x}`);
      return `${bracketed([y, x])} = ${values.length > 1 ? `(${values.join(", ")})` : values[0]}`;
    });
    replace(this.readout, (await Promise.all(lines)).reverse().join("  |  "));
  }

  /** @private */
  async fetchNumbers() {
    const { pictures, camera } = this;
    const [scale] = camera.scale;
    if (scale < NUMBERS_FROM_PIXELS || pictures[0]?.summary.kind !== "image") return;
    const { world } = camera.framing;
    const [start, end] = camera.visible();
    const [left, top] = start.map((at, n) => clamp(Math.floor(at), 0, world[n]));
    const [right, bottom] = end.map((at, n) => clamp(Math.ceil(at), 0, world[n]));
    const sides = await Promise.all(
      pictures.map((picture) =>
        sizeOf(picture).join() === world.join()
          ? valuesOf(picture, `${top}:${bottom},${left}:${right}`)
          : [],
      ),
    );
    const context = prepareCanvas(
      this.numbers,
      this.viewport.clientWidth,
      this.viewport.clientHeight,
    );
    Object.assign(context, {
      font: "11px monospace",
      textAlign: "center",
      textBaseline: "middle",
      fillStyle: "#fff",
    });
    Object.assign(context, { strokeStyle: "#000a", lineWidth: 2.5, lineJoin: "round" });
    const count = (right - left) * (bottom - top);
    for (let n = 0; n < count; n++) {
      const [x, y] = camera.toPixel([
        left + (n % (right - left)) + 0.5,
        top + Math.floor(n / (right - left)) + 0.5,
      ]);
      const values = sides[Number(x < this.splitPixels)] ?? [];
      const channels = values.length / count;
      for (const [channel, exact] of values.slice(n * channels, (n + 1) * channels).entries()) {
        const text = fitted(exact, Number(exact), Math.floor(scale / 7));
        context.strokeText(text, x, y + 11.5 * (channel - (channels - 1) / 2));
        context.fillText(text, x, y + 11.5 * (channel - (channels - 1) / 2));
      }
    }
  }
}

function close() {
  visit({ open: undefined, item: undefined, name: undefined, zoom: undefined, attempt: undefined });
}

/** @param {Picture} picture */
function sizeOf({ image }) {
  return [image.naturalWidth, image.naturalHeight];
}

/**
 * @param {Picture} picture
 * @param {string} index Rows and columns.
 * @returns {Promise<string[]>}
 */
function valuesOf({ summary, item }, index) {
  return get("values", { ...refer(summary), index: summary.batch ? `${item},${index}` : index });
}
