/** Draws what stands above every view: the banner of a NaN or Inf, and notices of damage. */

import { icon, linkButton } from "../lib/controls.js";
import { h, make, render } from "../lib/dom.js";
import { findings, openFinding, openPlace } from "../lib/findings.js";
import { bracketed, counted, grouped } from "../lib/format.js";
import { beforeRestart, placeText, ties } from "../views/findings.js";

// Every run of a sweep may hold a loss scaler's overflows, and checking one reads all of it.
const MAX_OTHER_RUNS = 3;

const BROKEN = "This log ended badly: its end is cut off or missing. The rest is shown.";
const UNFINISHED =
  "The end of this log is unfinished. Unless its writer is still at work, it is cut off. " +
  "The rest is shown.";

export class Notices {
  constructor() {
    this.element = make("div", { class: "notices" });
  }

  /**
   * @param {Log} log
   * @param {Run | undefined} run
   * @param {Place | undefined} place
   */
  update(log, run, place) {
    // The overview lists its own run's NaN, so that run is checked first and needs no banner.
    const isListed = run && place?.listsFindings;
    if (isListed) findings.of(run);
    const { failed, isPending } =
      run && place?.ofOneRun !== false ? firstFailed(log.runs, run) : {};
    const isOwn = failed?.run === run;
    this.element.ariaBusy = String(Boolean(isPending));
    render(
      this.element,
      failed && !(isOwn && isListed) && banner(failed, isOwn),
      log.problems.map((problem) =>
        h("div", { class: "notice", role: "status" }, icon("warning"), problem),
      ),
      run && damageNotices(run),
    );
  }
}

/** @typedef {{run: Run, finding: Finding, abandoned: FindingPlace[]}} Failed */

/**
 * Finds a run whose NaN or Inf is a finding, beginning with the one on screen.
 * @param {Run[]} runs
 * @param {Run} shown
 * @returns {{failed?: Failed, isPending?: boolean}}
 */
function firstFailed(runs, shown) {
  const others = runs.filter((run) => run !== shown && run.nonfiniteCount).slice(0, MAX_OTHER_RUNS);
  for (const run of shown.nonfiniteCount ? [shown, ...others] : others) {
    const answer = findings.of(run);
    if (!answer) return { isPending: true };
    if ("refusal" in answer) continue;
    const finding = answer.findings.find(({ rule }) => rule === "nonfinite");
    if (finding) return { failed: { run, finding, abandoned: answer.abandoned } };
  }
  return {};
}

/**
 * @param {Failed} failed
 * @param {boolean} isOwn Another run's banner has a single line.
 */
function banner({ run, finding, abandoned }, isOwn) {
  const { tag, layer, step, growth } = finding;
  const { nanCount, infCount, firstNonfinite } = finding.nonfinite?.[0]?.stats ?? {};
  const counts = [nanCount && `${grouped(nanCount)} NaN`, infCount && `${grouped(infCount)} Inf`];
  const sentence = [
    ["NaN or Inf began in ", h("b", {}, tag)],
    layer !== null && [" at layer ", h("b", {}, layer), ","],
    [" at step ", h("b", {}, step)],
    firstNonfinite?.length ? [", index ", h("b", {}, bracketed(firstNonfinite))] : null,
    !isOwn && [", in run ", h("b", {}, run.label)],
    h("span", { class: "quiet" }, ` (${counts.filter(Boolean).join(", ")})`),
  ];
  const lastAbandoned = abandoned.at(-1);
  return h(
    "div",
    { class: "banner", role: "alert" },
    h(
      "button",
      { class: "banner-link", onclick: () => openFinding(run, finding) },
      icon("warning"),
      h("span", {}, sentence),
      h("span", { class: "go" }, "Show", icon("right")),
    ),
    isOwn && [
      growth &&
        h(
          "p",
          {},
          "Magnitudes began to grow in ",
          linkButton(placeText(growth), () => openPlace({ run: run.label, ...growth })),
        ),
      lastAbandoned && h("p", {}, beforeRestart(run, lastAbandoned)),
      ties(finding),
    ],
  );
}

/** @param {Run} run */
function damageNotices({ losses, lossCount, heldBack, end }) {
  const places = counted(lossCount, "place");
  const damaged = `Data is damaged or missing in ${places} in this run. The rest is shown.`;
  return [
    lossCount > 0 && damageList(damaged, losses, lossCount),
    heldBack.length > 0 &&
      damageList(end === "broken" ? BROKEN : UNFINISHED, heldBack, heldBack.length),
  ];
}

/**
 * @param {string} title
 * @param {Loss[]} listed
 * @param {number} count This includes those that are not listed.
 */
function damageList(title, listed, count) {
  const items = listed.map(({ file, start, end, reason, tag, step }) => {
    const where = [
      tag,
      step !== null && `step ${step}`,
      file,
      start !== null && `bytes ${start} to ${end}`,
    ];
    return h("li", {}, reason, h("div", { class: "quiet" }, where.filter(Boolean).join(" · ")));
  });
  const reason = count === 1 && h("span", { class: "quiet" }, ` (${listed[0].reason})`);
  const rest = count > listed.length && h("li", {}, "Run `summarystore verify` for the rest.");
  return h(
    "details",
    { class: "notice losses" },
    h("summary", {}, title, reason),
    h("ul", {}, items, rest),
  );
}
