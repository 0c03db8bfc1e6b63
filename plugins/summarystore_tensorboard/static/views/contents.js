/** Text, audio and files, opened in place. */

import { explain, get, getWindow, refer, urlOf } from "../lib/api.js";
import { h, replace, svg } from "../lib/dom.js";
import { bytes } from "../lib/format.js";
import { icon, iconButton } from "../lib/icons.js";
import { extractCommand, summaryLine } from "../lib/snippets.js";
import { change } from "../lib/state.js";

const ITEMS_A_PAGE = 16;
const WAVE_BARS = 512;

/** @implements {View} */
export class ContentsView {
  constructor() {
    this.shown = "";
    this.element = h("div", { class: "sheet" });
  }

  /** @param {Scene} scene */
  async update(scene) {
    const summary = /** @type {Summary} */ (scene.summary);
    const wanted = Math.min(
      Math.max(0, Number(scene.state.item) || 0),
      Math.max(0, summary.count - 1),
    );
    const start = Math.floor(wanted / ITEMS_A_PAGE) * ITEMS_A_PAGE;
    // Drawing the same again would stop what is playing.
    if (this.shown !== `${summary.id} ${start}`) {
      const items = Array.from(
        { length: Math.min(ITEMS_A_PAGE, summary.count - start) },
        (_, n) => start + n,
      );
      const cards = await Promise.all(
        items.map((item) =>
          card(summary, item).catch((error) => h("p", { class: "bad" }, explain(error))),
        ),
      );
      replace(this.element, summary.count > ITEMS_A_PAGE && pager(start, summary.count), ...cards);
      this.shown = `${summary.id} ${start}`;
    }
    return {
      python: `${summaryLine(scene.runs, summary)}.read()`,
      command: extractCommand(scene.run, [summary.tag], summary.step),
    };
  }
}

/**
 * @param {number} start
 * @param {number} count
 */
function pager(start, count) {
  return h(
    "div",
    { class: "toolbar" },
    iconButton("left", "Earlier items", () =>
      change({ item: String(Math.max(0, start - ITEMS_A_PAGE)) }),
    ),
    `${start + 1} to ${Math.min(count, start + ITEMS_A_PAGE)} of ${count}`,
    iconButton("right", "Later items", () => change({ item: String(start + ITEMS_A_PAGE) })),
  );
}

/**
 * @param {Summary} summary
 * @param {number} item
 */
async function card(summary, item) {
  const params = { ...refer(summary), item };
  /** @type {Preview} */
  const preview = await get("preview", params);
  const src = urlOf("content", params);
  const [medium] = preview.type.split("/");
  const download = {
    class: "action",
    href: urlOf("content", { ...params, download: "" }),
    download: true,
  };
  return h(
    "section",
    { class: "card" },
    h(
      "div",
      { class: "toolbar" },
      h("b", { class: "name" }, preview.name),
      h("span", { class: "quiet" }, bytes(preview.sizeBytes)),
      h("span", { class: "spacer" }),
      h(
        "a",
        { ...download, "aria-label": `Download ${preview.name}` },
        icon("download"),
        "Download",
      ),
    ),
    medium === "image" && h("img", { src, alt: preview.name }),
    medium === "video" && h("video", { src, controls: true }),
    medium === "audio" && (await player(summary, item, src)),
    preview.text !== undefined && h("pre", {}, preview.text),
    preview.hex !== undefined && h("pre", {}, hexDump(preview.hex)),
    medium === "application" &&
      preview.truncated &&
      h("p", { class: "quiet" }, "Only the start is shown. The download has all of it."),
  );
}

/**
 * @param {Summary} summary
 * @param {number} item
 * @param {string} src
 */
async function player(summary, item, src) {
  const audio = h("audio", { src, controls: true, preload: "metadata" });
  const axis = Number(summary.batch);
  const length = summary.shape[axis];
  if (summary.kind !== "audio" || !length) return audio;
  const block = 2 ** Math.max(0, Math.ceil(Math.log2(length / WAVE_BARS)));
  const index = summary.shape.map((_, n) => (n < axis ? item : n === axis ? ":" : 0)).join();
  // Sound in a format that cannot be decoded here still plays, without its waveform.
  const peaks = await getWindow(
    { ...refer(summary), index, axes: `-1,-1,${axis}` },
    [
      [0, 1],
      [0, 1],
      [0, length],
    ],
    [1, block],
  ).catch(() => null);
  if (!peaks) return audio;
  const heights = [...peaks].map(Math.abs);
  const loudest = Math.max(...heights.filter(Number.isFinite)) || 1;
  const d = heights
    .map(
      (height, n) =>
        `M${n + 0.5} ${-(Math.min(1, height / loudest) || 0) - 0.01}V${(Math.min(1, height / loudest) || 0) + 0.01}`,
    )
    .join("");
  const played = svg("rect", { y: -1.1, height: 2.2, width: 0 });
  const wave = svg(
    "svg",
    { class: "wave", viewBox: `0 -1.1 ${heights.length} 2.2`, preserveAspectRatio: "none" },
    played,
    svg("path", { d }),
  );
  audio.ontimeupdate = () =>
    played.setAttribute(
      "width",
      String((heights.length * audio.currentTime) / audio.duration || 0),
    );
  wave.onclick = (event) => {
    const { left, width } = wave.getBoundingClientRect();
    if (audio.duration) audio.currentTime = ((event.clientX - left) / width) * audio.duration;
  };
  return h("div", {}, wave, audio);
}

/** @param {string} hex */
function hexDump(hex) {
  const lines = hex.match(/.{1,32}/g) ?? [];
  return lines
    .map((line, n) => `${(16 * n).toString(16).padStart(8, "0")}  ${line.replace(/../g, "$& ")}`)
    .join("\n");
}
