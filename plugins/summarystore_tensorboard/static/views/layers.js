/**
 * Draws a tag's statistics as a map of layers and steps, over a curve for each layer.
 *
 * A layer is any `at`: a position in a scan, or a row of `stats_axis`. Where there are more layers
 * than the map has room for, the route joins neighbours into a band.
 */

import { extent } from "../charts/axes.js";
import { LineChart } from "../charts/lines.js";
import { explain, get, serially } from "../lib/api.js";
import { onZoomKey, zoomButtons } from "../lib/camera.js";
import { Scale, markOfFlags, themed } from "../lib/colours.js";
import { rampKey, select, spacer, swatchKey } from "../lib/controls.js";
import { h, make, onResize, prepareCanvas, render } from "../lib/dom.js";
import { gridMark, marksByTag } from "../lib/findings.js";
import { describeFlags, nonfiniteOf, roundStride, short } from "../lib/format.js";
import { hideTooltip, showTooltip } from "../lib/popups.js";
import { change } from "../lib/state.js";
import { Ruler, shownSelection, zoomSteps } from "../lib/step_range.js";
import { columnOf } from "../lib/steps.js";

const MAX_BAND_PIXELS = 28;
const MAP_SHARE = 0.42;
const LABEL_PIXELS = 14;
const POOLED = "A cell, and a point, is the most extreme of those it covers.";

/** @type {[string, string][]} */
const MEASURES = [
  ["magnitude", "largest magnitude"],
  ["rms", "root mean square"],
  ["mean", "mean"],
  ["min", "minimum"],
  ["max", "maximum"],
  ["zero_fraction", "fraction of zeros"],
];

/** @typedef {[step: string, layer: string, value: number | null, flags: number]} MapCell */
/** @typedef {{first: string, last: string, cells: (MapCell | null)[]}} Band */
/** @typedef {Columns & {bands: Band[], layers: string[]}} LayerMap */

/** @implements {View} */
export default class LayersView {
  constructor() {
    /** @type {Scene | undefined} */
    this.scene = undefined;
    /** @type {Mark[]} */
    this.marks = [];
    this.toolbar = make("div", { class: "toolbar" });
    this.ruler = new Ruler();
    this.labels = make("div", { class: "band-labels" });
    this.canvas = make("canvas", {
      role: "img",
      "aria-label": "Layers by step",
      onpointerleave: hideTooltip,
    });
    this.map = make("div", { class: "strip" }, this.canvas);
    this.legend = make("div", { class: "toolbar" });
    this.curves = new LineChart();
    this.element = make(
      "div",
      { class: "layer-view" },
      this.toolbar,
      h("div", { class: "layer-map" }, h("span"), this.ruler.element, this.labels, this.map),
      this.legend,
      this.curves.element,
    );
    this.fill = serially(() => this.draw());
    onResize(this.element, () => this.fill().catch((error) => render(this.legend, explain(error))));
  }

  /** @param {Scene} scene */
  async update(scene) {
    this.scene = scene;
    this.marks = marksByTag(scene.run).get(scene.tag?.name ?? "") ?? [];
    await this.fill();
    const selection = shownSelection(scene);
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
  async draw() {
    const { scene } = this;
    if (!scene?.summary) return;
    const { state, summary } = scene;
    const [measure, name] = MEASURES.find(([key]) => key === state.measure) ?? MEASURES[0];
    const params = { ...shownSelection(scene).params(), ...this.ruler.params(), measure };
    /** @type {LayerMap} */
    const map = await get("layers", params, scene.tag?.stamp);
    const chosen = bandOf(map, summary.layer);
    const colours = coloursFor(map, measure);
    const isPooled = map.layers.length > map.bands.length || map.first.join() !== map.last.join();
    render(
      this.toolbar,
      select("Measure", MEASURES, measure, (measure) => change({ measure })),
      spacer(),
      h("output", { class: "mono", "aria-label": "Statistics" }, describeStats(summary)),
    );
    render(
      this.legend,
      colours.key,
      swatchKey("nan", "NaN"),
      swatchKey("positive", "Inf"),
      isPooled && h("span", { class: "quiet" }, POOLED),
      spacer(),
      zoomButtons((factor) => this.zoomBy(factor)),
    );
    const width = this.ruler.columnWidth(map);
    const room = this.element.clientHeight * MAP_SHARE;
    const height = Math.min(MAX_BAND_PIXELS, room / map.bands.length);
    const here = columnOf(map, scene.step);
    this.ruler.draw(scene, map);
    this.paint(map, width, height, colours.of, [chosen, here]);
    this.label(map, width, height);
    this.listen(map, width, height, name);

    const lines = map.bands.map((band, row) => lineOf(band, row === chosen));
    // The chosen layer's curve is drawn last, so that it lies on top.
    lines.sort((a, b) => Number(a.look === "") - Number(b.look === ""));
    const log = state.log ?? (isMagnitude(measure) ? "1" : "0");
    const cursor = here < 0 ? undefined : scene.step;
    this.curves.update(lines, { ...state, log }, cursor, this.marks);
  }

  /**
   * @private
   * @param {LayerMap} map
   * @param {number} width
   * @param {number} height
   * @param {(value: number) => string} colourOf
   * @param {[row: number, column: number]} chosen
   */
  paint({ bands, first }, width, height, colourOf, chosen) {
    const size = [width * first.length, height * bands.length];
    this.canvas.style.cssText = `width: ${size[0]}px; height: ${size[1]}px`;
    const context = prepareCanvas(this.canvas, size[0], size[1]);
    /** @type {(row: number, column: number) => [number, number, number, number]} */
    const box = (row, column) => {
      const [left, right] = [column, column + 1].map((edge) => Math.round(edge * width));
      const [top, bottom] = [row, row + 1].map((edge) => Math.round(edge * height));
      return [left, top, right - left, bottom - top];
    };
    const faint = themed("faint");
    for (const [row, band] of bands.entries())
      for (const [column, cell] of band.cells.entries()) {
        if (!cell) continue;
        const [, , value, flags] = cell;
        context.fillStyle = markOfFlags(flags) ?? ((value !== null && colourOf(value)) || faint);
        context.fillRect(...box(row, column));
      }
    Object.assign(context, { strokeStyle: "#fff", lineWidth: 2 });
    if (chosen.every((index) => index >= 0)) context.strokeRect(...box(...chosen));
  }

  /**
   * Names the layers beside the map, and lays the marks of findings over it.
   * @private
   * @param {LayerMap} map
   * @param {number} width
   * @param {number} height
   */
  label(map, width, height) {
    const every = roundStride(Math.max(1, LABEL_PIXELS / height));
    const labels = map.bands.map(({ first }, row) => {
      const style = `top: ${(row + 0.5) * height}px`;
      return row % every === 0 && first !== "" && h("span", { style }, `layer ${first}`);
    });
    render(this.labels, labels);
    const marks = this.marks.map((mark) => {
      const row = bandOf(map, mark.layer);
      // A finding about a whole array covers all its rows.
      const [top, rows] = row < 0 ? [0, map.bands.length] : [row, 1];
      return gridMark(mark, map, width, `top: ${top * height}px; height: ${rows * height}px`);
    });
    render(this.map, this.canvas, marks);
  }

  /**
   * @private
   * @param {LayerMap} map
   * @param {number} width
   * @param {number} height
   * @param {string} measureName
   */
  listen({ bands }, width, height, measureName) {
    /** @param {MouseEvent} event */
    const cellAt = ({ offsetX, offsetY }) =>
      bands[Math.floor(offsetY / height)]?.cells[Math.floor(offsetX / width)];
    this.canvas.onpointermove = (event) => {
      const cell = cellAt(event);
      if (!cell) return hideTooltip();
      const [step, layer, value, flags] = cell;
      const figure = value === null ? `no ${measureName}` : `${measureName} ${short(value, 6)}`;
      const place = `${layer && `layer ${layer}, `}step ${step}`;
      showTooltip(event, place, figure, describeFlags(flags).join(", "));
    };
    this.canvas.onclick = (event) => {
      const cell = cellAt(event);
      if (cell) pick(cell[0], cell[1]);
    };
  }
}

/**
 * Returns the number of the band that holds a layer, or -1 if the map has no such layer.
 * @param {LayerMap} map
 * @param {string | null} layer
 */
function bandOf({ layers, bands }, layer) {
  const place = layers.indexOf(layer ?? "");
  return place < 0 ? -1 : Math.floor(place / (layers.indexOf(bands[0].last) + 1));
}

/**
 * @param {string} step
 * @param {string} layer
 */
function pick(step, layer) {
  change({ step, layer: layer || undefined, attempt: undefined });
}

/** @param {string} measure */
function isMagnitude(measure) {
  return measure === "magnitude" || measure === "rms";
}

/**
 * Returns a logarithmic scale for magnitudes, and one about zero for what has a sign.
 * @param {LayerMap} map
 * @param {string} measure
 * @returns {{of: (value: number) => string, key: Description}} A value off the scale gets "".
 */
function coloursFor({ bands }, measure) {
  const isLogarithmic = isMagnitude(measure);
  const values = bands
    .flatMap(({ cells }) => cells.map((cell) => cell?.[2] ?? NaN))
    .filter((value) => (isLogarithmic ? value > 0 : !Number.isNaN(value)));
  const [low, high] = values.length ? extent(values) : [1, 1];
  const along = (/** @type {number} */ value) => (isLogarithmic ? Math.log10(value) : value);
  const scale = new Scale(along(low), along(high), !isLogarithmic && low < 0 && high > 0);
  const key = rampKey(scale, short(low), short(high) + (isLogarithmic ? ", logarithmic" : ""));
  return { of: (value) => (isLogarithmic && value <= 0 ? "" : scale.css(along(value))), key };
}

/**
 * @param {Band} band
 * @param {boolean} isChosen
 * @returns {import("../charts/lines.js").Line}
 */
function lineOf({ first, last, cells }, isChosen) {
  const written = cells
    .filter((cell) => cell !== null)
    .filter(([, , value, flags]) => value !== null || nonfiniteOf(flags));
  return {
    label: first && (first === last ? `layer ${first}` : `layers ${first} to ${last}`),
    colour: isChosen ? "var(--accent)" : "var(--faint)",
    look: isChosen ? "" : "faint",
    steps: written.map(([step]) => step),
    values: written.map(([, , value, flags]) => nonfiniteOf(flags) || String(value)),
    onPick: (step) => pick(step, written.find((cell) => cell[0] === step)?.[1] ?? first),
  };
}

/** @param {Summary} summary */
function describeStats({ stats }) {
  if (!stats) return "";
  const { min, max, mean, nanCount, infCount } = stats;
  const figures = Object.entries({ min, max, mean }).map(
    ([name, text]) =>
      text !== null && `${name} ${/^-?\d+$/.test(text) ? text : short(Number(text), 5)}`,
  );
  return [...figures, nanCount && `${nanCount} NaN`, infCount && `${infCount} Inf`]
    .filter(Boolean)
    .join(" · ");
}
