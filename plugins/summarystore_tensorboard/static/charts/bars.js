/** Draws the bars of a histogram, whether it was stored or is that of a tensor's slice. */

import { h } from "../lib/dom.js";
import { short } from "../lib/format.js";
import { showTooltip } from "../lib/popups.js";
import { extent, linearAxis } from "./axes.js";
import { Chart } from "./chart.js";

/** @typedef {{left: number, right: number, count: number}} Bucket */

export class BarChart extends Chart {
  constructor() {
    super("Histogram");
  }

  /**
   * @param {Bucket[]} buckets In order, with finite edges.
   * @param {"count" | "density"} [height] A bar's area is its count if its height is the density.
   */
  update(buckets, height) {
    const heightOf = (/** @type {Bucket} */ { left, right, count }) =>
      height === "density" ? count / (right - left) : count;
    this.element.onpointermove = (event) => {
      const at = event.clientX - this.element.getBoundingClientRect().left;
      const bucket = buckets.find(({ right }) => this.plot && this.plot.x(right) >= at);
      if (!bucket) return;
      const title = `${short(bucket.left, 4)} to ${short(bucket.right, 4)}`;
      showTooltip(event, title, `count ${bucket.count}`);
    };
    const [low, high] = [buckets[0]?.left ?? 0, buckets.at(-1)?.right ?? 1];
    this.draw(
      linearAxis(low, high),
      linearAxis(0, Math.max(0, extent(buckets.map(heightOf))[1]) || 1),
      ({ x, y, bottom }) =>
        buckets.map((bucket) => {
          // However few fall in a bucket, it shows.
          const height = Math.max(1.5, bottom - y(heightOf(bucket)));
          const width = Math.max(high > low ? 1 : 6, x(bucket.right) - x(bucket.left));
          const box = { x: x(bucket.left), y: bottom - height, width, height };
          return bucket.count > 0 && h("rect", { class: "bar", ...box });
        }),
      ["", height === "density" ? "count per unit of width" : (height ?? "")],
    );
  }
}
