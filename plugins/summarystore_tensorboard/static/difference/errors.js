/** Draws the relative errors of one step's writes, as a chart and as a list, on one scale. */

import { extent, logAxis } from "../charts/axes.js";
import { Chart } from "../charts/chart.js";
import { chip } from "../lib/controls.js";
import { h, make, render } from "../lib/dom.js";
import { atLayer, numberOf } from "../lib/format.js";
import { showTooltip } from "../lib/popups.js";
import { Scroller } from "../lib/scroller.js";

const ROW_HEIGHT = 26;
const MAX_BAR_PIXELS = 18;
// The share of the scale that lies between its highest power of ten and an infinite error.
const INFINITE_SHARE = 0.14;

/**
 * @typedef {object} Shown
 * @property {ComparedWrite[]} writes
 * @property {number} jump The index of the jump, or -1 if it is not in this step.
 * @property {number} chosen The index of the write that the side panel describes.
 */

export class Errors {
  /**
   * @param {(index: number) => void} choose
   * @param {(index: number) => void} open
   */
  constructor(choose, open) {
    this.choose = choose;
    this.open = open;
    /** @type {Shown} */
    this.shown = { writes: [], jump: -1, chosen: -1 };
    this.scale = errorAxis([]);
    this.chart = new Chart("Relative error of each write");
    this.chart.element.classList.add("clickable");
    this.list = new Scroller({ role: "group", "aria-label": "Writes" }, () => this.drawRows());
    const titles = ["Write, in execution order", "Layer", "Relative error", ""];
    this.element = make(
      "div",
      { class: "errors" },
      h("h2", {}, "Relative error of each write, ‖A − B‖ / ‖B‖"),
      this.chart.element,
      h(
        "div",
        { class: "error-row column-titles" },
        titles.map((title) => h("span", {}, title)),
      ),
      this.list.element,
    );
  }

  /** @param {Shown} shown */
  update(shown) {
    const before = this.shown;
    this.shown = shown;
    this.scale = errorAxis(shown.writes.map(errorOf));
    this.list.resize(shown.writes.length, ROW_HEIGHT);
    // The writes before the chosen one show what it has jumped from.
    if (shown.writes !== before.writes)
      this.list.top = shown.chosen - Math.floor(this.list.element.clientHeight / ROW_HEIGHT / 2);
    else if (shown.chosen !== before.chosen) this.list.reveal(shown.chosen);
    this.drawRows();
    this.drawChart();
  }

  /** @private */
  drawRows() {
    const { writes, jump, chosen } = this.shown;
    const [first, last] = this.list.range();
    const rows = writes.slice(first, last).map((write, n) => {
      const index = first + n;
      const length = `width: ${82 * this.scale.fraction(errorOf(write))}%`;
      const props = {
        class: "error-row",
        key: index,
        title: write.tagA === write.tag ? write.tag : `${write.tag}\nIn A it is ${write.tagA}`,
        "aria-current": String(index === chosen),
        onclick: () => this.open(index),
      };
      return h(
        "button",
        props,
        h("span", { class: "name tail" }, h("bdi", {}, write.tag)),
        h("span", { class: "mono quiet" }, write.layer),
        h("span", { class: "mono" }, errorText(write.relative)),
        h(
          "span",
          { class: "error-bar" },
          h("i", { class: lookOf(this.shown, index), style: length }),
          index === jump && chip("jump"),
        ),
      );
    });
    render(this.list.rows, rows);
  }

  /** @private */
  drawChart() {
    const { chart, shown } = this;
    const { writes, jump, chosen } = shown;
    const indices = [...writes.keys()];
    /** @param {MouseEvent} event */
    const indexAt = (event) => chart.nearest(event, indices, (index, { x }) => [x(index)]) ?? -1;
    chart.element.onclick = (event) => writes.length && this.choose(indexAt(event));
    chart.element.onpointermove = (event) => {
      const write = writes[indexAt(event)];
      if (write) showTooltip(event, errorText(write.relative), atLayer(write.tag, write.layer));
    };
    const inOrder = { fraction: (index = 0) => (index + 0.5) / writes.length, ticks: () => [] };
    /** @param {import("../charts/chart.js").Plot} plot */
    function marks({ x, y, top, bottom }) {
      const pitch = x(1) - x(0);
      const style = `stroke-width: ${Math.max(1, Math.min(MAX_BAR_PIXELS, 0.72 * pitch))}`;
      /** @param {number} index Even an error of zero has a stub, which shows that it was compared. */
      const bar = (index) =>
        `M${x(index)} ${bottom}V${Math.min(bottom - 2, y(errorOf(writes[index])))}`;
      const width = Math.max(3, Math.min(2 * MAX_BAR_PIXELS, pitch));
      const box = { x: x(chosen) - width / 2, y: top, width, height: bottom - top };
      return [
        chosen >= 0 && h("rect", { class: "chosen", ...box }),
        ["equal", "differs", "after", "jump"].map((look) => {
          const bars = indices.filter((index) => lookOf(shown, index) === look).map(bar);
          return h("path", { class: `error ${look}`, style, d: bars.join("") });
        }),
        jump >= 0 && h("text", { class: "tick jump-label", x: x(jump), y: top - 5 }, "jump"),
      ];
    }
    chart.draw(inOrder, this.scale, marks);
  }
}

/**
 * Spells a relative error with two digits, as the `diff` command does.
 * @param {string | null} exact
 */
export function errorText(exact) {
  const value = numberOf(exact ?? "");
  if (exact === null) return "no number";
  return value && Number.isFinite(value)
    ? value.toExponential(1).replace("+", "")
    : `${exact}`.replace(/\.0$/, "");
}

/** @param {ComparedWrite} write Text has no relative error, so where it differs it is off the scale. */
export function errorOf({ relative, count }) {
  return relative === null ? (count ? Infinity : 0) : numberOf(relative);
}

/**
 * Returns a bar's class. What follows the jump inherits its error, and so has its colour too.
 * @param {Shown} shown
 * @param {number} index
 */
function lookOf({ writes, jump }, index) {
  if (!writes[index].count) return "equal";
  return jump < 0 || index < jump ? "differs" : index === jump ? "jump" : "after";
}

/**
 * Returns a logarithmic scale that also has a place for zero, and if need be for infinity.
 * @param {number[]} errors
 * @returns {import("../charts/axes.js").Axis}
 */
function errorAxis(errors) {
  const powers = errors.map(Math.log10).filter(Number.isFinite);
  const [least, greatest] = powers.length ? extent(powers) : [-1, 0];
  const bottom = 10 ** (Math.floor(least) - 1);
  const axis = logAxis(bottom, 10 ** Math.ceil(greatest));
  const hasInfinity = errors.includes(Infinity);
  const share = hasInfinity ? 1 - INFINITE_SHARE : 1;
  return {
    fraction: (error) => (error === Infinity ? 1 : error && share * axis.fraction(error)),
    ticks(room) {
      const decades = axis.ticks(room).map(([error]) => error);
      const shown = decades.filter(
        (error) => error > 1.5 * bottom && /^1e/.test(error.toExponential()),
      );
      return [0, ...shown, ...(hasInfinity ? [Infinity] : [])].map((error) => [
        error,
        error === Infinity ? "Inf" : error.toExponential().replace(/e\+0|\+/, ""),
      ]);
    },
  };
}
