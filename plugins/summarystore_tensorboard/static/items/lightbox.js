/**
 * Shows one item of a gallery close up, alone or under a slider against another.
 *
 * Each side is a `Picture`, and one camera moves both. A `Player` chooses the frame of a clip.
 */

import { explain, refer, serially, urlOf } from "../lib/api.js";
import { Camera, arrowOf } from "../lib/camera.js";
import { comparisonControls, counterpartOf, distinguish } from "../lib/comparison.js";
import { chip, iconButton, spacer } from "../lib/controls.js";
import { h, make, onResize, render } from "../lib/dom.js";
import { fileName } from "../lib/downloads.js";
import { short } from "../lib/format.js";
import { summaryTakeaway } from "../lib/selection.js";
import { current, remember, stayOn, visit } from "../lib/state.js";
import { levelControls, levelsOf } from "./levels.js";
import { OverlayLegend } from "./overlays.js";
import { Picture } from "./picture.js";
import { Player } from "./player.js";

const CLOSEST_PIXELS = 128;
const PAN_PIXELS = 64;
const FRAMES_AHEAD = 3;
const SPLIT_POSITIONS = 1000;

export class Lightbox {
  /** @param {(by: number) => void} browse It opens a neighbouring item. */
  constructor(browse) {
    this.browse = browse;
    this.sides = [new Picture(), new Picture()];
    /** @type {Picture[]} These are on screen: the item, and any other that it is compared with. */
    this.pictures = [];
    this.legend = new OverlayLegend("Overlays");
    this.legendTag = "";
    this.player = new Player((frame) => this.show(frame));
    /** @type {number[] | null} This is the pointer's place in the viewport. */
    this.pointer = null;
    this.viewport = make("div", { class: "viewport", tabindex: 0, "aria-label": "Picture" });
    this.camera = new Camera(this.viewport, () => {
      remember({ zoom: this.camera.save() });
      this.place();
    });
    this.split = make("input", {
      class: "split",
      type: "range",
      max: SPLIT_POSITIONS,
      value: SPLIT_POSITIONS / 2,
      "aria-label": "Before and after",
      oninput: () => this.place(),
    });
    this.divider = make("div", { class: "divider" });
    this.readout = make("output", { class: "mono", "aria-label": "Pixel" });
    this.magnification = make("span", { class: "quiet" });
    // A value that cannot be read is left out, since the picture is still worth seeing.
    this.writeNumbers = serially(async () => {
      if (!this.player.playing)
        await Promise.allSettled(this.pictures.map((picture) => picture.writeNumbers(this.camera)));
    });
    this.readPixel = serially(async () =>
      render(this.readout, await this.describePixel().catch(explain)),
    );
    this.viewport.onpointermove = (event) => {
      this.pointer = this.camera.pixelOf(event);
      this.readPixel();
    };
    onResize(this.viewport, () => this.fit());
    this.element = make("div", { class: "lightbox", role: "dialog", "aria-label": "Item" });
  }

  /**
   * @param {Scene} scene
   * @param {Item} item
   * @returns {Promise<Takeaway>}
   */
  async update(scene, item) {
    const { summary } = item;
    const isOpening = !this.pictures.length;
    // An item without a name is followed over steps by its batch and its position in that.
    if (item.name === null && current() === scene.state)
      remember({ write: String(summary.repeats.indexOf(summary.attempt)) });
    if (summary.tag !== this.legendTag)
      [this.legend, this.legendTag] = [new OverlayLegend("Overlays"), summary.tag];
    /** @type {string[]} */
    const troubles = [];
    /** @param {unknown} error */
    const note = (error) => void troubles.push(explain(error));
    const drawing = await this.sides[0].load(item, this.legend, note);
    const other = await counterpartOf(scene, summary, item.item).catch(note);
    const otherDrawing = other && (await this.sides[1].load(other, this.legend, note).catch(note));
    this.pictures = this.sides.slice(0, otherDrawing ? 2 : 1);
    const frame = this.player.prepare(drawing);
    this.draw(scene, item, troubles);
    if (isOpening) this.viewport.focus();
    await this.show(frame);
    this.camera.restore(current().zoom);
    this.place();
    if (this.player.playing) {
      stayOn(summary);
      this.player.play();
    }
    await Promise.all([this.readPixel(), this.writeNumbers()]);
    return itemTakeaway(scene, item, this.player.playing ? undefined : frame);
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
    else return this.player.onKey(event) || this.camera.onKey(event);
    return true;
  }

  /**
   * @private
   * @param {Scene} scene
   * @param {Item} item
   * @param {string[]} troubles
   */
  draw(scene, { summary, fields }, troubles) {
    const other = this.pictures[1]?.shown?.summary;
    const labels = other && [distinguish(other, summary), distinguish(summary, other)];
    const comparison = h(
      "div",
      { class: "comparison" },
      this.divider,
      h(
        "div",
        { class: "sides" },
        labels?.map((text) => h("span", {}, text)),
      ),
      this.split,
    );
    render(
      this.viewport,
      this.pictures.map((picture) => picture.element),
    );
    render(
      this.element,
      h(
        "div",
        { class: "toolbar" },
        h(
          "span",
          { class: "group" },
          iconButton("up", "Previous item", () => this.browse(-1), "↑"),
          iconButton("down", "Next item", () => this.browse(1), "↓"),
        ),
        comparisonControls(scene, summary, "Compare with"),
        levelControls(
          scene.state,
          this.pictures.flatMap((picture) => picture.drawing ?? []),
        ),
        spacer(),
        iconButton("close", "Close", close, "Esc"),
      ),
      h(
        "div",
        { class: "toolbar", "aria-label": "Fields" },
        fields.map((pair) => chip(pair.join(" "))),
      ),
      troubles.length > 0 &&
        h("div", { class: "notice trouble", role: "status" }, troubles.join(" ")),
      h("div", { class: "layers" }, this.viewport, other && comparison),
      this.legend.element,
      this.player.element,
      h(
        "div",
        { class: "toolbar legend" },
        this.readout,
        spacer(),
        this.magnification,
        this.camera.buttons(),
      ),
    );
  }

  /**
   * Shows a frame on both sides at the same moment, and starts to fetch the next few.
   * @private
   * @param {number} [frame]
   */
  async show(frame) {
    const { pictures } = this;
    const decoded = await Promise.all(pictures.map((picture) => picture.decode(frame)));
    if (pictures !== this.pictures) return;
    for (const [n, picture] of pictures.entries()) picture.show(decoded[n]);
    this.fit();
    for (let ahead = 1; frame !== undefined && ahead <= FRAMES_AHEAD; ahead++)
      for (const picture of pictures)
        picture.decode((frame + ahead) % this.player.frames).catch(() => {});
  }

  /** @private */
  fit() {
    if (!this.pictures[0]?.image.src) return;
    const world = this.pictures[0].size;
    const viewport = [this.viewport.clientWidth, this.viewport.clientHeight];
    const room = Math.min(viewport[0] / world[0], viewport[1] / world[1], CLOSEST_PIXELS);
    // A whole number keeps every pixel the same size.
    const fit = room >= 2 ? Math.floor(room) : room;
    const closest = [CLOSEST_PIXELS, CLOSEST_PIXELS];
    this.camera.frame({ origin: [0, 0], viewport, world, fit: [fit, fit], closest });
    this.place();
  }

  /**
   * Moves the pictures under the camera. The other side lies left of the slider.
   * @private
   */
  place() {
    const { camera, pictures, sides } = this;
    const fraction = pictures.length > 1 ? this.split.valueAsNumber / SPLIT_POSITIONS : 0;
    const split = fraction * this.viewport.clientWidth;
    for (const picture of pictures) picture.place(camera);
    sides[0].element.style.clipPath = `inset(0 0 0 ${split}px)`;
    sides[1].element.style.clipPath = `inset(0 calc(100% - ${split}px) 0 0)`;
    this.divider.style.left = `${split}px`;
    render(
      this.magnification,
      `${camera.framing.world.join(" × ")} at ${short(100 * camera.scale[0])}%`,
    );
    this.writeNumbers();
  }

  /** @private */
  async describePixel() {
    const { pictures, pointer, camera } = this;
    const { world } = camera.framing;
    const point = pointer && camera.toCell(pointer);
    if (!point?.every((at, n) => at >= 0 && at < world[n]) || this.player.playing) return "";
    if (!pictures.every((picture) => picture.hasValues)) return "";
    const sides = await Promise.all(pictures.map((picture) => picture.describePixel(point, world)));
    return sides.reverse().join("  |  ");
  }
}

function close() {
  const keys = ["open", "item", "name", "zoom", "attempt", "write", "frame"];
  visit(Object.fromEntries(keys.map((key) => [key, undefined])));
}

/**
 * Returns the downloads, the Python line and the command that give the item on screen.
 * @param {Scene} scene
 * @param {Item} shown
 * @param {number} [frame] The frame at which a clip is paused.
 * @returns {Takeaway}
 */
function itemTakeaway(scene, { summary, item, name, extension }, frame) {
  const levels = levelsOf(scene.state);
  const stem = name ?? (summary.batch && String(item));
  /** @type {(label: string, route: string, download: string, more?: Params) => Download} */
  const file = (label, route, download, more) => ({
    label,
    url: urlOf(route, { ...refer(summary), item, ...more, download }),
  });
  const downloads = [file(summary.kind, "content", fileName(summary, extension, stem))];
  if (frame !== undefined)
    downloads.push(
      file("frame", "picture", fileName(summary, ".png", stem, `frame${frame}`), { frame, levels }),
    );
  else if (summary.kind === "image" && (levels ?? summary.attrs.value_range))
    downloads.push(
      file("drawing", "picture", fileName(summary, ".png", stem, "drawing"), { levels }),
    );
  downloads.push(file("array", "npy", fileName(summary, ".npy", stem), { only_item: item }));
  return { ...summaryTakeaway(scene, item, name), downloads };
}
