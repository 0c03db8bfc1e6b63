/** Says what is on screen, and offers ways to take it away. */

import { h, replace, replaceIfChanged } from "../lib/dom.js";
import { bracketed, counted } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { change, current, go, linkTo } from "../lib/state.js";
import { axisNames } from "../tensor/arrangement.js";

const TOAST_MS = 5000;
const KINDS_WITH_TWO_VIEWS = new Set(["image", "video", "audio", "histogram"]);

export class Heading {
  constructor() {
    this.title = h("h1");
    this.facts = h("div", { class: "facts" });
    this.actions = h("div", { class: "actions" });
    this.toast = h("div", { class: "toast", role: "status", hidden: true });
    this.toastTimer = 0;
    this.element = h(
      "header",
      { class: "heading" },
      h("div", { class: "what" }, this.title, this.facts),
      this.actions,
      this.toast,
    );
  }

  /** @param {string} title */
  clear(title) {
    replace(this.title, title);
    replace(this.facts);
    replaceIfChanged(this.actions, null, () => []);
  }

  /** @param {Scene} scene */
  update(scene) {
    const { state, tags, steps, summary, item } = scene;
    const title = item?.name ?? summary?.tag ?? (state.view === "gallery" ? "Gallery" : "Overview");
    replace(this.title, title);
    this.title.title = title;
    if (summary) replace(this.facts, ...describe(scene, summary));
    else
      replace(
        this.facts,
        state.view !== "gallery" && chip(counted(tags.length, "tag")),
        chip(counted(steps.length, "step")),
      );
  }

  /**
   * @param {Scene} scene
   * @param {Takeaway} takeaway
   */
  offer({ run, step }, { downloads = [], python, command }) {
    /**
     * @param {string} name
     * @param {string} label
     * @param {() => string} text
     */
    const copier = (name, label, text) =>
      h(
        "button",
        {
          class: "action",
          "data-key": label,
          title: `Copy ${label}`,
          "aria-label": `Copy ${label}`,
          onclick: () => this.copy(text()),
        },
        icon(name),
        h("span", { class: "optional" }, label),
      );
    replaceIfChanged(this.actions, [downloads, python, command, run.label, step], () => [
      ...downloads.map(({ label, url }) =>
        h(
          "a",
          {
            class: "action",
            href: url,
            download: true,
            "data-key": label,
            "aria-label": `Download ${label}`,
          },
          icon("download"),
          label,
        ),
      ),
      python && copier("code", "Python", () => python),
      command && copier("command", "command", () => command),
      // The step is pinned, as a live run will have moved on when the link is opened.
      copier("link", "link", () => linkTo({ ...current(), run: run.label, step })),
    ]);
  }

  /**
   * @private
   * @param {string} text
   */
  async copy(text) {
    const code = h("code", {}, text);
    const verdict = h("b", {}, "Copied");
    replace(this.toast, verdict, code);
    this.toast.hidden = false;
    try {
      await navigator.clipboard.writeText(text);
    } catch {
      // There is no clipboard API over plain HTTP, which is how a remote TensorBoard is served.
      getSelection()?.selectAllChildren(code);
      if (!document.execCommand("copy")) replace(verdict, "Copy this");
    }
    clearTimeout(this.toastTimer);
    this.toastTimer = setTimeout(() => (this.toast.hidden = true), TOAST_MS);
  }
}

/**
 * @param {Scene} scene
 * @param {Summary} summary
 */
function describe({ state, item }, summary) {
  const { kind, dtype, shape, numeric, step, wallTime } = summary;
  const names = axisNames(summary);
  const sizes = shape.map((size, axis) => (names[axis] ? `${names[axis]}=${size}` : size));
  const stepChip = chip(`step ${step}`);
  if (wallTime !== null) stepChip.title = `Written ${new Date(wallTime * 1000).toLocaleString()}`;
  return [
    item && chip(item.name === null ? `item ${item.item}` : summary.tag),
    chip(kind),
    numeric && chip(dtype + (shape.length ? bracketed(sizes) : ""), "mono"),
    stepChip,
    state.step !== undefined &&
      state.step !== step &&
      chip(`nothing at step ${state.step}`, "warn"),
    !summary.complete && chip("incomplete: pieces are lost", "warn"),
    summary.attempts > 1 && attemptPicker(summary),
    numeric && KINDS_WITH_TWO_VIEWS.has(kind) && arrayToggle(state, summary, item),
  ];
}

/**
 * @param {string} text
 * @param {string} [style]
 */
function chip(text, style = "") {
  return h("span", { class: `chip ${style}` }, text);
}

/** @param {Summary} summary */
function attemptPicker({ step, attempt, attempts }) {
  const pick = (/** @type {number} */ by) => () =>
    change({ step, attempt: String((attempt + by + attempts) % attempts), name: undefined });
  return h(
    "span",
    { class: "chip warn", title: "This tag was written more than once at this step" },
    h(
      "button",
      { "aria-label": "Earlier write", "data-key": "earlier", onclick: pick(-1) },
      icon("left"),
    ),
    `write ${attempt + 1} of ${attempts}`,
    h(
      "button",
      { "aria-label": "Later write", "data-key": "later", onclick: pick(1) },
      icon("right"),
    ),
  );
}

/**
 * @param {State} state
 * @param {Summary} summary
 * @param {Item | undefined} item
 */
function arrayToggle(state, { tag, kind, shape, batch, attempt, attempts }, item) {
  const asArray = state.view === "array";
  const at = item && batch ? shape.map((_, axis) => (axis ? 0 : item.item)).join() : undefined;
  const place = {
    tag,
    at,
    view: asArray ? undefined : "array",
    attempt: attempts > 1 ? String(attempt) : undefined,
  };
  return h(
    "button",
    { class: "link", "data-key": "array", onclick: () => go(place) },
    `Show as ${asArray ? kind : "array"}`,
  );
}
