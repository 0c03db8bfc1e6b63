/** Draws the panel beside the errors: one write in both runs, and what else sets the runs apart. */

import { loadCells } from "../charts/history.js";
import { LineChart, loadCurves } from "../charts/lines.js";
import { get } from "../lib/api.js";
import { lineColour } from "../lib/colours.js";
import { icon, linkButton } from "../lib/controls.js";
import { h, make, render } from "../lib/dom.js";
import {
  atLayer,
  bracketed,
  counted,
  magnitudeOf,
  nonfiniteOf,
  numberOf,
  short,
} from "../lib/format.js";
import { LogSelection } from "../lib/selection.js";
import { change, go } from "../lib/state.js";
import { errorText } from "./errors.js";

const COLUMNS = 128;

/** @typedef {{a: Run, b: Run}} Pair */

export class Panel {
  constructor() {
    this.curves = new LineChart();
    this.element = make("aside", { class: "pair-panel" });
  }

  /**
   * @param {Pair} pair
   * @param {StepErrors} errors
   * @param {ComparedWrite | undefined} write
   * @param {DifferingSetting[]} settings
   * @param {State} state
   * @param {(tag: string) => void} leaveOut
   */
  async update(pair, errors, write, settings, state, leaveOut) {
    const sides = write && (await bothSides(pair, write));
    const lines = sides ? await Promise.all(sides.map((side, n) => lineOf(pair, side, n))) : [];
    const hasCurves = lines.some(({ steps }) => steps.length > 1);
    const measure = sides?.[0].kind === "scalar" ? "Value" : "Largest magnitude";
    render(
      this.element,
      write &&
        sides &&
        h(
          "section",
          { "aria-label": "Chosen write" },
          describeWrite(write, sides),
          h(
            "p",
            { class: "pair-actions" },
            hasArrays(sides) &&
              h(
                "button",
                { class: "toggle", onclick: () => openDifference(pair, write) },
                icon("tensor"),
                "Show A − B",
              ),
            linkButton("Leave this tag out", () => leaveOut(write.tag)),
          ),
          hasCurves && [h("h2", {}, `${measure} over steps`), this.curves.element],
        ),
      settings.length > 0 &&
        h(
          "section",
          { "aria-label": "Settings that differ" },
          h("h2", {}, "Settings that differ"),
          table(settings.map(({ name, a, b }) => [name, a ?? "not set", b ?? "not set"])),
        ),
      unpaired("A", errors.onlyA),
      unpaired("B", errors.onlyB),
    );
    if (hasCurves) this.curves.update(lines, state, errors.step);
  }
}

/**
 * Opens A minus B in the tensor view, at their largest difference.
 * @param {Pair} pair
 * @param {ComparedWrite} write
 * @returns {Promise<boolean>} It is false if the runs did not both keep an array.
 */
export async function openDifference(pair, write) {
  const sides = await bothSides(pair, write);
  if (!hasArrays(sides)) return false;
  const [a, b] = sides;
  const cell = write.index?.length === a.shape.length ? write.index.join() : undefined;
  // Repeats without a layer pair with the other side's layers by their order, and need no name.
  const isRepeated = a.repeats.length > 1;
  go({
    view: "array",
    tag: a.tag,
    step: a.step,
    layer: a.layer ?? undefined,
    attempt: isRepeated ? String(a.attempt) : undefined,
    vs_run: b.run,
    vs_tag: b.tag === a.tag ? undefined : b.tag,
    vs_layer: b.layer === a.layer || isRepeated ? undefined : (b.layer ?? undefined),
    vs_step: "same",
    at: cell,
    cell,
    range: undefined,
  });
  return true;
}

/**
 * Fetches the write's summary in A and in B.
 * @param {Pair} pair
 * @param {ComparedWrite} write
 * @returns {Promise<Summary[]>}
 */
function bothSides({ a, b }, { step, tag, layer, tagA, layerA, repeats = [] }) {
  /** @type {(run: Run, place: Params) => Promise<Summary>} */
  const load = (run, place) =>
    get("summary", { run: run.label, step, current: "", ...place }, run.version);
  const [inA, inB, ofTag] = repeats;
  return Promise.all([
    load(a, { tag: tagA, layer: layerA, write: inA }),
    // If only A has layers, B's writes pair with them by their order.
    load(b, { tag, layer, write: inB }).catch(() => load(b, { tag, write: ofTag })),
  ]);
}

/** @param {Summary[]} sides */
function hasArrays(sides) {
  const [a, b] = sides.map(({ shape }) => shape.join());
  return (
    a === b && a !== "" && sides.every(({ kind, numeric }) => numeric && kind !== "statistics")
  );
}

/**
 * @param {ComparedWrite} write
 * @param {Summary[]} sides
 */
function describeWrite(write, sides) {
  const { tag, layer, tagA, layerA, relative, count, maxAbs, index, detail } = write;
  const size = maxAbs && maxAbs !== "Inf" ? `by up to ${short(numberOf(maxAbs))}` : "";
  const what = detail
    ? `They differ in ${detail}`
    : `${counted(count, "value")} differ${count === 1 ? "s" : ""}`;
  const where = index?.length ? ` at index ${bracketed(index)}` : "";
  const isReduced = sides.some(({ kind }) => kind === "statistics");
  /** @type {(name: string, of: (summary: Summary) => string) => string[]} */
  const row = (name, of) => [name, ...sides.map(of)];
  /** @type {(name: "min" | "max" | "mean") => string[]} */
  const figure = (name) =>
    row(name, ({ stats }) => (stats?.[name] ? short(numberOf(stats[name]), 7) : ""));
  const figures = sides.every(({ shape, numeric }) => numeric && !shape.length)
    ? [row("value", ({ stats }) => stats?.min ?? "")]
    : [figure("min"), figure("max"), figure("mean")];
  const rows = [
    row("type", ({ dtype, shape }) => dtype + (shape.length ? bracketed(shape) : "")),
    ...figures,
    row("NaN", ({ stats }) => String(stats?.nanCount || "")),
    row("Inf", ({ stats }) => String(stats?.infCount || "")),
  ];
  return [
    h("h3", {}, atLayer(tag, layer)),
    tagA !== tag && h("p", { class: "quiet" }, `In A it is ${atLayer(tagA, layerA)}.`),
    h(
      "p",
      {},
      relative !== null && [
        isReduced && relative !== "Inf" ? "Relative error at least " : "Relative error ",
        h("b", {}, errorText(relative)),
        ". ",
      ],
      count ? `${[what, size].filter(Boolean).join(", ")}${where}.` : "",
      !count && (Number(relative) ? "That is within the tolerance." : "They are equal."),
    ),
    table(rows.filter(([, a, b]) => a || b)),
  ];
}

/** @param {string[][]} rows Each has a name, A's value and B's. */
function table(rows) {
  const titles = ["A", "B"].map((side, n) =>
    h("th", { scope: "col", style: `color: ${lineColour(n)}` }, side),
  );
  const body = rows.map(([name, ...values]) =>
    h(
      "tr",
      { key: name },
      h("th", { scope: "row" }, name),
      values.map((value) => h("td", { class: "mono" }, value)),
    ),
  );
  return h("table", {}, h("thead", {}, h("tr", {}, h("td"), titles)), h("tbody", {}, body));
}

/**
 * @param {string} side
 * @param {StepErrors["onlyA"]} only
 */
function unpaired(side, { tags, count }) {
  return (
    count > 0 &&
    h(
      "details",
      {},
      h("summary", {}, `Only in ${side} at this step: ${counted(count, "tag")}`),
      h("pre", {}, [...tags, ...(count > tags.length ? ["…"] : [])].join("\n")),
    )
  );
}

/**
 * Fetches one side's curve: a scalar's values, or else the largest magnitudes of its layer.
 * @param {Pair} pair
 * @param {Summary} summary
 * @param {number} side
 * @returns {Promise<import("../charts/lines.js").Line>}
 */
async function lineOf({ a, b }, { tag, layer, kind }, side) {
  const run = side ? b : a;
  const selection = new LogSelection({ runs: [run], tags: [tag], current: true });
  const cells = await loadCells(selection.with({ at: layer ?? undefined }), COLUMNS, run.version);
  const points = cells.flatMap((cell) => {
    const value = nonfiniteOf(cell.flags) || magnitudeOf(cell);
    return value === undefined ? [] : [[cell.step, String(value)]];
  });
  const [curve] = kind === "scalar" && layer === null ? await loadCurves(selection) : [];
  return {
    label: side ? "B" : "A",
    colour: lineColour(side),
    look: side ? "dashed" : "",
    steps: curve?.steps ?? points.map(([step]) => step),
    values: curve?.values ?? points.map(([, value]) => value),
    onPick: (step) => change({ diff_step: step, write: undefined }),
  };
}
