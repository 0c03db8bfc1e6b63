/** The statistics beside a tensor. */

import { BarChart } from "../charts/bars.js";
import { HistoryChart } from "../charts/history.js";
import { h, make, render } from "../lib/dom.js";
import { short } from "../lib/format.js";

export class Inspector {
  constructor() {
    this.title = make("h2");
    this.table = make("dl", { "aria-label": "Statistics" });
    this.sampled = make("p", { class: "quiet" });
    this.histogram = new BarChart();
    this.history = new HistoryChart(128);
    this.historyTitle = make("h2");
    this.overSteps = make("div", {}, this.historyTitle, this.history.element);
    this.element = make(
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
  showSlice(title, { size, nanCount, infCount, lostCount, finite }) {
    /** @type {(name: "min" | "max" | "mean", digits: number) => string} */
    const figure = (name, digits) =>
      finite ? (finite.exact?.[name] ?? short(finite[name], digits)) : "none";
    /** @type {[string, string, boolean?][]} */
    const rows = [
      ["values", size.toLocaleString("en")],
      ["min", figure("min", 5)],
      ["max", figure("max", 5)],
      ["mean", figure("mean", 4)],
      ["std", finite ? short(finite.std, 4) : "none"],
      ["NaN", nanCount.toLocaleString("en"), nanCount > 0],
      ["Inf", infCount.toLocaleString("en"), infCount > 0],
    ];
    if (lostCount) rows.push(["lost", lostCount.toLocaleString("en"), true]);
    render(this.title, title);
    render(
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
    render(
      this.sampled,
      finite?.sampled
        ? `The bars are from a sample of ${finite.sampled.toLocaleString("en")}. `
        : "",
      finite &&
        (finite.min < low - margin || finite.max > high + margin) &&
        "Outliers are in the end bars.",
    );
  }

  /** @param {Scene} scene */
  async showHistory(scene) {
    const complex = scene.summary?.dtype.includes("complex");
    render(this.historyTitle, `${complex ? "Magnitude of the whole" : "Whole"} array over steps`);
    this.overSteps.hidden = !scene.summary?.stats;
    if (scene.summary?.stats) await this.history.update(scene);
  }
}
