/** Scrolls through any number of equally tall rows, of which only those in sight exist. */

import { make, onResize } from "./dom.js";
import { clamp } from "./format.js";

// Browsers cut off a taller element, so beyond this the scroll bar moves in larger strides.
const MAX_HEIGHT = 8e6;

export class Scroller {
  /**
   * @param {Props} props
   * @param {() => void} onMove It fills `rows` with the rows of `range()`.
   */
  constructor(props, onMove) {
    this.rows = make("div", { class: "scroller-rows" });
    this.track = make("div", { class: "scroller-track" }, this.rows);
    this.element = make("div", { ...props, onscroll: onMove }, this.track);
    this.element.classList.add("scroller");
    this.count = 0;
    this.rowHeight = 1;
    onResize(this.element, onMove);
  }

  /**
   * @param {number} count
   * @param {number} rowHeight
   */
  resize(count, rowHeight) {
    this.count = count;
    this.rowHeight = rowHeight;
    this.track.style.height = `${Math.min(count * rowHeight, MAX_HEIGHT)}px`;
  }

  /** The rows move by this many pixels for each pixel of scrolling. */
  get gearing() {
    const [total, view] = [this.count * this.rowHeight, this.element.clientHeight];
    return total > MAX_HEIGHT ? (total - view) / (MAX_HEIGHT - view) : 1;
  }

  /** This is the row at the top edge, with its fraction. */
  get top() {
    return (this.element.scrollTop * this.gearing) / this.rowHeight;
  }

  set top(row) {
    this.element.scrollTop = (row * this.rowHeight) / this.gearing;
  }

  /** Moves `rows` into place, and gives the first row that it should hold and one past the last. */
  range() {
    const first = clamp(Math.floor(this.top) - 1, 0, this.count);
    const last = Math.min(
      this.count,
      Math.ceil(this.top + this.element.clientHeight / this.rowHeight) + 1,
    );
    this.rows.style.top = `${this.element.scrollTop - (this.top - first) * this.rowHeight}px`;
    return [first, last];
  }

  /**
   * Scrolls a row into sight, by as little as it takes.
   * @param {number} row
   */
  reveal(row) {
    const lowest = row + 1 - this.element.clientHeight / this.rowHeight;
    if (this.top > row || this.top < lowest) this.top = Math.min(row, Math.max(this.top, lowest));
  }
}
