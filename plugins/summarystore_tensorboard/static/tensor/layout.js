/** Places a slice's panels side by side, in units of cells. */

import { clamp } from "../lib/format.js";

const GAP_PIXELS = [8, 18];
const TIGHT_GAP_PIXELS = [4, 13];
const NARROWEST_PITCH_PIXELS = 26;
const LARGEST_FIT_PIXELS = 72;
const CLOSEST_PIXELS = 150;

export class Layout {
  /**
   * @param {import("./arrangement.js").Arrangement} arrangement
   * @param {number[]} room The canvas's width and height.
   */
  constructor({ size: [panels, rows, columns], axes, rowLabelLength }, room) {
    // Several panels each have a label, and a single one has rulers.
    const labelled = axes[0] >= 0;
    this.panels = panels;
    this.panel = [columns, rows];
    this.labelled = labelled;
    const origin = labelled ? [8, 2] : [20 + 7 * rowLabelLength, 26];
    const viewport = [Math.max(1, room[0] - origin[0] - 8), Math.max(1, room[1] - origin[1] - 8)];
    const gap = !labelled ? [0, 0] : [...(panels > 100 ? TIGHT_GAP_PIXELS : GAP_PIXELS)];
    /** @param {number} across */
    const roomEach = (across) =>
      [across, Math.ceil(panels / across)].map((count, n) =>
        Math.max(1, viewport[n] / count - gap[n]),
      );
    /** @param {number} across */
    const squareScale = (across) =>
      Math.min(...roomEach(across).map((pixels, n) => pixels / this.panel[n]), LARGEST_FIT_PIXELS);
    this.across = 1;
    // If the panels were any narrower, their labels would run into each other.
    for (let across = 2; across <= Math.min(panels, viewport[0] / NARROWEST_PITCH_PIXELS); across++)
      if (squareScale(across) >= squareScale(this.across)) this.across = across;

    // Cells are square, unless that would leave a long array a sliver.
    const square = squareScale(this.across);
    const fit = roomEach(this.across).map((pixels, n) => {
      const sliver =
        this.panel[1 - n] > 2.5 * this.panel[n] && this.panel[n] * square < 0.5 * pixels;
      return sliver
        ? Math.max(square, Math.min(pixels / this.panel[n], n ? 40 : LARGEST_FIT_PIXELS))
        : square;
    });
    gap[0] = labelled ? Math.max(gap[0], NARROWEST_PITCH_PIXELS - columns * fit[0]) : 0;
    this.gap = gap.map((pixels, n) => pixels / fit[n]);
    this.pitch = this.panel.map((cells, n) => cells + this.gap[n]);
    this.counts = [this.across, Math.ceil(panels / this.across)];
    const world = this.counts.map((count, n) => count * this.pitch[n]);
    /** @type {import("../lib/camera.js").Framing} */
    this.framing = {
      origin,
      viewport,
      world,
      fit,
      closest: [CLOSEST_PIXELS, fit[0] === fit[1] ? CLOSEST_PIXELS : 40],
    };
  }

  /**
   * Returns the top left corner of a cell.
   * @param {number[]} place A panel, and a row and column in it.
   */
  pointOf([panel, row, column]) {
    return [
      (panel % this.across) * this.pitch[0] + this.gap[0] / 2 + column,
      Math.floor(panel / this.across) * this.pitch[1] + this.gap[1] + row,
    ];
  }

  /**
   * Returns the panel, row and column at a point, or null between panels.
   * @param {number[]} point
   */
  placeAt(point) {
    const [across, down] = point.map((at, n) => Math.floor(at / this.pitch[n]));
    const panel = down * this.across + across;
    if (across < 0 || across >= this.across || down < 0 || panel >= this.panels) return null;
    const [column, row] = this.pointOf([panel, 0, 0]).map((start, n) =>
      Math.floor(point[n] - start),
    );
    return column >= 0 && column < this.panel[0] && row >= 0 && row < this.panel[1]
      ? [panel, row, column]
      : null;
  }

  /**
   * Returns a few regions that cover what lies between two corners, each starting on a block's edge.
   * @param {number[][]} corners
   * @param {number[]} block Rows and columns.
   * @returns {Region[]}
   */
  regionsIn(corners, block) {
    /** @type {Region[]} */
    const regions = [];
    for (let first = 0; first < this.panels; first += this.across) {
      const count = Math.min(this.across, this.panels - first);
      const row = Array.from({ length: count }, (_, n) =>
        this.regionOf(first + n, corners, block),
      ).filter((region) => region.every(([start, stop]) => start < stop));
      if (row.length <= 2) regions.push(...row);
      else regions.push([[row[0][0][0], row[0][0][0] + row.length], row[0][1], [0, this.panel[0]]]);
    }
    return regions;
  }

  /**
   * @private
   * @param {number} panel
   * @param {number[][]} corners
   * @param {number[]} block
   * @returns {Region}
   */
  regionOf(panel, [low, high], block) {
    const start = this.pointOf([panel, 0, 0]);
    /** @type {(n: number, size: number) => [number, number]} */
    const range = (n, size) => [
      Math.max(0, Math.floor((low[n] - start[n]) / size) * size),
      clamp(Math.ceil((high[n] - start[n]) / size) * size, 0, this.panel[n]),
    ];
    return [[panel, panel + 1], range(1, block[0]), range(0, block[1])];
  }
}

/**
 * Returns how many rows and columns to shrink into one, so that none falls between the screen's pixels.
 * @param {number[]} scale Pixels a cell, across and down.
 */
export function blockFor([across, down]) {
  return [down, across].map((pixels) => 2 ** Math.max(0, Math.ceil(Math.log2(1 / pixels))));
}
