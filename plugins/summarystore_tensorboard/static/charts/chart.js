/** Draws the frame that all charts share, with room for its labels, again whenever its size changes. */

import { h, make, onResize, render } from "../lib/dom.js";
import { hideTooltip } from "../lib/popups.js";

const MARGIN = { right: 14, top: 10, bottom: 20 };
const CHARACTER_PIXELS = 6.8;
const TITLE_PIXELS = 16;

/**
 * @typedef {object} Plot It turns values into pixels.
 * @property {(value: number) => number} x
 * @property {(value: number) => number} y
 * @property {number} top
 * @property {number} bottom
 */

export class Chart {
  /** @param {string} label */
  constructor(label) {
    this.element = make("div", {
      class: "chart",
      role: "img",
      "aria-label": label,
      onpointerleave: hideTooltip,
    });
    /** @type {Plot | undefined} */
    this.plot = undefined;
    this.redraw = () => {};
    onResize(this.element, () => this.redraw());
  }

  /**
   * Returns the one of `points` that is drawn nearest to the pointer.
   * @template T
   * @param {MouseEvent} event
   * @param {T[]} points
   * @param {(point: T, plot: Plot) => number[]} pixelOf Across, and if it matters, down.
   * @returns {T | undefined}
   */
  nearest(event, points, pixelOf) {
    const { plot } = this;
    if (!plot) return undefined;
    const { left, top } = this.element.getBoundingClientRect();
    const pointer = [event.clientX - left, event.clientY - top];
    const distances = points.map((point) =>
      Math.hypot(...pixelOf(point, plot).map((at, n) => at - pointer[n])),
    );
    return points[distances.indexOf(distances.reduce((a, b) => (b < a ? b : a), Infinity))];
  }

  /**
   * @param {import("./axes.js").Axis} across
   * @param {import("./axes.js").Axis} up
   * @param {(plot: Plot) => (Child)[]} marks
   * @param {string[]} [titles] Those of the two axes.
   */
  draw(across, up, marks, [xTitle, yTitle] = []) {
    this.redraw = () => {
      const { clientWidth: width, clientHeight: height } = this.element;
      const top = MARGIN.top + (yTitle ? TITLE_PIXELS : 0);
      const bottom = height - MARGIN.bottom - (xTitle ? TITLE_PIXELS : 0);
      const levels = ticksOf(up, Math.min(10, (bottom - top) / 36), 3);
      const left = 12 + widest(levels);
      const right = width - MARGIN.right;
      if (right <= left || bottom <= top) return;
      const plot = (this.plot = {
        x: (/** @type {number} */ value) => left + across.fraction(value) * (right - left),
        y: (/** @type {number} */ value) => bottom - up.fraction(value) * (bottom - top),
        top,
        bottom,
      });
      const grid = levels.flatMap(([value, text]) => [
        h("path", { class: "grid", d: `M${left} ${plot.y(value)}H${right}` }),
        h("text", { class: "level", x: left - 6, y: plot.y(value) + 4 }, text),
      ]);
      const room = (right - left) / (widest(across.ticks(10)) + 28);
      const ticks = ticksOf(across, Math.min(12, room), 2).flatMap(([value, text]) => [
        h("path", { class: "grid", d: `M${plot.x(value)} ${bottom}v5` }),
        h("text", { class: "tick", x: plot.x(value), y: bottom + 16 }, text),
      ]);
      const picture = h(
        "svg",
        { width, height },
        ...grid,
        ...ticks,
        xTitle && h("text", { class: "tick", x: (left + right) / 2, y: height - 3 }, xTitle),
        yTitle && h("text", { x: 4, y: 12 }, yTitle),
        ...marks(plot),
      );
      render(this.element, picture);
    };
    this.redraw();
  }
}

/**
 * @param {import("./axes.js").Axis} axis
 * @param {number} room
 * @param {number} fewest One label alone says nothing of the scale.
 */
function ticksOf(axis, room, fewest) {
  const choices = [1, 1.5, 2.5].map((factor) => axis.ticks(factor * Math.max(room, fewest)));
  return choices.find((ticks) => ticks.length >= fewest) ?? choices[0];
}

/** @param {[number, string][]} ticks */
function widest(ticks) {
  return CHARACTER_PIXELS * Math.max(1, ...ticks.map(([, text]) => text.length));
}
