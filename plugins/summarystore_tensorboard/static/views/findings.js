/** Describes the list of findings with which the overview starts, and the parts that the banner shares. */

import { icon, linkButton, spacer } from "../lib/controls.js";
import { h } from "../lib/dom.js";
import {
  badge,
  findings,
  openFinding,
  openNonfinite,
  openPlace,
  ruleName,
} from "../lib/findings.js";
import { atLayer, bracketed, counted } from "../lib/format.js";
import { copy } from "../lib/popups.js";
import { LogSelection, literal } from "../lib/selection.js";

// `jax.grad` differentiates by the first argument.
const COMES_FIRST = /param|model|weight|state/i;

/** @param {Run} run */
export function findingsList(run) {
  const answer = findings.of(run);
  const props = { class: "findings", "aria-label": "Findings", "aria-busy": String(!answer) };
  if (!answer || "refusal" in answer) {
    const text = answer ? `This run could not be checked. ${answer.refusal}` : "Checking this run…";
    return h("section", props, statusLine("", text, firstNonfinite(run, "Its first NaN or Inf")));
  }
  const { count, tooShort, lastStep, version } = answer;
  const hasFailed = answer.findings.some(({ rule }) => rule === "nonfinite");
  const command = new LogSelection({ runs: [run], current: true }).command("check");
  const unlisted = count - answer.findings.length;
  const [look, headline, detail] = count
    ? ["alarm", counted(count, "finding"), unlisted ? `The last ${unlisted} are not listed.` : ""]
    : tooShort
      ? ["", "Too short to judge", ""]
      : [
          "calm",
          "No findings",
          "There is no lasting NaN, spike, growth, dead layer or near overflow.",
        ];
  return h(
    "section",
    props,
    statusLine(
      look,
      headline,
      detail && `${detail} `,
      tooShort && "Spikes, growth and dead layers show only over more steps. ",
      version !== run.version && `Checked up to step ${lastStep}. `,
      !hasFailed && firstNonfinite(run, "It has NaN or Inf that healthy runs have too. The first"),
    ),
    h(
      "button",
      { class: "link check-command", title: command, onclick: () => copy(command) },
      "Copy the check command",
    ),
    h(
      "div",
      { class: "finding-list" },
      answer.findings.map((finding, n) => findingRow(run, finding, n + 1)),
      answer.abandoned.map((place) =>
        h("p", { class: "before-restart" }, beforeRestart(run, place)),
      ),
    ),
  );
}

/**
 * @param {string} look
 * @param {string} headline
 * @param {Child[]} details
 */
function statusLine(look, headline, ...details) {
  const sign = look === "calm" ? "tick" : look === "alarm" ? "warning" : "waiting";
  return h(
    "p",
    { class: "findings-status", role: "status" },
    h("span", { class: `verdict-icon ${look}` }, icon(sign)),
    h("span", {}, h("b", {}, headline), " ", h("span", { class: "quiet" }, details)),
  );
}

/**
 * Describes the run's very first NaN or Inf, which is known without a check.
 * @param {Run} run
 * @param {string} subject
 */
function firstNonfinite({ nonfinite: [first] }, subject) {
  return (
    first && [`${subject} is in `, linkButton(placeText(first), () => openNonfinite(first)), "."]
  );
}

/**
 * @param {Run} run
 * @param {Finding} finding
 * @param {number} number
 */
function findingRow(run, finding, number) {
  const { rule, step, tag, layer, message, growth, inputs } = finding;
  const [first, ...rest] = message.replace(/^At step \S+ |\.$/g, "").split("; ");
  const index = finding.nonfinite?.[0]?.stats?.firstNonfinite;
  const clauses = [...(index?.length ? [`first at index ${bracketed(index)}`] : []), ...rest];
  const offer =
    rule === "nonfinite" ? "Copy Python that explains it" : "Copy Python that loads the inputs";
  return h(
    "div",
    {
      class: `finding ${rule}`,
      key: `${rule} ${step} ${tag} ${layer}`,
      role: rule === "nonfinite" ? "alert" : undefined,
    },
    h(
      "button",
      { class: "finding-link", onclick: () => openFinding(run, finding) },
      badge({ number, rule }),
      h("b", { class: "rule" }, ruleName(rule)),
      h("span", { class: "step" }, `step ${step}`),
      h(
        "span",
        { class: "message" },
        first,
        clauses.length > 0 && h("span", { class: "quiet" }, clauses.join(" · ")),
      ),
      spacer(),
      h("span", { class: "go" }, "Show", icon("right")),
    ),
    h(
      "div",
      { class: "finding-actions" },
      growth &&
        linkButton("Show where growth began", () => openPlace({ run: run.label, ...growth })),
      inputs.length > 0 && linkButton(offer, () => copy(inputsPython(run, finding))),
      ties(finding),
    ),
  );
}

/**
 * Describes the other values that may have been first, because their order is not known.
 * @param {Finding} finding
 */
export function ties({ nonfinite = [], nonfiniteCount = 0 }) {
  const title = `Tied with ${counted(nonfiniteCount - 1, "other")}, written by the same call`;
  const links = nonfinite
    .slice(1)
    .map((each) => linkButton(atLayer(each.tag, each.layer), () => openNonfinite(each)));
  return links.length > 0 && h("details", {}, h("summary", {}, title), links);
}

/**
 * Describes the NaN or Inf of a job that was restarted, which is often why it was.
 * @param {Run} run
 * @param {FindingPlace} place
 */
export function beforeRestart(run, place) {
  const open = () => openFinding(run, place);
  return ["Before a restart, a job had NaN or Inf in ", linkButton(placeText(place), open)];
}

/** @param {FindingPlace} place */
export function placeText({ tag, layer, step }) {
  return `${atLayer(tag, layer)}${layer === null ? "" : ","} at step ${step}`;
}

/**
 * Returns the lines that load what a finding's step kept, and run the user's loss on it.
 * @param {Run} run
 * @param {Finding} finding
 */
function inputsPython(run, { rule, step, inputs }) {
  const selection = new LogSelection({ runs: [run], current: true });
  /** @type {(names: string[]) => string[]} */
  const ordered = (names) =>
    names.toSorted((a, b) => Number(COMES_FIRST.test(b)) - Number(COMES_FIRST.test(a)));
  const tree = (/** @type {string} */ tag) =>
    selection.with({ tags: [tag] }).python("tree", { step });
  const [{ tag, parts }] = inputs;
  const tags = ordered(inputs.map((input) => input.tag));
  const [loading, names] =
    inputs.length > 1
      ? [`{\n${tags.map((tag) => `    ${literal(tag)}: ${tree(tag)},\n`).join("")}}`, tags]
      : [tree(tag), ordered(parts)];
  const passed = names.length
    ? names.map((name) => `inputs[${literal(name)}]`).join(", ")
    : "inputs";
  return [
    "import jax",
    "import summarystore as ss",
    "",
    "# A tree comes back as nested dicts. Pass like= to get your own types instead.",
    `inputs = ${loading}`,
    "# loss_of stands for your loss function. Give it its arguments in its own order.",
    rule === "nonfinite"
      ? `print(ss.explain(jax.value_and_grad(loss_of), ${passed}))`
      : `print(jax.jit(loss_of)(${passed}))`,
  ].join("\n");
}
