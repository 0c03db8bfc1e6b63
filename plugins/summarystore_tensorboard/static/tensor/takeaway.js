/** The downloads and the Python line that give the slice on screen. */

import { urlOf } from "../lib/api.js";
import { fileName } from "../lib/downloads.js";
import { bracketed } from "../lib/format.js";
import { summaryPython, summaryTakeaway } from "../lib/selection.js";

/**
 * @param {Scene} scene
 * @param {Params} params Name the array.
 * @param {string[] | null} index Of the slice; null for the whole array.
 * @param {Counterpart | null} other What is subtracted.
 * @param {boolean} damaged
 * @returns {Takeaway}
 */
export function sliceTakeaway(scene, params, index, other, damaged) {
  const summary = /** @type {Summary} */ (scene.summary);
  const item = summary.onlyItem === null || !summary.batch ? [] : [String(summary.onlyItem)];
  /** @param {Summary} each */
  const read = (each) => {
    const place = index ? `np.s_${bracketed([...item, ...index])}` : item.join();
    const line = `${summaryPython(scene.runs, each)}.${damaged ? `read_intact(${place})[0]` : `read(${place})`}`;
    // numpy would subtract in the arrays' own dtype, which may wrap or round.
    return !other || other.dtype === each.dtype ? line : `${line}.astype("${other.dtype}")`;
  };
  const minus = other && `minus_${fileName(other.summary, "")}`;
  /** @type {(label: string, index: string[] | null) => Download} */
  const download = (label, index) => {
    const slice = index && `[${index.join().replaceAll(":", "-")}]`;
    /** @type {(more: Params, suffix?: string) => string} */
    const url = (more, suffix) => {
      const name = fileName(summary, ".npy", ...item.map((n) => `item${n}`), slice, minus, suffix);
      return urlOf("npy", { ...params, index: index?.join(), download: name, ...more });
    };
    const instead = [
      { label: "the intact part, with 0 for what is lost", url: url({}, "intact") },
      { label: "the mask of what is lost", url: url({ part: "lost" }, "lost") },
    ];
    return { label, url: url({ holes: undefined }), instead };
  };
  return {
    ...summaryTakeaway(scene),
    downloads: [...(index ? [download("slice", index)] : []), download("array", null)],
    python: other ? `${read(summary)} - ${read(other.summary)}` : read(summary),
  };
}
