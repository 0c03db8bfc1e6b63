/** Draws an array's stored statistics over steps, beside a tensor or under a histogram. */

import { get } from "../lib/api.js";
import { markOfFlags } from "../lib/colours.js";
import { h } from "../lib/dom.js";
import { DAMAGED, describeCell } from "../lib/format.js";
import { showTooltip } from "../lib/popups.js";
import { setStep } from "../lib/state.js";
import { extent, linearAxis, stepAxis } from "./axes.js";
import { Chart } from "./chart.js";

/** Draws the mean as a line in a band from minimum to maximum. A click goes to that step. */
export class HistoryChart extends Chart {
  /** @param {number} columns */
  constructor(columns) {
    super("Statistics over steps");
    this.columns = columns;
    this.element.classList.add("clickable");
  }

  /** @param {Scene} scene */
  async update({ selection, tag, step, summary }) {
    const ofLayer = selection.with({ at: summary?.layer ?? undefined });
    const cells = await loadCells(ofLayer, this.columns, tag?.stamp);
    const across = stepAxis([step, ...cells.map((cell) => cell.step)]);
    /** @param {MouseEvent} event */
    const cellAt = (event) =>
      this.nearest(event, cells, (cell, { x }) => [x(across.valueOf(cell.step))]);
    this.element.onclick = (event) => setStep(cellAt(event)?.step);
    this.element.onpointermove = (event) => {
      const cell = cellAt(event);
      if (cell) showTooltip(event, `step ${cell.step}`, ...describeCell(cell));
    };
    const values = cells.flatMap(({ min, max }) => [min, max]).filter((v) => v !== undefined);
    this.draw(across, linearAxis(...extent(values)), ({ x, y, top, bottom }) => {
      const at = (/** @type {string} */ step) => x(across.valueOf(step));
      /** @type {(stretch: Cell[], name: "min" | "max" | "mean") => string[]} */
      const points = (stretch, name) =>
        stretch.flatMap((cell) =>
          cell[name] === undefined ? [] : `${at(cell.step)},${y(cell[name])}`,
        );
      const mean = cells.find((cell) => cell.step === step)?.mean;
      return [
        intactStretches(cells).map((stretch) => {
          const band = [...points(stretch, "max"), ...points(stretch, "min").reverse()];
          return [
            h("polygon", { class: "band", points: band.join(" ") }),
            h("polyline", { class: "line", points: points(stretch, "mean").join(" ") }),
          ];
        }),
        cells.map(({ step, flags }) => {
          const stroke = markOfFlags(flags);
          return (
            stroke && h("path", { class: "nonfinite", stroke, d: `M${at(step)} ${top - 6}v8` })
          );
        }),
        h("path", { class: "cursor", d: `M${at(step)} ${top}V${bottom}` }),
        mean !== undefined && h("circle", { class: "dot", cx: at(step), cy: y(mean), r: 3 }),
      ];
    });
  }
}

/**
 * Fetches the statistics of a selection's one tag: the peak of each column of steps that has any.
 * @param {import("../lib/selection.js").LogSelection} selection
 * @param {number} columns
 * @param {string | undefined} stamp
 */
export async function loadCells(selection, columns, stamp) {
  const tags = JSON.stringify(selection.fields.tags);
  /** @type {Health} */
  const health = await get("health", { ...selection.params(), tags, columns, peak: "" }, stamp);
  return health.rows[0].filter((cell) => cell !== null);
}

/**
 * Splits cells at those of which damage has left nothing, so that no line is drawn through them.
 * @param {Cell[]} cells
 */
function intactStretches(cells) {
  /** @type {Cell[][]} */
  const stretches = [[]];
  for (const cell of cells) {
    if (cell.flags & DAMAGED && cell.mean === undefined) stretches.push([]);
    else stretches[stretches.length - 1].push(cell);
  }
  return stretches.filter((stretch) => stretch.length > 0);
}
