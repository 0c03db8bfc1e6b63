/** Finds where two runs, the state's `run` and `vs_run`, first differ. */

import { get } from "../lib/api.js";
import { linkButton } from "../lib/controls.js";
import { h, make, render } from "../lib/dom.js";
import { atLayer } from "../lib/format.js";
import { go } from "../lib/state.js";

/** @implements {View} */
export default class DifferenceView {
  constructor() {
    this.element = make("div", { class: "sheet" });
  }

  /** @param {Scene} scene */
  async update({ state: { vs_run }, run, runs }) {
    const stamp = runs.map(({ version }) => version).join();
    /** @type {{first: Difference | null, oneSided?: boolean}} */
    const { first, oneSided } = await get("difference", { run: run.label, vs_run }, stamp);
    const verdict = oneSided ? "All that both have is equal." : "The two are equal.";
    render(
      this.element,
      h("output", { "aria-label": "Difference" }, first ? describe(first, vs_run) : verdict),
    );
    return {};
  }
}

/**
 * @param {Difference} difference
 * @param {string | undefined} vs_run
 */
function describe({ tag, step, layer, index, detail, stored }, vs_run) {
  const cell = stored && index?.length ? index.join() : undefined;
  const subtraction = cell && {
    view: "array",
    vs_run,
    vs_step: "same",
    at: cell,
    cell,
    zoom: "cell",
  };
  const open = () => go({ tag, step, layer: layer ?? undefined, ...subtraction });
  return [linkButton(`${atLayer(tag, layer)}, step ${step}`, open), detail && `: ${detail}`];
}
