/** The first screen: every tag's magnitude over steps, in execution order. */

import { explain, get, serially } from "../lib/api.js";
import { zoomButtons } from "../lib/camera.js";
import { describeCell } from "../lib/charts.js";
import { MARKS, Scale, themed } from "../lib/colours.js";
import { h, prepareCanvas, replace } from "../lib/dom.js";
import {
  DAMAGED,
  INF,
  NAN,
  REPEATED,
  bracketed,
  clamp,
  matcher,
  roundStride,
  short,
} from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { Scroller } from "../lib/scroller.js";
import { extractCommand, literal, readerLine } from "../lib/snippets.js";
import { change, current, go, setStep } from "../lib/state.js";
import { columnOf } from "../lib/steps.js";
import { hideTooltip, showTooltip } from "../lib/tooltip.js";

const ROW_HEIGHT = 26;
const ROWS_A_REQUEST = 16;
const MIN_COLUMN_PIXELS = 6;
const MAX_COLUMN_PIXELS = 48;
const DECADES = 4;

/** @implements {View} */
export class HealthView {
  constructor() {
    /** @type {Scene | undefined} */
    this.scene = undefined;
    /** @type {Tag[]} */
    this.tags = [];
    this.magnitudes = new Scale(-DECADES, DECADES, false);
    /** @type {Map<HealthRow, HTMLElement>} Those in sight. A change of step redraws none. */
    this.rows = new Map();
    this.rowStyle = "";
    this.ruler = h("div", { class: "ruler" });
    this.fill = serially(() => this.fillRows());
    this.scroller = new Scroller({ role: "table", "aria-label": "Health of each tag" }, () =>
      this.fill().catch((error) =>
        replace(this.scroller.rows, h("p", { class: "quiet" }, explain(error))),
      ),
    );
    const titles = ["Tag, in execution order", "Type and shape", "Magnitude"].map((title) =>
      h("span", {}, title),
    );
    this.element = h(
      "div",
      { class: "health" },
      h("div", { class: "health-row health-titles" }, ...titles, this.ruler),
      this.scroller.element,
      h(
        "div",
        { class: "toolbar legend" },
        ...this.legend(),
        h("span", { class: "spacer" }),
        zoomButtons((factor) => this.zoomBy(factor)),
      ),
    );
  }

  /** @param {Scene} scene */
  async update(scene) {
    this.scene = scene;
    const matches = matcher(scene.state.filter ?? "");
    this.tags = scene.tags.filter((tag) => matches(tag.name));
    this.scroller.resize(this.tags.length, ROW_HEIGHT);
    await this.fill();
    return {
      python: readerLine(scene.run, `.summaries(run=${literal(scene.run.name)})`),
      command: extractCommand(scene.run, []),
    };
  }

  /** @param {KeyboardEvent} event */
  onKey({ key }) {
    const factor = { "+": 2, "=": 2, "-": 0.5, 0: 0 }[key];
    if (factor !== undefined) this.zoomBy(factor);
    return factor !== undefined;
  }

  /**
   * The indices of the first and last step shown.
   * @private
   * @param {Scene} scene
   */
  span({ state, steps }) {
    const [from, to] = state.range?.split(":") ?? [];
    return [to === undefined ? 0 : steps.indexOf(from), steps.indexOf(to)];
  }

  /**
   * Narrows or widens the steps shown, around the current one.
   * @private
   * @param {number} factor
   */
  zoomBy(factor) {
    if (!this.scene) return;
    const { steps, step } = this.scene;
    const [from, to] = this.span(this.scene);
    const count = clamp(Math.ceil((to - from + 1) / factor), 8, Infinity);
    const start = clamp(steps.indexOf(step) - (count >> 1), 0, steps.length - count);
    change({
      range: count < steps.length ? `${steps.at(start)}:${steps.at(start + count - 1)}` : undefined,
    });
  }

  /** @private */
  async fillRows() {
    const { scene, tags } = this;
    if (!scene) return;
    const [first, last] = this.scroller.range();
    const [from, to] = this.span(scene).map((index) => scene.steps.at(index));
    const columns = clamp(Math.floor(this.ruler.clientWidth / MIN_COLUMN_PIXELS), 1, 256);
    const firstPage = first - (first % ROWS_A_REQUEST);
    /** @type {Promise<[Health, Latest[]]>[]} */
    const requests = [];
    for (let start = firstPage; start < last; start += ROWS_A_REQUEST) {
      const names = tags.slice(start, start + ROWS_A_REQUEST).map((tag) => tag.name);
      const params = { run: scene.run.label, tags: JSON.stringify(names) };
      requests.push(
        Promise.all([
          get("health", { ...params, from, to, columns }, scene.run.version),
          get("latest", { ...params, step: scene.step }, scene.run.version),
        ]),
      );
    }
    const pages = await Promise.all(requests);
    if (!pages.length) return replace(this.scroller.rows);
    const [[health]] = pages;
    const [width, here] = [this.columnWidth(health), columnOf(health, scene.step)];
    const palette = ["faint", "text", "warning"].map(themed);
    const style = [width, palette].join();
    if (style !== this.rowStyle) [this.rows, this.rowStyle] = [new Map(), style];
    const rows = tags.slice(first, last).map((tag, n) => {
      const [page, latest] = pages[Math.floor((first + n - firstPage) / ROWS_A_REQUEST)];
      const cells = page.rows[(first + n) % ROWS_A_REQUEST];
      const row =
        this.rows.get(cells) ??
        rowOf(tag, pointAt(this.strip(cells, width, palette), tag, page, cells, width));
      showLatest(row, tag, latest[(first + n) % ROWS_A_REQUEST]);
      return /** @type {const} */ ([cells, row]);
    });
    this.rows = new Map(rows);
    this.scroller.rows.style.setProperty(
      "--cursor",
      `${here * width - 1}px 0 / ${here < 0 ? 0 : width + 1}px`,
    );
    this.drawRuler(scene, health);
    const { children } = this.scroller.rows;
    if (rows.length !== children.length || rows.some(([, row], n) => row !== children[n])) {
      replace(this.scroller.rows, ...this.rows.values());
    }
  }

  /**
   * @private
   * @param {Health} health
   */
  columnWidth(health) {
    return Math.min(MAX_COLUMN_PIXELS, this.ruler.clientWidth / health.first.length);
  }

  /**
   * @private
   * @param {Scene} scene
   * @param {Health} health
   */
  drawRuler(scene, health) {
    const width = this.columnWidth(health);
    const labelPixels = 8 * (health.last.at(-1)?.length ?? 0) + 36;
    const every = roundStride(Math.max(1, labelPixels / width));
    const ticks = health.first.map((step, n) => {
      const fits = n === 0 || n * width + labelPixels - 32 < this.ruler.clientWidth;
      return n % every === 0 && fits && h("span", { style: `left: ${n * width}px` }, step);
    });
    const here = columnOf(health, scene.step);
    replace(
      this.ruler,
      ...ticks,
      here >= 0 && h("i", { style: `left: ${here * width}px; width: ${width}px` }),
    );
    this.ruler.onclick = (event) => {
      const column = Math.floor((event.clientX - this.ruler.getBoundingClientRect().left) / width);
      setStep(health.last[clamp(column, 0, health.last.length - 1)]);
    };
  }

  /**
   * Height shows a magnitude against the rest of its row, and colour against every other row.
   * @private
   * @param {HealthRow} cells
   * @param {number} width
   * @param {string[]} palette
   */
  strip(cells, width, [faint, ink, warning]) {
    const canvas = h("canvas", {
      style: `width: ${width * cells.length}px; height: ${ROW_HEIGHT}px`,
    });
    const context = prepareCanvas(canvas, width * cells.length, ROW_HEIGHT);
    const [top, full] = [3, ROW_HEIGHT - 6];
    const decades = cells.flatMap((cell) => (cell && magnitudeOf(cell)) || []).map(Math.log10);
    // At least one decade, so that mere noise stays level.
    const highest = Math.max(...decades);
    const lowest = Math.min(...decades, highest - 1);
    for (const [n, cell] of cells.entries()) {
      if (!cell) continue;
      const left = Math.round(n * width);
      const across = Math.round((n + 1) * width) - left - 1;
      const magnitude = magnitudeOf(cell);
      let height = full;
      if (cell.flags & (NAN | INF))
        context.fillStyle = cell.flags & NAN ? MARKS.nan : MARKS.positive;
      else if (cell.flags & DAMAGED) context.fillStyle = warning;
      else if (magnitude === undefined) [context.fillStyle, height] = [faint, 6];
      else {
        context.fillStyle = magnitude ? this.magnitudes.css(Math.log10(magnitude)) : faint;
        const rise = Math.max(0, (Math.log10(magnitude) - lowest) / (highest - lowest)) || 0;
        height = 3 + Math.round((full - 7) * rise);
      }
      context.fillRect(left, top + full - height, across, height);
      // Stripes and caps repeat what colour says, for eyes that cannot tell the colours apart.
      context.fillStyle = "#000";
      if (cell.flags & DAMAGED)
        for (let y = 2; y < full; y += 5) context.fillRect(left, top + y, across, 2);
      else if (cell.flags & (NAN | INF)) context.fillRect(left, top + full / 2 - 1, across, 2);
      context.fillStyle = ink;
      if (cell.flags & REPEATED) for (const y of [0, 3]) context.fillRect(left, y + 1, across, 1.5);
    }
    return canvas;
  }

  /** @private */
  legend() {
    /**
     * @param {string} name
     * @param {string} text
     */
    const key = (name, text) =>
      h("span", { class: "key" }, h("i", { class: `swatch ${name}` }), text);
    const ramp = h("i", { class: "ramp", style: `background: ${this.magnitudes.gradient()}` });
    return [
      h(
        "span",
        { class: "key", title: "The largest absolute value" },
        `1e-${DECADES}`,
        ramp,
        `1e${DECADES}`,
      ),
      key("nan barred", "NaN"),
      key("positive barred", "Inf"),
      key("repeated", "repeated"),
      key("damaged", "damaged"),
    ];
  }
}

/** @param {Cell} cell */
function magnitudeOf({ min, max }) {
  return min === undefined || max === undefined ? undefined : Math.max(-min, max);
}

/**
 * Makes a strip answer the pointer.
 * @param {HTMLCanvasElement} strip
 * @param {Tag} tag
 * @param {Health} health
 * @param {HealthRow} cells
 * @param {number} width
 */
function pointAt(strip, tag, health, cells, width) {
  strip.onpointerleave = hideTooltip;
  strip.onpointermove = (event) => {
    const n = Math.floor(event.offsetX / width);
    const [cell, first, last] = [cells[n], health.first[n], health.last[n]];
    if (!cell) return hideTooltip();
    const steps = first === last ? `step ${first}` : `step ${cell.step}, for ${first} to ${last}`;
    showTooltip(event, tag.name, steps, ...describeCell(cell));
  };
  strip.onclick = (event) =>
    go({
      tag: tag.name,
      step: cells[Math.floor(event.offsetX / width)]?.step ?? current().step,
    });
  return strip;
}

/**
 * @param {Tag} tag
 * @param {HTMLCanvasElement} strip
 */
function rowOf(tag, strip) {
  const open = h(
    "button",
    { class: "name", "data-key": tag.name, title: tag.name, onclick: () => go({ tag: tag.name }) },
    icon(tag.kind),
    h("span", {}, h("bdi", {}, tag.name)),
  );
  return h(
    "div",
    { class: "health-row", role: "row" },
    h("span", { role: "rowheader" }, open),
    h("span", { role: "cell", class: "mono quiet" }),
    h("span", { role: "cell", class: "mono" }),
    strip,
  );
}

/**
 * @param {HTMLElement} row
 * @param {Tag} tag
 * @param {Latest} latest
 */
function showLatest(row, tag, { shape, dtype, cell }) {
  const [, typeCell, magnitudeCell] = row.children;
  const type = dtype === "text" ? tag.kind : `${dtype}${shape.length ? bracketed(shape) : ""}`;
  const bad = cell && (cell.flags & NAN ? "NaN" : cell.flags & INF ? "Inf" : "");
  const magnitude = cell ? magnitudeOf(cell) : undefined;
  typeCell.setAttribute("title", type);
  replace(typeCell, type);
  replace(magnitudeCell, bad || (magnitude !== undefined && short(magnitude)));
  magnitudeCell.classList.toggle("bad", Boolean(bad));
}
