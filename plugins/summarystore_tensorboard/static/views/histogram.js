/** Shows a stored histogram's buckets, above the range of its data over steps. */

import { BarChart } from "../charts/bars.js";
import { HistoryChart } from "../charts/history.js";
import { readArray, refer, urlOf } from "../lib/api.js";
import { h, make, render } from "../lib/dom.js";
import { fileName } from "../lib/downloads.js";
import { counted } from "../lib/format.js";
import { summaryTakeaway } from "../lib/selection.js";
import { change, parseIndex } from "../lib/state.js";

// A sliver of a bucket would be too thin to see, and so dense that it flattened the rest.
const MAX_BARS = 100;
const HISTORY_COLUMNS = 256;

/** @typedef {import("../charts/bars.js").Bucket} Bucket */

/** @implements {View} */
export default class HistogramView {
  constructor() {
    this.bars = new BarChart();
    this.history = new HistoryChart(HISTORY_COLUMNS);
    this.element = make("div", { class: "plain" });
  }

  /** @param {Scene} scene */
  async update(scene) {
    const summary = /** @type {Summary} */ (scene.summary);
    const { stats, batch, count } = summary;
    const item = parseIndex(scene.state.item, count);
    const [buckets] = await Promise.all([
      loadBuckets(summary, item),
      stats && this.history.update(scene),
    ]);
    // Older writers pad both ends with empty buckets, out to the largest float.
    const filled = buckets.filter(
      (bucket) => bucket.count > 0 && Object.values(bucket).every(Number.isFinite),
    );
    const widths = filled.map(({ left, right }) => right - left);
    const equal = widths.every((width) => Math.abs(width - widths[0]) <= 0.01 * widths[0]);
    const bars = equal ? filled : joinSlivers(filled);
    const total = buckets.reduce((sum, { count }) => sum + (count > 0 ? count : 0), 0);
    const counts = h(
      "output",
      { "aria-label": "Counts" },
      `${counted(total, "value")} in ${counted(buckets.length, "bucket")}`,
      bars.length < filled.length && ", the narrowest of them joined",
      stats &&
        stats.nanCount + stats.infCount > 0 &&
        h(
          "b",
          { class: "bad" },
          `, and ${stats.nanCount} NaN and ${stats.infCount} Inf${batch ? " in the batch" : ""}`,
        ),
    );
    const itemField = h("input", {
      type: "number",
      class: "number",
      min: 0,
      max: count - 1,
      value: item,
      oninput: ({ target }) => change({ item: target.value }),
    });
    render(
      this.element,
      h(
        "div",
        { class: "field" },
        batch && h("label", { class: "field" }, h("span", {}, "Item"), itemField),
        counts,
      ),
      this.bars.element,
      stats && h("div", { class: "over-steps" }, h("h2", {}, "Over steps"), this.history.element),
    );
    this.history.redraw();
    this.bars.update(bars, equal ? "count" : "density");
    const download = fileName(summary, ".csv", batch && String(item));
    const url = urlOf("content", { ...refer(summary), item, download });
    return {
      ...summaryTakeaway(scene, item),
      downloads: [{ label: "buckets", url }],
    };
  }
}

/**
 * @param {Summary} summary
 * @param {number} item
 * @returns {Promise<Bucket[]>}
 */
async function loadBuckets(summary, item) {
  const { shape, values } = await readArray(summary, { item });
  return Array.from({ length: shape[0] }, (_, n) => ({
    left: values[3 * n],
    right: values[3 * n + 1],
    count: values[3 * n + 2],
  }));
}

/**
 * Joins each bucket that is too narrow to see with its neighbour.
 * @param {Bucket[]} buckets
 */
function joinSlivers(buckets) {
  const narrowest = (buckets[buckets.length - 1].right - buckets[0].left) / MAX_BARS;
  const isSliver = (/** @type {Bucket} */ { left, right }) => right - left < narrowest;
  /** @type {Bucket[]} */
  const bars = [];
  for (const [n, bucket] of buckets.entries()) {
    const last = bars.at(-1);
    if (last && (isSliver(last) || (n === buckets.length - 1 && isSliver(bucket))))
      Object.assign(last, { right: bucket.right, count: last.count + bucket.count });
    else bars.push({ ...bucket });
  }
  return bars;
}
