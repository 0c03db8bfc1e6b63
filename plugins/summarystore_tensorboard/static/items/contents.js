/** Shows text, sound and files in place, as a page of cards with one item each. */

import { explain, get, refer, urlOf } from "../lib/api.js";
import { chip, spacer } from "../lib/controls.js";
import { h, make, render } from "../lib/dom.js";
import { downloadLink, fileName } from "../lib/downloads.js";
import { bytes, short } from "../lib/format.js";
import { summaryTakeaway } from "../lib/selection.js";
import { stayOn } from "../lib/state.js";
import { withFrameSteps } from "./film.js";
import { Listing, describePlace } from "./listing.js";

const CARDS_A_PAGE = 16;
const WAVE_COLUMNS = 512;
const MAX_CHANNELS = 8;
// Every bar of a waveform is at least this tall, so that silence is a line.
const HAIR = 0.01;

/** @typedef {{lows: number[], highs: number[]}} Channel */

/** @implements {View} */
export default class ContentsView {
  constructor() {
    this.element = make("div", { class: "column" });
    /** @type {Map<string, Card>} A card that stays on the page goes on playing. */
    this.cards = new Map();
  }

  /** @param {Scene} scene */
  async update(scene) {
    const listing = await Listing.load(scene, "step");
    const start =
      scene.state.item ?? (listing.selection.choosesItems ? 0 : await listing.offsetOfScene());
    const { total, items, pager } = await listing.pageWith(String(start), CARDS_A_PAGE, "item");
    this.cards = new Map(
      items.map((item) => {
        const key = `${item.id} ${item.item}`;
        return [key, this.cards.get(key) ?? new Card(item)];
      }),
    );
    const cards = [...this.cards.values()];
    await Promise.all(cards.map((card) => card.loaded));
    render(
      this.element,
      h(
        "div",
        { class: "toolbar" },
        listing.controls(true),
        spacer(),
        h("output", { "aria-label": "Items" }, pager),
      ),
      h(
        "div",
        { class: "sheet cards", tabindex: 0 },
        cards.map((card) => card.element),
      ),
    );
    const isTheSummary = total === 1 && items[0].id === scene.summary?.id && !items[0].batch;
    return isTheSummary ? summaryTakeaway(scene) : listing.takeaway();
  }
}

class Card {
  /** @param {ListedItem} item */
  constructor(item) {
    this.item = item;
    this.params = { ...refer(item), item: item.item };
    /** @type {Channel[]} */
    this.channels = [];
    /** This fraction of a sound has been played. */
    this.played = 0;
    this.isUnplayable = false;
    this.element = make("section", { class: "card" });
    this.loaded = this.load().catch((error) =>
      render(this.element, h("p", { class: "bad" }, explain(error))),
    );
  }

  /** @private */
  async load() {
    /** @type {Preview} */
    const preview = await get("preview", this.params);
    const [medium] = preview.type.split("/");
    // Sound in a format that the server cannot decode still plays, without its waveform.
    if (this.item.kind === "audio")
      this.channels = await get("waveform", { ...this.params, columns: WAVE_COLUMNS }).catch(
        () => [],
      );
    const player =
      medium === "audio" || medium === "video" ? this.makePlayer(medium, () => draw()) : undefined;
    const film = player instanceof HTMLVideoElement ? withFrameSteps(player) : undefined;
    const draw = () =>
      render(
        this.element,
        this.describeTitle(preview),
        medium === "image" &&
          h("img", { src: urlOf("content", this.params), alt: preview.path ?? preview.name }),
        player && this.channels.slice(0, MAX_CHANNELS).map((_, n) => this.describeWave(n, player)),
        this.isUnplayable
          ? h(
              "p",
              { class: "bad", role: "status" },
              `This browser cannot play the file (${preview.type}). Download it instead.`,
            )
          : (film ?? player),
        this.channels.length > 0 && h("p", { class: "quiet" }, this.describePeak()),
        preview.text !== undefined && h("pre", {}, preview.text),
        preview.hex !== undefined && h("pre", {}, hexDump(preview.hex)),
        medium === "application" &&
          preview.truncated &&
          h("p", { class: "quiet" }, "Only the start is shown. The download has all of it."),
      );
    draw();
  }

  /**
   * @private
   * @param {"audio" | "video"} medium
   * @param {() => void} draw
   */
  makePlayer(medium, draw) {
    const src = urlOf("content", this.params);
    const player = make(medium, { src, controls: true, preload: "metadata" });
    player.addEventListener("play", () => stayOn(this.item));
    player.addEventListener("timeupdate", () => {
      this.played = player.currentTime / player.duration || 0;
      draw();
    });
    player.addEventListener("error", () => {
      this.isUnplayable = true;
      draw();
    });
    return player;
  }

  /**
   * @private
   * @param {Preview} preview
   */
  describeTitle({ path, name, extension, sizeBytes, fields }) {
    const { item } = this;
    const download = fileName(item, extension, path ?? (item.batch && String(item.item)));
    const url = urlOf("content", { ...this.params, download });
    const write = item.attempts > 1 && item.layer === null ? `, write ${item.attempt + 1}` : "";
    return h(
      "div",
      { class: "toolbar" },
      h("b", { class: "name" }, path ?? name),
      h("span", { class: "quiet" }, `${describePlace(item)}${write} · ${bytes(sizeBytes)}`),
      fields.map((pair) => chip(pair.join(" "))),
      spacer(),
      downloadLink({ label: path ?? name, url }, "Download"),
    );
  }

  /** @private */
  get peak() {
    return Math.max(
      ...this.channels.flatMap(({ lows, highs }) => [-Math.min(...lows), Math.max(...highs)]),
    );
  }

  /** @private */
  describePeak() {
    const count = this.channels.length;
    const omitted =
      count > MAX_CHANNELS ? ` The first ${MAX_CHANNELS} of ${count} channels are drawn.` : "";
    return `The peak is ${short(this.peak)} of full scale.${omitted}`;
  }

  /**
   * Describes one channel's waveform. A click on it seeks.
   * @private
   * @param {number} channel
   * @param {HTMLMediaElement} player
   */
  describeWave(channel, player) {
    const { lows, highs } = this.channels[channel];
    const peak = this.peak || 1;
    const bars = lows.map(
      (low, n) => `M${n + 0.5} ${-highs[n] / peak - HAIR}V${-low / peak + HAIR}`,
    );
    /** @param {MouseEvent & {currentTarget: Element}} event */
    const onclick = ({ clientX, currentTarget }) => {
      const { left, width } = currentTarget.getBoundingClientRect();
      if (player.duration) player.currentTime = ((clientX - left) / width) * player.duration;
    };
    const frame = { viewBox: `0 -1.1 ${lows.length} 2.2`, preserveAspectRatio: "none" };
    return h(
      "svg",
      { class: "wave", role: "img", "aria-label": `Channel ${channel}`, ...frame, onclick },
      h("rect", { y: -1.1, height: 2.2, width: this.played * lows.length }),
      h("path", { d: bars.join("") }),
    );
  }
}

/** @param {string} hex */
function hexDump(hex) {
  const lines = hex.match(/.{1,32}/g) ?? [];
  return lines
    .map((line, n) => `${(16 * n).toString(16).padStart(8, "0")}  ${line.replace(/../g, "$& ")}`)
    .join("\n");
}
