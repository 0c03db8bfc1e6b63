/**
 * Keeps what `check` found in each run, and says where on a chart its findings belong.
 *
 * A check can take seconds, so nothing waits for one. While it draws, a view asks for what is known
 * so far. The app then fetches what was asked for, and draws again once an answer has come.
 */

import { explain, request, serially, urlOf } from "./api.js";
import { h } from "./dom.js";
import { atLayer } from "./format.js";
import { current, go } from "./state.js";

const BADGE_PIXELS = 20;
const BAND_MARGIN = 3;
const CHARACTER_PIXELS = 6;

/** @type {Record<string, string>} */
const RULE_NAMES = {
  nonfinite: "NaN or Inf",
  spike: "spike",
  growth: "growth",
  dead: "dead",
  range: "near overflow",
};

/** @param {string} rule */
export function ruleName(rule) {
  return RULE_NAMES[rule] ?? rule;
}

/** @template {Verdict} Answer */
class Answers {
  /**
   * @param {number} batch This many runs are asked about at once.
   * @param {(labels: string[]) => Promise<Answer[]>} load
   */
  constructor(batch, load) {
    this.batch = batch;
    this.load = load;
    /** @type {Map<string, Answer | Refusal>} */
    this.known = new Map();
    /** @type {Map<string, Run>} */
    this.wanted = new Map();
  }

  /** @param {Run} run Its answer is undefined until the first one has come. */
  of(run) {
    this.wanted.set(run.label, run);
    return this.known.get(run.label);
  }

  /** @param {() => void} onNews */
  async fetch(onNews) {
    // The server lets a growing run rest between checks, so an answer may stay behind for a while.
    const behind = [...this.wanted.values()].filter(
      ({ label, version }) => this.known.get(label)?.version !== version,
    );
    while (behind.length) {
      const batch = behind.splice(0, this.batch).map(({ label }) => label);
      const labels = batch.filter((label) => this.wanted.has(label));
      if (!labels.length) continue;
      const before = JSON.stringify(labels.map((label) => this.known.get(label)));
      const answers = await this.load(labels).catch((error) =>
        labels.map(() => ({ refusal: explain(error) })),
      );
      if (JSON.stringify(answers) === before) continue;
      for (const [n, label] of labels.entries()) this.known.set(label, answers[n]);
      onNews();
    }
  }
}

/** @type {(route: string, params: Params) => Promise<any>} */
const ask = async (route, params) => (await request(urlOf(route, params))).json();

/** @type {Answers<Findings>} These are the findings themselves. */
export const findings = new Answers(1, async ([run]) => [await ask("findings", { run })]);

/** @type {Answers<Verdict>} These only count them, for a table of many runs. */
const verdicts = new Answers(20, (runs) => ask("verdicts", { runs: JSON.stringify(runs) }));

/** Starts a drawing, which will say again which runs it shows. */
export function forgetWanted() {
  for (const answers of [findings, verdicts]) answers.wanted.clear();
}

/**
 * Returns a function that fetches what the last drawing lacked, or had of an earlier version.
 * @param {() => void} onNews
 */
export function findingsFetcher(onNews) {
  return serially(async () => {
    for (const answers of [findings, verdicts]) await answers.fetch(onNews);
  });
}

/**
 * Returns the findings that are known of a run so far.
 * @param {Run} run
 */
function knownFindings(run) {
  const answer = findings.of(run);
  return answer && "findings" in answer ? answer.findings : [];
}

/**
 * Returns a run's marks by tag. A finding has one where it began, one where the growth before its
 * NaN began, and one at each other place that it touched.
 * @param {Run} run
 */
export function marksByTag(run) {
  /** @type {Map<string, Mark[]>} */
  const marks = new Map();
  for (const [n, finding] of knownFindings(run).entries()) {
    const { tag, layer, step, end, rule, message, growth, also } = finding;
    const shared = { run: run.label, number: n + 1, rule, title: message, step, end };
    /** @type {Mark[]} The NaNs of the other places already have a colour of their own. */
    const own = (rule === "nonfinite" ? [] : also).map(([tag, layer]) => ({
      ...shared,
      tag,
      layer,
      role: "also",
    }));
    if (growth) {
      const title = `Magnitudes began to grow in ${atLayer(growth.tag, growth.layer)}`;
      own.push({ ...shared, ...growth, end: step, title, role: "before" });
    }
    own.push({ ...shared, tag, layer, role: "origin" });
    for (const mark of own) {
      if (!marks.has(mark.tag)) marks.set(mark.tag, []);
      marks.get(mark.tag)?.push(mark);
    }
  }
  return marks;
}

/**
 * Keeps one mark of each finding, for a chart that does not tell layers apart.
 * @param {Mark[]} marks
 */
export function overLayers(marks) {
  return [
    ...new Map(marks.map((mark) => [`${mark.number} ${mark.role === "before"}`, mark])).values(),
  ];
}

/**
 * Describes the numbered disc that stands for a finding.
 * @param {Pick<Mark, "number" | "rule">} mark
 */
export function badge({ number, rule }) {
  return h("span", { class: `badge ${rule}` }, String(number));
}

/**
 * Describes a mark over a grid of steps, or nothing if it lies outside.
 * @param {Mark} mark
 * @param {Columns} columns
 * @param {number} width The width of a column.
 * @param {string} [style] This places it down the grid.
 */
export function gridMark(mark, { first, last }, width, style = "") {
  const start = last.findIndex((step) => BigInt(step) >= BigInt(mark.step));
  // `end` is the step by which it was over, and so no longer belongs to it.
  const stop = first.findLastIndex((step) => mark.end === null || BigInt(step) < BigInt(mark.end));
  if (start < 0 || stop < 0 || (stop < start && start === 0)) return false;
  const across = `left: ${start * width}px; width: ${(Math.max(start, stop) - start + 1) * width}px`;
  // The badge stands before the mark, so as not to cover it, unless there is no room.
  const side = start * width < BADGE_PIXELS ? "inside" : "outside";
  const button = h(
    "button",
    {
      class: side,
      title: mark.title,
      "aria-label": `Finding ${mark.number}`,
      onclick: () => openPlace(mark),
    },
    badge(mark),
  );
  return h(
    "span",
    { class: `finding-mark ${mark.rule} ${mark.role}`, style: `${across}; ${style}` },
    mark.role !== "also" && button,
  );
}

/**
 * Describes the marks over a chart of curves: a band for each, under its number and rule.
 * @param {Mark[]} marks
 * @param {ReturnType<import("../charts/axes.js").stepAxis>} axis
 * @param {import("../charts/chart.js").Plot} plot
 */
export function curveMarks(marks, axis, { x: pixelOf, top, bottom }) {
  const across = (/** @type {string} */ step) => pixelOf(axis.valueOf(step));
  const [left, right] = [0, axis.span].map(pixelOf);
  let labelledUpTo = -Infinity;
  const inOrder = overLayers(marks).toSorted((a, b) => across(a.step) - across(b.step));
  return inOrder.map(({ number, rule, role, step, end }) => {
    const [from, to] = [across(step), end === null ? right : across(end)];
    if (from > right || to < left) return false;
    const [x, stop] = [Math.max(from, left) - BAND_MARGIN, Math.min(to, right) + BAND_MARGIN];
    const text =
      role === "before" ? `growth that led to #${number}` : `#${number} ${ruleName(rule)}`;
    const width = CHARACTER_PIXELS * text.length;
    const start = Math.min(x, right + BAND_MARGIN - width);
    const hasRoom = start >= labelledUpTo;
    if (hasRoom) labelledUpTo = start + width;
    return h(
      "g",
      { class: `finding-mark ${rule} ${role}` },
      h("rect", { x, y: top, width: stop - x, height: bottom - top }),
      hasRoom && h("text", { x: start, y: top - 8 }, text),
    );
  });
}

/**
 * Describes how many findings a run has, for the table of runs.
 * @param {Run} run
 */
export function findingCount(run) {
  const answer = verdicts.of(run);
  /** @type {(text: string, props: Props) => Description} */
  const quiet = (text, props) => h("span", { class: "finding-count quiet", ...props }, text);
  if (!answer) return quiet("…", { "aria-busy": "true" });
  if ("refusal" in answer) return quiet("not checked", { title: answer.refusal });
  if (!answer.count) return quiet(answer.tooShort ? "too short" : "none", {});
  const rules = Object.keys(answer.rules);
  return h(
    "span",
    { class: "finding-count" },
    badge({ number: answer.count, rule: rules.includes("nonfinite") ? "nonfinite" : rules[0] }),
    rules.map(ruleName).join(", "),
  );
}

/**
 * Opens a layer at a step. The measure is the one by which a spike is found.
 * @param {FindingPlace & {run: string, rule?: string}} place
 * @param {State} [more]
 */
export function openPlace({ run, tag, layer, step, rule }, more) {
  go({
    run,
    tag,
    step,
    layer: layer ?? undefined,
    measure: rule === "spike" ? "rms" : undefined,
    range: run === current().run ? current().range : undefined,
    abandoned: undefined,
    ...more,
  });
}

/**
 * Opens a summary's first NaN or Inf: its cell, or its layer if the array was not kept.
 * @param {Summary} summary
 */
export function openNonfinite(summary) {
  const { attempt, repeats, abandoned, kind, stats, shape, arrays } = summary;
  const write = {
    attempt: repeats.length > 1 ? String(attempt) : undefined,
    abandoned: abandoned ? "1" : undefined,
  };
  const cell = stats?.firstNonfinite;
  // Only buckets, or only statistics, are stored of these.
  if (!cell?.length || cell.length !== shape.length || ["histogram", "statistics"].includes(kind))
    return openPlace(summary, write);
  // An item of its own size is an array by itself.
  const item = arrays.includes("sizes") && cell.length > 3 ? String(cell[0]) : undefined;
  const index = cell.slice(item === undefined ? 0 : 1).join();
  openPlace(summary, { ...write, view: "array", item, at: index, cell: index, zoom: "cell" });
}

/**
 * Opens where a finding began.
 * @param {Run} run
 * @param {FindingPlace} finding
 */
export function openFinding(run, finding) {
  const [first] = finding.nonfinite ?? [];
  if (first) openNonfinite(first);
  else openPlace({ run: run.label, ...finding });
}
