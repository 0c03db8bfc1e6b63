/**
 * Compares the runs: a table of their results and settings, under the curves of those that are ticked.
 *
 * The command prints the table, and the Python line gives the curves.
 */

import { LineChart, loadCurves } from "../charts/lines.js";
import { get } from "../lib/api.js";
import { lineColour } from "../lib/colours.js";
import {
  chip,
  iconButton,
  linkButton,
  menu,
  select,
  sortingTitle,
  spacer,
} from "../lib/controls.js";
import { h, make, render } from "../lib/dom.js";
import { findingCount } from "../lib/findings.js";
import { compareNames, counted, fitted, matcher, numberOf } from "../lib/format.js";
import { LogSelection, literal } from "../lib/selection.js";
import { change, go, parseStrings } from "../lib/state.js";

const USUAL_PICKS = 8;
const REDUCTIONS = ["last", "min", "max"];
const RESULT_CHARACTERS = 10;

/** @typedef {{name: string, reduction: string}} Metric A column of results. */

/** @implements {View} */
export default class RunsView {
  constructor() {
    this.chart = new LineChart();
    this.element = make("div", { class: "run-view" });
  }

  /** @param {Scene} scene */
  async update({ state, runs }) {
    const matches = matcher(state.runs);
    const listed = runs.filter(({ label }) => matches(label));
    const selection = new LogSelection({ runs: listed, current: state.abandoned === undefined });
    const chosen = parseStrings(state.metrics)?.map(parseMetric);
    const params = {
      runs:
        listed.length < runs.length ? JSON.stringify(listed.map(({ label }) => label)) : undefined,
      metrics: chosen && JSON.stringify(chosen.map(({ name }) => name)),
      abandoned: state.abandoned,
    };
    /** @type {Sweep} */
    const sweep = await get("sweep", params, runs.map(({ version }) => version).join());
    const metrics = chosen ?? sweep.metrics.map((name) => ({ name, reduction: "last" }));
    const table = new RunTable(sweep.runs, metrics, state);
    const curve = state.metric ?? metrics[0]?.name ?? sweep.curves[0];
    const picked = table.picks.flatMap((label) => listed.find((run) => run.label === label) ?? []);
    render(
      this.element,
      h(
        "div",
        { class: "toolbar" },
        curveMenus(sweep.curves, curve, metrics),
        spacer(),
        differenceButton(picked),
      ),
      curve !== undefined && this.chart.element,
      h(
        "div",
        { class: "sheet flush", tabindex: 0, "aria-label": "Table of runs" },
        table.describe(listed),
      ),
    );

    const drawn = selection.with({ runs: picked, tags: [curve] });
    const lines = picked.map(async (run, n) => {
      const curves = curve === undefined ? [] : await loadCurves(drawn.with({ runs: [run] }));
      return curves.map((line) => ({
        ...line,
        label: [run.label, line.label].filter(Boolean).join(", "),
        colour: lineColour(n),
        onPick: (/** @type {string} */ step) => go({ run: run.label, tag: line.tag, step }),
      }));
    });
    this.chart.update((await Promise.all(lines)).flat(), state);
    return {
      python: curve !== undefined && picked.length ? curvesPython(drawn) : undefined,
      command: selection
        .byLogdir()
        .map((part) => table.command(part, state.runs !== undefined))
        .join(" && "),
    };
  }
}

/**
 * Returns the Python for one frame of the drawn curves. Of several log directories, each is a key.
 * @param {LogSelection} drawn
 */
function curvesPython(drawn) {
  const parts = drawn.byLogdir();
  if (parts.length === 1) return drawn.python("frame");
  const entries = parts.map(
    (part) => `${literal(part.fields.runs[0].logdir)}: ${part.python("frame")}`,
  );
  return `pd.concat({${entries.join(", ")}}, names=["logdir"])`;
}

/**
 * @param {string} text Such as "val/loss:min".
 * @returns {Metric}
 */
function parseMetric(text) {
  const [, name, reduction] = /^(.*):(last|min|max)$/s.exec(text) ?? [text, text, "last"];
  return { name, reduction };
}

/** @param {Metric} metric */
function metricText({ name, reduction }) {
  return `${name}:${reduction}`;
}

/**
 * Returns the state's `metrics` for these columns.
 * @param {Metric[]} metrics
 */
function metricsState(metrics) {
  return JSON.stringify([...new Set(metrics.map(metricText))]);
}

/**
 * Describes the menu of the curve that is drawn, and the form that adds a column.
 * @param {string[]} curves
 * @param {string | undefined} curve
 * @param {Metric[]} metrics
 */
function curveMenus(curves, curve, metrics) {
  if (curve === undefined) return h("span", { class: "quiet" }, "No run has a scalar.");
  // An arrow key changes a menu at once, so it takes a button to add the column.
  /** @param {SubmitEvent & {currentTarget: HTMLFormElement}} event */
  function onsubmit(event) {
    event.preventDefault();
    const [{ value: name }] = event.currentTarget.querySelectorAll("select");
    const isFree = (/** @type {string} */ reduction) =>
      !metrics.some((each) => each.name === name && each.reduction === reduction);
    change({
      metrics: metricsState([...metrics, { name, reduction: REDUCTIONS.find(isFree) ?? "last" }]),
    });
  }
  return [
    select("Curve", curves, curve, (metric) => change({ metric })),
    h(
      "form",
      { class: "field", onsubmit },
      h("span", {}, "Column"),
      menu("Column to add", curves, {}),
      h("button", { class: "toggle" }, "Add"),
    ),
  ];
}

/** @param {Run[]} picked */
function differenceButton(picked) {
  if (picked.length !== 2)
    return h("span", { class: "quiet" }, "Tick two runs to find their first difference.");
  const [run, vs_run] = picked.map(({ label }) => label);
  const onclick = () => go({ view: "difference", run, vs_run, step: undefined, range: undefined });
  return h("button", { class: "toggle", onclick }, "First difference");
}

/** Has a row for each run, with its results and the settings in which the runs differ. */
class RunTable {
  /**
   * @param {SweepRow[]} rows
   * @param {Metric[]} metrics
   * @param {State} state Its `sort` is "run", "result TAG:HOW" or "setting NAME".
   */
  constructor(rows, metrics, state) {
    this.metrics = metrics;
    this.state = state;
    const names = [...new Set(rows.flatMap(({ settings }) => Object.keys(settings)))];
    /** @param {string} name */
    const differs = (name) =>
      rows.length === 1 || new Set(rows.map((row) => settingOf(row, name))).size > 1;
    this.differing = names.filter(differs);
    this.shared = names.filter((name) => !this.differing.includes(name));
    this.sortedMetric = metrics.findIndex(
      (metric) => state.sort === `result ${metricText(metric)}`,
    );
    this.sortedSetting = names.find((name) => state.sort === `setting ${name}`);
    this.rows = rows.toSorted((a, b) => this.compare(a, b));
    const labels = new Set(this.rows.map(({ label }) => label));
    const picks = parseStrings(state.picks) ?? [...labels].slice(0, USUAL_PICKS);
    this.picks = picks.filter((label) => labels.has(label));
    /** For each metric, this is the furthest step that any run has reached. */
    this.lastSteps = metrics.map((_, column) => {
      const steps = rows.flatMap(({ results }) => results[column]?.step ?? []).map(BigInt);
      return String(steps.reduce((a, b) => (a > b ? a : b), steps[0]));
    });
  }

  /** @param {Run[]} runs */
  describe(runs) {
    const counts = new Map(runs.map((run) => [run.label, findingCount(run)]));
    const { rows, metrics, picks, state, differing, shared } = this;
    const labels = rows.map(({ label }) => label);
    const all = tickBox("All runs", picks.length > 0 ? [] : labels, {
      checked: picks.length > 0 && picks.length === rows.length,
      indeterminate: picks.length > 0 && picks.length < rows.length,
    });
    const titles = h(
      "tr",
      {},
      h("th", {}, all),
      sortingTitle("run", "Run", state),
      h("th", { scope: "col" }, "Findings"),
      metrics.map((_, column) => this.describeMetricTitle(column)),
      differing.map((name) => sortingTitle(`setting ${name}`, name, state)),
    );
    return [
      h(
        "table",
        { class: "data" },
        h("thead", {}, titles),
        h(
          "tbody",
          {},
          rows.map((row) => this.describeRow(row, counts.get(row.label))),
        ),
      ),
      shared.length > 0 &&
        h(
          "details",
          { class: "quiet shared" },
          h("summary", {}, `${counted(shared.length, "setting")} that all these runs share`),
          h("pre", {}, shared.map((name) => `${name} = ${settingOf(rows[0], name)}`).join("\n")),
        ),
    ];
  }

  /**
   * Returns the `runs` command that prints the rows of one log directory, in the same order.
   * @param {LogSelection} selection
   * @param {boolean} namesRuns Without a filter, the command need not name them all.
   */
  command(selection, namesRuns) {
    const labels = new Set(selection.fields.runs.map(({ label }) => label));
    const rows = this.rows.filter(({ label }) => labels.has(label));
    // The command refuses a column that none of its runs has.
    const metrics = this.metrics.filter((_, column) => rows.some(({ results }) => results[column]));
    const [metric, setting] = [this.metrics[this.sortedMetric], this.sortedSetting];
    const varies =
      setting !== undefined && new Set(rows.map((row) => settingOf(row, setting))).size > 1;
    const sort = metrics.includes(metric) ? metricText(metric) : varies ? setting : "run";
    return selection.command("runs", {
      ...(namesRuns ? {} : { run: undefined }),
      metric: metrics.map(metricText),
      sort,
      descending: this.state.descending !== undefined,
    });
  }

  /**
   * Orders numbers by value. A run without the value, or with NaN, comes last in both directions.
   * @private
   * @param {SweepRow[]} pair
   */
  compare(...pair) {
    const { sortedMetric, sortedSetting } = this;
    const [a, b] = pair.map((row) => {
      const setting = sortedSetting === undefined ? row.label : settingOf(row, sortedSetting);
      const text = sortedMetric < 0 ? setting : this.resultOf(row, sortedMetric);
      return text === "NaN" ? undefined : text;
    });
    if (a === undefined || b === undefined)
      return Number(a === undefined) - Number(b === undefined);
    const sign = this.state.descending === undefined ? 1 : -1;
    return sign * (numberOf(a) - numberOf(b) || compareNames(a, b));
  }

  /**
   * @private
   * @param {SweepRow} row
   * @param {number} column
   */
  resultOf({ results }, column) {
    return results[column]?.[this.metrics[column].reduction];
  }

  /**
   * @private
   * @param {number} column
   */
  describeMetricTitle(column) {
    const { metrics, state } = this;
    const { name, reduction } = metrics[column];
    /** @param {Metric} metric */
    const sortKey = (metric) => `result ${metricText(metric)}`;
    /** @param {Metric[]} replacements */
    const replaceWith = (...replacements) =>
      change({
        metrics: metricsState(metrics.toSpliced(column, 1, ...replacements)),
        sort: column === this.sortedMetric ? replacements.map(sortKey)[0] : state.sort,
      });
    return sortingTitle(
      sortKey(metrics[column]),
      name,
      state,
      menu(`Which value of ${name}`, REDUCTIONS, {
        value: reduction,
        onchange: ({ target }) => replaceWith({ name, reduction: target.value }),
      }),
      iconButton("close", `Remove ${name}`, () => replaceWith()),
    );
  }

  /**
   * @private
   * @param {SweepRow} row
   * @param {Child} count This is its number of findings.
   */
  describeRow(row, count) {
    const { picks } = this;
    const { label } = row;
    const number = picks.indexOf(label);
    const tick = tickBox(
      `Draw ${label}`,
      number < 0 ? [...picks, label] : picks.toSpliced(number, 1),
      {
        checked: number >= 0,
        style: number >= 0 && `accent-color: ${lineColour(number)}`,
      },
    );
    return h(
      "tr",
      { key: label },
      h("td", {}, tick),
      h(
        "th",
        { scope: "row" },
        linkButton(label, () => go({ run: label, step: undefined, range: undefined })),
      ),
      h("td", {}, count),
      this.metrics.map((_, column) => this.describeResult(row, column)),
      this.differing.map((name) =>
        h("td", { class: "mono", title: settingOf(row, name) }, settingOf(row, name)),
      ),
    );
  }

  /**
   * Describes a result, with the step at which its curve ends if other runs got further.
   * @private
   * @param {SweepRow} row
   * @param {number} column
   */
  describeResult(row, column) {
    const [exact, step] = [this.resultOf(row, column), row.results[column]?.step];
    if (exact === undefined) return h("td");
    const value = numberOf(exact);
    const words = this.metrics[column].reduction === "last" ? "at" : "up to";
    return h(
      "td",
      {
        class: Number.isFinite(value) ? "mono" : "mono bad",
        title: `${exact}\nThe curve ends at step ${step}`,
      },
      fitted(exact, value, RESULT_CHARACTERS),
      step !== this.lastSteps[column] && [" ", chip(`${words} step ${step}`, "warn")],
    );
  }
}

/**
 * @param {SweepRow} row
 * @param {string} name
 */
function settingOf({ settings }, name) {
  return Object.hasOwn(settings, name) ? settings[name] : undefined;
}

/**
 * @param {string} label
 * @param {string[]} picks The runs that are ticked after a click.
 * @param {Props} props
 */
function tickBox(label, picks, props) {
  const onchange = () => change({ picks: JSON.stringify(picks) });
  return h("input", { type: "checkbox", "aria-label": label, onchange, ...props });
}
