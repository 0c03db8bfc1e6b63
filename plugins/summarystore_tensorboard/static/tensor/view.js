/**
 * Shows any array as a heatmap, with its controls above it and its statistics beside it.
 *
 * An `Arrangement` says which slice is on screen. The `Heatmap` draws that, the `Inspector` gives
 * its figures, and takeaway.js spells the same slice as Python and as a download.
 */

import { explain, get, refer } from "../lib/api.js";
import { Scale } from "../lib/colours.js";
import { comparisonControls, counterpartOf, distinguish } from "../lib/comparison.js";
import {
  chip,
  linkButton,
  rampKey,
  rangeFields,
  select,
  spacer,
  swatchKey,
} from "../lib/controls.js";
import { h, make, render } from "../lib/dom.js";
import { bracketed, grouped, short } from "../lib/format.js";
import { summaryTakeaway } from "../lib/selection.js";
import { change, current, parseNumbers } from "../lib/state.js";
import { Arrangement, PANELS_A_PAGE, axisNames } from "./arrangement.js";
import { Heatmap } from "./heatmap.js";
import { Inspector } from "./inspector.js";
import { sliceParams } from "./painting.js";
import { sliceTakeaway } from "./takeaway.js";

// A slice this large takes long enough that the next step's is worth preparing.
const PREPARE_FROM_VALUES = 2 ** 22;

/** @type {[string, string][]} These parts of a complex number can be drawn. Each is numpy's name. */
const PARTS = [
  ["abs", "magnitude"],
  ["angle", "phase"],
  ["real", "real part"],
  ["imag", "imaginary part"],
];
/** @type {Option[]} */
const SCALES = [
  ["", "robust"],
  ["full", "full range"],
  ["span", "min to max"],
  ["hold", "hold as now"],
];

/** @implements {View} */
export default class TensorView {
  constructor() {
    this.stepIndex = Infinity;
    /** @type {(() => unknown) | undefined} This is what the key `n` does. */
    this.findNext = undefined;
    this.controls = make("div", { class: "toolbar" });
    this.readout = make("output", { class: "mono readout", "aria-label": "Marked cell" });
    this.message = make("p", { class: "failure", hidden: true });
    this.legend = make("div", { class: "toolbar legend" });
    this.heatmap = new Heatmap((message) => render(this.readout, message));
    this.inspector = new Inspector();
    const picture = h("div", { class: "layers" }, this.heatmap.element, this.readout, this.message);
    this.element = make(
      "div",
      { class: "tensor" },
      h("div", { class: "picture" }, this.controls, picture, this.legend),
      this.inspector.element,
    );
  }

  /** @param {Scene} scene */
  async update(scene) {
    const summary = /** @type {Summary} */ (scene.summary);
    const arrangement = new Arrangement(summary, scene.state);
    render(this.controls, describeControls(scene, summary, arrangement));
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
      this.findNext = undefined;
      render(this.readout);
      render(this.message, explain(error));
      this.message.hidden = false;
      return summaryTakeaway(scene);
    } finally {
      this.element.classList.toggle("failed", !this.message.hidden);
    }
  }

  /** @param {KeyboardEvent} event */
  onKey(event) {
    if (event.key === "n") this.findNext?.();
    return event.key === "n" || this.heatmap.onKey(event);
  }

  /**
   * @private
   * @param {Scene} scene
   * @param {Summary} summary
   * @param {import("./arrangement.js").Arrangement} arrangement
   * @returns {Promise<Takeaway>}
   */
  async show(scene, summary, arrangement) {
    const { state } = scene;
    const other = await counterpartOf(scene, summary);
    const baseline = other?.summary;
    const isComplex = [summary, baseline].some((each) => each?.dtype.includes("complex"));
    const [part, partName] = isComplex
      ? (PARTS.find(([key]) => key === state.part) ?? PARTS[0])
      : [];
    const subtraction = baseline && { ...refer(baseline, "vs_"), native: "" };
    const params = { ...refer(summary), ...subtraction, part, holes: "" };
    /** @type {Promise<SliceFacts>} */
    const fetched = get("slice", sliceParams({ params, arrangement }));
    const damaged = fetched.then(({ lostCount }) => lostCount > 0);
    const source = { params, arrangement, isComplex, damaged };
    const scaled = fetched.then((facts) => scaleFor(facts, state.scale));
    const place = arrangement.placeOf(parseNumbers(state.cell, summary.shape.length));
    const cell = place && arrangement.coordinatesOf(place);
    const [facts, scale, values] = await Promise.all([
      fetched,
      scaled,
      cell && get("values", { ...params, index: cell.join() }),
      this.heatmap.show(source, scaled),
    ]);
    const subject = [
      arrangement.isWhole ? "Whole array" : `Slice ${bracketed(arrangement.index())}`,
      baseline && ` minus ${distinguish(baseline, summary)}`,
      partName && `: ${partName}`,
    ];
    render(this.readout, cell && arrangement.describeCell(cell, values[0]));
    this.inspector.showSlice(subject.filter(Boolean).join(""), facts);
    // The stored counts are those of the whole array, and say nothing of a difference or a part.
    const isAsStored = !baseline && !isComplex && summary.onlyItem === null;
    render(
      this.legend,
      describeRamp(facts, scale, partName),
      this.describeMarks(source, facts, isAsStored ? summary.stats : null),
      baseline?.names &&
        summary.names &&
        baseline.names.some((name, n) => name !== summary.names?.[n]) &&
        chip("Items of different names are subtracted, by position", "warn"),
      spacer(),
      describeScaleControls(scale, state.scale),
      this.heatmap.camera.buttons(),
    );
    if (facts.size >= PREPARE_FROM_VALUES && !baseline) this.prepareNext(scene, source);
    return sliceTakeaway(scene, source, other, facts.lostCount > 0);
  }

  /**
   * Describes the keys of NaN, Inf and damage, with buttons that find them anywhere in the array.
   * @private
   * @param {Source} source
   * @param {SliceFacts} facts
   * @param {Stats | null} stats
   */
  describeMarks(source, facts, stats) {
    const kinds = [
      {
        name: "NaN",
        here: facts.nanCount,
        total: stats?.nanCount ?? 0,
        keys: [swatchKey("nan", "NaN")],
      },
      {
        name: "Inf",
        here: facts.infCount,
        total: stats?.infCount ?? 0,
        keys: [swatchKey("positive", "Inf"), swatchKey("negative", "-Inf")],
      },
    ];
    // A mask's infinities must not stand between someone and a NaN, so `n` prefers NaN.
    const first = kinds.find(({ here, total }) => here + total > 0);
    this.findNext = first && (() => this.find(source, first.name));
    return [
      kinds.map(({ name, here, total, keys }) => [
        here > 0 && keys,
        here === 0 && total > 0 && chip(`${grouped(total)} ${name} outside this slice`, "warn"),
        here + total > 0 &&
          linkButton(
            `Find ${name}`,
            () => this.find(source, name),
            `Go to the next ${name}${name === first?.name ? " (n)" : ""}`,
          ),
      ]),
      facts.lostCount > 0 && swatchKey("lost", "lost"),
    ];
  }

  /**
   * Marks the next NaN or Inf after the marked cell, close up, in whichever slice it lies.
   * @private
   * @param {Source} source
   * @param {string} value "NaN" or "Inf".
   */
  async find({ params, arrangement }, value) {
    const marked = arrangement.placeOf(parseNumbers(current().cell, arrangement.shape.length));
    const after = marked && arrangement.coordinatesOf(marked).join();
    this.legend.ariaBusy = "true";
    try {
      const { index } = await get("find", { ...params, value, after });
      if (index && this.element.isConnected)
        change({ at: index.join(), cell: index.join(), zoom: "cell" });
    } catch (error) {
      render(this.readout, explain(error));
    } finally {
      this.legend.ariaBusy = "false";
    }
  }

  /**
   * Has the server shrink the slice of the next step in the direction of travel.
   * @private
   * @param {Scene} scene
   * @param {Source} source
   */
  prepareNext({ steps, step }, source) {
    const index = steps.indexOf(step);
    if (index === this.stepIndex) return;
    const isForward = index === 0 || (index > this.stepIndex && index < steps.length - 1);
    this.stepIndex = index;
    const next = {
      ...sliceParams(source),
      step: steps.at(index + (isForward ? 1 : -1)),
      attempt: undefined,
    };
    // If it fails, it will fail again, and say why, when it is wanted.
    get("slice", next).catch(() => {});
  }
}

/**
 * Describes the menus that arrange the axes, and a slider for each axis that is left.
 * @param {Scene} scene
 * @param {Summary} summary
 * @param {import("./arrangement.js").Arrangement} arrangement
 */
function describeControls(scene, summary, arrangement) {
  const { shape, axes } = arrangement;
  const names = axisNames(summary).map((name, axis) => name ?? `axis ${axis}`);
  /** @type {Option[]} */
  const options = names.map((name, axis) => [String(axis), `${name} (${shape[axis]})`]);
  /** @type {(label: string, role: number) => Description} */
  const axisMenu = (label, role) =>
    select(label, [["-1", "none"], ...options], String(axes[role]), (axis) =>
      change({ axes: arrangement.with(role, Number(axis)).join(), zoom: undefined }),
    );
  // The state may be ahead of the scene, and a thumb must not jump back under the pointer.
  const latest = new Arrangement(summary, { ...scene.state, at: current().at });
  return [
    shape.length >= 2 && [axisMenu("Rows", 1), axisMenu("Columns", 2)],
    shape.length >= 3 && axisMenu("Panels", 0),
    summary.dtype.includes("complex") &&
      select("Draw", PARTS, scene.state.part ?? "abs", (part) => change({ part })),
    comparisonControls(scene, summary, "Subtract"),
    names.map((name, axis) => !axes.slice(1).includes(axis) && describeSlider(name, axis, latest)),
  ];
}

/**
 * Describes the slider of an axis. That of the panels moves a page at a time.
 * @param {string} name
 * @param {number} axis
 * @param {import("./arrangement.js").Arrangement} arrangement
 */
function describeSlider(name, axis, { shape, axes, at, firstPanel, itemNames }) {
  const [value, step] = axis === axes[0] ? [firstPanel, PANELS_A_PAGE] : [at[axis], 1];
  /** @param {{target: HTMLInputElement}} event */
  const oninput = ({ target: { valueAsNumber } }) => {
    const place = parseNumbers(current().at, shape.length) ?? at;
    if (Number.isInteger(valueAsNumber)) change({ at: place.with(axis, valueAsNumber).join() });
  };
  const props = { min: 0, max: shape[axis] - 1, step, value, oninput };
  return (
    shape[axis] > step &&
    h(
      "span",
      { class: "field axis-slider" },
      h("span", {}, name),
      h("input", { ...props, type: "range", "aria-label": name }),
      h("input", { ...props, type: "number", class: "number", "aria-label": `Index on ${name}` }),
      axis === 0 && step === 1 && h("span", { class: "name" }, itemNames?.[value]),
    )
  );
}

/**
 * @param {SliceFacts} facts
 * @param {import("../lib/colours.js").Scale} scale
 */
function describeRamp({ finite }, scale, part = "") {
  const low = `${finite && finite.min < scale.low ? "≤ " : ""}${short(scale.low)}`;
  const high = `${finite && finite.max > scale.high ? "≥ " : ""}${short(scale.high)}`;
  return rampKey(scale, low, `${high} ${part}`.trim());
}

/**
 * Describes the menu of colour scales, and the fields in which the ends of one can be typed.
 * @param {import("../lib/colours.js").Scale} scale
 * @param {string} [mode]
 */
function describeScaleControls(scale, mode = "") {
  /** @type {(low: number, high: number) => void} */
  const hold = (low, high) => {
    // Colours that diverge about zero reach equally far both ways, so they suit no other range.
    const diverges = low === -high || (scale.diverges && low * high === 0);
    change({ scale: [low, high, Number(diverges)].join() });
  };
  const isHeld = parseNumbers(mode, 3) !== null;
  const ends = [scale.low, scale.high].map((end) => (isHeld ? end : Number(end.toPrecision(3))));
  return [
    rangeFields(["Lowest colour", "Highest colour"], ends, hold),
    select("Colours", SCALES, isHeld ? "hold" : mode, (chosen) =>
      chosen === "hold" ? hold(scale.low, scale.high) : change({ scale: chosen || undefined }),
    ),
  ];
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
