/** A stored histogram's buckets. */

import { getWindow, refer, urlOf } from "../lib/api.js";
import { BarChart, HistoryChart } from "../lib/charts.js";
import { h, replace } from "../lib/dom.js";
import { clamp, counted } from "../lib/format.js";
import { extractCommand, summaryLine } from "../lib/snippets.js";
import { change } from "../lib/state.js";

/** @implements {View} */
export class HistogramView {
  constructor() {
    this.total = h("output", { "aria-label": "Counts" });
    this.item = h("input", {
      type: "number",
      class: "number",
      min: 0,
      oninput: ({ target }) => change({ item: target.value }),
    });
    this.itemField = h("label", { class: "field" }, h("span", {}, "Item"), this.item);
    this.bars = new BarChart();
    this.history = new HistoryChart(256);
    this.overSteps = h(
      "div",
      { class: "over-steps" },
      h("h2", {}, "Over steps"),
      this.history.element,
    );
    const top = h("div", { class: "field" }, this.itemField, this.total);
    this.element = h("div", { class: "plain" }, top, this.bars.element, this.overSteps);
  }

  /** @param {Scene} scene */
  async update(scene) {
    const summary = /** @type {Summary} */ (scene.summary);
    const { stats, batch, count } = summary;
    const item = clamp(Math.floor(Number(scene.state.item)) || 0, 0, count - 1);
    this.itemField.hidden = !batch;
    this.item.max = String(count - 1);
    this.item.value = String(item);
    this.overSteps.hidden = !stats;
    const [buckets] = await Promise.all([
      loadBuckets(summary, item),
      stats && this.history.update(scene),
    ]);
    // Older writers pad both ends with empty buckets, out to the largest float.
    const filled = buckets.filter(
      (bucket) => bucket.count > 0 && Object.values(bucket).every(Number.isFinite),
    );
    this.bars.update(filled);
    const total = filled.reduce((sum, bucket) => sum + bucket.count, 0);
    replace(
      this.total,
      `${counted(total, "value")} in ${counted(buckets.length, "bucket")}`,
      stats &&
        stats.nanCount + stats.infCount > 0 &&
        h(
          "b",
          { class: "bad" },
          `, and ${stats.nanCount} NaN and ${stats.infCount} Inf${batch ? " in the batch" : ""}`,
        ),
    );
    return {
      downloads: [
        { label: "buckets", url: urlOf("content", { ...refer(summary), item, download: "" }) },
      ],
      python: `${summaryLine(scene.runs, summary)}.read(${batch ? item : ""})`,
      command: extractCommand(scene.run, [summary.tag], summary.step),
    };
  }
}

/**
 * @param {Summary} summary
 * @param {number} item
 */
async function loadBuckets(summary, item) {
  const length = summary.shape[Number(summary.batch)];
  const slice = summary.batch ? { index: item, axes: "-1,1,2" } : { axes: "-1,0,1" };
  const rows = await getWindow(
    { ...refer(summary), ...slice },
    [
      [0, 1],
      [0, length],
      [0, 3],
    ],
    [1, 1],
  );
  return Array.from({ length }, (_, n) => ({
    left: rows[3 * n],
    right: rows[3 * n + 1],
    count: rows[3 * n + 2],
  }));
}
