/**
 * Draws the overview: the run's findings, over a grid of every tag's magnitude by step.
 *
 * Only the rows in sight are fetched and exist. Each has a canvas of bars, with the marks of its
 * findings laid over it.
 */

import { extent } from "../charts/axes.js";
import { explain, get, serially } from "../lib/api.js";
import { onZoomKey, zoomButtons } from "../lib/camera.js";
import { Scale, markOfFlags, themed } from "../lib/colours.js";
import { icon, rampKey, spacer, swatchKey } from "../lib/controls.js";
import { h, make, prepareCanvas, render } from "../lib/dom.js";
import { gridMark, marksByTag, overLayers } from "../lib/findings.js";
import {
  DAMAGED,
  REPEATED,
  bracketed,
  describeCell,
  magnitudeOf,
  matcher,
  nonfiniteOf,
  short,
} from "../lib/format.js";
import { hideTooltip, showTooltip } from "../lib/popups.js";
import { Scroller } from "../lib/scroller.js";
import { current, go } from "../lib/state.js";
import { Ruler, shownSelection, zoomSteps } from "../lib/step_range.js";
import { columnOf } from "../lib/steps.js";
import { findingsList } from "./findings.js";

const ROW_HEIGHT = 26;
// plugin.py has the same number, so that it can have the first request ready.
const ROWS_A_REQUEST = 32;
const DECADES = 4;
const MAGNITUDES = new Scale(-DECADES, DECADES, false);

/** @implements {View} */
export default class HealthView {
  constructor() {
    /** @type {Scene | undefined} */
    this.scene = undefined;
    /** @type {Tag[]} These are the tags that pass the filter. */
    this.tags = [];
    /** @type {Map<string, Mark[]>} */
    this.marks = new Map();
    /** @type {Map<string, Strip>} These are the strips of the rows in sight, by tag. */
    this.strips = new Map();
    this.findings = make("div", { class: "findings-slot" });
    this.ruler = new Ruler();
    this.rulerMarks = make("div", { class: "ruler-marks" });
    this.fill = serially(() => this.fillRows());
    this.scroller = new Scroller({ role: "table", "aria-label": "Health of each tag" }, () =>
      this.fill().catch((error) =>
        render(this.scroller.rows, h("p", { class: "quiet" }, explain(error))),
      ),
    );
    const titles = ["Tag, in execution order", "Type and shape", "Magnitude"];
    this.element = make(
      "div",
      { class: "health" },
      this.findings,
      h(
        "div",
        { class: "health-row column-titles" },
        titles.map((title) => h("span", {}, title)),
        h("div", { class: "strip" }, this.ruler.element, this.rulerMarks),
      ),
      this.scroller.element,
      h(
        "div",
        { class: "toolbar legend" },
        legend(),
        spacer(),
        zoomButtons((factor) => this.zoomBy(factor)),
      ),
    );
  }

  /** @param {Scene} scene */
  async update(scene) {
    const { state, run } = scene;
    const matches = matcher(state.filter);
    this.scene = scene;
    this.tags = scene.tags.filter((tag) => matches(tag.name));
    this.marks = marksByTag(run);
    render(this.findings, findingsList(run));
    this.scroller.resize(this.tags.length, ROW_HEIGHT);
    await this.fill();
    if (!this.tags.length) return {};
    const tags = state.filter === undefined ? undefined : this.tags.map(({ name }) => name);
    const selection = shownSelection(scene).with({ tags });
    return { python: selection.python("statistics"), command: selection.extract() };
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
    const firstFetched = first - (first % ROWS_A_REQUEST);
    const requests = [];
    for (let start = firstFetched; start < last; start += ROWS_A_REQUEST)
      requests.push(this.fetchPage(scene, tags.slice(start, start + ROWS_A_REQUEST)));
    const pages = await Promise.all(requests);
    if (!pages.length) return render(this.scroller.rows);
    const [[columns]] = pages;
    const cells = pages.flatMap(([health]) => health.rows);
    const latest = pages.flatMap(([, latest]) => latest);
    const width = this.ruler.columnWidth(columns);
    const palette = ["faint", "text", "warning"].map(themed);
    const shown = tags.slice(first, last);
    this.strips = new Map(shown.map(({ name }) => [name, this.strips.get(name) ?? new Strip()]));
    /** @param {Mark[]} marks */
    const placed = (marks) => marks.map((mark) => gridMark(mark, columns, width));
    const rows = shown.map((tag, n) => {
      const strip = /** @type {Strip} */ (this.strips.get(tag.name));
      strip.update(tag, columns, cells[first + n - firstFetched], width, palette);
      const marks = placed(overLayers(this.marks.get(tag.name) ?? []));
      return row(tag, latest[first + n - firstFetched], [strip.canvas, marks]);
    });
    const here = columnOf(columns, scene.step);
    const cursor = `${here * width - 1}px 0 / ${here < 0 ? 0 : width + 1}px`;
    this.scroller.rows.style.setProperty("--cursor", cursor);
    this.ruler.draw(scene, columns);
    // The ruler has every finding, since the row of one may be out of sight.
    const origins = [...this.marks.values()].flat().filter(({ role }) => role === "origin");
    render(this.rulerMarks, placed(origins));
    render(this.scroller.rows, rows);
  }

  /**
   * @private
   * @param {Scene} scene
   * @param {Tag[]} tags
   * @returns {Promise<[Health, Latest[]]>}
   */
  fetchPage(scene, tags) {
    const { run, step, selection } = scene;
    const names = { tags: JSON.stringify(tags.map(({ name }) => name)) };
    const grid = { ...shownSelection(scene).params(), ...this.ruler.params(), peak: "", rise: "" };
    return Promise.all([
      get("health", { ...grid, ...names }, run.version),
      get("latest", { ...selection.params(), ...names, step }, run.version),
    ]);
  }
}

/** A strip is one tag's bars. Their colour compares it with other tags, and their height with itself. */
class Strip {
  constructor() {
    this.canvas = make("canvas", { onpointerleave: hideTooltip });
    /** @type {HealthRow | undefined} */
    this.cells = undefined;
    this.style = "";
  }

  /**
   * @param {Tag} tag
   * @param {Columns} columns
   * @param {HealthRow} cells
   * @param {number} width
   * @param {string[]} palette
   */
  update(tag, columns, cells, width, palette) {
    const style = [width, palette].join();
    // Most updates only move the step, which changes no bar.
    if (cells === this.cells && style === this.style) return;
    [this.cells, this.style] = [cells, style];
    this.paint(cells, width, palette);
    this.canvas.onpointermove = (event) => {
      const n = Math.floor(event.offsetX / width);
      const [cell, first, last] = [cells[n], columns.first[n], columns.last[n]];
      if (!cell) return hideTooltip();
      const { step, rise } = cell;
      showTooltip(
        event,
        tag.name,
        first === last ? `step ${first}` : `step ${step}, for ${first} to ${last}`,
        tag.layered && "over all layers",
        ...describeCell(cell),
        rise?.factor !== undefined &&
          `layer ${rise.layer}, step ${rise.step}: ${short(rise.factor)} × its median`,
      );
    };
    this.canvas.onclick = (event) => {
      const cell = cells[Math.floor(event.offsetX / width)];
      const step = cell?.rise?.step ?? cell?.step ?? current().step;
      go({ tag: tag.name, step, layer: cell?.rise?.layer || undefined });
    };
  }

  /**
   * @private
   * @param {HealthRow} cells
   * @param {number} width
   * @param {string[]} palette
   */
  paint(cells, width, [faint, ink, warning]) {
    this.canvas.style.cssText = `width: ${width * cells.length}px; height: ${ROW_HEIGHT}px`;
    const context = prepareCanvas(this.canvas, width * cells.length, ROW_HEIGHT);
    const [top, full] = [3, ROW_HEIGHT - 6];
    // Where there are layers, a small layer's spike would hide behind the largest layer's magnitude.
    const decades = cells.map((cell) =>
      Math.log10((cell?.rise ? cell.rise.factor : cell && magnitudeOf(cell)) ?? 0),
    );
    const [least, greatest] = extent(decades.filter(Number.isFinite));
    // The scale spans at least one decade, so that mere noise stays level, and low.
    const spare = Math.max(0, 1 - (greatest - least));
    const [lowest, highest] = [least - 0.4 * spare, greatest + 0.6 * spare];
    for (const [n, cell] of cells.entries()) {
      if (!cell) continue;
      const left = Math.round(n * width);
      const across = Math.round((n + 1) * width) - left - 1;
      const magnitude = magnitudeOf(cell);
      let height = full;
      const mark = markOfFlags(cell.flags);
      if (mark) context.fillStyle = mark;
      else if (cell.flags & DAMAGED) context.fillStyle = warning;
      else if (magnitude === undefined) [context.fillStyle, height] = [faint, 6];
      else {
        context.fillStyle = magnitude ? MAGNITUDES.css(Math.log10(magnitude)) : faint;
        const share = Math.max(0, (decades[n] - lowest) / (highest - lowest)) || 0;
        height = 3 + Math.round((full - 7) * share);
      }
      context.fillRect(left, top + full - height, across, height);
      // Stripes and caps repeat what colour says, for eyes that cannot tell the colours apart.
      context.fillStyle = "#000";
      if (cell.flags & DAMAGED)
        for (let y = 2; y < full; y += 5) context.fillRect(left, top + y, across, 2);
      else if (mark) context.fillRect(left, top + full / 2 - 1, across, 2);
      context.fillStyle = ink;
      if (cell.flags & REPEATED) for (const y of [0, 3]) context.fillRect(left, y + 1, across, 1.5);
    }
  }
}

/**
 * @param {Tag} tag
 * @param {Latest} latest
 * @param {Child} strip
 */
function row(tag, { shape, dtype, cell }, strip) {
  const type = dtype === "text" ? tag.kind : `${dtype}${shape.length ? bracketed(shape) : ""}`;
  const nonfinite = cell && nonfiniteOf(cell.flags);
  const magnitude = cell ? magnitudeOf(cell) : undefined;
  const name = h(
    "button",
    { class: "name", title: tag.name, onclick: () => go({ tag: tag.name }) },
    icon(tag.layered ? "statistics" : tag.kind),
    h("span", { class: "tail" }, h("bdi", {}, tag.name)),
  );
  return h(
    "div",
    { class: "health-row", role: "row", key: tag.name },
    h("span", { role: "rowheader" }, name),
    h("span", { role: "cell", class: "mono quiet", title: type }, type),
    h(
      "span",
      { role: "cell", class: nonfinite ? "mono bad" : "mono" },
      nonfinite || (magnitude !== undefined && short(magnitude)),
    ),
    h("div", { class: "strip" }, strip),
  );
}

function legend() {
  const title = "The largest absolute value among a column's steps and layers";
  return [
    rampKey(MAGNITUDES, `1e-${DECADES}`, `1e${DECADES}`, title),
    swatchKey("nan barred", "NaN"),
    swatchKey("positive barred", "Inf"),
    swatchKey("found", "finding"),
    swatchKey("repeated", "repeated"),
    swatchKey("damaged", "damaged"),
  ];
}
