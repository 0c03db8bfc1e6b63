/**
 * Chooses which items a gallery, a table or a page of clips lists, and in what order.
 *
 * A `Listing` turns the state into one selection. The controls, the pages that are fetched, the
 * Python line and the command all come from it.
 */

import { get, refer } from "../lib/api.js";
import { iconButton, menu, removableChip, searchField, select, toggle } from "../lib/controls.js";
import { h } from "../lib/dom.js";
import { clamp, counted, grouped, hasPictures, matcher } from "../lib/format.js";
import { change, parseIndex, parseStrings } from "../lib/state.js";
import { levelsOf } from "./levels.js";

const OPERATORS = ["<", "<=", ">", ">=", "==", "!="];
/** @type {Option[]} */
const SCOPES = [
  ["all", "all steps"],
  ["step", "this step"],
];

/** @typedef {{name: string, text: boolean}} Field */

export class Listing {
  /**
   * @param {Scene} scene
   * @param {"all" | "step"} usualScope
   */
  static async load(scene, usualScope) {
    const { run, tag } = scene;
    const fields = tag ? await get("fields", { run: run.label, tag: tag.name }, tag.stamp) : [];
    return new Listing(scene, fields, usualScope);
  }

  /**
   * @param {Scene} scene
   * @param {Field[]} fields
   * @param {"all" | "step"} usualScope
   */
  constructor(scene, fields, usualScope) {
    const { state, run, tag, tags, step, summary } = scene;
    this.scene = scene;
    this.fields = fields;
    this.stamp = tag?.stamp ?? run.version;
    this.scope = state.scope === "all" || state.scope === "step" ? state.scope : usualScope;
    const matches = matcher(state.filter);
    const shown = tag ? [tag] : tags.filter(({ name, kind }) => hasPictures(kind) && matches(name));
    // Each tag has its own fields, so only the items of one can be ranked.
    const ranking = tag && {
      where: conditionsOf(state, fields),
      sort: state.sort,
      descending: state.sort !== undefined && state.descending !== undefined,
      top: parseIndex(state.top, Number.MAX_SAFE_INTEGER) || undefined,
    };
    this.selection = scene.selection.with({
      tags: shown.map(({ name }) => name),
      steps: this.scope === "step" ? [step, step] : undefined,
      at: this.scope === "step" && tag ? (summary?.layer ?? undefined) : undefined,
      search: state.search,
      ...ranking,
    });
    // The names of thousands of tags would not fit in an address, and all is the route's default.
    const isAllPictures = !tag && state.filter === undefined;
    this.params = this.selection.with(isAllPictures ? { tags: undefined } : {}).params();
  }

  /**
   * Fetches `count` items, from the one numbered `start`.
   * @param {number} start
   * @param {number} count
   * @returns {Promise<{total: number, items: ListedItem[]}>}
   */
  page(start, count) {
    const levels = levelsOf(this.scene.state);
    return get("items", { ...this.params, start, count, levels }, this.stamp);
  }

  /**
   * Fetches the page that holds an item, and describes the buttons that turn it.
   * @param {string | undefined} item Its number, as the state has it.
   * @param {number} size
   * @param {string} noun
   */
  async pageWith(item, size, noun) {
    const { total } = await this.page(0, 0);
    const start = Math.floor(parseIndex(item, total) / size) * size;
    const { items } = await this.page(start, size);
    const pager = total > size ? describePager(start, total, size) : counted(total, noun);
    return { total, start, items, pager };
  }

  /**
   * Returns where the write or layer that was picked starts, or else the scene's step.
   * @returns {Promise<number>}
   */
  async offsetOfScene() {
    const { state, summary, step } = this.scene;
    const isPicked = summary?.count && (state.attempt ?? state.layer) !== undefined;
    const offset = isPicked ? await this.offsetOf({ summary, item: 0 }) : null;
    return offset ?? get("offset", { ...this.params, at_step: step }, this.stamp);
  }

  /**
   * Returns the number of an item, or null if it is not listed.
   * @param {Pick<Item, "summary" | "item">} item
   * @returns {Promise<number | null>}
   */
  offsetOf({ summary, item }) {
    const params = { ...this.params, ...refer(summary, "at_"), at_item: item };
    return get("offset", params, this.stamp);
  }

  /** @param {boolean} withSortMenu A table is sorted by its titles instead. */
  controls(withSortMenu) {
    const { fields, scope } = this;
    const { sort, descending, top, where = [] } = this.selection.fields;
    /** @type {Option[]} */
    const orders = [["", "step"], "name", ...fields.map(({ name }) => name)];
    const hasMenu = withSortMenu && this.scene.tag !== undefined;
    return [
      searchField(
        "Search",
        "search",
        fields.some(({ text }) => text) ? "Search names and text" : "Search by name",
      ),
      select("Show", SCOPES, scope, (scope) => change({ scope })),
      hasMenu &&
        select("Sort by", orders, sort ?? "", (sort) =>
          change(sort ? { sort } : { sort: undefined, descending: undefined, top: undefined }),
        ),
      hasMenu &&
        sort &&
        toggle("Descending", Boolean(descending), (on) =>
          change({ descending: on ? "1" : undefined }),
        ),
      (sort !== undefined || top !== undefined) && topField(top),
      fields.length > 0 && conditionForm(where, fields),
      where.map(({ field, operator, value }, n) =>
        removableChip(`${field} ${operator} ${value}`, "warn", () =>
          setConditions(where.toSpliced(n, 1)),
        ),
      ),
    ];
  }

  /**
   * Returns the Python line and the command that give the listed items. Unless they are filtered,
   * ranked or rows of a table, the line gives the items themselves, and else a frame of them.
   * @returns {Takeaway}
   */
  takeaway() {
    const { selection } = this;
    if (!selection.fields.tags?.length) return {};
    const isTable = selection.choosesItems || this.scene.tag?.kind === "table";
    return {
      python: isTable ? selection.pythonTable() : selection.python("items"),
      command: selection.extract(),
    };
  }
}

/**
 * Says where an item was written, for a caption or a tooltip.
 * @param {ListedItem} item
 */
export function describePlace({ step, layer, abandoned }) {
  const parts = [`step ${step}`, layer !== null && `layer ${layer}`, abandoned && "abandoned"];
  return parts.filter(Boolean).join(", ");
}

/**
 * Reads the state's `where`, which lists a field, an operator and a value for each condition.
 * @param {State} state
 * @param {Field[]} fields
 * @returns {Condition[]}
 */
function conditionsOf({ where }, fields) {
  const words = parseStrings(where) ?? [];
  const conditions = Array.from({ length: Math.floor(words.length / 3) }, (_, n) => {
    const [field, operator, value] = words.slice(3 * n);
    const isText = fields.find(({ name }) => name === field)?.text ?? field === "name";
    return { field, operator, value: isText ? value : (typedNumber(value) ?? value), isText };
  });
  return conditions.filter(({ operator }) => OPERATORS.includes(operator));
}

/** @param {Condition[]} conditions */
function setConditions(conditions) {
  const words = conditions.flatMap(({ field, operator, value }) => [field, operator, value]);
  change({ where: words.length ? JSON.stringify(words) : undefined });
}

/**
 * Spells a typed number or boolean as `where` reads it, or returns null if it is neither.
 * @param {string} text
 */
function typedNumber(text) {
  const typed = text.trim().toLowerCase();
  if (typed === "true" || typed === "false") return typed;
  // A large integer keeps its every digit.
  if (/^[+-]?\d+$/.test(typed)) return String(BigInt(typed));
  return typed && Number.isFinite(Number(typed)) ? String(Number(typed)) : null;
}

/**
 * Describes the form that adds a condition. Nothing counts until it is submitted.
 * @param {Condition[]} conditions
 * @param {Field[]} fields
 */
function conditionForm(conditions, fields) {
  /** @param {SubmitEvent & {currentTarget: HTMLFormElement}} event */
  function onsubmit(event) {
    event.preventDefault();
    const [field, operator] = [...event.currentTarget.querySelectorAll("select")];
    const [input] = event.currentTarget.querySelectorAll("input");
    const isText = fields[field.selectedIndex].text;
    const value = isText ? input.value : typedNumber(input.value);
    if (value === null) {
      input.setCustomValidity(
        `${field.value} holds numbers. Type one, such as 0.5, or true or false.`,
      );
      input.reportValidity();
      return;
    }
    input.value = "";
    setConditions([...conditions, { field: field.value, operator: operator.value, value, isText }]);
  }
  /** @param {{currentTarget: HTMLFormElement}} event */
  const oninput = ({ currentTarget }) =>
    currentTarget.querySelector("input")?.setCustomValidity("");
  return h(
    "form",
    { class: "field", onsubmit, oninput },
    h("span", {}, "Where"),
    menu(
      "Filter by field",
      fields.map(({ name }) => name),
      {},
    ),
    menu("Comparison", OPERATORS, {}),
    h("input", { class: "number", placeholder: "value", "aria-label": "Value to compare with" }),
    h("button", { class: "toggle" }, "Apply"),
  );
}

/** @param {number | undefined} top */
function topField(top) {
  const input = h("input", {
    type: "number",
    class: "number",
    min: 1,
    placeholder: "all",
    value: top ?? "",
    oninput: ({ target }) => change({ top: target.value || undefined }),
  });
  return h("label", { class: "field" }, h("span", {}, "Top"), input);
}

/**
 * @param {number} start
 * @param {number} total
 * @param {number} size
 */
function describePager(start, total, size) {
  /** @param {number} item */
  const turnTo = (item) => change({ item: String(clamp(item, 0, total - 1)) });
  return h(
    "span",
    { class: "field" },
    iconButton("left", "Earlier items", () => turnTo(start - size)),
    `${grouped(start + 1)} to ${grouped(Math.min(total, start + size))} of ${grouped(total)}`,
    iconButton("right", "Later items", () => turnTo(start + size)),
  );
}
