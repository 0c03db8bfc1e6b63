/** The first screen: every tag's magnitude over steps, in execution order. */

import { explain, get, serially } from "../lib/api.js";
import { onZoomKey, zoomButtons } from "../lib/camera.js";
import { MARKS, Scale, themed } from "../lib/colours.js";
import { icon, rampKey, swatchKey } from "../lib/controls.js";
import { h, make, prepareCanvas, render } from "../lib/dom.js";
import {
  DAMAGED,
  INF,
  NAN,
  REPEATED,
  bracketed,
  describeCell,
  matcher,
  short,
} from "../lib/format.js";
import { hideTooltip, showTooltip } from "../lib/popups.js";
import { Scroller } from "../lib/scroller.js";
import { current, go } from "../lib/state.js";
import { Ruler, shownSteps, zoomSteps } from "../lib/step_range.js";
import { columnOf } from "../lib/steps.js";

const ROW_HEIGHT = 26;
// The same number as in plugin.py, which has the first request ready.
const ROWS_A_REQUEST = 32;
const DECADES = 4;

/** @implements {View} */
export default class HealthView {
  constructor() {
    /** @type {Scene | undefined} */
    this.scene = undefined;
    /** @type {Tag[]} */
    this.tags = [];
    this.magnitudes = new Scale(-DECADES, DECADES, false);
    /** @type {Map<HealthRow, HTMLElement>} Those in sight. A change of step redraws none. */
    this.rows = new Map();
    this.rowStyle = "";
    this.ruler = new Ruler();
    this.fill = serially(() => this.fillRows());
    this.scroller = new Scroller({ role: "table", "aria-label": "Health of each tag" }, () =>
      this.fill().catch((error) =>
        render(this.scroller.rows, h("p", { class: "quiet" }, explain(error))),
      ),
    );
    const titles = ["Tag, in execution order", "Type and shape", "Magnitude"].map((title) =>
      h("span", {}, title),
    );
    this.element = make(
      "div",
      { class: "health" },
      h("div", { class: "health-row health-titles" }, ...titles, this.ruler.element),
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
    if (!this.tags.length) return {};
    const names = scene.state.filter === undefined ? undefined : this.tags.map(({ name }) => name);
    const selection = scene.selection.with({ tags: names, steps: shownSteps(scene) });
    const watched = this.tags.some((tag) => tag.watched);
    return {
      python: selection.python(watched ? "statistics" : "summaries"),
      command: selection.extract(),
    };
  }

  /** @param {KeyboardEvent} event */
  onKey(event) {
    return onZoomKey(event, (factor) => this.zoomBy(factor));
  }

  /**
   * @private
   * @param {number} factor
   */
  zoomBy(factor) {
    if (this.scene) zoomSteps(this.scene, factor);
  }

  /** @private */
  async fillRows() {
    const { scene, tags } = this;
    if (!scene) return;
    const [first, last] = this.scroller.range();
    const firstPage = first - (first % ROWS_A_REQUEST);
    /** @type {Promise<[Health, Latest[]]>[]} */
    const requests = [];
    for (let start = firstPage; start < last; start += ROWS_A_REQUEST) {
      const names = tags.slice(start, start + ROWS_A_REQUEST).map((tag) => tag.name);
      const params = { ...scene.selection.params(), tags: JSON.stringify(names) };
      const [from, to] = shownSteps(scene) ?? [];
      requests.push(
        Promise.all([
          get(
            "health",
            { ...params, from, to, ...this.ruler.params(), peak: "" },
            scene.run.version,
          ),
          get("latest", { ...params, step: scene.step }, scene.run.version),
        ]),
      );
    }
    const pages = await Promise.all(requests);
    if (!pages.length) return render(this.scroller.rows);
    const [[health]] = pages;
    const [width, here] = [this.ruler.columnWidth(health), columnOf(health, scene.step)];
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
    this.ruler.draw(scene, health);
    render(this.scroller.rows, [...this.rows.values()]);
  }

  /**
   * Height shows a magnitude against the rest of its row, and colour against every other row.
   * @private
   * @param {HealthRow} cells
   * @param {number} width
   * @param {string[]} palette
   */
  strip(cells, width, [faint, ink, warning]) {
    const canvas = make("canvas", {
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
    const title = "The largest absolute value among a column's steps and layers";
    return [
      rampKey(this.magnitudes, `1e-${DECADES}`, `1e${DECADES}`, title),
      swatchKey("nan barred", "NaN"),
      swatchKey("positive barred", "Inf"),
      swatchKey("repeated", "repeated"),
      swatchKey("damaged", "damaged"),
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
    showTooltip(event, tag.name, steps, tag.layered && "over all layers", ...describeCell(cell));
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
    { class: "name", key: tag.name, title: tag.name, onclick: () => go({ tag: tag.name }) },
    icon(tag.layered ? "statistics" : tag.kind),
    h("span", {}, h("bdi", {}, tag.name)),
  );
  return make(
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
  render(typeCell, type);
  render(magnitudeCell, bad || (magnitude !== undefined && short(magnitude)));
  magnitudeCell.classList.toggle("bad", Boolean(bad));
}
