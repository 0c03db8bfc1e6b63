/**
 * Describes the small parts that all views share: icons, buttons, menus, chips and legend keys.
 *
 * Each function returns a description for `render`. A control is keyed by its label, so it stays
 * the same element while its neighbours come and go.
 */

import { h } from "./dom.js";
import { change, current } from "./state.js";

/** @type {Record<string, string>} Each icon is a path on a grid of 16 by 16. */
const ICONS = {
  overview: "M2.5 13.5v-4M6.2 13.5v-8M9.8 13.5v-6M13.5 13.5v-11",
  gallery: "M2.5 2.5h4.5v4.5h-4.5zM9 2.5h4.5v4.5h-4.5zM2.5 9h4.5v4.5h-4.5zM9 9h4.5v4.5h-4.5z",
  tensor: "M2.5 2.5h11v11h-11zM6.2 2.5v11M9.8 2.5v11M2.5 6.2h11M2.5 9.8h11",
  scalar: "M2 3l3.5 7 3-3 2 4 3.5 1.5",
  image: "M2.5 3h11v10h-11zM2.5 11.5l3.5-4 3 3 1.5-1.5 3 3M10.5 6h.1",
  video: "M2.5 3h11v10h-11zM6.8 6v4l3.2-2z",
  audio: "M2.5 7v2M5.2 4.5v7M8 2.5v11M10.8 5.5v5M13.5 7v2",
  histogram: "M2 13.5h12M3.5 13.5v-4h3M6.5 13.5v-10h3v10M9.5 7h3v6.5",
  text: "M3 4h10M3 8h10M3 12h6",
  file: "M4 2h5l3.5 3.5v8.5h-8.5zM9 2v3.5h3.5",
  hparams: "M2.5 5h11M2.5 11h11M6 3v4M10 9v4",
  runs: "M2 4l4 5 3-2 5 5M2 11l4-6 4 3 4-4",
  table: "M2.5 3h11v10h-11zM2.5 6.3h11M2.5 9.6h11M6 3v10",
  statistics: "M8 2.5l6 3-6 3-6-3zM2 8.2l6 3 6-3M2 10.8l6 3 6-3",
  pr_curve: "M2.5 2.5v11h11M2.5 4c6 0 9 2 10 7",
  right: "M6 4l4 4-4 4",
  left: "M10 4l-4 4 4 4",
  down: "M4 6l4 4 4-4",
  up: "M4 10l4-4 4 4",
  play: "M5 3v10l8-5z",
  pause: "M5.5 3.5v9M10.5 3.5v9",
  plus: "M8 3.5v9M3.5 8h9",
  minus: "M3.5 8h9",
  fit: "M2.5 6v-3.5h3.5M10 2.5h3.5v3.5M13.5 10v3.5h-3.5M6 13.5h-3.5v-3.5",
  close: "M4 4l8 8M12 4l-8 8",
  download: "M8 2.5v8M4.5 7.5l3.5 3.5 3.5-3.5M3 13.5h10",
  code: "M5.5 4.5l-3.5 3.5 3.5 3.5M10.5 4.5l3.5 3.5-3.5 3.5",
  command: "M3 4.5l3.5 3.5-3.5 3.5M8 12h5",
  link: "M6.5 5h-2a3 3 0 000 6h2M9.5 5h2a3 3 0 010 6h-2M5.5 8h5",
  difference: "M2.5 3h4.5v10h-4.5zM9 3h4.5v10h-4.5zM9 8h4.5",
  tick: "M14 8a6 6 0 11-12 0 6 6 0 0112 0M5.3 8.2l1.9 1.9 3.5-4",
  waiting: "M14 8a6 6 0 11-12 0 6 6 0 0112 0M8 4.8v3.4l2.2 1.3",
  warning: "M8 2.5l6 11h-12zM8 7v3M8 11.8v.1",
};

/** @param {string} name An icon or a kind. A kind that has no icon gets that of an array. */
export function icon(name) {
  const d = Object.hasOwn(ICONS, name) ? ICONS[name] : ICONS.tensor;
  return h("svg", { class: "icon", viewBox: "0 0 16 16", "aria-hidden": "true" }, h("path", { d }));
}

/**
 * @param {string} name
 * @param {string} label
 * @param {() => unknown} onclick
 * @param {string} [shortcut] The key that does the same.
 */
export function iconButton(name, label, onclick, shortcut) {
  const title = shortcut ? `${label} (${shortcut})` : label;
  return h("button", { class: "round", "aria-label": label, title, onclick }, icon(name));
}

/**
 * Describes a button that looks like a link.
 * @param {string} text
 * @param {() => unknown} onclick
 * @param {string} [title]
 */
export function linkButton(text, onclick, title) {
  return h("button", { class: "link", type: "button", title, onclick }, text);
}

/**
 * Describes a button that stays pressed.
 * @param {string} label
 * @param {boolean} pressed
 * @param {(pressed: boolean) => void} onChange
 * @param {Child} [sample] It is shown before the label.
 */
export function toggle(label, pressed, onChange, sample) {
  const props = { key: label, "aria-pressed": String(pressed), onclick: () => onChange(!pressed) };
  return h("button", { class: "toggle", ...props }, sample, label);
}

/**
 * Describes a drop-down menu with its label beside it.
 * @param {string} label
 * @param {Option[]} options
 * @param {string} value
 * @param {(value: string) => void} onChange
 */
export function select(label, options, value, onChange) {
  const control = menu(label, options, { value, onchange: ({ target }) => onChange(target.value) });
  return h("label", { class: "field", key: label }, h("span", {}, label), control);
}

/**
 * Describes a bare drop-down menu, whose label only a screen reader gets.
 * @param {string} label
 * @param {Option[]} options
 * @param {Props} props
 */
export function menu(label, options, props) {
  const choices = options.map((option) => {
    const [value, text] = typeof option === "string" ? [option, option] : option;
    return h("option", { key: value, value }, text);
  });
  return h("select", { "aria-label": label, ...props }, choices);
}

/**
 * Describes a search field that keeps its text in the state as it is typed.
 * @param {string} label
 * @param {keyof State} name
 * @param {string} [placeholder]
 */
export function searchField(label, name, placeholder = label) {
  return h("input", {
    type: "search",
    key: label,
    "aria-label": label,
    placeholder,
    value: current()[name] ?? "",
    oninput: ({ target }) => change({ [name]: target.value || undefined }),
  });
}

/**
 * Describes two fields for the ends of a range. They count once both are numbers, the lower first.
 * @param {string[]} labels
 * @param {number[]} ends
 * @param {(low: number, high: number) => void} onChange
 */
export function rangeFields(labels, ends, onChange) {
  /** @param {{target: HTMLInputElement, currentTarget: HTMLElement}} event */
  function onchange({ target, currentTarget }) {
    const fields = [...currentTarget.querySelectorAll("input")];
    const [low, high] = fields.map(({ value }) => (value.trim() ? Number(value) : NaN));
    const isValid = low < high && Number.isFinite(high - low);
    for (const field of fields) field.setCustomValidity("");
    if (isValid) onChange(low, high);
    else target.setCustomValidity("Type two numbers, the lower one first.");
    target.title = target.validationMessage;
  }
  const [low, high] = labels.map((label, n) =>
    h("input", { class: "number", "aria-label": label, value: ends[n] }),
  );
  const title = h("span", {}, "Range");
  return h("span", { class: "field", key: "Range", onchange }, title, low, "to", high);
}

/**
 * Describes a short fact in a rounded box.
 * @param {Child} content
 * @param {"" | "mono" | "warn"} [look]
 * @param {string} [title]
 */
export function chip(content, look = "", title) {
  return h("span", { class: `chip ${look}`, title }, content);
}

/**
 * Describes a chip for a choice that was added, with a button that takes it away again.
 * @param {string} text
 * @param {"mono" | "warn"} look
 * @param {() => void} onclick
 */
export function removableChip(text, look, onclick) {
  return chip(
    [text, h("button", { "aria-label": `Remove ${text}`, onclick }, icon("close"))],
    look,
  );
}

/** Describes the gap that pushes the rest of a toolbar to the right. */
export function spacer() {
  return h("span", { class: "spacer" });
}

/**
 * Describes one colour of a legend.
 * @param {string} classes The swatch's classes in the style sheet.
 * @param {string} text
 */
export function swatchKey(classes, text) {
  return h("span", { class: "key" }, h("i", { class: `swatch ${classes}` }), text);
}

/**
 * Describes the colour scale of a legend.
 * @param {import("./colours.js").Scale} scale
 * @param {string} low
 * @param {string} high
 * @param {string} [title]
 */
export function rampKey(scale, low, high, title) {
  const ramp = h("i", { class: "ramp", style: `background: ${scale.gradient()}` });
  const label = `Colours from ${low} to ${high}`;
  return h("span", { class: "key", role: "img", "aria-label": label, title }, low, ramp, high);
}

/**
 * Describes the title of a table's column. A click sorts by it, and a second one the other way.
 * @param {string} key What the state's `sort` becomes.
 * @param {string} text
 * @param {State} state
 * @param {Child[]} more
 */
export function sortingTitle(key, text, { sort, descending }, ...more) {
  const order = sort !== key ? undefined : descending === undefined ? "ascending" : "descending";
  const onclick = () =>
    change({ sort: key, descending: order === "ascending" ? "1" : undefined, item: undefined });
  const arrow = order && icon(order === "ascending" ? "up" : "down");
  const button = h("button", { onclick }, text, arrow);
  return h("th", { scope: "col", "aria-sort": order }, h("span", {}, button, more));
}
