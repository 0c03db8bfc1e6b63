/** A scalar's exact value, over its curve. */

import { get, refer } from "../lib/api.js";
import { HistoryChart } from "../lib/charts.js";
import { h, replace } from "../lib/dom.js";
import { extractCommand, literal, readerLine } from "../lib/snippets.js";

/** @implements {View} */
export class ScalarView {
  constructor() {
    this.value = h("output", { class: "big", "aria-label": "Value" });
    this.chart = new HistoryChart(1024);
    this.element = h("div", { class: "plain" }, this.value, this.chart.element);
  }

  /** @param {Scene} scene */
  async update(scene) {
    const summary = /** @type {Summary} */ (scene.summary);
    const [[value]] = await Promise.all([get("values", refer(summary)), this.chart.update(scene)]);
    replace(this.value, value);
    return {
      python: readerLine(
        scene.run,
        `.scalars(${literal(summary.tag)}, run=${literal(scene.run.name)})`,
      ),
      command: extractCommand(scene.run, [summary.tag]),
    };
  }
}
