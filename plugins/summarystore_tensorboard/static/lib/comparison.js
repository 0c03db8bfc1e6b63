/** Chooses a second run, tag and step to set the first against. */

import { get, refer } from "./api.js";
import { select } from "./controls.js";
import { h } from "./dom.js";
import { change } from "./state.js";
import { isStep, typedStep } from "./steps.js";

/**
 * The other side; null if there is no comparison. Rejects, with the reason, if it is not there.
 * @param {Scene} scene
 * @param {Summary} summary
 * @param {number} [item]
 * @returns {Promise<Counterpart | null>}
 */
export async function counterpartOf({ state: { vs_run, vs_tag, vs_step }, runs }, summary, item) {
  if (vs_step === undefined) return null;
  const stamp = runs.find((run) => run.label === (vs_run ?? summary.run))?.version;
  const known = isStep(vs_step) || ["previous", "first"].includes(vs_step);
  const other = { vs_run, vs_tag, vs_step: known ? vs_step : "same" };
  return get("counterpart", { ...refer(summary), ...other, item }, stamp);
}

/**
 * What the controls depend on.
 * @param {Scene} scene
 */
export function comparisonInputs({ state, runs, tags }) {
  return [state.vs_run, state.vs_tag, state.vs_step, runs.length, tags.length];
}

/**
 * @param {Scene} scene
 * @param {Summary} summary
 * @param {string} label
 */
export function comparisonControls({ state, runs, tags }, summary, label) {
  const otherTags = tags.filter((tag) => tag.kind === summary.kind && tag.name !== summary.tag);
  const otherRuns = runs.filter((run) => run.label !== summary.run);
  const parent = summary.tag.slice(0, summary.tag.lastIndexOf("/") + 1);
  const sibling = otherTags.find((tag) => tag.name.startsWith(parent)) ?? otherTags[0];
  /** @type {Record<string, [string, State] | undefined>} */
  const choices = {
    none: ["nothing", {}],
    previous: ["previous step", { vs_step: "previous" }],
    first: ["first step", { vs_step: "first" }],
    step: ["a fixed step", { vs_step: "0" }],
    tag: sibling && ["another tag", { vs_step: "same", vs_tag: sibling.name }],
    run: otherRuns[0] && ["another run", { vs_step: "same", vs_run: otherRuns[0].label }],
  };
  const chosen = modeOf(state);
  const stepField = h("input", {
    class: "number",
    value: state.vs_step,
    "aria-label": "Other step",
    key: "Other step",
    onchange: ({ target }) => change({ vs_step: typedStep(target.value) ?? state.vs_step }),
  });
  return [
    select(
      label,
      Object.entries(choices).flatMap(([mode, choice]) => (choice ? [[mode, choice[0]]] : [])),
      chosen,
      (mode) =>
        change({ vs_run: undefined, vs_tag: undefined, vs_step: undefined, ...choices[mode]?.[1] }),
    ),
    state.vs_run !== undefined &&
      select(
        "Other run",
        otherRuns.map((run) => [run.label, run.label]),
        state.vs_run,
        (vs_run) => change({ vs_run }),
      ),
    state.vs_tag !== undefined &&
      select(
        "Other tag",
        otherTags.map((tag) => [tag.name, tag.name]),
        state.vs_tag,
        (vs_tag) => change({ vs_tag }),
      ),
    isStep(state.vs_step) && stepField,
  ];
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
export function distinguish(summary, other) {
  const parts = [
    summary.run !== other.run && summary.run,
    summary.tag !== other.tag && summary.tag,
  ];
  const layer = summary.layer !== other.layer && summary.layer !== null && `layer ${summary.layer}`;
  const repeated = summary.layer === null && summary.attempts > 1;
  const write = repeated && `write ${summary.attempt + 1} of ${summary.attempts}`;
  return [...parts, `step ${summary.step}`, layer, write].filter(Boolean).join(" · ");
}
