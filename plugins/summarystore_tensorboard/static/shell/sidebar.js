/** The runs, and the tags of one as a searchable tree. */

import { focusKey, h, replace, replaceIfChanged, setField } from "../lib/dom.js";
import { clamp, counted, hasPictures, matcher } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { Scroller } from "../lib/scroller.js";
import { change, go, visit } from "../lib/state.js";

const ROW_HEIGHT = 26;
// A larger tree starts with its folders closed.
const OPEN_UP_TO_TAGS = 60;

/** @typedef {{path: string, label: string, depth: number, nonfinite: boolean, tag?: Tag, open?: boolean}} Row */

export class Sidebar {
  constructor() {
    /** @type {State} */
    this.state = {};
    /** @type {Tag[]} */
    this.tags = [];
    /** @type {Row[]} */
    this.rows = [];
    /** @type {Map<string, boolean>} Folders that were opened or closed on purpose. */
    this.folds = new Map();
    this.cursor = 0;
    this.runList = h("div", { class: "runs", role: "group", "aria-label": "Runs" });
    this.places = h("div", { class: "places" });
    this.search = h("input", {
      type: "search",
      placeholder: "Filter tags (regex)",
      "aria-label": "Filter tags",
      oninput: ({ target }) => change({ filter: target.value || undefined }),
    });
    this.tree = new Scroller(
      { role: "tree", "aria-label": "Tags", onkeydown: (event) => this.onTreeKey(event) },
      () => this.drawRows(),
    );
    this.element = h(
      "nav",
      { class: "sidebar" },
      h("h2", {}, "Runs"),
      this.runList,
      this.places,
      this.search,
      this.tree.element,
    );
  }

  /**
   * @param {State} state
   * @param {Run[]} runs
   * @param {Run} run
   * @param {Tag[]} tags
   */
  update(state, runs, run, tags) {
    const moved = state.tag !== this.state.tag;
    const same = !moved && tags === this.tags && state.filter === this.state.filter;
    [this.state, this.tags] = [state, tags];
    setField(this.search, state.filter ?? "");
    const marks = runs.map((each) => [each.label, each.nonfiniteCount > 0, each.lossCount > 0]);
    replaceIfChanged(this.runList, [marks, run.label], () =>
      runs.map((each) => runButton(each, each === run)),
    );
    const place = state.tag === undefined ? (state.view ?? "overview") : "";
    const pictures = tags.some((tag) => hasPictures(tag.kind));
    replaceIfChanged(this.places, [place, pictures], () => [
      entry("overview", place === "overview", () => go({}), icon("overview"), "Overview"),
      pictures &&
        entry(
          "gallery",
          place === "gallery",
          () => go({ view: "gallery" }),
          icon("gallery"),
          "Gallery",
        ),
    ]);
    if (same) return;
    if (moved) for (const folder of foldersOf(state.tag ?? "")) this.folds.set(folder, true);
    this.listRows();
    const selected = this.rows.findIndex((row) => row.tag && row.path === state.tag);
    if (moved && selected >= 0) this.tree.reveal((this.cursor = selected));
    this.drawRows();
  }

  /** @param {KeyboardEvent} event */
  onKey({ key }) {
    if (key === "/") this.search.focus();
    return key === "/";
  }

  /** @private */
  listRows() {
    const matches = matcher(this.state.filter ?? "");
    const { compare } = new Intl.Collator("en", { numeric: true });
    const tags = this.tags.filter((tag) => matches(tag.name));
    const bad = new Set(tags.filter((tag) => tag.nonfinite).flatMap((tag) => foldersOf(tag.name)));
    const startsOpen = this.state.filter !== undefined || tags.length <= OPEN_UP_TO_TAGS;
    /**
     * @param {Tag[]} members
     * @param {string} prefix
     * @param {number} depth
     * @returns {Row[]}
     */
    const list = (members, prefix, depth) =>
      [...group(members, prefix)]
        .sort(([a], [b]) => compare(a, b))
        .flatMap(([label, inside]) => {
          // A folder of one tag would only add a click.
          if (inside.length === 1) {
            const [tag] = inside;
            return {
              path: tag.name,
              label: tag.name.slice(prefix.length),
              depth,
              nonfinite: tag.nonfinite > 0,
              tag,
            };
          }
          const path = prefix + label;
          const open = this.folds.get(path) ?? startsOpen;
          const folder = { path, label: label.slice(0, -1), depth, nonfinite: bad.has(path), open };
          return [folder, ...(open ? list(inside, path, depth + 1) : [])];
        });
    this.rows = list(tags, "", 0);
    this.tree.resize(Math.max(1, this.rows.length), ROW_HEIGHT);
  }

  /** @private */
  drawRows() {
    const [first, last] = this.tree.range();
    // Tab lands on one row only, and the arrows move on from there.
    const reachable =
      this.cursor >= first && this.cursor < Math.min(last, this.rows.length) ? this.cursor : first;
    const items = this.rows.slice(first, last).map((row, n) =>
      h(
        "button",
        {
          class: "entry",
          role: "treeitem",
          "data-key": `row ${first + n}`,
          "aria-level": row.depth + 1,
          "aria-label": row.path,
          "aria-expanded": row.tag ? undefined : String(row.open),
          "aria-selected": String(Boolean(row.tag) && row.path === this.state.tag),
          tabindex: first + n === reachable ? 0 : -1,
          title: row.tag
            ? `${row.path}\n${row.tag.kind}, ${counted(row.tag.count, "write")}`
            : row.path,
          style: `padding-left: ${12 + 14 * Math.min(row.depth, 8)}px`,
          onclick: () => this.activate(first + n),
          onfocus: () => (this.cursor = first + n),
        },
        icon(row.tag?.kind ?? (row.open ? "down" : "right")),
        h("span", { class: "name" }, row.label),
        row.nonfinite && !row.open && nonfiniteMark(),
      ),
    );
    replace(this.tree.rows, ...items, !this.rows.length && h("p", { class: "quiet" }, "No tags."));
  }

  /**
   * @private
   * @param {number} index
   */
  activate(index) {
    const row = this.rows[index];
    if (row.tag) return go({ tag: row.path });
    this.folds.set(row.path, !row.open);
    this.listRows();
    this.drawRows();
  }

  /**
   * @private
   * @param {KeyboardEvent} event
   */
  onTreeKey(event) {
    if (event.shiftKey) return;
    const move = { ArrowUp: -1, ArrowDown: 1, Home: -Infinity, End: Infinity }[event.key];
    const row = this.rows[this.cursor];
    if (move !== undefined) {
      const next = clamp(this.cursor + move, 0, this.rows.length - 1);
      this.tree.reveal(next);
      this.drawRows();
      focusKey(this.tree.rows, `row ${next}`);
    } else if (row && !row.tag && event.key === (row.open ? "ArrowLeft" : "ArrowRight")) {
      this.activate(this.cursor);
    } else return;
    event.preventDefault();
  }
}

/**
 * @param {Run} run
 * @param {boolean} selected
 */
function runButton(run, selected) {
  const button = entry(
    `run ${run.label}`,
    selected,
    () => visit({ run: run.label, attempt: undefined, range: undefined }),
    h("span", { class: "radio" }),
    h(
      "span",
      { class: "name" },
      run.label === "." ? `. (${run.logdir.split(/[\\/]/).findLast(Boolean)})` : run.label,
    ),
    run.lossCount > 0 &&
      h("span", { class: "damage", title: "Damaged or missing data" }, icon("warning")),
    run.nonfiniteCount > 0 && nonfiniteMark(),
  );
  button.title = run.label;
  return button;
}

/**
 * @param {string} key
 * @param {boolean} selected
 * @param {() => void} onclick
 * @param {import("../lib/dom.js").Child[]} children
 */
function entry(key, selected, onclick, ...children) {
  return h(
    "button",
    { class: "entry", "data-key": key, "aria-current": String(selected), onclick },
    ...children,
  );
}

function nonfiniteMark() {
  return h("span", { class: "mark", title: "Has NaN or Inf" });
}

/** @param {string} tag */
function foldersOf(tag) {
  return [...tag.matchAll(/\//g)].map(({ index }) => tag.slice(0, index + 1));
}

/**
 * Tags by the part of their name that follows `prefix`, up to and with the next slash.
 * @param {Tag[]} tags
 * @param {string} prefix
 */
function group(tags, prefix) {
  /** @type {Map<string, Tag[]>} */
  const groups = new Map();
  for (const tag of tags) {
    const label = tag.name.slice(
      prefix.length,
      tag.name.indexOf("/", prefix.length) + 1 || undefined,
    );
    if (!groups.has(label)) groups.set(label, []);
    groups.get(label)?.push(tag);
  }
  return groups;
}
