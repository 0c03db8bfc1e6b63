/** Shows the rows of a table, or the items of a batch of tensors, a page at a time. */

import { chip, linkButton, sortingTitle, spacer } from "../lib/controls.js";
import { h, make, render } from "../lib/dom.js";
import { go, remember } from "../lib/state.js";
import { Listing } from "./listing.js";

const ROWS_A_PAGE = 100;

/** @implements {View} */
export default class TableView {
  constructor() {
    this.sheet = make("div", { class: "sheet flush", tabindex: 0, "aria-label": "Table" });
    this.element = make("div", { class: "column" });
    /** @type {Scene | undefined} */
    this.scene = undefined;
    this.start = 0;
  }

  /** @param {Scene} scene */
  async update(scene) {
    const listing = await Listing.load(scene, "all");
    const item = await this.itemToShow(scene, listing);
    const { start, items, pager } = await listing.pageWith(item, ROWS_A_PAGE, "row");
    const pages = h("output", { "aria-label": "Rows" }, pager);
    render(
      this.element,
      h("div", { class: "toolbar" }, listing.controls(false), spacer(), pages),
      this.sheet,
    );
    render(this.sheet, describeTable(listing, items));
    if (start !== this.start) this.sheet.scrollTop = 0;
    [this.scene, this.start] = [scene, start];
    return listing.takeaway();
  }

  /**
   * Returns the number of a row whose page to show. Choosing a step turns to its rows, and new data
   * never turns the page under someone who has paged or scrolled.
   * @private
   * @param {Scene} scene
   * @param {Listing} listing
   */
  async itemToShow({ state }, listing) {
    if (listing.selection.choosesItems) return state.item;
    const hasStepped = this.scene !== undefined && this.scene.state.step !== state.step;
    if (hasStepped && state.item === this.scene?.state.item) remember({ item: undefined });
    else if (state.item !== undefined) return state.item;
    else if (this.sheet.scrollTop > 0) return String(this.start);
    return String(await listing.offsetOfScene());
  }
}

/**
 * @param {Listing} listing
 * @param {ListedItem[]} items
 */
function describeTable({ scene: { state }, fields: known }, items) {
  const own = items.flatMap(({ fields }) => fields.map(([name]) => name));
  const names = [...new Set([...known.map(({ name }) => name), ...own])];
  const hasLayers = items.some(({ layer }) => layer !== null);
  const hasNames = items.some(({ name }) => name !== null);
  const hasValues = items.some(({ kind }) => kind === "tensor");
  /** @param {Child} content */
  const cell = (content) => h("td", { class: "mono" }, content);
  const rows = items.map((item) => {
    const values = new Map(item.fields);
    return h(
      "tr",
      { key: `${item.id} ${item.item}` },
      cell([item.step, item.abandoned && chip("abandoned", "warn")]),
      hasLayers && cell(item.layer),
      hasNames && cell(item.name),
      names.map((name) => cell(values.get(name))),
      hasValues && cell(linkButton(item.values ?? "Show", () => openArray(item), "Show as array")),
    );
  });
  const titles = h(
    "tr",
    {},
    sortingTitle("step", "step", state),
    hasLayers && h("th", { scope: "col" }, "layer"),
    hasNames && sortingTitle("name", "name", state),
    names.map((name) => sortingTitle(name, name, state)),
    hasValues && h("th", { scope: "col" }, "values"),
  );
  return h("table", { class: "data whole" }, h("thead", {}, titles), h("tbody", {}, rows));
}

/** @param {ListedItem} item */
function openArray({ tag, step, layer, attempt, item, shape }) {
  const cell = shape.map((_, axis) => (axis ? 0 : item)).join();
  go({
    tag,
    step,
    layer: layer ?? undefined,
    attempt: String(attempt),
    view: "array",
    at: cell,
    cell,
  });
}
