/**
 * Sets two runs side by side, as `summarystore diff` does.
 *
 * A is the state's `run` and B its `vs_run`. The view opens at the step where the error jumps, or
 * else at that of the first difference. `diff_step` names another step, and `write` one of its
 * writes. errors.js draws that step's writes, and panel.js the chosen one.
 */

import { explain, get } from "../lib/api.js";
import { icon, iconButton, linkButton, removableChip, select, spacer } from "../lib/controls.js";
import { h, make, render } from "../lib/dom.js";
import { atLayer, counted, matcher } from "../lib/format.js";
import { showToast } from "../lib/popups.js";
import { flagsText, keywords, literal, quoted, unglobbed } from "../lib/selection.js";
import { change, current, parseIndex, parseStrings } from "../lib/state.js";
import { isStep, typedStep } from "../lib/steps.js";
import { Errors, errorOf, errorText } from "./errors.js";
import { Panel, openDifference } from "./panel.js";

const TOAST_MS = 2500;
// A changed question starts again at its own jump.
const ANEW = { diff_step: undefined, write: undefined };

/**
 * This is what `ss.diff` is asked. The routes, the Python line and the command are made from it.
 * @typedef {object} Question
 * @property {Run} a
 * @property {Run} b
 * @property {string[]} [tags]
 * @property {string[]} [exclude]
 * @property {string[][]} rename Each rule is an old and a new name.
 * @property {string} [rtol]
 * @property {string} [atol]
 */

/** @implements {View} */
export default class DifferenceView {
  constructor() {
    /** @type {Map<string, Run>} Comparing reads both runs, so it does not follow new data unasked. */
    this.held = new Map();
    /** @type {{question: Question, errors: StepErrors, chosen: number} | undefined} */
    this.shown = undefined;
    this.errors = new Errors(choose, (index) => this.open(index));
    this.panel = new Panel();
    this.controls = make("div", { class: "toolbar pair-controls" });
    this.verdict = make("div", { class: "pair-verdict", role: "status" });
    this.body = make("div", { class: "pair-body" }, this.errors.element, this.panel.element);
    this.element = make("div", { class: "column" }, this.controls, this.verdict, this.body);
  }

  /** @param {Scene} scene */
  async update(scene) {
    const { state, runs, run } = scene;
    const other = runs.find(
      ({ label }) => (state.vs_run ?? label) === label && label !== run.label,
    );
    this.drawControls(scene, other);
    try {
      if (!other) throw new Error("Choose a second run as B.");
      if (!this.shown) render(this.verdict, h("p", { class: "quiet" }, "Comparing…"));
      return await this.compare(scene, await this.questionOf(state, run, other));
    } catch (error) {
      // The controls stay, because a rename or another filter is the usual remedy.
      [this.shown, this.body.hidden] = [undefined, true];
      render(this.verdict, h("p", { class: "pair-refusal" }, explain(error)));
      return {};
    }
  }

  /** @param {KeyboardEvent} event */
  onKey({ key }) {
    const by = { ArrowUp: -1, ArrowDown: 1 }[key];
    if (by) this.move(by);
    return Boolean(by);
  }

  /**
   * @private
   * @param {State} state
   * @param {Run[]} runs
   * @returns {Promise<Question>}
   */
  async questionOf(state, ...runs) {
    for (const run of runs) if (!this.held.has(run.label)) this.held.set(run.label, run);
    const [a, b] = runs.map((run) => this.held.get(run.label) ?? run);
    /** @type {Tag[]} `diff` filters by the names that the tags have in B. */
    const tags = await get("tags", { run: b.label }, b.version);
    const [matches, leftOut] = [matcher(state.filter), parseStrings(state.exclude) ?? []];
    const isWanted = (/** @type {string} */ name) => matches(name) && !leftOut.includes(name);
    const names = tags.map(({ name }) => name);
    const [wanted, unwanted] = [names.filter(isWanted), names.filter((name) => !isWanted(name))];
    if (!wanted.length)
      throw new Error("Nothing was compared, because the filter leaves no tag of B.");
    // The shorter list says the same, and has to fit into an address and a command.
    const filter = wanted.length <= unwanted.length ? { tags: wanted } : { exclude: unwanted };
    const [rtol, atol] = [state.rtol, state.atol].map(toleranceOf);
    return { a, b, ...(unwanted.length ? filter : {}), rename: rulesOf(state), rtol, atol };
  }

  /**
   * @private
   * @param {Scene} scene
   * @param {Question} question
   * @returns {Promise<Takeaway>}
   */
  async compare({ state }, question) {
    /** @type {JumpSearch} */
    const search = await ask("jump", question);
    const step = isStep(state.diff_step) ? state.diff_step : search.step;
    /** @type {StepErrors} */
    const errors = await ask("errors", question, { step });
    const { writes } = errors;
    const jump = writes.findIndex((write) => isSame(write, search.jump));
    const chosen = chosenIndex(state.write, writes, jump);
    this.shown = { question, errors, chosen };
    this.body.hidden = false;
    render(this.verdict, describe(search, errors, jump, question), this.navigation(errors.step));
    this.errors.update({ writes, jump, chosen });
    await this.panel.update(question, errors, writes[chosen], search.settings, state, (tag) =>
      changeList("exclude", [...(parseStrings(state.exclude) ?? []), tag]),
    );
    return takeaway(question, errors.step, errors.step !== search.step);
  }

  /**
   * @private
   * @param {Scene} scene
   * @param {Run | undefined} other
   */
  drawControls({ state, runs, run }, other) {
    const labels = runs.map(({ label }) => label);
    const isBehind = [run, other].some(
      (each) => each && (this.held.get(each.label) ?? each).version !== each.version,
    );
    const rules = rulesOf(state);
    const leftOut = parseStrings(state.exclude) ?? [];
    /** @type {(a: string, b: string | undefined) => void} */
    const setRuns = (a, b) => change({ run: a, vs_run: b, ...ANEW });
    render(
      this.controls,
      select("A", labels, run.label, (a) =>
        setRuns(a, a === other?.label ? run.label : other?.label),
      ),
      select("B", labels, other?.label ?? "", (b) =>
        setRuns(b === run.label ? (other?.label ?? b) : run.label, b),
      ),
      toleranceField("rtol", "A value of A may be this far from B's, relative to B's"),
      toleranceField("atol", "A value of A may be this far from B's"),
      renameForm(rules),
      rules.map(([from, to], n) =>
        removableChip(`${from} → ${to}`, "mono", () =>
          changeList("rename", rules.toSpliced(n, 1).flat()),
        ),
      ),
      leftOut.map((tag, n) =>
        removableChip(`without ${tag}`, "mono", () =>
          changeList("exclude", leftOut.toSpliced(n, 1)),
        ),
      ),
      isBehind && [
        spacer(),
        linkButton("There is new data: compare again", () => {
          this.held.clear();
          change({});
        }),
      ],
    );
  }

  /**
   * @private
   * @param {string} step
   */
  navigation(step) {
    const field = h("input", {
      class: "number",
      "aria-label": "Compared step",
      value: step,
      onchange: ({ target }) =>
        change({ diff_step: typedStep(target.value) ?? step, write: undefined }),
    });
    return h(
      "div",
      { class: "pair-navigation" },
      h("label", { class: "field" }, h("span", {}, "Step"), field),
      h(
        "span",
        { class: "group" },
        iconButton("up", "Previous difference", () => this.move(-1), "↑"),
        iconButton("down", "Next difference", () => this.move(1), "↓"),
      ),
    );
  }

  /**
   * Chooses the next or the previous write that differs, which may be in another step.
   * @private
   * @param {number} by
   */
  async move(by) {
    if (!this.shown || this.element.ariaBusy === "true") return;
    const { question, errors, chosen } = this.shown;
    const differs = (/** @type {ComparedWrite} */ write, /** @type {number} */ n) =>
      write.count > 0 && (n - chosen) * by > 0;
    const index = by > 0 ? errors.writes.findIndex(differs) : errors.writes.findLastIndex(differs);
    if (index >= 0) return choose((this.shown.chosen = index));
    this.element.ariaBusy = "true";
    try {
      const { first } = await ask("difference", question, {
        [by > 0 ? "after" : "before"]: errors.step,
      });
      if (!first) showToast(TOAST_MS, `There is no ${by > 0 ? "later" : "earlier"} difference.`);
      else if (this.element.isConnected)
        change({ diff_step: first.step, write: by > 0 ? "first" : "last" });
    } catch (error) {
      showToast(TOAST_MS, explain(error));
    } finally {
      this.element.ariaBusy = "false";
    }
  }

  /**
   * Chooses a write, and opens its arrays' difference if it has one. Back then returns to it.
   * @private
   * @param {number} index
   */
  open(index) {
    if (!this.shown) return;
    choose(index);
    this.element.ariaBusy = "true";
    openDifference(this.shown.question, this.shown.errors.writes[index])
      .catch((error) => showToast(TOAST_MS, explain(error)))
      .finally(() => (this.element.ariaBusy = "false"));
  }
}

/** @param {number} index */
function choose(index) {
  change({ write: String(index) });
}

/**
 * @param {string | undefined} wanted An index, or the "first" or "last" write that differs.
 * @param {ComparedWrite[]} writes
 * @param {number} jump
 */
function chosenIndex(wanted = "", writes, jump) {
  if (/^\d+$/.test(wanted)) return parseIndex(wanted, writes.length);
  if (!wanted && jump >= 0) return jump;
  const counts = writes.map(({ count }) => count);
  return Math.max(0, wanted === "last" ? counts.findLastIndex(Boolean) : counts.findIndex(Boolean));
}

/**
 * @param {ComparedWrite} write
 * @param {ComparedWrite | null} other
 */
function isSame(write, other) {
  const names = /** @type {const} */ (["step", "tag", "layer", "tagA", "relative"]);
  return other !== null && names.every((name) => write[name] === other[name]);
}

/**
 * Says in words where the error jumps, or that it does not.
 * @param {JumpSearch} search
 * @param {StepErrors} errors
 * @param {number} jumpIndex
 * @param {Question} question
 */
function describe({ jump, first, stoppedAt, compared, lossCount }, errors, jumpIndex, question) {
  /** @type {(write: ComparedWrite, which?: string) => Description} */
  const link = ({ step, tag, layer }, which) =>
    linkButton(`step ${step}, in ${atLayer(tag, layer)}`, () =>
      change({ diff_step: step, write: which }),
    );
  const tolerance = question.rtol || question.atol ? " beyond the tolerance" : "";
  const limit = stoppedAt === null ? "" : ` up to step ${stoppedAt}, where the search stopped`;
  const headline = jump
    ? ["The error jumps at ", link(jump)]
    : first
      ? `There is no jump in the error${limit}.`
      : `There is no difference${tolerance} in the ${counted(compared, "write")} that both runs have.`;
  const earlier = errors.writes.slice(0, Math.max(0, jumpIndex)).map(errorOf);
  const before = String(earlier.filter(Number.isFinite).reduce((a, b) => Math.max(a, b), 0));
  const notes = [
    jump &&
      earlier.length > 0 &&
      `Relative error ${errorText(jump.relative)}, after at most ${errorText(before)} earlier in the step. `,
    first && !isSame(first, jump) && ["The runs first differ at ", link(first, "first"), ". "],
    errors.onlyA.count > 0 &&
      errors.onlyB.count > 0 &&
      `${counted(errors.onlyA.count, "tag")} of A and ${errors.onlyB.count} of B were not compared; a rename may pair them. `,
    errors.byStatistics > 0 &&
      `This step has only statistics of ${counted(errors.byStatistics, "write")}, which can hide a difference. `,
    lossCount + errors.lossCount > 0 && "Some data is damaged, and could not be compared.",
  ];
  return [
    h(
      "span",
      { class: `verdict-icon ${jump ? "alarm" : "calm"}` },
      icon(jump ? "warning" : "tick"),
    ),
    h("div", {}, h("p", { class: "headline" }, headline), h("p", { class: "quiet" }, notes)),
  ];
}

/**
 * @param {"rtol" | "atol"} name
 * @param {string} title
 */
function toleranceField(name, title) {
  /** @param {{target: HTMLInputElement}} event */
  function onchange({ target }) {
    const isValid = Number(target.value) === 0 || toleranceOf(target.value) !== undefined;
    target.setCustomValidity(isValid ? "" : "Type a number of 0 or more, such as 1e-5.");
    if (target.reportValidity()) change({ [name]: target.value.trim() || undefined, ...ANEW });
  }
  const props = { class: "number", "aria-label": name, placeholder: "0", onchange };
  const field = h("input", { ...props, value: current()[name] ?? "" });
  return h("label", { class: "field", title }, h("span", {}, name), field);
}

/** @param {string | undefined} text It gives a tolerance only if it is a number above zero. */
function toleranceOf(text) {
  const value = Number(text);
  return value > 0 && value < Infinity ? String(value) : undefined;
}

/** @param {string[][]} rules */
function renameForm(rules) {
  /** @param {SubmitEvent & {target: HTMLFormElement}} event */
  function onsubmit(event) {
    event.preventDefault();
    const [from, to] = [...event.target.querySelectorAll("input")].map(({ value }) => value);
    changeList("rename", [...rules.filter(([old]) => old !== from).flat(), from, to]);
    event.target.reset();
  }
  const title =
    "Pairs a tag of A with a tag of B. A * on each side stands for the same text, and {at} " +
    "makes a number the layer, as in h/{at}/* → blocks/*";
  /** @param {string} label */
  const field = (label) => h("input", { "aria-label": label, placeholder: label, required: true });
  return h(
    "form",
    { class: "field rename", title, onsubmit },
    h("span", {}, "Rename"),
    field("Tag in A"),
    "→",
    field("Tag in B"),
    h("button", { class: "round", "aria-label": "Add the rename" }, icon("plus")),
  );
}

/** @param {State} state */
function rulesOf(state) {
  const names = parseStrings(state.rename) ?? [];
  return names.flatMap((name, n) => (n % 2 ? [[names[n - 1], name]] : []));
}

/**
 * @param {"rename" | "exclude"} name
 * @param {string[]} list
 */
function changeList(name, list) {
  change({ [name]: list.length ? JSON.stringify(list) : undefined, ...ANEW });
}

/**
 * @param {string} route
 * @param {Question} question
 * @param {Params} [more]
 */
function ask(route, { a, b, tags, exclude, rename, rtol, atol }, more) {
  const lists = Object.entries({ tags, exclude, rename: rename.flat() }).map(([name, list]) => [
    name,
    list?.length ? JSON.stringify(list) : undefined,
  ]);
  const params = { run: a.label, vs_run: b.label, ...Object.fromEntries(lists), rtol, atol };
  return get(route, { ...params, ...more }, a.version + b.version);
}

/**
 * @param {Question} question
 * @param {string} step
 * @param {boolean} isChosen Unless the step was chosen, the command finds it by itself.
 * @returns {Takeaway}
 */
function takeaway({ a, b, tags, exclude, rename, rtol, atol }, step, isChosen) {
  const live = [a, b].some(({ end }) => end === "writing" || end === "unfinished");
  const [tagGlobs, excludeGlobs] = [tags, exclude].map((names) => names?.map(unglobbed));
  const rules = rename.map((rule) => rule.map(literal).join(": "));
  const options = keywords({
    run_a: literal(a.name),
    run_b: literal(b.name),
    steps: step,
    tags: tagGlobs && `[${tagGlobs.map(literal).join(", ")}]`,
    exclude: excludeGlobs && `[${excludeGlobs.map(literal).join(", ")}]`,
    rename: rules.length ? `{${rules.join(", ")}}` : undefined,
    rtol,
    atol,
    live: live ? "True" : undefined,
  });
  const folders = [a, b].map(({ logdir, name }) => (name === "." ? logdir : `${logdir}/${name}`));
  const flags = flagsText({
    // Either folder may hold further runs.
    run: ".",
    steps: isChosen && step,
    tag: tagGlobs,
    exclude: excludeGlobs,
    rename: rename.map((rule) => rule.join("=")),
    rtol,
    atol,
    live,
  });
  return {
    python: `ss.diff(${literal(a.logdir)}, ${literal(b.logdir)}, ${options}).errors`,
    command: `summarystore diff ${folders.map(quoted).join(" ")} ${flags}`,
  };
}
