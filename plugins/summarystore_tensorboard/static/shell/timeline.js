/** Draws the control at the foot of the page, which chooses the step and the layer for every view. */

import { sleep } from "../lib/api.js";
import { iconButton } from "../lib/controls.js";
import { h, make, render } from "../lib/dom.js";
import { grouped } from "../lib/format.js";
import { change, current, isShowing, setStep } from "../lib/state.js";
import { Steps, isStep, typedStep } from "../lib/steps.js";

const FRAME_MS = 200;

export class Timeline {
  /** @param {() => Promise<void>} drawn It resolves when the step that was set last is on screen. */
  constructor(drawn) {
    this.drawn = drawn;
    this.steps = new Steps([]);
    this.newest = "0";
    /** @type {string[]} */
    this.layers = [];
    /** @type {string | undefined} This is the layer on screen. */
    this.layer = undefined;
    /** @type {object | null} Each press of Play has its own token, so an earlier loop ends. */
    this.playing = null;
    this.element = make("footer", { class: "timeline" });
  }

  /** @param {Scene} scene Its summary need not have loaded. */
  showSteps({ steps, newest, place }) {
    Object.assign(this, { steps, newest });
    this.element.hidden = place?.ofOneRun === false;
    this.draw();
  }

  /** @param {Scene} scene */
  showLayers({ summary }) {
    this.layer = summary?.layer ?? undefined;
    this.layers = this.layer === undefined ? [] : (summary?.layers ?? []);
    this.draw();
  }

  /** @param {KeyboardEvent} event */
  onKey({ key, shiftKey }) {
    const hasLayers = this.layers.length > 0;
    /** @type {Record<string, (() => unknown) | false | undefined>} */
    const actions = {
      ArrowLeft: () => this.move(-1),
      ArrowRight: () => this.move(1),
      ArrowUp: hasLayers && (() => this.seekLayer(this.layerIndex - 1)),
      ArrowDown: hasLayers && (() => this.seekLayer(this.layerIndex + 1)),
      Home: () => this.seek(0),
      End: () => this.seek(Infinity),
      " ": () => this.togglePlay(),
      l: () => this.toggleFollow(),
    };
    const action = !shiftKey && !this.element.hidden && actions[key];
    if (action) action();
    return Boolean(action);
  }

  /**
   * The sliders follow the state, which may be ahead of the scene, so that a thumb never jumps back
   * under the pointer.
   * @private
   */
  get index() {
    const { step } = current();
    return this.steps.indexOf(isStep(step) ? step : this.newest);
  }

  /** @private */
  get layerIndex() {
    const chosen = this.layers.indexOf(current().layer ?? "");
    return chosen < 0 ? this.layers.indexOf(this.layer ?? "") : chosen;
  }

  /** @private */
  draw() {
    const { steps, index, playing } = this;
    const [position, total] = [Math.min(index + 1, steps.length), steps.length].map(grouped);
    const digits = Math.max(5, steps.at(Infinity).length, steps.at(0).length);
    const stepField = h("input", {
      class: "number",
      "aria-label": "Go to step",
      title: "A step, such as 12000, 12,000 or 12k",
      style: `width: ${digits + 3}ch`,
      value: steps.length ? steps.at(index) : "",
      onfocus: ({ target }) => target.select(),
      oninput: ({ target }) => target.setCustomValidity(""),
      onchange: ({ target }) => this.enter(target),
      onblur: ({ target }) => this.resetField(target),
      onkeydown: (event) => this.onFieldKey(event),
    });
    render(
      this.element,
      h(
        "span",
        { class: "group" },
        iconButton("left", "Previous step", () => this.move(-1), "←"),
        iconButton(
          playing ? "pause" : "play",
          playing ? "Pause" : "Play",
          () => this.togglePlay(),
          "space",
        ),
        iconButton("right", "Next step", () => this.move(1), "→"),
      ),
      h("label", { class: "field" }, h("span", {}, "Step"), stepField),
      slider("Step", steps.length, index, steps.at(index), (to) => this.seek(to)),
      h(
        "span",
        { class: "quiet position", style: `min-width: ${2 * total.length + 3}ch` },
        `${position} of ${total}`,
      ),
      this.layers.length > 0 &&
        h(
          "span",
          { class: "field layer-field" },
          h("span", {}, "Layer"),
          slider("Layer", this.layers.length, this.layerIndex, this.layer, (to) =>
            this.seekLayer(to),
          ),
          h("output", {}, this.layer),
        ),
      h(
        "button",
        {
          class: "toggle live",
          title: "Stay on the newest step (l)",
          "aria-pressed": String(current().step === undefined),
          onclick: () => this.toggleFollow(),
        },
        "Follow live",
      ),
    );
  }

  /**
   * Goes to the step that was typed, and says whether it was one.
   * @private
   * @param {HTMLInputElement} field
   */
  enter(field) {
    const step = typedStep(field.value);
    field.setCustomValidity(step === null ? "Type a step, such as 12000 or 12k." : "");
    if (step !== null) this.seek(this.steps.indexOf(step));
    return step !== null;
  }

  /**
   * @private
   * @param {HTMLInputElement} field
   */
  resetField(field) {
    field.value = this.steps.at(this.index);
    field.setCustomValidity("");
  }

  /**
   * @private
   * @param {KeyboardEvent} event
   */
  onFieldKey(event) {
    const field = /** @type {HTMLInputElement} */ (event.target);
    const by = { ArrowUp: 1, ArrowDown: -1 }[event.key];
    if (by) this.move(by);
    else if (event.key !== "Enter" && event.key !== "Escape") return;
    event.preventDefault();
    if (event.key === "Enter" && !this.enter(field)) return void field.reportValidity();
    this.resetField(field);
    // With the focus gone, the left and right arrows move on from the new step.
    if (!by) field.blur();
  }

  /**
   * @private
   * @param {number} index
   */
  seekLayer(index) {
    if (index in this.layers) change({ layer: this.layers[index], attempt: undefined });
  }

  /**
   * @private
   * @param {number} index
   */
  seek(index) {
    this.playing = null;
    setStep(this.steps.at(index));
  }

  /**
   * @private
   * @param {number} by
   */
  move(by) {
    this.seek(this.index + by);
  }

  /** @private */
  toggleFollow() {
    this.playing = null;
    setStep(current().step === undefined ? this.newest : undefined);
  }

  /** @private */
  async togglePlay() {
    const token = (this.playing = this.playing ? null : {});
    let next = this.index >= this.steps.length - 1 ? 0 : this.index + 1;
    while (token && this.playing === token && next < this.steps.length && isShowing()) {
      setStep(this.steps.at(next));
      // No step is skipped, so a slow one slows the playing.
      await Promise.all([this.drawn(), sleep(FRAME_MS)]);
      next = this.index + 1;
    }
    if (this.playing === token) this.playing = null;
    this.draw();
  }
}

/**
 * @param {string} label
 * @param {number} count
 * @param {number} index
 * @param {string | undefined} text What a screen reader says for the position.
 * @param {(index: number) => void} seek
 */
function slider(label, count, index, text, seek) {
  return h("input", {
    type: "range",
    "aria-label": label,
    "aria-valuetext": `${label.toLowerCase()} ${text}`,
    max: Math.max(0, count - 1),
    value: index,
    oninput: ({ target }) => seek(target.valueAsNumber),
  });
}
