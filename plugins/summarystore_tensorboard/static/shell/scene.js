/** Works out from the URL's state what to show. */

import { get } from "../lib/api.js";
import { Steps } from "../lib/steps.js";

/**
 * @param {Run[]} runs
 * @param {State} state
 * @returns {Run | undefined}
 */
export function chooseRun(runs, state) {
  return runs.find((run) => run.label === state.run) ?? runs[0];
}

/**
 * @param {Run} run
 * @returns {Promise<Tag[]>}
 */
export function loadTags(run) {
  return get("tags", { run: run.label }, run.version);
}

/**
 * @param {State} state
 * @param {Run[]} runs
 * @param {Run} run
 * @param {Tag[]} tags
 * @param {(scene: Scene) => void} onSteps Gets the scene before its summary, which may fail to load.
 * @returns {Promise<Scene>}
 */
export async function loadScene(state, runs, run, tags, onSteps) {
  if (state.run !== undefined && state.run !== run.label) {
    throw new Error(`There is no run “${state.run}” in this log directory.`);
  }
  const [tag, opened] = [state.tag, state.open].map((name) => {
    const found = tags.find((each) => each.name === name);
    if (name !== undefined && !found) throw new Error(`Run “${run.label}” has no tag “${name}”.`);
    return found;
  });
  const stamp = (opened ?? tag)?.stamp ?? run.version;
  const place = { run: run.label, tag: (opened ?? tag)?.name };
  const gallery = state.view === "gallery" ? "" : undefined;
  const steps = await Steps.load({ ...place, name: opened && state.name, gallery }, stamp);
  /** @type {Scene} */
  const scene = { state, runs, run, tags, tag, steps, step: steps.nearest(state.step) };
  onSteps(scene);
  const params = {
    ...place,
    step: scene.step,
    attempt: scene.step === state.step ? state.attempt : undefined,
  };
  if (opened) {
    scene.item = await get("item", { ...params, item: state.item, name: state.name }, stamp);
    scene.summary = scene.item?.summary;
  } else if (tag) {
    scene.summary = await get("summary", params, stamp);
  }
  return scene;
}
