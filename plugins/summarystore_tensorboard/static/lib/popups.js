/** Shows the two things that float above the page: the tooltip, and the toast with a passing message. */

import { h, make, render } from "./dom.js";

const COPIED_MS = 5000;

const tooltip = make("div", { class: "tooltip", role: "tooltip", hidden: true });
const toast = make("div", { class: "toast", role: "status", hidden: true });
let toastTimer = 0;

document.body.append(tooltip, toast);

/**
 * Shows the tooltip beside the pointer, on whichever side has room.
 * @param {{clientX: number, clientY: number}} pointer
 * @param {string} title
 * @param {(string | false | undefined)[]} lines
 */
export function showTooltip({ clientX, clientY }, title, ...lines) {
  render(
    tooltip,
    h("b", {}, title),
    lines.map((line) => line && h("div", {}, line)),
  );
  tooltip.hidden = false;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const left = clientX + 14 + width > innerWidth ? clientX - 10 - width : clientX + 14;
  const top = clientY + 14 + height > innerHeight ? clientY - 10 - height : clientY + 14;
  tooltip.style.translate = `${Math.max(0, left)}px ${Math.max(0, top)}px`;
}

export function hideTooltip() {
  tooltip.hidden = true;
}

/**
 * @param {number} milliseconds
 * @param {Child[]} children
 */
export function showToast(milliseconds, ...children) {
  render(toast, children);
  toast.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(hideToast, milliseconds);
}

export function hideToast() {
  toast.hidden = true;
}

/**
 * Copies text to the clipboard, and shows it in the toast.
 * @param {string} text
 */
export async function copy(text) {
  const code = make("code", {}, text);
  showToast(COPIED_MS, h("b", {}, "Copied"), code);
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // There is no clipboard API over plain HTTP, which is how a remote TensorBoard is served.
    getSelection()?.selectAllChildren(code);
    if (!document.execCommand("copy")) showToast(COPIED_MS, h("b", {}, "Copy this"), code);
  }
}
