/** What has gone wrong in the log: the first NaN or Inf, and damage. */

import { get } from "../lib/api.js";
import { icon } from "../lib/controls.js";
import { h, make, render } from "../lib/dom.js";
import { atLayer, bracketed, counted } from "../lib/format.js";
import { go } from "../lib/state.js";

const BROKEN = "This log ended badly: its end is cut off or missing. The rest is shown.";
const UNFINISHED =
  "The end of this log is unfinished. Unless its writer is still at work, it is cut off. " +
  "The rest is shown.";

export class Notices {
  constructor() {
    this.nonfinite = make("div");
    this.growth = make("div", { class: "growth" });
    this.problems = make("div");
    this.element = make("div", { class: "notices" }, this.nonfinite, this.problems);
  }

  /**
   * @param {Log} log
   * @param {Run | undefined} run
   */
  update(log, run) {
    const failed = run?.nonfiniteCount ? run : run && log.runs.find((each) => each.nonfiniteCount);
    const nameRun = log.runs.length > 1;
    render(this.nonfinite, failed && banner(failed, nameRun, this.growth));
    const heldBack = run?.heldBack ?? [];
    const broken = run?.end === "broken";
    render(
      this.problems,
      ...log.problems.map((problem) =>
        h("div", { class: "notice", role: "status" }, icon("warning"), problem),
      ),
      run &&
        run.lossCount > 0 &&
        listed(
          `Data is damaged or missing in ${counted(run.lossCount, "place")} in this run. The rest is shown.`,
          run.losses,
          run.lossCount,
        ),
      heldBack.length > 0 && listed(broken ? BROKEN : UNFINISHED, heldBack, heldBack.length),
    );
  }
}

/**
 * @param {Run} run
 * @param {boolean} nameRun
 * @param {HTMLElement} growth
 */
function banner(run, nameRun, growth) {
  const [first, ...tied] = run.nonfinite;
  const { nanCount = 0, infCount = 0, firstNonfinite = null } = first.stats ?? {};
  const counts = [
    nanCount && `${nanCount.toLocaleString("en")} NaN`,
    infCount && `${infCount.toLocaleString("en")} Inf`,
  ];
  const link = h(
    "button",
    { class: "banner-link", key: "first non-finite", onclick: () => goToCell(first) },
    icon("warning"),
    h(
      "span",
      {},
      "First non-finite value: ",
      h("b", {}, first.tag),
      ...(first.layer === null ? [] : [" at layer ", h("b", {}, first.layer), ","]),
      " at step ",
      h("b", {}, first.step),
      ...(firstNonfinite?.length ? [", index ", h("b", {}, bracketed(firstNonfinite))] : []),
      nameRun && `, in run ${run.label}`,
      first.abandoned && ", which a restart abandoned",
      h("span", { class: "counts" }, ` (${counts.filter(Boolean).join(", ")})`),
    ),
    h("span", { class: "go" }, "Show", icon("right")),
  );
  const others = tied.map((each) =>
    h("button", { class: "link", onclick: () => goToCell(each) }, atLayer(each.tag, each.layer)),
  );
  const ties = h(
    "details",
    {},
    h(
      "summary",
      {},
      `Tied with ${counted(run.nonfiniteCount - 1, "other")}, written by the same call`,
    ),
    ...others,
  );
  growth.ariaBusy = "true";
  // It reads many steps, so the rest of the screen does not wait for it.
  get("growth", { run: run.label }, first.id)
    .then((found) => render(growth, found && describeGrowth(run, found)))
    .catch(() => {})
    .finally(() => (growth.ariaBusy = "false"));
  return h("div", { class: "banner", role: "alert" }, link, growth, tied.length > 0 && ties);
}

/**
 * @param {Run} run
 * @param {{tag: string, step: string, layer: string | null}} growth
 */
function describeGrowth(run, { tag, step, layer }) {
  const onclick = () => go({ run: run.label, tag, step, layer: layer ?? undefined });
  const place = `${atLayer(tag, layer)}, at step ${step}`;
  return ["Magnitudes began to grow in ", h("button", { class: "link", onclick }, place)];
}

/** @param {Summary} summary */
function goToCell({ run, tag, step, layer, attempt, attempts, kind, stats, shape, arrays }) {
  const place = {
    run,
    tag,
    step,
    layer: layer ?? undefined,
    attempt: attempts > 1 ? String(attempt) : undefined,
  };
  const cell = stats?.firstNonfinite;
  // Only buckets, or only statistics, are stored of these.
  if (!cell?.length || cell.length !== shape.length || ["histogram", "statistics"].includes(kind))
    return go(place);
  // An item of its own size is an array by itself.
  const item = arrays.includes("sizes") && cell.length > 3 ? String(cell[0]) : undefined;
  const index = cell.slice(item === undefined ? 0 : 1).join();
  go({ ...place, view: "array", item, at: index, cell: index, zoom: "cell" });
}

/**
 * @param {string} title
 * @param {Loss[]} losses
 * @param {number} lossCount
 */
function listed(title, losses, lossCount) {
  const items = losses.map(({ file, start, end, reason, tag, step }) => {
    const where = [
      tag,
      step !== null && `step ${step}`,
      file,
      start !== null && `bytes ${start} to ${end}`,
    ];
    return h("li", {}, reason, h("div", { class: "quiet" }, where.filter(Boolean).join(" · ")));
  });
  return h(
    "details",
    { class: "notice losses" },
    h(
      "summary",
      {},
      title,
      lossCount === 1 && h("span", { class: "quiet" }, ` (${losses[0].reason})`),
    ),
    h(
      "ul",
      {},
      ...items,
      lossCount > losses.length && h("li", {}, "Run `summarystore verify` for the rest."),
    ),
  );
}
