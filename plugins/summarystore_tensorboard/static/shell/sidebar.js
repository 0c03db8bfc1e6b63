/**
 * Draws the sidebar: the runs, the views of a whole run, and the tags of the chosen run.
 *
 * Runs and tags both have slashes in their names, so both are shown by the same `Tree`.
 */

import { icon, searchField } from "../lib/controls.js";
import { focusOn, h, make, render } from "../lib/dom.js";
import { clamp, compareNames, counted, hasPictures, matcher } from "../lib/format.js";
import { Scroller } from "../lib/scroller.js";
import { current, go, visit } from "../lib/state.js";

const ROW_HEIGHT = 26;
// A longer list starts with its folders closed.
const OPEN_UP_TO = { runs: 12, tags: 60 };

/**
 * @typedef {object} Leaf A run or a tag.
 * @property {string} path
 * @property {Child} symbol
 * @property {string} [label] It replaces the last part of the path.
 * @property {string} [details] Hovering shows them.
 * @property {boolean} nonfinite
 * @property {boolean} [damaged]
 */

/**
 * @typedef {object} Row
 * @property {string} path That of a folder ends in a slash.
 * @property {string} label
 * @property {number} depth
 * @property {Leaf[]} leaves A folder has several.
 * @property {boolean} [open] Only a folder has it.
 */

export class Sidebar {
  constructor() {
    this.runs = new Tree("Runs", chooseRun);
    this.tags = new Tree("Tags", (tag) => go({ tag }));
    /** @type {unknown[]} The tree of tags was last made from these. */
    this.tagInputs = [];
    this.element = make("nav", { class: "sidebar" });
  }

  /**
   * @param {State} state
   * @param {Run[]} runs
   * @param {Run | undefined} run
   * @param {Tag[]} tags
   */
  update(state, runs, run, tags) {
    /** @type {(name: string, view: string | undefined, text: string) => Description} */
    const place = (name, view, text) => {
      const isShown = state.tag === undefined && state.view === view;
      const props = { "aria-current": String(isShown), onclick: () => go({ view }) };
      return h("button", { class: "entry", ...props }, icon(name), text);
    };
    render(
      this.element,
      h("h2", {}, "Runs"),
      (runs.length > 1 || state.runs !== undefined) &&
        searchField("Filter runs", "runs", "Filter runs (regex)"),
      this.runs.element,
      h(
        "div",
        { class: "places" },
        run && place("runs", "runs", "Compare runs"),
        run && runs.length > 1 && place("difference", "difference", "Side by side"),
        run && place("overview", undefined, "Overview"),
        tags.some(({ kind }) => hasPictures(kind)) && place("gallery", "gallery", "Gallery"),
      ),
      searchField("Filter tags", "filter", "Filter tags (regex)"),
      this.tags.element,
    );
    const [matchesRun, matchesTag] = [matcher(state.runs), matcher(state.filter)];
    const shownRuns = runs.filter((each) => each === run || matchesRun(each.label));
    this.runs.update(
      shownRuns.map(runLeaf),
      run?.label,
      state.runs !== undefined || shownRuns.length <= OPEN_UP_TO.runs,
    );
    // Sorting thousands of tags again would slow every change of step.
    const inputs = [tags, state.filter, state.tag];
    if (inputs.every((input, n) => input === this.tagInputs[n])) return;
    this.tagInputs = inputs;
    const shownTags = tags.filter(({ name }) => matchesTag(name));
    this.tags.update(
      shownTags.map(tagLeaf),
      state.tag,
      state.filter !== undefined || shownTags.length <= OPEN_UP_TO.tags,
    );
  }

  /** @param {KeyboardEvent} event */
  onKey({ key }) {
    if (key === "/") focusOn(this.element, "[aria-label='Filter tags']");
    return key === "/";
  }
}

/** @param {string} run */
function chooseRun(run) {
  const { view, tag } = current();
  const showsSeveralRuns = tag === undefined && view !== undefined && view !== "gallery";
  if (showsSeveralRuns) go({ run, range: undefined });
  else visit({ run, attempt: undefined, range: undefined });
}

/**
 * @param {Run} run
 * @returns {Leaf}
 */
function runLeaf({ label, logdir, nonfiniteCount, lossCount, heldBack }) {
  return {
    path: label,
    symbol: h("span", { class: "radio" }),
    label: label === "." ? `. (${logdir.split(/[\\/]/).findLast(Boolean)})` : undefined,
    nonfinite: nonfiniteCount > 0,
    damaged: lossCount > 0 || heldBack.length > 0,
  };
}

/**
 * @param {Tag} tag
 * @returns {Leaf}
 */
function tagLeaf({ name, kind, count, nonfinite }) {
  const details = `${kind}, ${counted(count, "write")}`;
  return { path: name, symbol: icon(kind), details, nonfinite: nonfinite > 0 };
}

/** Shows names in their folders. It is one stop for the Tab key, and the arrows move within it. */
class Tree {
  /**
   * @param {string} label
   * @param {(path: string) => void} choose
   */
  constructor(label, choose) {
    this.label = label;
    this.choose = choose;
    /** @type {Leaf[]} */
    this.leaves = [];
    /** @type {Row[]} */
    this.rows = [];
    /** @type {Map<string, boolean>} These folders were opened or closed on purpose. */
    this.folds = new Map();
    /** @type {string | undefined} */
    this.selected = undefined;
    this.startsOpen = true;
    this.cursor = 0;
    const props = { class: label.toLowerCase(), role: "tree", "aria-label": label };
    this.scroller = new Scroller({ ...props, onkeydown: (event) => this.onKey(event) }, () =>
      this.draw(),
    );
    this.element = this.scroller.element;
  }

  /**
   * @param {Leaf[]} leaves
   * @param {string | undefined} selected
   * @param {boolean} startsOpen
   */
  update(leaves, selected, startsOpen) {
    const hasMoved = selected !== this.selected;
    Object.assign(this, { leaves, selected, startsOpen });
    if (hasMoved && selected)
      for (const { index } of selected.matchAll(/\//g))
        this.folds.set(selected.slice(0, index + 1), true);
    this.list();
    const row = this.rows.findIndex(({ path, open }) => open === undefined && path === selected);
    if (hasMoved && row >= 0) this.scroller.reveal((this.cursor = row));
    this.draw();
  }

  /** @private */
  list() {
    this.rows = rowsOf(this.leaves, (path) => this.folds.get(path) ?? this.startsOpen);
    this.scroller.resize(Math.max(1, this.rows.length), ROW_HEIGHT);
  }

  /** @private */
  draw() {
    const [first, last] = this.scroller.range();
    const rows = this.rows.slice(first, last);
    const tabStop = this.cursor >= first && this.cursor < first + rows.length ? this.cursor : first;
    render(
      this.scroller.rows,
      rows.map((row, n) => this.describe(row, first + n, first + n === tabStop)),
      !this.rows.length && h("p", { class: "quiet" }, `No ${this.label.toLowerCase()}.`),
    );
  }

  /**
   * @private
   * @param {Row} row
   * @param {number} number
   * @param {boolean} isTabStop
   */
  describe({ path, label, depth, leaves, open }, number, isTabStop) {
    const leaf = open === undefined ? leaves[0] : undefined;
    // An open folder leaves the marks to its rows.
    const marked = open ? [] : leaves;
    return h(
      "button",
      {
        class: "entry",
        role: "treeitem",
        key: path,
        "aria-level": depth + 1,
        "aria-label": path,
        "aria-expanded": leaf ? undefined : String(open),
        "aria-selected": String(leaf !== undefined && path === this.selected),
        tabindex: isTabStop ? 0 : -1,
        title: [path, leaf?.details].filter(Boolean).join("\n"),
        style: `padding-left: ${12 + 14 * Math.min(depth, 8)}px`,
        onclick: () => this.activate(number),
        onfocus: () => (this.cursor = number),
      },
      leaf?.symbol ?? icon(open ? "down" : "right"),
      h("span", { class: "name" }, leaf?.label ?? label),
      marked.some(({ damaged }) => damaged) &&
        h("span", { class: "damage", title: "Damaged or missing data" }, icon("warning")),
      marked.some(({ nonfinite }) => nonfinite) &&
        h("span", { class: "mark", title: "Has NaN or Inf" }),
    );
  }

  /**
   * @private
   * @param {number} number
   */
  activate(number) {
    const { path, open } = this.rows[number];
    if (open === undefined) return this.choose(path);
    this.folds.set(path, !open);
    this.list();
    this.draw();
  }

  /**
   * @private
   * @param {KeyboardEvent} event
   */
  onKey(event) {
    if (event.shiftKey) return;
    const move = { ArrowUp: -1, ArrowDown: 1, Home: -Infinity, End: Infinity }[event.key];
    const open = this.rows[this.cursor]?.open;
    if (move !== undefined) {
      this.cursor = clamp(this.cursor + move, 0, this.rows.length - 1);
      this.scroller.reveal(this.cursor);
      this.draw();
      focusOn(this.element, "[tabindex='0']");
    } else if (open !== undefined && event.key === (open ? "ArrowLeft" : "ArrowRight")) {
      this.activate(this.cursor);
    } else return;
    event.preventDefault();
  }
}

/**
 * Returns the rows of the leaves below `prefix`, with those of each open folder after it.
 * @param {Leaf[]} leaves
 * @param {(folder: string) => boolean} isOpen
 * @returns {Row[]}
 */
function rowsOf(leaves, isOpen, prefix = "", depth = 0) {
  /** @type {Map<string, Leaf[]>} The key is the next part of the path, with its slash. */
  const groups = new Map();
  for (const leaf of leaves) {
    const end = leaf.path.indexOf("/", prefix.length) + 1 || undefined;
    const part = leaf.path.slice(prefix.length, end);
    if (!groups.has(part)) groups.set(part, []);
    groups.get(part)?.push(leaf);
  }
  return [...groups]
    .sort(([a], [b]) => compareNames(a, b))
    .flatMap(([part, inside]) => {
      // A folder that holds one leaf would only add a click.
      if (inside.length === 1) {
        const [{ path }] = inside;
        return { path, label: path.slice(prefix.length), depth, leaves: inside };
      }
      const path = prefix + part;
      const folder = { path, label: part.slice(0, -1), depth, leaves: inside, open: isOpen(path) };
      return [folder, ...(folder.open ? rowsOf(inside, isOpen, path, depth + 1) : [])];
    });
}
