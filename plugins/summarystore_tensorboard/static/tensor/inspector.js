/** Shows the figures beside a tensor: those of the slice, and the whole array's over steps. */

import { BarChart } from "../charts/bars.js";
import { HistoryChart } from "../charts/history.js";
import { h, make, render } from "../lib/dom.js";
import { grouped, short } from "../lib/format.js";

const HISTORY_COLUMNS = 128;

export class Inspector {
  constructor() {
    this.histogram = new BarChart();
    this.history = new HistoryChart(HISTORY_COLUMNS);
    this.ofSlice = make("div");
    this.overSteps = make("div");
    this.element = make("aside", { class: "inspector" }, this.ofSlice, this.overSteps);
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
      ["values", grouped(size)],
      ["min", figure("min", 5)],
      ["max", figure("max", 5)],
      ["mean", figure("mean", 4)],
      ["std", finite ? short(finite.std, 4) : "none"],
      ["NaN", grouped(nanCount), nanCount > 0],
      ["Inf", grouped(infCount), infCount > 0],
    ];
    if (lostCount) rows.push(["lost", grouped(lostCount), true]);
    const { low = 0, high = 0, counts = [] } = finite?.histogram ?? {};
    const edge = (/** @type {number} */ n) =>
      low * (1 - n / counts.length) + high * (n / counts.length);
    const margin = (high - low) * 1e-9;
    const hasOutliers = finite && (finite.min < low - margin || finite.max > high + margin);
    const terms = rows.map(([name, value, isBad]) => [
      h("dt", {}, name),
      h("dd", { class: isBad ? "mono bad" : "mono" }, value),
    ]);
    render(
      this.ofSlice,
      h("h2", {}, title),
      h("dl", { "aria-label": "Statistics" }, terms),
      this.histogram.element,
      h(
        "p",
        { class: "quiet" },
        finite?.sampled ? `The bars are from a sample of ${grouped(finite.sampled)}. ` : "",
        hasOutliers && "Outliers are in the end bars.",
      ),
    );
    this.histogram.update(counts.map((count, n) => ({ left: edge(n), right: edge(n + 1), count })));
  }

  /** @param {Scene} scene */
  async showHistory(scene) {
    const subject = scene.summary?.dtype.includes("complex") ? "Magnitude of the whole" : "Whole";
    const title = h("h2", {}, `${subject} array over steps`);
    render(this.overSteps, scene.summary?.stats && [title, this.history.element]);
    if (scene.summary?.stats) await this.history.update(scene);
  }
}
