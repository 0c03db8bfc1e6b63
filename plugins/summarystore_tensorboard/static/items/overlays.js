/**
 * Draws the masks and boxes that lie over an image, and the legend that turns them on and off.
 *
 * The gallery and the lightbox each keep one `OverlayLegend` for all their pictures. For each
 * picture it gives an `Overlays`, which they draw at their own scale.
 */

import { get, readArray, urlOf } from "../lib/api.js";
import { toggle } from "../lib/controls.js";
import { h, make, render } from "../lib/dom.js";
import { numberOf, short } from "../lib/format.js";
import { change, current, parseStrings } from "../lib/state.js";

const MAX_CLASSES = 512;
const DASHES = [[], [6, 4], [2, 3], [10, 3, 2, 3]];
const UNLABELLED = [255, 255, 255];

/**
 * @typedef {object} Annotations This is the answer of the route `overlays`.
 * @property {number[]} size The item's height and width.
 * @property {{name: string, labels: number[], count: number}[]} masks
 * @property {{name: string, boxes: Box[], count: number}[]} boxes
 * @property {LabelClass[]} classes
 */
/** @typedef {{corners: string[], label: number | null, score: string | null}} Box */
/** @typedef {{label: number, name: string, colour: number[]}} LabelClass */

/** Lists the masks, sets of boxes and classes of all the pictures that it has loaded. */
export class OverlayLegend {
  /** @param {string} label */
  constructor(label) {
    this.element = make("div", {
      class: "toolbar overlay-legend",
      role: "group",
      "aria-label": label,
    });
    /** @type {Set<string>} */
    this.masks = new Set();
    /** @type {Set<string>} */
    this.boxSets = new Set();
    /** @type {Map<number, LabelClass>} */
    this.classes = new Map();
    // Label 0 is nearly always a mask's background, but an ordinary class of a box.
    this.hasBackground = false;
    this.hasBoxOfZero = false;
    this.isCut = false;
  }

  /**
   * Loads a picture's overlays, and adds them to the legend.
   * @param {Params} params They name the item.
   * @param {number} [side] The masks are shrunk to about this many pixels.
   */
  async load(params, side) {
    /** @type {Annotations} */
    const found = await get("overlays", params);
    this.add(found);
    const { hidden } = this;
    const labels = hidden.flatMap((key) =>
      key === "background" ? "0" : /^-?\d+$/.test(key) ? key : [],
    );
    const masks = found.masks
      .filter(({ name }) => !hidden.includes(`masks/${name}`))
      .map(({ name }) => {
        const src = urlOf("mask", { ...params, side, mask: name, hidden: JSON.stringify(labels) });
        return make("img", {
          class: "mask pixelated",
          src,
          alt: `Mask ${name}`,
          draggable: "false",
        });
      });
    await Promise.all(masks.map((mask) => mask.decode()));
    return new Overlays(found, masks, hidden, [...this.boxSets]);
  }

  /**
   * These are turned off, such as "masks/truth", "boxes/predicted" and the label "3". At first only
   * one mask is on, because two make mud of each other.
   * @private
   */
  get hidden() {
    const usual = [...[...this.masks].slice(1).map((name) => `masks/${name}`), "background"];
    return parseStrings(current().hide) ?? usual;
  }

  /**
   * @private
   * @param {Annotations} found
   */
  add({ masks, boxes, classes }) {
    for (const { name, labels, count } of masks) {
      this.masks.add(name);
      this.hasBackground ||= labels.includes(0);
      this.isCut ||= count > labels.length;
    }
    for (const set of boxes) {
      this.boxSets.add(set.name);
      this.hasBoxOfZero ||= set.boxes.some(({ label }) => label === 0);
      this.isCut ||= set.count > set.boxes.length;
    }
    for (const each of classes) this.classes.set(each.label, each);
    this.draw();
  }

  draw() {
    const { hidden, hasBackground, hasBoxOfZero } = this;
    /** @type {(key: string, text: string, sample?: Child) => Description} */
    const button = (key, text, sample) => {
      const others = hidden.filter((other) => other !== key);
      /** @param {boolean} on */
      const onChange = (on) => change({ hide: JSON.stringify(on ? others : [...others, key]) });
      return toggle(text, !hidden.includes(key), onChange, sample);
    };
    const classes = [...this.classes.values()].sort((a, b) => a.label - b.label);
    render(
      this.element,
      [...this.masks].map((name) => button(`masks/${name}`, `mask ${name}`)),
      [...this.boxSets].map((name, n) =>
        button(`boxes/${name}`, `boxes ${name}`, h("i", { class: n ? "stroke dashed" : "stroke" })),
      ),
      classes.slice(0, MAX_CLASSES).map(({ label, name, colour }) => {
        const swatch = h("i", { class: "swatch", style: `background: rgb(${colour})` });
        if (label !== 0) return button(String(label), name, swatch);
        return [
          hasBackground && button("background", hasBoxOfZero ? `${name} in masks` : name, swatch),
          hasBoxOfZero && button("0", name, swatch),
        ];
      }),
      (this.isCut || classes.length > MAX_CLASSES) &&
        h("span", { class: "quiet" }, "There are more labels or boxes than are listed."),
    );
  }
}

/** Holds one picture's masks and boxes, as the legend had them when they were loaded. */
export class Overlays {
  /**
   * @param {Annotations} found
   * @param {HTMLImageElement[]} masks Those that are on, decoded.
   * @param {string[]} hidden
   * @param {string[]} boxSets The legend's order of them, which gives each its dashes.
   */
  constructor(found, masks, hidden, boxSets) {
    this.found = found;
    this.masks = masks;
    this.hidden = hidden;
    this.boxSets = boxSets;
  }

  /**
   * @param {CanvasRenderingContext2D} context
   * @param {(point: number[]) => number[]} toPixel
   * @param {boolean} withCaptions Whether each box gets its class and score.
   */
  strokeBoxes(context, toPixel, withCaptions) {
    Object.assign(context, { font: "12px sans-serif", textBaseline: "top", lineWidth: 2 });
    for (const { name, boxes } of this.found.boxes) {
      if (this.hidden.includes(`boxes/${name}`)) continue;
      const number = this.boxSets.indexOf(name);
      context.setLineDash(DASHES[number % DASHES.length]);
      for (const { corners, label, score } of boxes) {
        if (this.hidden.includes(String(label))) continue;
        const known = this.classOf(label);
        const edges = corners.map(numberOf);
        const [[left, top], [right, bottom]] = [
          toPixel(edges.slice(0, 2)),
          toPixel(edges.slice(2)),
        ];
        context.strokeStyle = context.fillStyle = `rgb(${known?.colour ?? UNLABELLED})`;
        context.strokeRect(left, top, right - left, bottom - top);
        const caption = [known?.name, score && short(numberOf(score), 2)].filter(Boolean).join(" ");
        if (!caption || !withCaptions) continue;
        // The second set's captions go below, so that two boxes in one place can both be read.
        const y = number % 2 ? bottom - 15 : top;
        context.fillRect(left, y, context.measureText(caption).width + 6, 15);
        context.fillStyle = "#000";
        context.fillText(caption, left + 3, y + 2);
      }
    }
  }

  /**
   * Names each mask's class at a pixel.
   * @param {Pick<Item, "summary" | "item">} shown
   * @param {string} index The pixel's row and column.
   */
  classesAt({ summary, item }, index) {
    return Promise.all(
      this.found.masks.map(async ({ name }) => {
        const [label] = (await readArray(summary, { item, member: `masks/${name}`, index })).values;
        return `${name}: ${this.classOf(label)?.name ?? label}`;
      }),
    );
  }

  /**
   * @private
   * @param {number | null} label
   */
  classOf(label) {
    return this.found.classes.find((each) => each.label === label);
  }
}
