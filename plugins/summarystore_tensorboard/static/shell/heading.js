/** Draws the line above every view, which says what is on screen and offers ways to take it away. */

import { get, refer } from "../lib/api.js";
import { chip, icon, linkButton, toggle } from "../lib/controls.js";
import { h, make, render } from "../lib/dom.js";
import { downloadLink } from "../lib/downloads.js";
import { bracketed, counted, matcher } from "../lib/format.js";
import { copy } from "../lib/popups.js";
import { change, current, go, linkTo, parseIndex } from "../lib/state.js";
import { shownSteps } from "../lib/step_range.js";
import { axisNames } from "../tensor/arrangement.js";
import { hasTwoViews, isWithin, opensAsLayers } from "./scene.js";

/** @type {Record<string, [text: string, title: string] | undefined>} */
const ENDS = {
  writing: ["being written", "New data has come lately"],
  unfinished: [
    "unfinished",
    "Its writer has not closed it, and may be at work or have been killed",
  ],
};

export class Heading {
  constructor() {
    this.subject = make("div", { class: "what" });
    this.actions = make("div", { class: "actions" });
    this.element = make("header", { class: "heading" }, this.subject, this.actions);
  }

  /**
   * @param {string} title
   * @param {Child[]} facts
   */
  show(title, ...facts) {
    render(this.subject, h("h1", { title }, title), h("div", { class: "facts" }, facts));
  }

  /** @param {Scene} scene */
  update(scene) {
    const { place, summary, item } = scene;
    this.show(
      item?.name ?? summary?.tag ?? place?.title ?? "",
      summary ? summaryFacts(scene, summary) : placeFacts(scene),
      restartFacts(scene),
    );
  }

  /**
   * Offers the downloads of a view, and buttons that copy its Python line, command and link.
   * @param {Scene} scene
   * @param {Takeaway} takeaway
   */
  offer(scene, { downloads = [], python, command }) {
    render(
      this.actions,
      downloads.map((download) => downloadLink(download)),
      python && copyButton("code", "Python", () => python),
      command && copyButton("command", "command", () => command),
      copyButton("link", "link", () => linkTo({ ...current(), ...pinned(scene) })),
    );
  }

  /** Takes back what `offer` gave. */
  withdraw() {
    render(this.actions);
  }
}

/**
 * Returns what a link must fix, because a live run will have moved on when it is opened.
 * @param {Scene} scene
 * @returns {State}
 */
function pinned(scene) {
  const { run, place, step } = scene;
  if (place?.ofOneRun === false) return { run: run.label };
  return { run: run.label, step, range: shownSteps(scene)?.join(":") };
}

/**
 * @param {string} iconName
 * @param {string} label
 * @param {() => string} text
 */
function copyButton(iconName, label, text) {
  const title = `Copy ${label}`;
  return h(
    "button",
    { class: "action", title, "aria-label": title, onclick: () => copy(text()) },
    icon(iconName),
    h("span", { class: "optional" }, label),
  );
}

/**
 * Describes a run, or the runs, where no single summary is shown.
 * @param {Scene} scene
 */
function placeFacts({ state, runs, run, tags, steps, place }) {
  if (state.view === "runs") {
    const matches = matcher(state.runs);
    return chip(counted(runs.filter(({ label }) => matches(label)).length, "run"));
  }
  const end = ENDS[run.end];
  return (
    place?.ofOneRun && [
      state.view !== "gallery" && chip(counted(tags.length, "tag")),
      chip(counted(steps.length, "step")),
      end && chip(end[0], "", end[1]),
    ]
  );
}

/**
 * Marks what a restart abandoned, and offers to show it.
 * @param {Scene} scene
 */
function restartFacts({ state, runs, run, place, summary, step, abandonedStep }) {
  const ofOneRun = place?.ofOneRun ?? true;
  const isShown = summary?.abandoned ?? (ofOneRun && abandonedStep === step);
  return [
    isShown && chip("abandoned by a restart", "warn"),
    ofOneRun &&
      abandonedStep !== undefined &&
      abandonedStep !== step &&
      chip(`a restart abandoned step ${abandonedStep}, so this is step ${step}`, "warn"),
    (ofOneRun ? [run] : runs).some(({ abandoned }) => abandoned) &&
      toggle("Abandoned steps", state.abandoned !== undefined, (on) =>
        change({ abandoned: on ? "1" : undefined, attempt: undefined }),
      ),
  ];
}

/**
 * @param {Scene} scene
 * @param {Summary} summary
 */
function summaryFacts(scene, summary) {
  const { state, tag, item, abandonedStep } = scene;
  const { kind, dtype, shape, numeric, step, layer, wallTime, batch, onlyItem } = summary;
  const names = axisNames(summary);
  const sizes = shape.map((size, axis) => (names[axis] ? `${names[axis]}=${size}` : size));
  const written = wallTime === null ? "" : `Written ${new Date(wallTime * 1000).toLocaleString()}`;
  const showsOneItem = onlyItem !== null || (tag?.hasView && state.view !== "array");
  const lacksStep = (state.step ?? step) !== step && abandonedStep === undefined;
  const lacksLayer =
    layer !== null &&
    (state.layer ?? layer) !== layer &&
    !isWithin(state.layer, layer) &&
    !isWithin(layer, state.layer ?? layer);
  return [
    item && chip(item.name === null ? `item ${item.item}` : summary.tag),
    chip(kind),
    numeric && kind !== "table" && chip(dtype + (shape.length ? bracketed(sizes) : ""), "mono"),
    chip(`step ${step}`, "", written),
    layer !== null && chip(`layer ${layer}`),
    lacksStep && chip(`nothing at step ${state.step}`, "warn"),
    lacksLayer && chip(`no layer ${state.layer} here`, "warn"),
    !summary.complete && chip("incomplete: pieces are lost", "warn"),
    summary.repeats.length > 1 && writePicker(summary, item),
    showsOneItem && batch && summary.count > 1 && itemPicker(state, summary),
    state.view !== "items" && hasTwoViews(scene) && arrayLink(scene, summary),
    kind === "tensor" && batch && itemsLink(state, summary),
  ];
}

/**
 * Describes a text between two buttons, which move to the earlier and the later of something.
 * @param {string} noun
 * @param {string} text
 * @param {(by: number) => void} move
 */
function picker(noun, text, move) {
  return [
    h("button", { "aria-label": `Earlier ${noun}`, onclick: () => move(-1) }, icon("left")),
    text,
    h("button", { "aria-label": `Later ${noun}`, onclick: () => move(1) }, icon("right")),
  ];
}

/**
 * @param {Summary} summary
 * @param {Item | undefined} item
 */
function writePicker(summary, item) {
  const { repeats, step } = summary;
  const number = repeats.indexOf(summary.attempt);
  /** @param {number} by */
  async function move(by) {
    const attempt = repeats[(number + by + repeats.length) % repeats.length];
    /** @type {(more: Params) => Promise<Item | null>} */
    const find = (more) =>
      get("item", { ...refer(summary), attempt, ...more }).then(
        (found) => (found.summary.attempt === attempt ? found : null),
        () => null,
      );
    // The other write may lack the item's name, or be too short to have its position.
    const there =
      item &&
      ((await find({ item: item.item, name: item.name })) ??
        (await find({ item: item.item })) ??
        (await find({})));
    const opened = item && { item: String(there?.item ?? 0), name: there?.name ?? undefined };
    change({ step, attempt: String(attempt), ...opened });
  }
  const text = `write ${number + 1} of ${repeats.length}`;
  return chip(
    picker("write", text, move),
    "warn",
    "This tag was written more than once at this step",
  );
}

/**
 * @param {State} state
 * @param {Summary} summary
 */
function itemPicker(state, { count }) {
  const item = parseIndex(state.item, count);
  return chip(
    picker("item", `item ${item}`, (by) => change({ item: String((item + by + count) % count) })),
  );
}

/**
 * Describes the link between a summary's own view and that of its array.
 * @param {Scene} scene
 * @param {Summary} summary
 */
function arrayLink({ state, tag, item }, summary) {
  const { kind, shape, batch, layer, attempt, repeats } = summary;
  const isArray = state.view === "array";
  const hasOwnSize = summary.arrays.includes("sizes");
  const place = {
    tag: summary.tag,
    at:
      item && batch && !hasOwnSize
        ? shape.map((_, axis) => (axis ? 0 : item.item)).join()
        : undefined,
    item: item && hasOwnSize ? String(item.item) : undefined,
    view: isArray ? undefined : "array",
    layer: layer ?? undefined,
    attempt: repeats.length > 1 && kind !== "statistics" ? String(attempt) : undefined,
  };
  const usual = tag && opensAsLayers(tag) ? "statistics" : tag?.curves.length ? "curve" : kind;
  return linkButton(`Show as ${isArray ? usual : "array"}`, () => go(place));
}

/**
 * Describes the link between a batch of tensors and its table, where they can be searched and sorted.
 * @param {State} state
 * @param {Summary} summary
 */
function itemsLink(state, { tag, layer }) {
  const view = state.view === "items" ? "array" : "items";
  return linkButton(`Show as ${view}`, () => go({ tag, view, layer: layer ?? undefined }));
}
