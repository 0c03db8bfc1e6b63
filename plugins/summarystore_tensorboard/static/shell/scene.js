/**
 * Works out, from the state in the URL, what to show and which view shows it.
 *
 * `loadScene` fetches the steps and the summary that the state names. `moduleFor` then picks the
 * view. Each view's code is fetched on its own, so that the first screen waits for no other.
 */

import { get, urlOf } from "../lib/api.js";
import { LogSelection } from "../lib/selection.js";
import { Steps, isStep } from "../lib/steps.js";
import "../views/health.js";

/** @param {string} path */
const ours = (path) => new URL(`../${path}.js`, import.meta.url).href;

/**
 * These are the views of a whole run, or of several, by the state's `view`. A view that is not
 * `ofOneRun` has no step control, and its link pins no step.
 * @type {Record<string, Place | undefined>}
 */
const PLACES = {
  runs: { title: "Compare runs", module: ours("views/runs"), ofOneRun: false },
  difference: { title: "Side by side", module: ours("difference/view"), ofOneRun: false },
  gallery: { title: "Gallery", module: ours("items/gallery"), ofOneRun: true },
};
/** @type {Place} */
const OVERVIEW = {
  title: "Overview",
  module: ours("views/health"),
  ofOneRun: true,
  listsFindings: true,
};

const TENSOR = ours("tensor/view");
const LAYERS = ours("views/layers");
const SCALAR = ours("views/scalar");
const TABLE = ours("items/table");
const CONTENTS = ours("items/contents");

/** These modules draw the kinds. An installed package can bring one for its own kind. */
const KINDS = new Map([
  ["scalar", SCALAR],
  ["image", ours("items/gallery")],
  ["video", ours("items/gallery")],
  ["table", TABLE],
  ["histogram", ours("views/histogram")],
  ["hparams", ours("views/hparams")],
  ["pr_curve", ours("views/pr_curve")],
  ["statistics", LAYERS],
  ["audio", CONTENTS],
  ["file", CONTENTS],
  ["graph", CONTENTS],
  ["raw", CONTENTS],
]);

/**
 * Returns the view of a whole run, or of several, that a state names; none if it opens a tag.
 * @param {State} state
 */
export function placeOf({ open, tag, view = "" }) {
  if ((open ?? tag) !== undefined) return undefined;
  return Object.hasOwn(PLACES, view) ? PLACES[view] : OVERVIEW;
}

/**
 * Returns the scene without its summary, which `loadSummary` adds and which may fail to load.
 * @param {State} state
 * @param {Run[]} runs
 * @param {Run} run
 * @param {Tag[]} tags
 * @returns {Promise<Scene>}
 */
export async function loadScene(state, runs, run, tags) {
  const [tag, opened] = [state.tag, state.open].map((name) => {
    const found = tags.find((each) => each.name === name);
    if (name !== undefined && !found) throw new Error(`Run “${run.label}” has no tag “${name}”.`);
    return found;
  });
  const subject = opened ?? tag;
  const needsArrays = subject?.watched && (state.view === "array" || !opensAsLayers(subject));
  const listing = {
    run: run.label,
    tag: subject?.name,
    name: opened && state.name,
    gallery: state.view === "gallery" ? "" : undefined,
    stored: needsArrays ? "" : undefined,
  };
  const stamp = subject?.stamp ?? run.version;
  const [everyStep, currentSteps] = await Promise.all([
    Steps.load(listing, stamp),
    Steps.load({ ...listing, current: run.abandoned ? "" : undefined }, stamp),
  ]);
  // What only an abandoned job wrote can still be opened. Its heading then says so.
  const current = state.abandoned === undefined && (currentSteps.length > 0 || !everyStep.length);
  const steps = current ? currentSteps : everyStep;
  // An abandoned job may have got further than the one that is being followed.
  const newest = (currentSteps.length ? currentSteps : steps).at(Infinity);
  const step = isStep(state.step) ? steps.nearest(state.step) : newest;
  const isAbandoned = everyStep.has(state.step) && !currentSteps.has(state.step);
  return {
    state,
    runs,
    run,
    tags,
    tag,
    place: placeOf(state),
    selection: new LogSelection({ runs: [run], tags: tag && [tag.name], current }),
    steps,
    step,
    newest,
    abandonedStep: isAbandoned ? state.step : undefined,
  };
}

/**
 * Returns the scene with the summary of its tag, or with the item that is open.
 * @param {Scene} scene
 * @returns {Promise<Scene>}
 */
export async function loadSummary(scene) {
  const { state, tags, selection, step } = scene;
  const subject = tags.find(({ name }) => name === (state.open ?? state.tag));
  if (!subject) return scene;
  const params = {
    ...selection.with({ tags: [subject.name] }).params(),
    step,
    attempt: step === state.step ? state.attempt : undefined,
  };
  /**
   * A step that lacks the chosen layer shows another, and the heading says so.
   * @param {string} route
   * @param {Params} more
   */
  const load = (route, more) =>
    get(route, { ...params, ...more, layer: state.layer }, subject.stamp).catch((error) => {
      if (state.layer === undefined) throw error;
      return get(route, { ...params, ...more }, subject.stamp);
    });
  if (state.open === undefined) {
    const only_item = state.view === "array" ? (state.item ?? 0) : undefined;
    /** @type {Summary} */
    const found = await load("summary", { only_item });
    const layers = layersOfView(found.layers, opensAsLayers(subject) && state.view !== "array");
    const own = found.layer ?? "";
    const layer = layers.findLast((each) => isWithin(each, own) || isWithin(own, each)) ?? own;
    const other = { ...params, only_item, layer, attempt: undefined };
    const summary =
      layers.includes(own) || layer === own ? found : await get("summary", other, subject.stamp);
    return { ...scene, summary: { ...summary, layers } };
  }
  /** @type {Item} */
  const item = await load("item", { item: state.item, name: state.name, write: state.write });
  return { ...scene, item, summary: item.summary };
}

/**
 * Leaves the layers that a view can show. With `stats_axis`, a step has both whole arrays, such as
 * "3", and their rows of statistics, such as "3,0" and "3,1". The map shows the rows.
 * @param {string[]} layers They are sorted, so an array comes just before its rows.
 * @param {boolean} isMap
 */
function layersOfView(layers, isMap) {
  const wholes = new Set(layers.filter((layer, n) => isWithin(layers[n + 1], layer)));
  /** @param {string} layer */
  const isRow = (layer) => layer !== "" && wholes.has(layer.replace(/,?\d+$/, ""));
  return layers.filter((layer) => (isMap ? !wholes.has(layer) : !isRow(layer)));
}

/**
 * Says whether a layer is a part of another, as "3,1" is of "3".
 * @param {string | undefined} part
 * @param {string} whole
 */
export function isWithin(part, whole) {
  return Boolean(part) && (whole === "" || `${part}`.startsWith(`${whole},`));
}

/**
 * Says whether a tag opens as a map of its statistics.
 * @param {Tag} tag
 */
export function opensAsLayers({ kind, layered, watched, curves }) {
  const isNumbers = ["tensor", "scalar", "statistics"].includes(kind);
  return isNumbers && (layered || (watched && !curves.length));
}

/**
 * Returns the address of the module that draws a scene.
 * @param {Scene} scene
 */
export function moduleFor({ state, place, tag, summary }) {
  if (!summary) return (place ?? OVERVIEW).module;
  const { kind, numeric } = summary;
  if (state.view === "array" && numeric && kind !== "statistics") return TENSOR;
  if (state.view === "items" && kind === "tensor") return TABLE;
  if (tag && opensAsLayers(tag)) return LAYERS;
  // A link to a cell was made for the array, and not for its curves.
  if (tag?.curves.length && kind === "tensor" && state.cell === undefined) return SCALAR;
  if (tag?.hasView && tag.kind === kind) return urlOf("view", { kind });
  return KINDS.get(kind) ?? (numeric ? TENSOR : CONTENTS);
}

/**
 * Says whether a scene's array has a view of its own besides that of any tensor.
 * @param {Scene} scene
 */
export function hasTwoViews(scene) {
  const { state, tag, summary } = scene;
  if (!summary?.numeric || ["file", "graph", "raw", "table"].includes(summary.kind)) return false;
  if (tag && opensAsLayers(tag)) return tag.kind === "tensor";
  const usual = moduleFor({ ...scene, state: { ...state, view: undefined } });
  return summary.shape.length > 0 && usual !== TENSOR;
}

/**
 * @param {string} module
 * @returns {Promise<new (tools: Tools) => View>}
 */
export async function loadView(module) {
  try {
    return (await import(module)).default;
  } catch (error) {
    if (module.startsWith(urlOf("view")))
      throw new Error(`This kind's own view did not load (${error}). Show it as an array.`);
    // A browser never asks again for a module that has failed.
    throw new Error("Part of the tab did not load. Reload the page once TensorBoard is running.");
  }
}

/** Fetches the views that have not been needed yet, so that none is waited for later. */
export function preloadViews() {
  const places = Object.values(PLACES).flatMap((place) => place?.module ?? []);
  return Promise.allSettled([TENSOR, ...places, ...KINDS.values()].map(loadView));
}
