/** Draws precision against recall, with a point for each threshold. */

import { linearAxis } from "../charts/axes.js";
import { Chart } from "../charts/chart.js";
import { refer, urlOf } from "../lib/api.js";
import { h, make } from "../lib/dom.js";
import { fileName } from "../lib/downloads.js";
import { short } from "../lib/format.js";
import { showTooltip } from "../lib/popups.js";
import { summaryTakeaway } from "../lib/selection.js";

/** @implements {View} */
export default class PrCurveView {
  /** @param {Tools} tools */
  constructor({ read }) {
    this.read = read;
    this.chart = new Chart("Precision against recall");
    this.element = make("div", { class: "plain" }, this.chart.element);
  }

  /** @param {Scene} scene */
  async update(scene) {
    const summary = /** @type {Summary} */ (scene.summary);
    const { shape, values } = await this.read(summary);
    const count = shape[1];
    const points = Array.from({ length: count }, (_, n) => {
      const [tp, fp, tn, fn, precision, recall] = [0, 1, 2, 3, 4, 5].map(
        (row) => values[row * count + n],
      );
      return { threshold: n / Math.max(1, count - 1), tp, fp, tn, fn, precision, recall };
      // Where nothing is predicted there is no precision, though writers store 0 for it.
    }).filter(
      ({ tp, fp, precision, recall }) => tp + fp > 0 && Number.isFinite(precision + recall),
    );
    this.chart.element.onpointermove = (event) => {
      const point = this.chart.nearest(event, points, (p, { x, y }) => [
        x(p.recall),
        y(p.precision),
      ]);
      if (!point) return;
      showTooltip(
        event,
        `threshold ${short(point.threshold)}`,
        `precision ${short(point.precision, 4)}, recall ${short(point.recall, 4)}`,
        `${point.tp} true and ${point.fp} false positives`,
        `${point.tn} true and ${point.fn} false negatives`,
      );
    };
    this.chart.draw(
      linearAxis(0, 1),
      linearAxis(0, 1),
      ({ x, y }) => [
        h("polyline", {
          class: "line",
          points: points.map((p) => `${x(p.recall)},${y(p.precision)}`).join(" "),
        }),
        ...points.map((p) =>
          h("circle", { class: "dot", cx: x(p.recall), cy: y(p.precision), r: 2 }),
        ),
      ],
      ["recall", "precision"],
    );
    const url = urlOf("content", { ...refer(summary), download: fileName(summary, ".csv") });
    return { ...summaryTakeaway(scene), downloads: [{ label: "curve", url }] };
  }
}
