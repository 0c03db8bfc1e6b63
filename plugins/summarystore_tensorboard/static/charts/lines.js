/** Fetches curves, and draws them through written values, by step or by time, with their key. */

import { get } from "../lib/api.js";
import { markOf } from "../lib/colours.js";
import { select, spacer, toggle } from "../lib/controls.js";
import { h, make, render } from "../lib/dom.js";
import { curveMarks } from "../lib/findings.js";
import { numberOf, short } from "../lib/format.js";
import { showTooltip } from "../lib/popups.js";
import { change } from "../lib/state.js";
import { extent, linearAxis, logAxis, stepAxis, timeAxis, unitOfTime } from "./axes.js";
import { Chart } from "./chart.js";

const DOTS_UP_TO_POINTS = 40;
const MAX_KEYS = 24;
const CURVE_COLUMNS = 256;

/**
 * @typedef {object} Line
 * @property {string} label
 * @property {string} colour
 * @property {"" | "dashed" | "faint"} look A faint line is not in the key.
 * @property {string[]} steps
 * @property {string[]} values
 * @property {number[]} [seconds]
 * @property {number[]} [gaps] Steps are damaged before each of these points.
 * @property {number} [count] So many values were written, if only some are here.
 * @property {(step: string) => void} onPick
 */

export class LineChart {
  constructor() {
    this.chart = new Chart("Curves");
    this.chart.element.classList.add("clickable");
    this.key = make("span", { class: "fields" });
    this.note = make("span", { class: "quiet" });
    this.controls = make("span", { class: "fields" });
    this.toolbar = make("div", { class: "toolbar" }, this.key, this.note, spacer(), this.controls);
    this.element = make("div", { class: "lines" }, this.toolbar, this.chart.element);
  }

  /**
   * @param {Line[]} lines
   * @param {State} state
   * @param {string} [step] Where to draw the cursor.
   * @param {Mark[]} [marks] These are the findings that touch the curves.
   */
  update(lines, state, step, marks = []) {
    const timed = lines.every((line) => line.seconds);
    const [byTime, log] = [timed && state.x === "time", state.log === "1"];
    const ends = lines.flatMap(({ steps }) => [...steps.slice(0, 1), ...steps.slice(-1)]);
    const steps = stepAxis(step === undefined ? ends : [...ends, step]);
    const series = lines.map((line) =>
      line.steps.map((step, n) => {
        const [value, seconds] = [numberOf(line.values[n]), line.seconds?.[n]];
        const shown = Number.isFinite(value) && (!log || value > 0);
        const across = byTime ? (seconds ?? 0) : steps.valueOf(step);
        return { line, step, text: line.values[n], value, seconds, across, shown };
      }),
    );
    const points = series.flat();
    const shown = points.filter((point) => point.shown);
    const nonfinite = points.filter((point) => !Number.isFinite(point.value));
    this.describe(lines, shown.length + nonfinite.length < points.length);
    render(this.controls, controls(timed, byTime, log));

    /** @param {MouseEvent} event */
    const pointAt = (event) =>
      this.chart.nearest(event, [...shown, ...nonfinite], (point, { x, y, top }) => [
        x(point.across),
        point.shown ? y(point.value) : top,
      ]);
    this.chart.element.onclick = (event) => {
      const point = pointAt(event);
      point?.line.onPick(point.step);
    };
    this.chart.element.onpointermove = (event) => {
      const point = pointAt(event);
      if (!point) return;
      const [unit, name] = unitOfTime(point.seconds ?? 0);
      const time =
        point.seconds === undefined ? "" : `, after ${short(point.seconds / unit)} ${name}`;
      showTooltip(event, point.text, `step ${point.step}${time}`, point.line.label);
    };
    this.chart.draw(
      byTime ? timeAxis(Math.max(0, extent(points.map((point) => point.across))[1])) : steps,
      (log ? logAxis : linearAxis)(...extent(shown.map((point) => point.value))),
      ({ x, y, top, bottom }) => [
        !byTime && curveMarks(marks, steps, { x, y, top, bottom }),
        ...series.map((points, n) => {
          const d = points.map(({ shown, across, value }, k) => {
            const move = points[k - 1]?.shown && !lines[n].gaps?.includes(k) ? "L" : "M";
            // A stretch of no length makes a dot of a point that has no neighbour.
            return shown ? `${move}${x(across)} ${y(value)}${move === "M" ? "h0" : ""}` : "";
          });
          const style = `stroke: ${lines[n].colour}`;
          return h("path", { class: `line ${lines[n].look}`, style, d: d.join("") });
        }),
        ...series
          .flatMap((points, n) =>
            points.length <= DOTS_UP_TO_POINTS && lines[n].look !== "faint"
              ? points
              : points.filter((point) => point.step === step && lines[n].look !== "faint"),
          )
          .filter((point) => point.shown)
          .map(({ across, value, line }) =>
            h("circle", { fill: line.colour, cx: x(across), cy: y(value), r: 2.5 }),
          ),
        ...[...new Map(nonfinite.map((point) => [Math.round(x(point.across)), point.value]))].map(
          ([at, value]) =>
            h("path", { class: "nonfinite", stroke: markOf(value), d: `M${at} ${top - 6}v8` }),
        ),
        step !== undefined &&
          !byTime &&
          h("path", { class: "cursor", d: `M${x(steps.valueOf(step))} ${top}V${bottom}` }),
      ],
    );
  }

  /**
   * @private
   * @param {Line[]} lines
   * @param {boolean} leftOut
   */
  describe(lines, leftOut) {
    const named = lines.filter((line) => line.look !== "faint" && line.label);
    const keys = [...new Map(named.map((line) => [line.label, line])).values()];
    render(
      this.key,
      ...keys.slice(0, MAX_KEYS).map(({ label, colour, look }) => {
        const sample = h("i", { class: `stroke ${look}`, style: `border-color: ${colour}` });
        return h("span", { class: "key" }, sample, label);
      }),
      keys.length > MAX_KEYS && `and ${keys.length - MAX_KEYS} more`,
    );
    render(
      this.note,
      lines.some(({ count = 0, steps }) => count > steps.length) &&
        "Drawn through the first, last, least and greatest value of each stretch. ",
      lines.some(({ gaps }) => gaps?.length) && "The line breaks where steps are damaged. ",
      leftOut && "Values of 0 or less are left out.",
    );
  }
}

/**
 * @param {boolean} timed
 * @param {boolean} byTime
 * @param {boolean} log
 */
function controls(timed, byTime, log) {
  /** @type {[string, string][]} */
  const options = [
    ["", "step"],
    ["time", "time since the start"],
  ];
  return [
    timed && select("By", options, byTime ? "time" : "", (x) => change({ x: x || undefined })),
    toggle("Log scale", log, (on) => change({ log: on ? "1" : "0" })),
  ];
}

/**
 * Fetches the lines of a selection's one run and scalar. Each is labelled by what sets it apart.
 * @param {import("../lib/selection.js").LogSelection} selection
 * @returns {Promise<(Curve & Pick<Line, "label" | "look">)[]>}
 */
export async function loadCurves(selection) {
  const { runs, tags, current } = selection.fields;
  const params = {
    ...selection.params(),
    abandoned: current ? undefined : "",
    columns: CURVE_COLUMNS,
  };
  /** @type {Curve[]} */
  const curves = await get("curves", params, runs[0].version);
  return curves.map((curve) => {
    const { name, job, abandoned } = curve;
    const passes = curves.filter(
      (other) => other.name === name && other.job === job && other.abandoned === abandoned,
    );
    const parts = [
      name !== tags?.[0] && name,
      job !== null && `job ${job}`,
      passes.length > 1 && `pass ${passes.indexOf(curve) + 1}`,
      abandoned && "abandoned",
    ];
    return { ...curve, label: parts.filter(Boolean).join(", "), look: abandoned ? "dashed" : "" };
  });
}
