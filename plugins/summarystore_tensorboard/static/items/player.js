/** Plays, pauses and steps a clip in the lightbox. The state's `frame` is where it is paused. */

import { sleep } from "../lib/api.js";
import { iconButton } from "../lib/controls.js";
import { h, make, render } from "../lib/dom.js";
import { clamp } from "../lib/format.js";
import { change, current, isShowing } from "../lib/state.js";

export class Player {
  /** @param {(frame: number) => Promise<void>} show It resolves once the frame is on screen. */
  constructor(show) {
    this.show = show;
    this.frame = 0;
    this.frames = 0;
    this.fps = 1;
    this.looping = false;
    this.element = make("div", { class: "toolbar player", hidden: true });
  }

  get playing() {
    return this.frames > 1 && current().frame === undefined;
  }

  /**
   * Takes a clip, and returns the frame to show now. A still picture has none.
   * @param {Drawing} drawing
   */
  prepare({ frames, fps }) {
    [this.frames, this.fps] = [frames ?? 0, fps ?? 1];
    this.element.hidden = !frames;
    const paused = Math.floor(Number(current().frame));
    this.frame = clamp(Number.isNaN(paused) ? this.frame : paused, 0, this.frames - 1);
    this.draw();
    return frames ? this.frame : undefined;
  }

  /** Plays until the clip is paused or closed. No frame is skipped, so a slow one slows it. */
  async play() {
    if (this.looping) return;
    this.looping = true;
    for (let due = performance.now(); ;) {
      due = Math.max(due + 1000 / this.fps, performance.now());
      await sleep(due - performance.now());
      if (!this.playing || !this.element.isConnected) break;
      if (document.hidden || !isShowing()) continue;
      this.frame = (this.frame + 1) % this.frames;
      this.draw();
      // Pausing asks for a frame that failed again, and so shows the reason.
      await this.show(this.frame).catch(() => this.move(0));
    }
    this.looping = false;
  }

  /** @param {KeyboardEvent} event */
  onKey({ key }) {
    if (!this.frames || !["k", ",", "."].includes(key)) return false;
    if (key === "k") this.toggle();
    else this.move(key === "," ? -1 : 1);
    return true;
  }

  /** @private */
  toggle() {
    change({ frame: this.playing ? String(this.frame) : undefined });
  }

  /**
   * @private
   * @param {number} by
   */
  move(by) {
    this.frame = (this.frame + by + this.frames) % this.frames;
    change({ frame: String(this.frame) });
  }

  /** @private */
  draw() {
    const { frame, frames, playing } = this;
    render(
      this.element,
      h(
        "span",
        { class: "group" },
        iconButton("left", "Previous frame", () => this.move(-1), ","),
        iconButton(
          playing ? "pause" : "play",
          `${playing ? "Pause" : "Play"} the clip`,
          () => this.toggle(),
          "k",
        ),
        iconButton("right", "Next frame", () => this.move(1), "."),
      ),
      h("input", {
        type: "range",
        "aria-label": "Frame",
        max: frames - 1,
        value: frame,
        oninput: ({ target }) => change({ frame: target.value }),
      }),
      h(
        "output",
        { class: "position", "aria-label": "Frame shown" },
        `frame ${frame} (0 to ${frames - 1})`,
      ),
    );
  }
}
