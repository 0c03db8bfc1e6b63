/** Works out which steps the overview and the map of layers show, and draws the ruler above them. */

import { h, make, render } from "./dom.js";
import { clamp, roundStride } from "./format.js";
import { change, setStep } from "./state.js";
import { columnOf } from "./steps.js";

const FEWEST_STEPS = 8;
const MIN_COLUMN_PIXELS = 6;
const MAX_COLUMN_PIXELS = 48;

/**
 * Returns the indices of the first and last step shown. The state's `range` is "FROM:TO", or
 * "last:COUNT" while it follows a live run. It moves along if the chosen step lies outside it.
 * @param {Scene} scene
 */
function span({ state, steps, step, newest }) {
  const [from, to] = state.range?.split(":") ?? [];
  const here = steps.indexOf(step);
  if (from !== "last") {
    const [first, last] = [to === undefined ? 0 : steps.indexOf(from), steps.indexOf(to)];
    if (state.step === undefined || (here >= first && here <= last)) return [first, last];
    const width = Math.max(0, last - first);
    const start = clamp(here - (width >> 1), 0, steps.length - 1 - width);
    return [start, start + width];
  }
  const count = Math.max(1, Math.floor(Number(to)) || 1);
  const start = clamp(Math.max(here, steps.indexOf(newest)) + 1 - count, 0, here);
  return [start, start + count - 1];
}

/**
 * Returns the first and last step shown, as a selection's `steps`, or undefined if all are shown.
 * @param {Scene} scene
 * @returns {[string, string] | undefined}
 */
export function shownSteps(scene) {
  if (scene.state.range === undefined) return undefined;
  const [first, last] = span(scene);
  return [scene.steps.at(first), scene.steps.at(last)];
}

/** @param {Scene} scene Its selection is narrowed to the steps that are shown. */
export function shownSelection(scene) {
  return scene.selection.with({ steps: shownSteps(scene) });
}

/**
 * Narrows or widens the steps shown, around the current one.
 * @param {Scene} scene
 * @param {number} factor
 */
export function zoomSteps(scene, factor) {
  const { state, steps, step } = scene;
  const [from, to] = span(scene);
  const count = Math.max(Math.ceil((to - from + 1) / factor), FEWEST_STEPS);
  const start = clamp(steps.indexOf(step) - (count >> 1), 0, steps.length - count);
  const fixed = `${steps.at(start)}:${steps.at(start + count - 1)}`;
  const range = state.step === undefined ? `last:${count}` : fixed;
  change({ range: count < steps.length ? range : undefined });
}

export class Ruler {
  constructor() {
    this.element = make("div", { class: "ruler" });
  }

  /**
   * Returns the parameters that divide a selection's steps into the columns of this ruler.
   * @returns {Params}
   */
  params() {
    const columns = clamp(Math.floor(this.element.clientWidth / MIN_COLUMN_PIXELS), 1, 256);
    return { columns, spacing: "step" };
  }

  /** @param {Columns} columns */
  columnWidth({ first }) {
    return Math.min(MAX_COLUMN_PIXELS, this.element.clientWidth / first.length);
  }

  /**
   * @param {Scene} scene
   * @param {Columns} columns
   */
  draw(scene, columns) {
    const { element } = this;
    const width = this.columnWidth(columns);
    const labelPixels = 8 * (columns.last.at(-1)?.length ?? 0) + 36;
    const every = roundStride(Math.max(1, labelPixels / width));
    const ticks = columns.first.map((step, n) => {
      const fits = n === 0 || n * width + labelPixels - 32 < element.clientWidth;
      return n % every === 0 && fits && h("span", { style: `left: ${n * width}px` }, step);
    });
    const here = columnOf(columns, scene.step);
    const cursor = here >= 0 && h("i", { style: `left: ${here * width}px; width: ${width}px` });
    render(element, ...ticks, cursor);
    element.onclick = (event) => {
      const column = Math.floor((event.clientX - element.getBoundingClientRect().left) / width);
      setStep(scene.steps.nearest(columns.last[clamp(column, 0, columns.last.length - 1)]));
    };
  }
}
