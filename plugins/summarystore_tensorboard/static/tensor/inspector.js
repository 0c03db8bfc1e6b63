/** The statistics beside a tensor. */

import { BarChart, HistoryChart } from "../lib/charts.js";
import { h, replace } from "../lib/dom.js";
import { short } from "../lib/format.js";

export class Inspector {
  constructor() {
    this.title = h("h2");
    this.table = h("dl", { "aria-label": "Statistics" });
    this.sampled = h("p", { class: "quiet" });
    this.histogram = new BarChart();
    this.history = new HistoryChart(128);
    this.overSteps = h("div", {}, h("h2", {}, "Whole array over steps"), this.history.element);
    this.element = h(
      "aside",
      { class: "inspector" },
      this.title,
      this.table,
      this.histogram.element,
      this.sampled,
      this.overSteps,
    );
  }

  /**
   * @param {string} title
   * @param {SliceFacts} facts
   */
  showSlice(title, { size, nanCount, infCount, finite }) {
    const about = finite?.sampled ? "≈ " : "";
    /** @type {[string, string, boolean?][]} */
    const rows = [
      ["values", size.toLocaleString("en")],
      ["min", finite ? short(finite.min, 5) : "none"],
      ["max", finite ? short(finite.max, 5) : "none"],
      ["mean", finite ? about + short(finite.mean, 4) : "none"],
      ["std", finite ? about + short(finite.std, 4) : "none"],
      ["NaN", nanCount.toLocaleString("en"), nanCount > 0],
      ["Inf", infCount.toLocaleString("en"), infCount > 0],
    ];
    replace(this.title, title);
    replace(
      this.table,
      ...rows.flatMap(([name, value, bad]) => [
        h("dt", {}, name),
        h("dd", { class: bad ? "mono bad" : "mono" }, value),
      ]),
    );
    const { low = 0, high = 0, counts = [] } = finite?.histogram ?? {};
    const edge = (/** @type {number} */ n) =>
      low * (1 - n / counts.length) + high * (n / counts.length);
    this.histogram.update(counts.map((count, n) => ({ left: edge(n), right: edge(n + 1), count })));
    const margin = (high - low) * 1e-9;
    replace(
      this.sampled,
      finite?.sampled ? `From a sample of ${finite.sampled.toLocaleString("en")}. ` : "",
      finite &&
        (finite.min < low - margin || finite.max > high + margin) &&
        "Outliers are in the end bars.",
    );
  }

  /** @param {Scene} scene */
  async showHistory(scene) {
    this.overSteps.hidden = !scene.summary?.stats;
    if (scene.summary?.stats) await this.history.update(scene);
  }
}
