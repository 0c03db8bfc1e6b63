/** A stored histogram's buckets. */

import { getWindow, refer, urlOf } from "../lib/api.js";
import { BarChart, HistoryChart } from "../lib/charts.js";
import { h, replace } from "../lib/dom.js";
import { counted } from "../lib/format.js";
import { extractCommand, summaryLine } from "../lib/snippets.js";

/** @implements {View} */
export class HistogramView {
  constructor() {
    this.total = h("output", { "aria-label": "Counts" });
    this.bars = new BarChart();
    this.history = new HistoryChart(256);
    this.overSteps = h(
      "div",
      { class: "over-steps" },
      h("h2", {}, "Over steps"),
      this.history.element,
    );
    this.element = h("div", { class: "plain" }, this.total, this.bars.element, this.overSteps);
  }

  /** @param {Scene} scene */
  async update(scene) {
    const summary = /** @type {Summary} */ (scene.summary);
    const { stats, shape } = summary;
    this.overSteps.hidden = !stats;
    const [rows] = await Promise.all([
      getWindow(
        { ...refer(summary), axes: "-1,0,1" },
        [
          [0, 1],
          [0, shape[0]],
          [0, 3],
        ],
        [1, 1],
      ),
      stats && this.history.update(scene),
    ]);
    const buckets = Array.from({ length: shape[0] }, (_, n) => ({
      left: rows[3 * n],
      right: rows[3 * n + 1],
      count: rows[3 * n + 2],
    }));
    this.bars.update(
      buckets.filter(({ left, right, count }) => [left, right, count].every(Number.isFinite)),
    );
    const total = buckets.reduce((sum, { count }) => sum + count, 0);
    replace(
      this.total,
      `${counted(total, "value")} in ${counted(buckets.length, "bucket")}`,
      stats &&
        stats.nanCount + stats.infCount > 0 &&
        h("b", { class: "bad" }, `, and ${stats.nanCount} NaN and ${stats.infCount} Inf`),
    );
    return {
      downloads: [{ label: "buckets", url: urlOf("npy", refer(summary)) }],
      python: `${summaryLine(scene.runs, summary)}.read()`,
      command: extractCommand(scene.run, [summary.tag], summary.step),
    };
  }
}
