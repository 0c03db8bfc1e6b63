/** Adds buttons that step one frame to the browser's player of an MP4 or WebM file. */

import { explain, sleep } from "../lib/api.js";
import { iconButton } from "../lib/controls.js";
import { h, make, render } from "../lib/dom.js";
import { clamp } from "../lib/format.js";

const PRECISION_SECS = 0.002;
// The wait for a picture ends by then, because a browser need not draw the same frame again.
const MAX_DRAW_MS = 1000;

/** @param {HTMLVideoElement} video */
export function withFrameSteps(video) {
  const position = make("output", { class: "position", "aria-label": "Time shown" });
  const showTime = () => render(position, `${video.currentTime.toFixed(3)} s`);
  video.ontimeupdate = () => video.seeking || showTime();
  video.onseeked = showTime;
  showTime();
  /** @type {Promise<Probe> | undefined} */
  let probe;
  let moving = Promise.resolve();
  /** @param {number} direction */
  const move = (direction) => {
    video.pause();
    moving = moving
      .then(async () => {
        const hidden = await (probe ??= Probe.of(video));
        const time = await hidden.nextChange(video.currentTime, direction);
        if (time !== undefined) await seek(video, time);
      })
      .catch((error) => render(position, explain(error)));
  };
  const element = make(
    "div",
    {},
    video,
    h(
      "div",
      { class: "toolbar" },
      h(
        "span",
        { class: "group" },
        iconButton("left", "Previous frame", () => move(-1), ","),
        iconButton("right", "Next frame", () => move(1), "."),
      ),
      position,
    ),
  );
  element.onkeydown = ({ key }) => void ([",", "."].includes(key) && move(key === "," ? -1 : 1));
  return element;
}

/** Finds where frames start by looking at a hidden copy of a video, as not every browser tells. */
class Probe {
  /** @param {HTMLVideoElement} shown */
  static async of({ src }) {
    const video = make("video", { src, preload: "auto" });
    await drawnAfter(video, "loadeddata");
    return new Probe(video);
  }

  /** @param {HTMLVideoElement} video */
  constructor(video) {
    this.video = video;
    const canvas = new OffscreenCanvas(video.videoWidth, video.videoHeight);
    this.context = /** @type {OffscreenCanvasRenderingContext2D} */ (
      canvas.getContext("2d", { willReadFrequently: true })
    );
  }

  /**
   * Returns the nearest time in a direction with another picture, if there is one.
   * @param {number} start
   * @param {number} direction
   */
  async nextChange(start, direction) {
    const first = await this.pixelsAt(start);
    /** @param {number} distance */
    const differs = async (distance) =>
      (await this.pixelsAt(start + direction * distance)).some((pixel, n) => pixel !== first[n]);
    let [same, other] = [0, 4 * PRECISION_SECS];
    for (; !(await differs(other)); [same, other] = [other, 2 * other]) {
      // A seek stops at the end, also where the file does not state its length.
      const time = start + direction * other;
      if (time <= 0 || this.video.currentTime < time - PRECISION_SECS) return undefined;
    }
    while (other - same > PRECISION_SECS) {
      const middle = (same + other) / 2;
      if (await differs(middle)) other = middle;
      else same = middle;
    }
    return start + direction * other;
  }

  /**
   * @private
   * @param {number} time
   */
  async pixelsAt(time) {
    const { video, context } = this;
    const { width, height } = context.canvas;
    await seek(video, time);
    context.drawImage(video, 0, 0, width, height);
    return new Uint32Array(context.getImageData(0, 0, width, height).data.buffer);
  }
}

/**
 * @param {HTMLVideoElement} video
 * @param {number} time
 */
function seek(video, time) {
  // At the very end, Firefox keeps whichever frame it had.
  video.currentTime = clamp(time, 0, video.duration - PRECISION_SECS / 2);
  return drawnAfter(video, "seeked");
}

/**
 * Waits for an event and for its picture, which may come a moment later.
 * @param {HTMLVideoElement} video
 * @param {string} type
 */
async function drawnAfter(video, type) {
  const drawn = new Promise((resolve) => video.requestVideoFrameCallback(resolve));
  await new Promise((resolve, reject) => {
    video.addEventListener(type, resolve, { once: true });
    video.onerror = () => reject(new Error("This browser cannot play the file. Download it."));
  });
  await Promise.race([drawn, sleep(MAX_DRAW_MS)]);
}
