/** The one tooltip. */

import { h, replace } from "./dom.js";

const element = h("div", { class: "tooltip", role: "tooltip", hidden: true });

/**
 * @param {{clientX: number, clientY: number}} pointer
 * @param {string} title
 * @param {(string | false | undefined)[]} lines
 */
export function showTooltip({ clientX, clientY }, title, ...lines) {
  replace(element, h("b", {}, title), ...lines.map((line) => line && h("div", {}, line)));
  if (!element.isConnected) document.body.append(element);
  element.hidden = false;
  const { offsetWidth: width, offsetHeight: height } = element;
  const left = clientX + 14 + width > innerWidth ? clientX - 10 - width : clientX + 14;
  const top = clientY + 14 + height > innerHeight ? clientY - 10 - height : clientY + 14;
  element.style.translate = `${Math.max(0, left)}px ${Math.max(0, top)}px`;
}

export function hideTooltip() {
  element.hidden = true;
}
