/** Every image and video of a tag or a run, as a grid. */

import { explain, get, refer, request, serially, urlOf } from "../lib/api.js";
import { arrowOf } from "../lib/camera.js";
import { focusKey, h, replace, replaceIfChanged, select, setField } from "../lib/dom.js";
import { INF, NAN, clamp, counted, hasPictures } from "../lib/format.js";
import { Scroller } from "../lib/scroller.js";
import { extractCommand, literal, readerLine } from "../lib/snippets.js";
import { change, visit } from "../lib/state.js";
import { Lightbox } from "./lightbox.js";

const ITEMS_A_REQUEST = 32;
const CAPTION_PIXELS = 20;
const SIZES = { least: 56, usual: 112, most: 360 };

/** @implements {View} */
export class GalleryView {
  constructor() {
    /** @type {Scene | undefined} */
    this.scene = undefined;
    /** @type {Params} What to list. */
    this.listing = {};
    this.stamp = "";
    this.total = 0;
    this.across = 1;
    this.cursor = 0;
    /** @type {Map<string, HTMLElement>} Kept while in sight, so that scrolling reloads nothing. */
    this.tiles = new Map();
    /** @type {Lightbox | undefined} */
    this.lightbox = undefined;
    this.search = h("input", {
      type: "search",
      placeholder: "Search by name",
      "aria-label": "Search by name",
      oninput: ({ target }) => change({ search: target.value || undefined }),
    });
    this.scope = h("span");
    this.count = h("output", { class: "quiet", "aria-label": "Items" });
    this.size = h("input", {
      type: "range",
      min: SIZES.least,
      max: SIZES.most,
      step: 8,
      oninput: ({ target }) => change({ size: target.value }),
    });
    this.fill = serially(() => this.fillRows());
    this.scroller = new Scroller(
      { "aria-label": "Items", role: "group", onkeydown: (event) => this.onGridKey(event) },
      () => this.fill().catch((error) => replace(this.count, explain(error))),
    );
    const sizeField = h("label", { class: "field" }, h("span", {}, "Size"), this.size);
    const toolbar = h(
      "div",
      { class: "toolbar" },
      this.search,
      this.scope,
      this.count,
      h("span", { class: "spacer" }),
      sizeField,
    );
    this.grid = h("div", { class: "gallery" }, toolbar, this.scroller.element);
    this.element = h("div", { class: "layers" }, this.grid);
  }

  /** @param {Scene} scene */
  async update(scene) {
    const { state, run, tag, step, item } = scene;
    const before = this.scene;
    const listing = {
      run: run.label,
      tag: tag?.name,
      search: state.search,
      only_step: state.scope === "step" ? step : undefined,
    };
    const relisted = JSON.stringify(listing) !== JSON.stringify(this.listing);
    [this.scene, this.listing, this.stamp] = [scene, listing, tag?.stamp ?? run.version];
    this.grid.inert = Boolean(item);
    if (item) {
      if (!this.lightbox)
        this.element.append((this.lightbox = new Lightbox((by) => this.browse(by))).element);
      return this.lightbox.update(scene, item);
    }
    this.lightbox?.element.remove();
    this.lightbox = undefined;

    setField(this.search, state.search ?? "");
    this.size.value = state.size ?? String(SIZES.usual);
    replaceIfChanged(this.scope, state.scope ?? "", () => [
      select(
        "Show",
        [
          ["", "all steps"],
          ["step", "this step"],
        ],
        state.scope ?? "",
        (scope) => change({ scope: scope || undefined }),
      ),
    ]);
    // A search starts at its first match, and a gallery without one at the current step.
    const moved = relisted ? state.search === undefined : before?.step !== step;
    const [{ total }, offset] = await Promise.all([
      this.page(0),
      before?.item
        ? this.offsetOf(before.item)
        : moved
          ? get("offset", { ...listing, at_step: step }, this.stamp)
          : null,
    ]);
    this.total = total;
    replace(this.count, counted(total, "item"));
    this.arrange();
    if (offset !== null) this.cursor = Math.min(offset, total - 1);
    if (before?.item) this.scroller.reveal(Math.floor(this.cursor / this.across));
    else if (offset !== null || relisted)
      this.scroller.top = Math.floor((offset ?? 0) / this.across);
    await this.fill();
    if (before?.item) focusKey(this.grid, `tile ${this.cursor}`);

    const names = (tag ? [tag] : scene.tags.filter(({ kind }) => hasPictures(kind))).map(
      ({ name }) => name,
    );
    const steps = listing.only_step === undefined ? "" : `, ${step}`;
    return {
      python: readerLine(
        run,
        `.summaries(${literal(run.name)}, ${tag ? literal(tag.name) : `[${names.map(literal).join(", ")}]`}${steps})`,
      ),
      command: extractCommand(run, names, listing.only_step),
    };
  }

  /** @param {KeyboardEvent} event */
  onKey(event) {
    return this.lightbox?.onKey(event) ?? false;
  }

  /**
   * @private
   * @param {number} number
   * @returns {Promise<{total: number, items: ListedItem[]}>}
   */
  page(number) {
    return get(
      "items",
      { ...this.listing, start: number * ITEMS_A_REQUEST, count: ITEMS_A_REQUEST },
      this.stamp,
    );
  }

  /**
   * @private
   * @param {Item} item
   * @returns {Promise<number | null>}
   */
  offsetOf({ summary, item }) {
    return get("offset", { ...this.listing, ...refer(summary, "at_"), at_item: item }, this.stamp);
  }

  /**
   * Opens a neighbour of the item that is open.
   * @private
   * @param {number} by
   */
  async browse(by) {
    const offset = this.scene?.item ? await this.offsetOf(this.scene.item) : null;
    if (offset === null || offset + by < 0) return;
    const { items } = await get(
      "items",
      { ...this.listing, start: offset + by, count: 1 },
      this.stamp,
    );
    if (items.length) change(placeOf(items[0]));
  }

  /** @private */
  arrange() {
    const width = this.scroller.rows.clientWidth;
    const firstItem = this.scroller.top * this.across;
    const across = Math.max(1, Math.round(width / this.size.valueAsNumber));
    const height = Math.floor(width / across) + CAPTION_PIXELS;
    const resized = across !== this.across || height !== this.scroller.rowHeight;
    this.across = across;
    this.scroller.resize(Math.ceil(this.total / across), height);
    this.scroller.rows.style.grid = `auto-flow ${height}px / repeat(${across}, minmax(0, 1fr))`;
    if (resized) this.scroller.top = firstItem / across;
  }

  /** @private */
  async fillRows() {
    const { scene } = this;
    if (!scene || scene.item) return;
    this.arrange();
    const [first, last] = this.scroller
      .range()
      .map((row) => Math.min(this.total, row * this.across));
    const firstPage = Math.floor(first / ITEMS_A_REQUEST);
    const pageCount = Math.ceil(last / ITEMS_A_REQUEST) - firstPage;
    const pages = await Promise.all(
      Array.from({ length: pageCount }, (_, n) => this.page(firstPage + n)),
    );
    const items = pages
      .flatMap((page) => page.items)
      .slice(first % ITEMS_A_REQUEST)
      .slice(0, last - first);
    // Few sizes, so that the browser's and the server's caches are of use.
    const side = clamp(
      2 ** Math.ceil(Math.log2((this.scroller.rowHeight - CAPTION_PIXELS) * devicePixelRatio)),
      128,
      1024,
    );
    const reachable = this.cursor >= first && this.cursor < last ? this.cursor : first;
    const tiles = new Map(
      items.map((item, n) => {
        const key = `${item.id} ${item.item} ${side}`;
        const tile = this.tiles.get(key) ?? makeTile(scene, item, side);
        tile.dataset.key = `tile ${first + n}`;
        tile.tabIndex = first + n === reachable ? 0 : -1;
        tile.onfocus = () => (this.cursor = first + n);
        tile.classList.toggle("current", item.step === scene.step);
        const leads = n % this.across === 0 || item.step !== items[n - 1].step;
        tile.classList.toggle("leads", leads && scene.state.scope !== "step");
        return [key, tile];
      }),
    );
    // Thumbnails that scrolled past must not stay in the queue ahead of those in sight.
    for (const [key, tile] of this.tiles)
      if (!tiles.has(key)) tile.querySelector("img")?.removeAttribute("src");
    this.tiles = tiles;
    replace(this.scroller.rows, ...tiles.values());
  }

  /**
   * @private
   * @param {KeyboardEvent} event
   */
  async onGridKey(event) {
    const arrow = arrowOf(event);
    if (!arrow) return;
    event.preventDefault();
    const cursor = (this.cursor = clamp(
      this.cursor + arrow[0] + arrow[1] * this.across,
      0,
      this.total - 1,
    ));
    this.scroller.reveal(Math.floor(cursor / this.across));
    await this.fill();
    focusKey(this.grid, `tile ${cursor}`);
  }
}

/**
 * @param {ListedItem} listed
 * @returns {State}
 */
function placeOf({ tag, step, attempt, attempts, item, name }) {
  return {
    open: tag,
    step,
    attempt: attempts > 1 ? String(attempt) : undefined,
    item: String(item),
    name: name ?? undefined,
  };
}

/**
 * @param {Scene} scene
 * @param {ListedItem} listed
 * @param {number} side
 */
function makeTile({ run, tag }, listed, side) {
  const { step, item, name, flags, inline } = listed;
  const label = name ?? (tag ? `#${item}` : `${listed.tag} #${item}`);
  const url = () => urlOf("thumbnail", { ...refer({ ...listed, run: run.label }), item, side });
  const image = h("img", { src: inline ?? url(), alt: "", decoding: "async", draggable: "false" });
  image.onload = () =>
    image.classList.toggle("pixelated", image.naturalWidth * 2 <= image.clientWidth);
  image.onerror = async () => {
    if (!image.src) return;
    const reason = await request(url()).then(() => "This browser cannot show the item.", explain);
    image.replaceWith(h("span", { class: "unreadable", title: reason }, "unreadable"));
  };
  return h(
    "button",
    {
      class: "tile",
      title: `${label}\n${listed.tag}, step ${step}`,
      "aria-label": `${label}, step ${step}`,
      onclick: () => visit(placeOf(listed)),
    },
    image,
    h(
      "span",
      { class: "caption" },
      Boolean(flags & (NAN | INF)) &&
        h("span", { class: "mark", title: "Its batch has NaN or Inf" }),
      h("span", { class: "name" }, h("bdi", {}, label)),
    ),
    h("span", { class: "step" }, step),
  );
}
