/** The menus and sliders above a tensor. */

import { comparisonControls } from "../lib/comparison.js";
import { select } from "../lib/controls.js";
import { h, make, render } from "../lib/dom.js";
import { change, current, parseNumbers } from "../lib/state.js";
import { PANELS_A_PAGE, axisNames } from "./arrangement.js";

/** @typedef {import("./arrangement.js").Arrangement} Arrangement */

/** @type {[string, string][]} What can be drawn of a complex number. */
export const PARTS = [
  ["abs", "magnitude"],
  ["angle", "phase"],
  ["real", "real part"],
  ["imag", "imaginary part"],
];

export class Controls {
  constructor() {
    this.menus = make("div", { class: "fields" });
    this.sliders = make("div", { class: "fields sliders" });
    this.element = make("div", { class: "toolbar" }, this.menus, this.sliders);
  }

  /**
   * @param {Scene} scene
   * @param {Summary} summary
   * @param {Arrangement} arrangement
   */
  update(scene, summary, arrangement) {
    const { shape, axes } = arrangement;
    const names = axisNames(summary).map((name, axis) => name ?? `axis ${axis}`);
    const complex = summary.dtype.includes("complex");
    const { part = "abs" } = scene.state;
    render(
      this.menus,
      shape.length >= 2 && axisMenu("Rows", 1, arrangement, names),
      shape.length >= 2 && axisMenu("Columns", 2, arrangement, names),
      shape.length >= 3 && axisMenu("Panels", 0, arrangement, names),
      complex && select("Draw", PARTS, part, (part) => change({ part })),
      ...comparisonControls(scene, summary, "Subtract"),
    );
    render(
      this.sliders,
      shape.map((size, axis) => {
        const stride = axis === axes[0] ? PANELS_A_PAGE : 1;
        return (
          !axes.slice(1).includes(axis) && size > stride && slider(names[axis], axis, shape, stride)
        );
      }),
    );
    // The state may be ahead of the scene, and a thumb must not jump back under the pointer.
    if (current().at !== scene.state.at) return;
    for (const input of this.sliders.querySelectorAll("input")) {
      const axis = Number(input.dataset.axis);
      const value = String(axis === axes[0] ? arrangement.firstPanel : arrangement.at[axis]);
      if (input.type === "range" || input !== document.activeElement) input.value = value;
    }
  }
}

/**
 * @param {string} label
 * @param {number} role
 * @param {Arrangement} arrangement
 * @param {string[]} names
 */
function axisMenu(label, role, arrangement, names) {
  /** @type {[string, string][]} */
  const options = names.map((name, axis) => [String(axis), `${name} (${arrangement.shape[axis]})`]);
  return select(label, [["-1", "none"], ...options], String(arrangement.axes[role]), (axis) =>
    change({ axes: arrangement.with(role, Number(axis)).join(), zoom: undefined }),
  );
}

/**
 * @param {string} name
 * @param {number} axis
 * @param {number[]} shape
 * @param {number} stride
 */
function slider(name, axis, shape, stride) {
  /** @param {{target: HTMLInputElement}} event */
  const oninput = ({ target }) => {
    if (!Number.isInteger(target.valueAsNumber)) return;
    const at = parseNumbers(current().at, shape.length) ?? shape.map(() => 0);
    change({ at: at.with(axis, target.valueAsNumber).join() });
  };
  const props = { min: 0, max: shape[axis] - 1, step: stride, "data-axis": axis, oninput };
  return h(
    "span",
    { class: "field" },
    h("span", {}, name),
    h("input", { ...props, type: "range", "aria-label": name }),
    h("input", { ...props, type: "number", class: "number", "aria-label": `Index on ${name}` }),
  );
}
