/**
 * Shows the images and videos of a tag, or of a whole run, as a grid of tiles.
 *
 * listing.js says which items there are. Only the rows in sight exist, so a million items scroll
 * as a few do. A click opens the item in the lightbox, over the grid.
 */

import { explain, get, refer, request, serially, urlOf } from "../lib/api.js";
import { arrowOf } from "../lib/camera.js";
import { chip, spacer } from "../lib/controls.js";
import { focusOn, h, make, prepareCanvas, render } from "../lib/dom.js";
import { INF, NAN, clamp, counted, fitted, numberOf } from "../lib/format.js";
import { Scroller } from "../lib/scroller.js";
import { change, current, visit } from "../lib/state.js";
import { levelControls, levelsOf } from "./levels.js";
import { Lightbox } from "./lightbox.js";
import { Listing, describePlace } from "./listing.js";
import { OverlayLegend } from "./overlays.js";

const ITEMS_A_REQUEST = 32;
const CAPTION_PIXELS = 20;
const FIELD_PIXELS = 15;
const FIELD_CHARACTERS = 7;
const MAX_FIELDS = 3;
const MASK_OPACITY = 0.5;
const SIZES = { least: 56, usual: 112, most: 360 };

/** @implements {View} */
export default class GalleryView {
  constructor() {
    /** @type {Listing | undefined} */
    this.listing = undefined;
    this.total = 0;
    this.across = 1;
    /** This item has the focus, or gets it when the Tab key reaches the grid. */
    this.cursor = 0;
    /** The grid was scrolled here for a step. If it is elsewhere, a person has scrolled it. */
    this.placed = 0;
    /** @type {Drawing | null} It gives the range of pictures that have no statistics. */
    this.drawing = null;
    /** @type {Map<string, Thumbnail>} Those in sight are kept, so that scrolling reloads none. */
    this.thumbnails = new Map();
    /** @type {Lightbox | undefined} */
    this.lightbox = undefined;
    this.legend = new OverlayLegend("Overlays of all items");
    this.toolbar = make("div", { class: "toolbar" });
    this.fill = serially(() => this.fillRows());
    this.scroller = new Scroller(
      { "aria-label": "Items", role: "group", onkeydown: (event) => this.onGridKey(event) },
      () => this.fill().catch((error) => render(this.scroller.rows, explain(error))),
    );
    this.grid = make(
      "div",
      { class: "gallery" },
      this.toolbar,
      this.scroller.element,
      this.legend.element,
    );
    this.element = make("div", { class: "layers" }, this.grid);
  }

  /** @param {Scene} scene */
  async update(scene) {
    const { state, summary, item } = scene;
    const [before, listing] = [this.listing, await Listing.load(scene, "all")];
    this.listing = listing;
    this.grid.inert = Boolean(item);
    this.lightbox = item && (this.lightbox ?? new Lightbox((by) => this.browse(by)));
    render(this.element, this.grid, this.lightbox?.element);
    if (item) return this.lightbox?.update(scene, item);

    const closed = before?.scene.item;
    const destination = this.destination(before, listing);
    const [{ total }, offset, drawing] = await Promise.all([
      listing.page(0, ITEMS_A_REQUEST),
      closed ? listing.offsetOf(closed) : destination === "step" ? listing.offsetOfScene() : null,
      // A damaged item says so in its own tile.
      summary?.count
        ? get("drawing", { ...refer(summary), levels: levelsOf(state) }).catch(() => null)
        : null,
    ]);
    Object.assign(this, { total, drawing });
    this.legend.draw();
    // The toolbar takes its room before the grid is measured.
    if (!this.toolbar.firstChild) this.drawToolbar(listing, []);
    this.arrange(listing);
    if (offset !== null) this.cursor = Math.min(offset, total - 1);
    if (closed) this.scroller.reveal(Math.floor(this.cursor / this.across));
    else if (destination) {
      this.scroller.top = Math.floor((offset ?? 0) / this.across);
      this.placed = this.scroller.element.scrollTop;
    }
    await this.fill();
    if (closed) focusOn(this.scroller.rows, "[tabindex='0']");
    return listing.takeaway();
  }

  /** @param {KeyboardEvent} event */
  onKey(event) {
    return this.lightbox?.onKey(event) ?? false;
  }

  /**
   * Says where a new scene scrolls the grid to, if anywhere.
   * @private
   * @param {Listing | undefined} before
   * @param {Listing} listing
   */
  destination(before, listing) {
    /** @param {Listing} listing */
    const choiceOf = ({ selection, scope }) =>
      JSON.stringify([selection.with({ steps: undefined, tags: undefined }).params(), scope]);
    if (!before || choiceOf(before) !== choiceOf(listing))
      return listing.selection.choosesItems ? "top" : "step";
    const [old, now] = [before.scene, listing.scene];
    const hasMoved = old.step !== now.step || old.summary?.id !== now.summary?.id;
    const isFollowing = old.state.step === undefined && now.state.step === undefined;
    if (!hasMoved || (isFollowing && this.scroller.element.scrollTop !== this.placed)) return null;
    return listing.selection.fields.sort ? null : "step";
  }

  /**
   * Opens a neighbour of the item that is open.
   * @private
   * @param {number} by
   */
  async browse(by) {
    const { listing } = this;
    const offset = listing?.scene.item ? await listing.offsetOf(listing.scene.item) : null;
    if (!listing || offset === null || offset + by < 0) return;
    const { items } = await listing.page(offset + by, 1);
    if (items.length) change(placeOf(items[0]));
  }

  /**
   * Fits the rows to the width, and keeps the same items in sight.
   * @private
   * @param {Listing} listing
   */
  arrange(listing) {
    const { scroller } = this;
    const width = scroller.rows.clientWidth;
    const firstItem = scroller.top * this.across;
    const across = Math.max(1, Math.round(width / tileSize(listing.scene.state)));
    const side = Math.floor(width / across);
    const height = side + CAPTION_PIXELS + FIELD_PIXELS * captionFields(listing).length;
    const isResized = across !== this.across || height !== scroller.rowHeight;
    this.across = across;
    scroller.resize(Math.ceil(this.total / across), height);
    scroller.rows.style.grid = `auto-flow ${height}px / repeat(${across}, minmax(0, 1fr))`;
    if (isResized) {
      const wasPlaced = scroller.element.scrollTop === this.placed;
      scroller.top = firstItem / across;
      if (wasPlaced) this.placed = scroller.element.scrollTop;
    }
    return side;
  }

  /** @private */
  async fillRows() {
    const { listing } = this;
    if (!listing || listing.scene.item) return;
    // Thumbnails come in few sizes, so that the browser's and the server's caches are of use.
    const side = clamp(
      2 ** Math.ceil(Math.log2(this.arrange(listing) * devicePixelRatio)),
      128,
      1024,
    );
    const [first, last] = this.scroller
      .range()
      .map((row) => Math.min(this.total, row * this.across));
    const requests = [];
    for (let start = first - (first % ITEMS_A_REQUEST); start < last; start += ITEMS_A_REQUEST)
      requests.push(listing.page(start, ITEMS_A_REQUEST));
    const fetched = (await Promise.all(requests)).flatMap((page) => page.items);
    const items = fetched.slice(first % ITEMS_A_REQUEST).slice(0, last - first);

    const { state, tag } = listing.scene;
    const before = this.thumbnails;
    this.thumbnails = new Map(
      items.map((item) => {
        // Each tag has classes of its own, which no one legend could name.
        const legend = tag && item.overlaid ? this.legend : undefined;
        const key = JSON.stringify([item.id, item.item, side, state.levels, legend && state.hide]);
        return [key, before.get(key) ?? new Thumbnail(item, side, levelsOf(state), legend)];
      }),
    );
    for (const [key, thumbnail] of before) if (!this.thumbnails.has(key)) thumbnail.cancel();

    const thumbnails = [...this.thumbnails.values()];
    const tabStop = this.cursor >= first && this.cursor < last ? this.cursor : first;
    const tiles = items.map((item, n) => {
      const showsStep =
        n % this.across === 0 || describePlace(item) !== describePlace(items[n - 1]);
      const props = {
        tabindex: first + n === tabStop ? 0 : -1,
        onfocus: () => (this.cursor = first + n),
      };
      return describeTile(listing, item, thumbnails[n].element, showsStep, props);
    });
    render(this.scroller.rows, tiles);
    this.drawToolbar(listing, items);
  }

  /**
   * @private
   * @param {Listing} listing
   * @param {ListedItem[]} items Those in sight.
   */
  drawToolbar(listing, items) {
    const ranges = [this.drawing, ...items.map(({ range }) => range)].filter(
      (each) => each !== null,
    );
    const size = h("input", {
      type: "range",
      min: SIZES.least,
      max: SIZES.most,
      step: 8,
      value: tileSize(current()),
      oninput: ({ target }) => change({ size: target.value }),
    });
    render(
      this.toolbar,
      listing.controls(true),
      h("output", { class: "quiet", "aria-label": "Items" }, counted(this.total, "item")),
      levelControls(listing.scene.state, ranges),
      spacer(),
      h("label", { class: "field" }, h("span", {}, "Size"), size),
    );
  }

  /**
   * @private
   * @param {KeyboardEvent} event
   */
  async onGridKey(event) {
    const arrow = arrowOf(event);
    if (!arrow) return;
    event.preventDefault();
    this.cursor = clamp(this.cursor + arrow[0] + arrow[1] * this.across, 0, this.total - 1);
    this.scroller.reveal(Math.floor(this.cursor / this.across));
    await this.fill();
    focusOn(this.scroller.rows, "[tabindex='0']");
  }
}

/** @param {State} state */
function tileSize({ size }) {
  return clamp(Number(size) || SIZES.usual, SIZES.least, SIZES.most);
}

/**
 * Returns the fields that get a line under each tile. The one that is sorted by comes first.
 * @param {Listing} listing
 */
function captionFields({ fields, selection }) {
  const names = fields.map(({ name }) => name);
  const sorted = names.filter((name) => name === selection.fields.sort);
  return [...new Set([...sorted, ...names])].slice(0, MAX_FIELDS);
}

/**
 * Returns the state in which an item is open.
 * @param {ListedItem} listed
 * @returns {State}
 */
function placeOf({ tag, step, layer, attempt, attempts, item, name }) {
  return {
    open: tag,
    step,
    layer: layer ?? undefined,
    attempt: attempts > 1 ? String(attempt) : undefined,
    write: undefined,
    item: String(item),
    name: name ?? undefined,
  };
}

/**
 * @param {Listing} listing
 * @param {ListedItem} item
 * @param {HTMLElement} thumbnail
 * @param {boolean} showsStep
 * @param {Props} props
 */
function describeTile(listing, item, thumbnail, showsStep, props) {
  const { scene, scope } = listing;
  const label = item.name ?? (scene.tag ? `#${item.item}` : `${item.tag} #${item.item}`);
  const values = new Map(item.fields);
  const place = describePlace(item);
  const lines = [label, `${item.tag}, ${place}`, ...item.fields.map((pair) => pair.join(" "))];
  const scores = captionFields(listing).map((field) => {
    const exact = values.get(field) ?? "";
    const text = Number.isNaN(numberOf(exact))
      ? exact
      : fitted(exact, numberOf(exact), FIELD_CHARACTERS);
    return h(
      "span",
      { class: "score" },
      h("span", { class: "name" }, field),
      h("b", { class: "name" }, text),
    );
  });
  return h(
    "button",
    {
      class: item.step === scene.step ? "tile current" : "tile",
      key: `${item.id} ${item.item}`,
      title: lines.join("\n"),
      "aria-label": `${label}, ${place}`,
      onclick: () => visit(placeOf(item)),
      ...props,
    },
    thumbnail,
    h(
      "span",
      { class: "caption" },
      Boolean(item.flags & (NAN | INF)) &&
        h("span", { class: "mark", title: "Its batch has NaN or Inf" }),
      h("span", { class: "name" }, h("bdi", {}, label)),
    ),
    scores,
    (item.abandoned || (showsStep && scope === "all")) &&
      h("span", { class: "step" }, place.replace("step ", "")),
  );
}

/** Loads a tile's picture and then its overlays, or says why it cannot. */
class Thumbnail {
  /**
   * @param {ListedItem} item
   * @param {number} side In the screen's pixels.
   * @param {string | undefined} levels
   * @param {OverlayLegend | undefined} legend Without one, no overlays are drawn.
   */
  constructor(item, side, levels, legend) {
    const params = { ...refer(item), item: item.item };
    const url = urlOf("thumbnail", { ...params, side, levels });
    const image = make("img", {
      src: item.inline ?? url,
      alt: "",
      decoding: "async",
      draggable: "false",
    });
    this.image = image;
    this.element = make("span", { class: "thumbnail" }, image);
    image.onload = async () => {
      image.classList.toggle("pixelated", image.naturalWidth * 2 <= image.clientWidth);
      const overlays = await legend?.load(params, side).then(
        (loaded) => paintOverlays(loaded, side),
        (error) => chip("overlays unreadable", "warn", explain(error)),
      );
      render(this.element, image, overlays);
    };
    image.onerror = async () => {
      if (!image.src) return;
      const title = await request(url).then(() => "This browser cannot show the item.", explain);
      render(this.element, h("span", { class: "unreadable", title }, "unreadable"));
    };
  }

  /** Stops the request of a tile that has scrolled past, so that those in sight do not wait for it. */
  cancel() {
    this.image.removeAttribute("src");
  }
}

/**
 * @param {import("./overlays.js").Overlays} overlays
 * @param {number} side
 */
function paintOverlays(overlays, side) {
  const { size } = overlays.found;
  const scale = side / devicePixelRatio / Math.max(...size);
  const [height, width] = size.map((length) => Math.max(1, length * scale));
  const canvas = make("canvas");
  const context = prepareCanvas(canvas, width, height);
  Object.assign(context, { globalAlpha: MASK_OPACITY, imageSmoothingEnabled: false });
  for (const mask of overlays.masks) context.drawImage(mask, 0, 0, width, height);
  context.globalAlpha = 1;
  overlays.strokeBoxes(context, (point) => point.map((at) => at * scale), false);
  return canvas;
}
