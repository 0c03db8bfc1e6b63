/** A tag's statistics as a map of layers and steps, over a curve for each layer. */

import { extent } from "../charts/axes.js";
import { LineChart } from "../charts/lines.js";
import { explain, get, serially } from "../lib/api.js";
import { onZoomKey, zoomButtons } from "../lib/camera.js";
import { MARKS, Scale, themed } from "../lib/colours.js";
import { rampKey, select, spacer, swatchKey } from "../lib/controls.js";
import { h, make, onResize, prepareCanvas, render } from "../lib/dom.js";
import { INF, NAN, describeFlags, roundStride, short } from "../lib/format.js";
import { hideTooltip, showTooltip } from "../lib/popups.js";
import { change } from "../lib/state.js";
import { Ruler, shownSteps, zoomSteps } from "../lib/step_range.js";
import { columnOf } from "../lib/steps.js";

const MAX_BAND_PIXELS = 28;
const MAP_SHARE = 0.42;
const LABEL_PIXELS = 14;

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
    this.menu = make("span");
    this.figures = make("output", { class: "mono", "aria-label": "Statistics" });
    this.ruler = new Ruler();
    this.labels = make("div", { class: "band-labels" });
    this.canvas = make("canvas", {
      role: "img",
      "aria-label": "Layers by step",
      onpointerleave: hideTooltip,
    });
    this.legend = make("span", { class: "fields" });
    this.curves = new LineChart();
    this.element = make(
      "div",
      { class: "layer-view" },
      h("div", { class: "toolbar" }, this.menu, spacer(), this.figures),
      h("div", { class: "layer-map" }, h("span"), this.ruler.element, this.labels, this.canvas),
      h(
        "div",
        { class: "toolbar" },
        this.legend,
        spacer(),
        zoomButtons((factor) => this.zoomBy(factor)),
      ),
      this.curves.element,
    );
    this.fill = serially(() => this.draw());
    onResize(this.element, () =>
      this.fill().catch((error) => render(this.figures, explain(error))),
    );
  }

  /** @param {Scene} scene */
  async update(scene) {
    this.scene = scene;
    await this.fill();
    const selection = scene.selection.with({ steps: shownSteps(scene) });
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
    render(
      this.menu,
      select("Measure", MEASURES, measure, (measure) => change({ measure })),
    );
    const params = {
      ...scene.selection.with({ steps: shownSteps(scene) }).params(),
      ...this.ruler.params(),
      measure,
    };
    /** @type {LayerMap} */
    const map = await get("layers", params, scene.tag?.stamp);
    const place = map.layers.indexOf(summary.layer ?? "");
    const chosen = map.bands.find((band) => map.layers.indexOf(band.last) >= place);
    const colours = coloursFor(map, measure);
    this.paint(scene, map, colours.of, chosen, name);
    const pooled = map.layers.length > map.bands.length || map.first.join() !== map.last.join();
    render(
      this.legend,
      colours.key,
      swatchKey("nan", "NaN"),
      swatchKey("positive", "Inf"),
      pooled &&
        h(
          "span",
          { class: "quiet" },
          "A cell, and a point, is the most extreme of those it covers.",
        ),
    );
    render(this.figures, describeStats(summary));
    const lines = map.bands.map((band) => lineOf(band, band === chosen));
    // The chosen layer's curve goes on top.
    lines.sort((a, b) => Number(a.look === "") - Number(b.look === ""));
    const log = state.log ?? (isMagnitude(measure) ? "1" : "0");
    this.curves.update(
      lines,
      { ...state, log },
      columnOf(map, scene.step) < 0 ? undefined : scene.step,
    );
  }

  /**
   * @private
   * @param {Scene} scene
   * @param {LayerMap} map
   * @param {(value: number) => string} colourOf
   * @param {Band | undefined} chosen
   * @param {string} name Of the measure.
   */
  paint(scene, map, colourOf, chosen, name) {
    const { canvas } = this;
    const { bands } = map;
    const width = this.ruler.columnWidth(map);
    const height = Math.min(
      MAX_BAND_PIXELS,
      (this.element.clientHeight * MAP_SHARE) / bands.length,
    );
    const size = [width * map.first.length, height * bands.length];
    canvas.style.cssText = `width: ${size[0]}px; height: ${size[1]}px`;
    const context = prepareCanvas(canvas, size[0], size[1]);
    /** @type {(row: number, column: number) => [number, number, number, number]} */
    const box = (row, column) => {
      const [left, top] = [Math.round(column * width), Math.round(row * height)];
      return [
        left,
        top,
        Math.round((column + 1) * width) - left,
        Math.round((row + 1) * height) - top,
      ];
    };
    const faint = themed("faint");
    for (const [row, band] of bands.entries())
      for (const [column, cell] of band.cells.entries()) {
        if (!cell) continue;
        const [, , value, flags] = cell;
        const mark = flags & NAN ? MARKS.nan : flags & INF ? MARKS.positive : null;
        context.fillStyle = mark ?? ((value !== null && colourOf(value)) || faint);
        context.fillRect(...box(row, column));
      }
    const here = columnOf(map, scene.step);
    Object.assign(context, { strokeStyle: themed("text"), lineWidth: 2 });
    if (chosen && here >= 0) context.strokeRect(...box(bands.indexOf(chosen), here));
    const every = roundStride(Math.max(1, LABEL_PIXELS / height));
    render(
      this.labels,
      ...bands.map(
        ({ first }, row) =>
          row % every === 0 &&
          first !== "" &&
          h("span", { style: `top: ${(row + 0.5) * height}px` }, `layer ${first}`),
      ),
    );
    this.ruler.draw(scene, map);
    /** @param {MouseEvent} event */
    const cellAt = ({ offsetX, offsetY }) =>
      bands[Math.floor(offsetY / height)]?.cells[Math.floor(offsetX / width)];
    canvas.onpointermove = (event) => {
      const cell = cellAt(event);
      if (!cell) return hideTooltip();
      const [step, layer, value, flags] = cell;
      const figure = value === null ? `no ${name}` : `${name} ${short(value, 6)}`;
      showTooltip(
        event,
        `${layer && `layer ${layer}, `}step ${step}`,
        figure,
        describeFlags(flags).join(", "),
      );
    };
    canvas.onclick = (event) => {
      const cell = cellAt(event);
      if (cell) pick(cell[0], cell[1]);
    };
  }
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
 * Logarithmic for magnitudes, and about zero for what has a sign. A colour of "" means none.
 * @param {LayerMap} map
 * @param {string} measure
 * @returns {{of: (value: number) => string, key: Description}}
 */
function coloursFor({ bands }, measure) {
  const logarithmic = isMagnitude(measure);
  const values = bands
    .flatMap(({ cells }) => cells.map((cell) => cell?.[2] ?? NaN))
    .filter((value) => (logarithmic ? value > 0 : !Number.isNaN(value)));
  const [low, high] = values.length ? extent(values) : [1, 1];
  const along = (/** @type {number} */ value) => (logarithmic ? Math.log10(value) : value);
  const scale = new Scale(along(low), along(high), !logarithmic && low < 0 && high > 0);
  const key = rampKey(scale, short(low), short(high) + (logarithmic ? ", logarithmic" : ""));
  return { of: (value) => (logarithmic && value <= 0 ? "" : scale.css(along(value))), key };
}

/**
 * @param {Band} band
 * @param {boolean} chosen
 * @returns {import("../charts/lines.js").Line}
 */
function lineOf({ first, last, cells }, chosen) {
  const written = cells
    .filter((cell) => cell !== null)
    .filter(([, , value, flags]) => value !== null || flags & (NAN | INF));
  return {
    label: first && (first === last ? `layer ${first}` : `layers ${first} to ${last}`),
    colour: chosen ? "var(--accent)" : "var(--faint)",
    look: chosen ? "" : "faint",
    steps: written.map(([step]) => step),
    values: written.map(([, , value, flags]) =>
      flags & NAN ? "NaN" : flags & INF ? "Inf" : String(value),
    ),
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
