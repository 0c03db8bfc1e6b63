/** The one step control. */

import { h, replace, setField } from "../lib/dom.js";
import { icon, iconButton } from "../lib/icons.js";
import { current, isShowing, setStep } from "../lib/state.js";
import { Steps, isStep } from "../lib/steps.js";

const FRAME_MS = 200;

export class Timeline {
  /** @param {() => Promise<void>} drawn Resolves when the step that was set last is on screen. */
  constructor(drawn) {
    this.drawn = drawn;
    this.steps = new Steps([]);
    /** @type {object | null} */
    this.playing = null;
    this.playButton = iconButton("play", "Play", () => this.togglePlay(), "space");
    this.slider = h("input", {
      type: "range",
      "aria-label": "Step",
      oninput: ({ target }) => this.seek(target.valueAsNumber),
    });
    this.field = h("input", {
      class: "number",
      inputmode: "numeric",
      "aria-label": "Go to step",
      onchange: () => {
        if (isStep(this.field.value.trim())) this.seek(this.steps.indexOf(this.field.value.trim()));
        this.field.value = this.steps.nearest(current().step);
      },
    });
    this.position = h("span", { class: "quiet position" });
    this.follow = h(
      "button",
      {
        class: "toggle live",
        title: "Stay on the newest step (l)",
        onclick: () => this.toggleFollow(),
      },
      "Follow live",
    );
    this.element = h(
      "footer",
      { class: "timeline" },
      h(
        "span",
        { class: "group" },
        iconButton("left", "Previous step", () => this.move(-1), "←"),
        this.playButton,
        iconButton("right", "Next step", () => this.move(1), "→"),
      ),
      h("label", { class: "field" }, h("span", {}, "Step"), this.field),
      this.slider,
      this.position,
      this.follow,
    );
  }

  /** @param {Scene} scene */
  update({ steps }) {
    this.steps = steps;
    // The state may be ahead of the scene, and the thumb must not jump back under the pointer.
    const index = this.index;
    this.slider.max = String(Math.max(0, steps.length - 1));
    this.slider.value = String(index);
    this.slider.setAttribute("aria-valuetext", `step ${steps.at(index)}`);
    setField(this.field, steps.length ? steps.at(index) : "");
    this.field.style.width = `${Math.max(5, steps.at(Infinity).length, steps.at(0).length) + 3}ch`;
    const total = steps.length.toLocaleString("en");
    replace(this.position, `${Math.min(index + 1, steps.length).toLocaleString("en")} of ${total}`);
    this.position.style.minWidth = `${2 * total.length + 3}ch`;
    this.follow.setAttribute("aria-pressed", String(current().step === undefined));
  }

  /** @param {KeyboardEvent} event */
  onKey({ key, shiftKey }) {
    /** @type {Record<string, (() => unknown) | undefined>} */
    const actions = {
      ArrowLeft: () => this.move(-1),
      ArrowRight: () => this.move(1),
      Home: () => this.seek(0),
      End: () => this.seek(Infinity),
      " ": () => this.togglePlay(),
      l: () => this.toggleFollow(),
    };
    const action = shiftKey ? undefined : actions[key];
    action?.();
    return Boolean(action);
  }

  /** @private */
  get index() {
    return this.steps.indexOf(current().step);
  }

  /**
   * @private
   * @param {number} index
   */
  seek(index) {
    this.setPlaying(null);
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
    this.setPlaying(null);
    setStep(current().step === undefined ? this.steps.at(Infinity) : undefined);
  }

  /** @private */
  async togglePlay() {
    if (this.playing) return this.setPlaying(null);
    const turn = {};
    this.setPlaying(turn);
    let next = this.index >= this.steps.length - 1 ? 0 : this.index + 1;
    while (this.playing === turn && next < this.steps.length && isShowing()) {
      setStep(this.steps.at(next));
      // No step is skipped: a slow one slows the playing.
      await Promise.all([this.drawn(), new Promise((resolve) => setTimeout(resolve, FRAME_MS))]);
      next = this.index + 1;
    }
    if (this.playing === turn) this.setPlaying(null);
  }

  /**
   * @private
   * @param {object | null} turn
   */
  setPlaying(turn) {
    this.playing = turn;
    this.playButton.setAttribute("aria-label", turn ? "Pause" : "Play");
    replace(this.playButton, icon(turn ? "pause" : "play"));
  }
}
