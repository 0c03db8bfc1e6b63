/** Shows a run's settings as a table, beside those of the other runs. */

import { get, refer, urlOf } from "../lib/api.js";
import { h, make, render } from "../lib/dom.js";
import { fileName } from "../lib/downloads.js";
import { summaryTakeaway } from "../lib/selection.js";

/** @implements {View} */
export default class HparamsView {
  constructor() {
    this.element = make("div", { class: "sheet", tabindex: 0 });
  }

  /** @param {Scene} scene */
  async update(scene) {
    const summary = /** @type {Summary} */ (scene.summary);
    const stamp = scene.runs.map(({ version }) => version).join();
    /** @type {[Record<string, string>, [string, Record<string, string> | null][]]} */
    const [own, all] = await Promise.all([
      get("hparams", refer(summary)),
      get("settings", { tag: summary.tag }, stamp),
    ]);
    const others = all.filter(([label]) => label !== summary.run);
    const columns = [/** @type {const} */ ([summary.run, own]), ...others].flatMap(
      ([label, settings]) => (settings ? { label, values: new Map(Object.entries(settings)) } : []),
    );
    const names = [...new Set(columns.flatMap(({ values }) => [...values.keys()]))];
    const rows = names.map((name) => {
      const own = columns[0].values.get(name);
      const cells = columns.map(({ values }) =>
        h("td", { class: values.get(name) === own ? "mono" : "mono differs" }, values.get(name)),
      );
      return h("tr", { key: name }, h("th", { scope: "row" }, name), ...cells);
    });
    const titles = h(
      "tr",
      {},
      h("td"),
      ...columns.map(({ label }) => h("th", { scope: "col" }, label)),
    );
    render(this.element, h("table", { class: "hparams" }, titles, ...rows));
    const url = urlOf("content", { ...refer(summary), download: fileName(summary, ".json") });
    return { ...summaryTakeaway(scene), downloads: [{ label: "file", url }] };
  }
}
