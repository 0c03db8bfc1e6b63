/** What has gone wrong in the log: the first NaN or Inf, and damage. */

import { h, replaceIfChanged } from "../lib/dom.js";
import { bracketed, counted } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { go } from "../lib/state.js";

export class Notices {
  constructor() {
    this.nonfinite = h("div");
    this.problems = h("div");
    this.element = h("div", { class: "notices" }, this.nonfinite, this.problems);
  }

  /**
   * @param {Log} log
   * @param {Run | undefined} run
   */
  update(log, run) {
    const failed = run?.nonfiniteCount ? run : log.runs.find((each) => each.nonfiniteCount);
    const nameRun = log.runs.length > 1;
    replaceIfChanged(this.nonfinite, [failed?.nonfinite, nameRun], () => [
      failed && banner(failed, nameRun),
    ]);
    replaceIfChanged(this.problems, [log.problems, run?.losses, run?.lossCount], () => [
      ...log.problems.map((problem) =>
        h("div", { class: "notice", role: "status" }, icon("warning"), problem),
      ),
      run && run.lossCount > 0 && losses(run),
    ]);
  }
}

/**
 * @param {Run} run
 * @param {boolean} nameRun
 */
function banner(run, nameRun) {
  const [first, ...tied] = run.nonfinite;
  const { nanCount = 0, infCount = 0, firstNonfinite = null } = first.stats ?? {};
  const counts = [
    nanCount && `${nanCount.toLocaleString("en")} NaN`,
    infCount && `${infCount.toLocaleString("en")} Inf`,
  ];
  const link = h(
    "button",
    { class: "banner-link", "data-key": "first non-finite", onclick: () => goToCell(first) },
    icon("warning"),
    h(
      "span",
      {},
      "First non-finite value: ",
      h("b", {}, first.tag),
      " at step ",
      h("b", {}, first.step),
      ...(firstNonfinite?.length ? [", index ", h("b", {}, bracketed(firstNonfinite))] : []),
      nameRun && `, in run ${run.label}`,
      h("span", { class: "counts" }, ` (${counts.filter(Boolean).join(", ")})`),
    ),
    h("span", { class: "go" }, "Show", icon("right")),
  );
  const others = tied.map((each) =>
    h("button", { class: "link", onclick: () => goToCell(each) }, each.tag),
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
  return h("div", { class: "banner", role: "alert" }, link, tied.length > 0 && ties);
}

/** @param {Summary} summary */
function goToCell({ run, tag, step, attempt, attempts, kind, stats, shape }) {
  const place = { run, tag, step, attempt: attempts > 1 ? String(attempt) : undefined };
  const cell = stats?.firstNonfinite;
  // A histogram's data is gone, and only its buckets are stored.
  if (!cell?.length || cell.length !== shape.length || kind === "histogram") go(place);
  else
    go({
      ...place,
      view: kind === "tensor" ? undefined : "array",
      at: cell.join(),
      cell: cell.join(),
      zoom: "cell",
    });
}

/** @param {Run} run */
function losses({ losses, lossCount }) {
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
      `Data is damaged or missing in ${counted(lossCount, "place")} in this run. The rest is shown.`,
    ),
    h(
      "ul",
      {},
      ...items,
      lossCount > losses.length && h("li", {}, "Run `summarystore verify` for the rest."),
    ),
  );
}
