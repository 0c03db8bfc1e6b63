/** Two small charts: a tag's statistics over steps, and the bars of a histogram. */

import { get } from "./api.js";
import { MARKS } from "./colours.js";
import { h, onResize, replace, svg } from "./dom.js";
import { INF, NAN, clamp, describeFlags, roundStride, short } from "./format.js";
import { setStep } from "./state.js";
import { columnOf } from "./steps.js";
import { hideTooltip, showTooltip } from "./tooltip.js";

const MARGIN = { left: 44, right: 8, top: 8, bottom: 18 };

/** @typedef {{x: (fraction: number) => number, y: (value: number) => number, bottom: number}} Plot */

/** Axes, and a redraw whenever the size changes. */
class Chart {
  /** @param {string} label */
  constructor(label) {
    this.element = h("div", {
      class: "chart",
      role: "img",
      "aria-label": label,
      onpointerleave: hideTooltip,
    });
    this.redraw = () => {};
    onResize(this.element, () => this.redraw());
  }

  /** @param {MouseEvent} event How far across the plot it is, from 0 to 1. */
  fractionOf(event) {
    const { left, width } = this.element.getBoundingClientRect();
    return clamp((event.clientX - left - MARGIN.left) / (width - MARGIN.left - MARGIN.right), 0, 1);
  }

  /**
   * @param {number[]} range The lowest and highest value.
   * @param {(fraction: number) => [fraction: number, text: string]} tickNear
   * @param {(plot: Plot) => (SVGElement | false)[]} marks
   */
  draw([low, high], tickNear, marks) {
    if (low === high)
      [low, high] = [low - (Math.abs(low) / 2 || 1), high + (Math.abs(high) / 2 || 1)];
    this.redraw = () => {
      const { clientWidth: width, clientHeight: height } = this.element;
      const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
      if (right <= MARGIN.left || bottom <= MARGIN.top) return;
      /** @type {Plot} */
      const plot = {
        x: (fraction) => MARGIN.left + fraction * (right - MARGIN.left),
        y: (value) =>
          bottom - ((value / 2 - low / 2) / (high / 2 - low / 2)) * (bottom - MARGIN.top),
        bottom,
      };
      const stride = roundStride((high / 2 - low / 2) / clamp(height / 70, 2, 5));
      const digits = clamp(Math.ceil(Math.log10(Math.max(-low, high) / stride)) + 1, 2, 5);
      const levels = Array.from({ length: 12 }, (_, n) => (Math.ceil(low / stride) + n) * stride);
      const grid = levels
        .filter((level) => level <= high)
        .flatMap((level) => [
          svg("path", { class: "grid", d: `M${MARGIN.left} ${plot.y(level)}H${right}` }),
          svg(
            "text",
            { x: MARGIN.left - 5, y: plot.y(level) + 3, "text-anchor": "end" },
            short(level, digits),
          ),
        ]);
      const gaps = Math.max(1, Math.floor(width / 150));
      const ticks = new Map(Array.from({ length: gaps + 1 }, (_, n) => tickNear(n / gaps)));
      const labels = [...ticks].map(([fraction, text]) => {
        const anchor = fraction === 0 ? "start" : fraction === 1 ? "end" : "middle";
        return svg("text", { x: plot.x(fraction), y: height - 4, "text-anchor": anchor }, text);
      });
      replace(this.element, svg("svg", { width, height }, ...grid, ...labels, ...marks(plot)));
    };
    this.redraw();
  }
}

/** The mean as a line in a band from minimum to maximum. A click goes to that step. */
export class HistoryChart extends Chart {
  /** @param {number} columns */
  constructor(columns) {
    super("Statistics over steps");
    this.columns = columns;
    /** @type {(Cell | null)[]} */
    this.cells = [];
    /** @param {MouseEvent} event */
    const cellAt = (event) =>
      this.cells[Math.round(this.fractionOf(event) * (this.cells.length - 1))];
    this.element.classList.add("clickable");
    this.element.onclick = (event) => setStep(cellAt(event)?.step);
    this.element.onpointermove = (event) => {
      const cell = cellAt(event);
      if (cell) showTooltip(event, `step ${cell.step}`, ...describeCell(cell));
    };
  }

  /** @param {Scene} scene */
  async update({ run, tag, step }) {
    const params = {
      run: run.label,
      tag: tag?.name,
      tags: JSON.stringify([tag?.name]),
      columns: this.columns,
    };
    /** @type {Health} */
    const health = await get("health", params, tag?.stamp);
    const cells = (this.cells = health.rows[0]);
    const values = cells
      .flatMap((cell) => [cell?.min, cell?.max])
      .filter((value) => value !== undefined);
    const across = (/** @type {number} */ n) => (cells.length > 1 ? n / (cells.length - 1) : 0.5);
    /** @type {(fraction: number) => [number, string]} */
    const tickNear = (fraction) => {
      const n = Math.round(fraction * (cells.length - 1));
      return [across(n), n && n === cells.length - 1 ? health.last[n] : health.first[n]];
    };
    this.draw(
      values.length ? [Math.min(...values), Math.max(...values)] : [0, 1],
      tickNear,
      ({ x, y, bottom }) => {
        /** @param {"min" | "max" | "mean"} name */
        const points = (name) =>
          cells.flatMap((cell, n) =>
            cell?.[name] === undefined ? [] : `${x(across(n))},${y(cell[name])}`,
          );
        const upright = (/** @type {number} */ n) => `M${x(across(n))} ${MARGIN.top}V${bottom}`;
        const here = columnOf(health, step);
        const mean = cells[here]?.mean;
        return [
          svg("polygon", {
            class: "band",
            points: [...points("max"), ...points("min").reverse()].join(" "),
          }),
          svg("polyline", { class: "line", points: points("mean").join(" ") }),
          ...cells.map((cell, n) => {
            if (!cell || !(cell.flags & (NAN | INF))) return false;
            const stroke = cell.flags & NAN ? MARKS.nan : MARKS.positive;
            return svg("path", {
              class: "nonfinite",
              stroke,
              d: `M${x(across(n))} ${MARGIN.top - 6}v8`,
            });
          }),
          here >= 0 && svg("path", { class: "cursor", d: upright(here) }),
          mean !== undefined &&
            svg("circle", { class: "dot", cx: x(across(here)), cy: y(mean), r: 3 }),
        ];
      },
    );
  }
}

/** @typedef {{left: number, right: number, count: number}} Bucket */

export class BarChart extends Chart {
  constructor() {
    super("Histogram");
  }

  /** @param {Bucket[]} buckets In order, with finite edges. */
  update(buckets) {
    const [low, high] = [buckets[0]?.left ?? 0, buckets.at(-1)?.right ?? 1];
    const across = (/** @type {number} */ value) =>
      high > low ? (value / 2 - low / 2) / (high / 2 - low / 2) : 0.5;
    this.element.onpointermove = (event) => {
      const bucket = buckets.find(({ right }) => across(right) >= this.fractionOf(event));
      if (bucket)
        showTooltip(
          event,
          `${short(bucket.left, 4)} to ${short(bucket.right, 4)}`,
          `count ${bucket.count}`,
        );
    };
    const tallest = Math.max(1, ...buckets.map(({ count }) => count));
    this.draw(
      [0, tallest],
      (fraction) => [fraction, short(low * (1 - fraction) + high * fraction)],
      ({ x, y, bottom }) =>
        buckets.map(({ left, right, count }) => {
          // However few fall in a bucket, it shows.
          const height = Math.max(1.5, bottom - y(count));
          const width = Math.max(high > low ? 1 : 6, x(across(right)) - x(across(left)));

          return (
            count > 0 &&
            svg("rect", {
              class: "bar",
              x: x(across(left)),
              y: bottom - height,
              width,
              height,
            })
          );
        }),
    );
  }
}

/** @param {Cell} cell */
export function describeCell({ min, max, mean, flags }) {
  const lines = [describeFlags(flags).join(", ")];
  if (min === undefined || max === undefined) return lines;
  if (min === max) return [short(min, 6), ...lines];
  return [
    `${short(min, 4)} to ${short(max, 4)}`,
    mean === undefined ? "" : `mean ${short(mean, 4)}`,
    ...lines,
  ];
}
