/** Chooses the values that pictures are drawn between, and warns of values that lie beyond them. */

import { extent } from "../charts/axes.js";
import { chip, linkButton, rangeFields } from "../lib/controls.js";
import { short } from "../lib/format.js";
import { change, parseNumbers } from "../lib/state.js";

/**
 * Returns the state's `levels`, the values of black and white, if they are valid.
 * @param {State} state
 */
export function levelsOf({ levels }) {
  const [low, high] = parseNumbers(levels, 2) ?? [0, 0];
  return low < high && Number.isFinite(high - low) ? `${low},${high}` : undefined;
}

/**
 * Describes the Range control and its notice, for all the pictures that are in sight.
 * @param {State} state
 * @param {ValueRange[]} ranges
 * @returns {Child}
 */
export function levelControls(state, ranges) {
  const chosen = parseNumbers(levelsOf(state), 2);
  const known = ranges.flatMap(({ levels, extremes }) =>
    extremes ? { levels: chosen ?? levels, extremes } : [],
  );
  const clipped = known.filter(
    ({ levels, extremes }) => extremes[0] < levels[0] || extremes[1] > levels[1],
  );
  const levels = chosen ?? (clipped[0] ?? known[0])?.levels;
  if (!levels) return null;
  const [least, greatest] = extent(known.flatMap(({ extremes }) => extremes));
  const fit = levelsOf({ levels: [least, greatest].join() });
  return [
    rangeFields(["Black", "White"], levels, (low, high) => change({ levels: `${low},${high}` })),
    fit && fit !== levels.join() && linkButton("Fit", () => change({ levels: fit })),
    chosen && linkButton("Reset", () => change({ levels: undefined })),
    clipped.length > 0 &&
      chip(`Clipped: the values run from ${short(least, 4)} to ${short(greatest, 4)}`, "warn"),
  ];
}
