/** Which view shows what. A view's code is fetched apart, so the first screen needs only its own. */

import { hasPictures } from "../lib/format.js";
import { HealthView } from "../views/health.js";

/** @satisfies {Record<string, () => Promise<new () => View>>} */
const LOADERS = {
  health: async () => HealthView,
  tensor: async () => (await import("../tensor/view.js")).TensorView,
  gallery: async () => (await import("../views/gallery.js")).GalleryView,
  scalar: async () => (await import("../views/scalar.js")).ScalarView,
  histogram: async () => (await import("../views/histogram.js")).HistogramView,
  hparams: async () => (await import("../views/hparams.js")).HparamsView,
  contents: async () => (await import("../views/contents.js")).ContentsView,
};

const KINDS_WITH_CONTENTS = ["text", "audio", "file", "graph", "raw"];

/**
 * @param {Scene} scene
 * @returns {Promise<new () => View>}
 */
export function loadView(scene) {
  return LOADERS[viewFor(scene)]().catch(() => {
    // A browser never asks again for a module that has failed.
    throw new Error("Part of the tab did not load. Reload the page once TensorBoard is running.");
  });
}

/** Fetches the views that have not been needed yet, so that none is waited for later. */
export function preloadViews() {
  return Promise.allSettled(Object.values(LOADERS).map((load) => load()));
}

/**
 * A kind with no view of its own, such as one from another package, is shown as its array.
 * @param {Scene} scene
 * @returns {keyof typeof LOADERS}
 */
function viewFor({ state, summary }) {
  if (!summary) return state.view === "gallery" ? "gallery" : "health";
  const { kind, numeric } = summary;
  if (state.view === "array" && numeric) return "tensor";
  if (hasPictures(kind)) return "gallery";
  if (kind === "scalar" || kind === "histogram" || kind === "hparams") return kind;
  return numeric && !KINDS_WITH_CONTENTS.includes(kind) ? "tensor" : "contents";
}
