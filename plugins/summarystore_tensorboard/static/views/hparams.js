/** Hyperparameters as a table, beside those of the other runs. */

import { get, refer, urlOf } from "../lib/api.js";
import { h, replace } from "../lib/dom.js";
import { extractCommand, summaryLine } from "../lib/snippets.js";

const MAX_OTHER_RUNS = 8;

/** @implements {View} */
export class HparamsView {
  constructor() {
    this.element = h("div", { class: "sheet" });
  }

  /** @param {Scene} scene */
  async update(scene) {
    const summary = /** @type {Summary} */ (scene.summary);
    const others = scene.runs.filter((run) => run !== scene.run).slice(0, MAX_OTHER_RUNS);
    /** @type {(Record<string, string> | null)[]} */
    const settings = await Promise.all([
      get("hparams", refer(summary)),
      ...others.map((run) => get("hparams", { run: run.label, tag: summary.tag }, run.version)),
    ]);
    const columns = [scene.run, ...others].flatMap(({ label }, n) =>
      settings[n] ? { label, values: new Map(Object.entries(settings[n])) } : [],
    );
    const names = [...new Set(columns.flatMap(({ values }) => [...values.keys()]))];
    const rows = names.map((name) => {
      const own = columns[0].values.get(name);
      const cells = columns.map(({ values }) =>
        h("td", { class: values.get(name) === own ? "mono" : "mono differs" }, values.get(name)),
      );
      return h("tr", {}, h("th", { scope: "row" }, name), ...cells);
    });
    const titles = h(
      "tr",
      {},
      h("td"),
      ...columns.map(({ label }) => h("th", { scope: "col" }, label)),
    );
    replace(this.element, h("table", { class: "hparams" }, titles, ...rows));
    return {
      downloads: [{ label: "file", url: urlOf("content", { ...refer(summary), download: "" }) }],
      python: `${summaryLine(scene.runs, summary)}.read()`,
      command: extractCommand(scene.run, [summary.tag], summary.step),
    };
  }
}
