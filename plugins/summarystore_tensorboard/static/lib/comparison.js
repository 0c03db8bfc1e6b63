/** Chooses a second run, tag or step, which a tensor subtracts and a picture is compared with. */

import { get, refer } from "./api.js";
import { select } from "./controls.js";
import { h } from "./dom.js";
import { change, current, remember } from "./state.js";
import { isStep, typedStep } from "./steps.js";

// No run has this name. It stands in the state until the server has picked one.
const MOST_SIMILAR = "";

/**
 * Returns the other side, or null if there is no comparison. If it is missing, this rejects with why.
 * @param {Scene} scene
 * @param {Summary} summary
 * @param {number} [item]
 * @returns {Promise<Counterpart | null>}
 */
export async function counterpartOf({ state, runs }, summary, item) {
  const { vs_run, vs_tag, vs_layer, vs_step } = state;
  if (vs_step === undefined) return null;
  const stamp = runs.find((run) => run.label === (vs_run ?? summary.run))?.version;
  const isKnown = isStep(vs_step) || ["previous", "first"].includes(vs_step);
  const other = { vs_run, vs_tag, vs_layer, vs_step: isKnown ? vs_step : "same" };
  // The current job's values are never set against abandoned ones.
  const current = summary.abandoned ? undefined : "";
  return get("counterpart", { ...refer(summary), ...other, current, item }, stamp);
}

/**
 * Describes the menu of what to compare with, and the controls that the choice brings.
 * @param {Scene} scene
 * @param {Summary} summary
 * @param {string} label
 */
export function comparisonControls({ state, runs, tags }, summary, label) {
  const otherRuns = runs.map((run) => run.label).filter((run) => run !== summary.run);
  const otherTags = tags
    .filter(({ kind, name }) => kind === summary.kind && name !== summary.tag)
    .map(({ name }) => name);
  const folder = summary.tag.slice(0, summary.tag.lastIndexOf("/") + 1);
  const sibling = otherTags.find((name) => name.startsWith(folder)) ?? otherTags[0];
  /** @type {Record<string, [text: string, choice: State] | false>} */
  const modes = {
    none: ["nothing", {}],
    previous: ["previous step", { vs_step: "previous" }],
    first: ["first step", { vs_step: "first" }],
    step: ["a fixed step", { vs_step: "0" }],
    tag: otherTags.length > 0 && ["another tag", { vs_step: "same", vs_tag: sibling }],
    run: otherRuns.length > 0 && ["another run", { vs_step: "same", vs_run: MOST_SIMILAR }],
  };
  /** @type {Option[]} */
  const options = Object.entries(modes).flatMap(([mode, entry]) =>
    entry ? [[mode, entry[0]]] : [],
  );
  /** @param {string} mode */
  const choose = (mode) =>
    change({
      vs_run: undefined,
      vs_tag: undefined,
      vs_layer: undefined,
      vs_step: undefined,
      ...(modes[mode] || [])[1],
    });
  return [
    select(label, options, modeOf(state), choose),
    state.vs_run !== undefined &&
      select("Other run", otherRuns, state.vs_run, (vs_run) => change({ vs_run })),
    state.vs_tag !== undefined &&
      select("Other tag", otherTags, state.vs_tag, (vs_tag) =>
        change({ vs_tag, vs_layer: undefined }),
      ),
    isStep(state.vs_step) &&
      h("input", {
        class: "number",
        value: state.vs_step,
        "aria-label": "Other step",
        onchange: ({ target }) => change({ vs_step: typedStep(target.value) ?? state.vs_step }),
      }),
  ];
}

/**
 * Returns the scene with the most similar run named, if the menu has just asked for another run.
 * @param {Scene} scene
 * @returns {Promise<Scene>}
 */
export async function withOtherRun(scene) {
  const { state, summary, runs } = scene;
  if (state.vs_run !== MOST_SIMILAR || !summary) return scene;
  const { run } = await get("similar", refer(summary), String(runs.length));
  if (current().vs_run === MOST_SIMILAR) remember({ vs_run: run ?? undefined });
  return { ...scene, state: { ...state, vs_run: run ?? undefined } };
}

/** @param {State} state */
function modeOf({ vs_run, vs_tag, vs_step }) {
  if (vs_run !== undefined) return "run";
  if (vs_tag !== undefined) return "tag";
  return isStep(vs_step) ? "step" : (vs_step ?? "none");
}

/**
 * Names a summary by what sets it apart from another.
 * @param {Summary} summary
 * @param {Summary} other
 */
export function distinguish({ run, tag, step, layer, attempt, repeats, abandoned }, other) {
  const parts = [
    run !== other.run && run,
    tag !== other.tag && tag,
    `step ${step}`,
    layer !== other.layer && layer !== null && `layer ${layer}`,
    repeats.length > 1 && `write ${repeats.indexOf(attempt) + 1} of ${repeats.length}`,
    abandoned && "abandoned",
  ];
  return parts.filter(Boolean).join(" · ");
}
