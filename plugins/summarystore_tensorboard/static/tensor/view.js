/** Any array, as a heatmap with its statistics. */

import { get, refer } from "../lib/api.js";
import { Scale } from "../lib/colours.js";
import { counterpartOf, distinguish } from "../lib/comparison.js";
import { rampKey, select, swatchKey } from "../lib/controls.js";
import { h, make, render } from "../lib/dom.js";
import { bracketed, short } from "../lib/format.js";
import { summaryTakeaway } from "../lib/selection.js";
import { change, parseNumbers } from "../lib/state.js";
import { Arrangement, axisNames } from "./arrangement.js";
import { Controls, PARTS } from "./controls.js";
import { Heatmap } from "./heatmap.js";
import { Inspector } from "./inspector.js";
import { sliceParams } from "./patch.js";
import { sliceTakeaway } from "./takeaway.js";

// A slice this large takes long enough that the next step's is worth preparing.
const PREPARE_FROM_VALUES = 2 ** 22;

/** @implements {View} */
export default class TensorView {
  constructor() {
    this.stepIndex = Infinity;
    this.scale = new Scale(-1, 1, true);
    this.controls = new Controls();
    this.readout = make("output", { class: "mono readout", "aria-label": "Marked cell" });
    this.heatmap = new Heatmap((message) =>
      render(this.readout, h("span", { class: "bad" }, message)),
    );
    this.message = make("p", { class: "failure", hidden: true });
    this.inspector = new Inspector();
    this.colourBar = make("span", { class: "fields" });
    this.marks = make("span", { class: "fields" });
    this.scaleMenu = make("span");
    const legend = h(
      "div",
      { class: "toolbar legend" },
      this.colourBar,
      this.marks,
      h("span", { class: "spacer" }),
      this.scaleMenu,
      this.heatmap.camera.buttons(),
    );
    const picture = h("div", { class: "layers" }, this.heatmap.element, this.readout, this.message);
    this.element = make(
      "div",
      { class: "tensor" },
      h("div", { class: "picture" }, this.controls.element, picture, legend),
      this.inspector.element,
    );
  }

  /** @param {Scene} scene */
  async update(scene) {
    const summary = /** @type {Summary} */ (scene.summary);
    const arrangement = new Arrangement(summary, scene.state);
    this.controls.update(scene, summary, arrangement);
    const history = this.inspector.showHistory(scene);
    try {
      if (summary.shape.includes(0))
        throw new Error(`This array is empty: its shape is ${bracketed(summary.shape)}.`);
      const [takeaway] = await Promise.all([this.show(scene, summary, arrangement), history]);
      this.message.hidden = true;
      return takeaway;
    } catch (error) {
      // The controls stay within reach, as another slice or comparison may well work.
      this.heatmap.clear();
      render(this.readout);
      render(this.message, /** @type {Error} */ (error).message);
      this.message.hidden = false;
      return summaryTakeaway(scene);
    } finally {
      this.element.classList.toggle("failed", !this.message.hidden);
    }
  }

  /** @param {KeyboardEvent} event */
  onKey(event) {
    if (event.key === "n") this.heatmap.findNonfinite();
    return event.key === "n" || this.heatmap.onKey(event);
  }

  /**
   * @private
   * @param {Scene} scene
   * @param {Summary} summary
   * @param {Arrangement} arrangement
   * @returns {Promise<Takeaway>}
   */
  async show(scene, summary, arrangement) {
    const { state } = scene;
    const other = await counterpartOf(scene, summary);
    const baseline = other?.summary;
    const complex = [summary, baseline].some((each) => each?.dtype.includes("complex"));
    const [part, partName] = PARTS.find(([key]) => key === state.part) ?? PARTS[0];
    const subtraction = baseline && { ...refer(baseline, "vs_"), native: "" };
    const params = { ...refer(summary), ...subtraction, part, holes: "" };
    /** @type {Promise<SliceFacts>} */
    const fetched = get("slice", sliceParams({ params, arrangement }));
    const damaged = fetched.then(({ lostCount }) => lostCount > 0);
    const source = { params, arrangement, complex, damaged };
    const scaled = fetched.then((facts) => scaleFor(facts, state.scale));
    const place = arrangement.placeOf(parseNumbers(state.cell, summary.shape.length));
    const cell = place && arrangement.coordinatesOf(place);
    const [facts, scale, values] = await Promise.all([
      fetched,
      scaled,
      cell && get("values", { ...params, index: cell.join() }),
      this.heatmap.show(source, scaled, axisNames(summary)[arrangement.axes[0]] ?? ""),
    ]);
    const index = arrangement.index();
    const whole = index.every((part) => part === ":");
    const subject = [
      whole ? "Whole array" : `Slice ${bracketed(index)}`,
      baseline && ` minus ${distinguish(baseline, summary)}`,
      complex && `: ${partName}`,
    ];
    render(this.readout, cell && `${bracketed(cell)} = ${values[0]}`);
    this.inspector.showSlice(subject.filter(Boolean).join(""), facts);
    this.showLegend(facts, scale, complex ? partName : "", state.scale);
    if (facts.size >= PREPARE_FROM_VALUES && !baseline) this.prepareNext(scene, source);
    return sliceTakeaway(scene, params, whole ? null : index, other, facts.lostCount > 0);
  }

  /**
   * @private
   * @param {SliceFacts} facts
   * @param {Scale} scale
   * @param {string} part
   * @param {string} [mode]
   */
  showLegend({ finite, nanCount, infCount, lostCount }, scale, part, mode = "") {
    this.scale = scale;
    const low = `${finite && finite.min < scale.low ? "≤ " : ""}${short(scale.low)}`;
    const high = `${finite && finite.max > scale.high ? "≥ " : ""}${short(scale.high)}`;
    render(this.colourBar, rampKey(scale, low, `${high} ${part}`.trim()));
    const find = {
      title: "Go to the next NaN or Inf (n)",
      onclick: () => this.heatmap.findNonfinite(),
    };
    render(
      this.marks,
      nanCount > 0 && swatchKey("nan", "NaN"),
      ...(infCount ? [swatchKey("positive", "Inf"), swatchKey("negative", "-Inf")] : []),
      nanCount + infCount > 0 && h("button", { class: "link", key: "find", ...find }, "Find"),
      lostCount > 0 && swatchKey("lost", "lost"),
    );
    const held = parseNumbers(mode, 3) !== null;
    /** @type {[string, string][]} */
    const options = [
      ["", "robust"],
      ["full", "full range"],
      ["span", "min to max"],
      ["hold", "hold as now"],
    ];
    render(
      this.scaleMenu,
      select("Colours", options, held ? "hold" : mode, (chosen) => {
        const now = [this.scale.low, this.scale.high, Number(mode !== "span")].join();
        change({ scale: chosen === "hold" ? now : chosen || undefined });
      }),
    );
  }

  /**
   * Has the server shrink the slice at the next step in the direction of travel.
   * @private
   * @param {Scene} scene
   * @param {import("./patch.js").Source} source
   */
  prepareNext({ steps, step }, source) {
    const index = steps.indexOf(step);
    if (index === this.stepIndex) return;
    const forward = index === 0 || (index > this.stepIndex && index < steps.length - 1);
    this.stepIndex = index;
    const next = {
      ...sliceParams(source),
      step: steps.at(index + (forward ? 1 : -1)),
      attempt: undefined,
    };
    // If it fails, it will fail again, and say why, when it is wanted.
    get("slice", next).catch(() => {});
  }
}

/**
 * @param {SliceFacts} facts
 * @param {string} [mode] A name, or the low and high ends and whether they diverge about zero.
 */
function scaleFor({ finite }, mode) {
  const held = parseNumbers(mode, 3);
  if (held) return new Scale(held[0], held[1], held[2] > 0);
  if (!finite) return new Scale(-1, 1, true);
  if (mode === "span") return new Scale(finite.min, finite.max, false);
  const reach = mode === "full" ? Math.max(-finite.min, finite.max) || 1 : finite.limit;
  return new Scale(
    finite.min < 0 ? -reach : 0,
    finite.max > 0 || finite.min === 0 ? reach : 0,
    true,
  );
}
