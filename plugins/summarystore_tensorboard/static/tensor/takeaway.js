/**
 * Spells the slice on screen as a Python line, a command and downloads.
 *
 * The line and the slice's download both give the values as they are drawn: less what is subtracted,
 * with zeros where either side is damaged, as the chosen part of a complex number, and with the
 * axes in the order of panels, rows and columns.
 */

import { urlOf } from "../lib/api.js";
import { fileName } from "../lib/downloads.js";
import { bracketed } from "../lib/format.js";
import { summaryPython, summaryTakeaway } from "../lib/selection.js";
import { sliceParams } from "./painting.js";

/**
 * @param {Scene} scene
 * @param {Source} source
 * @param {Counterpart | null} other What is subtracted.
 * @param {boolean} isDamaged
 * @returns {Takeaway}
 */
export function sliceTakeaway({ runs, summary: shown }, source, other, isDamaged) {
  const summary = /** @type {Summary} */ (shown);
  const sides = other ? [summary, other.summary] : [summary];
  return {
    downloads: downloadsOf(summary, source, other),
    python: pythonOf(runs, sides, source, other?.dtype, isDamaged),
    command: sides
      .map((side) => summaryTakeaway({ runs, summary: side }, side.onlyItem ?? undefined).command)
      .join(" && "),
  };
}

/**
 * @param {Run[]} runs
 * @param {Summary[]} sides
 * @param {Source} source
 * @param {string | null | undefined} dtype The dtype in which the two sides subtract truly.
 * @param {boolean} isDamaged
 */
function pythonOf(runs, sides, { arrangement, params: { part } }, dtype, isDamaged) {
  const reads = sides.map((side) => {
    const item = side.onlyItem === null || !side.batch ? [] : [String(side.onlyItem)];
    const index = arrangement.isWhole
      ? item.join()
      : `np.s_${bracketed([...item, ...arrangement.index()])}`;
    return `${summaryPython(runs, side)}.${isDamaged ? "read_intact" : "read"}(${index})`;
  });
  // numpy would subtract in the arrays' own dtype, which may wrap or round.
  /** @param {string[]} arrays */
  const subtract = (arrays) =>
    arrays
      .map((array, n) => (sides[n].dtype === dtype ? array : `${array}.astype("${dtype}")`))
      .join(" - ");
  let line;
  if (sides.length === 1) line = isDamaged ? `${reads[0]}[0]` : reads[0];
  else if (!isDamaged) line = `(${subtract(reads)})`;
  else
    line = `np.where((a := ${reads[0]})[1] & (b := ${reads[1]})[1], ${subtract(["a[0]", "b[0]"])}, 0)`;
  if (part) line = `np.${part}(${line}.astype("complex128"))`;
  const order = arrangement.transposition;
  return order ? `${line}.transpose(${order.join(", ")})` : line;
}

/**
 * Offers the whole array as it is stored, and the slice as it is drawn if that is something else.
 * @param {Summary} summary
 * @param {Source} source
 * @param {Counterpart | null} other
 * @returns {Download[]}
 */
function downloadsOf(summary, source, other) {
  const { arrangement, params } = source;
  const item = summary.onlyItem !== null && summary.batch && `item${summary.onlyItem}`;
  const minus = other && `minus_${fileName(other.summary, "")}`;
  /** @type {(label: string, params: Params, ...details: (string | false | null)[]) => Download} */
  const download = (label, params, ...details) => {
    /** @type {(more: Params, suffix?: string) => string} */
    const url = (more, suffix) =>
      urlOf("npy", {
        ...params,
        download: fileName(summary, ".npy", item, ...details, minus, suffix),
        ...more,
      });
    const instead = [
      { label: "the intact part, with 0 for what is lost", url: url({}, "intact") },
      { label: "the mask of what is lost", url: url({ part: "lost" }, "lost") },
    ];
    return { label, url: url({ holes: undefined }), instead };
  };
  const { isWhole, transposition } = arrangement;
  const slice = download(
    "slice",
    { ...sliceParams(source), as_drawn: "" },
    !isWhole && `[${arrangement.index().join().replaceAll(":", "-")}]`,
    transposition && `axes${transposition.join("")}`,
    String(params.part ?? ""),
  );
  return [...(isWhole && !transposition && !params.part ? [] : [slice]), download("array", params)];
}
