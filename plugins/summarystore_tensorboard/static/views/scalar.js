/** Shows a scalar's exact value at the step, above its curve. */

import { LineChart, loadCurves } from "../charts/lines.js";
import { get, refer } from "../lib/api.js";
import { lineColour } from "../lib/colours.js";
import { linkButton, spacer } from "../lib/controls.js";
import { h, make, render } from "../lib/dom.js";
import { marksByTag } from "../lib/findings.js";
import { go, setStep } from "../lib/state.js";

/** @implements {View} */
export default class ScalarView {
  constructor() {
    this.chart = new LineChart();
    this.element = make("div", { class: "scalar" });
  }

  /** @param {Scene} scene */
  async update({ runs, run, tag, state, selection, summary: shown }) {
    const summary = /** @type {Summary} */ (shown);
    const [values, curves] = await Promise.all([
      get("values", refer(summary)),
      loadCurves(selection),
    ]);
    const names = tag?.curves.length ? tag.curves : [summary.tag];
    // The replicas of one number have one curve, so they are shown as one value too.
    const text = [...(names.length > 1 ? values : new Set(values))].join(", ");
    const compare = () => go({ view: "runs", metric: names[0], log: state.log, x: state.x });
    render(
      this.element,
      h(
        "div",
        { class: "toolbar" },
        h("output", { class: "big name", "aria-label": "Value" }, text),
        spacer(),
        runs.length > 1 && linkButton("Compare with other runs", compare),
      ),
      this.chart.element,
    );
    const lines = curves.map((curve, n) => ({ ...curve, colour: lineColour(n), onPick: setStep }));
    this.chart.update(lines, state, summary.step, marksByTag(run).get(summary.tag));
    return {
      python: selection.with({ tags: names }).python("scalars"),
      command: selection.extract(),
    };
  }
}
