/** Names the files that the tab saves, and describes the links that save them or say why they cannot. */

import { explain, request } from "./api.js";
import { icon } from "./controls.js";
import { h, make } from "./dom.js";
import { showToast } from "./popups.js";

const REFUSAL_MS = 30000;
const DAMAGED_STATUS = 422;

/**
 * Names a file by everything that sets it apart. The server turns slashes into underscores.
 * @param {Write & Partial<Summary>} summary
 * @param {string} extension
 * @param {(string | false | null | undefined)[]} details
 */
export function fileName(
  { run, tag, step, layer, attempt, attempts, repeats, abandoned },
  extension,
  ...details
) {
  const parts = [
    run !== "." && run,
    tag,
    step.padStart(8, "0") + (layer === null ? "" : `@${layer}`),
    (repeats?.length ?? attempts) > 1 && `write${attempt + 1}`,
    abandoned && "abandoned",
    ...details,
  ];
  const name = parts.filter(Boolean).join("_");
  return name.toLowerCase().endsWith(extension.toLowerCase()) ? name : name + extension;
}

/**
 * @param {Download} download
 * @param {string} [text]
 * @returns {Description}
 */
export function downloadLink({ label, url, instead = [] }, text = label) {
  /** @param {MouseEvent} event */
  async function onclick(event) {
    event.preventDefault();
    // A browser drops the server's words when a download fails, so the answer is tried first.
    const answer = await fetch(url, { method: "HEAD" }).catch(() => null);
    const reason = answer?.ok ? "" : await request(url).then(() => "", explain);
    if (!reason) return make("a", { href: url, download: true }).click();
    const offers = answer?.status === DAMAGED_STATUS && instead.map((other) => downloadLink(other));
    showToast(REFUSAL_MS, h("b", {}, "This cannot be downloaded whole"), reason, offers);
  }
  const props = { key: label, href: url, download: true, "aria-label": `Download ${label}` };
  return h("a", { class: "action", ...props, onclick }, icon("download"), text);
}
