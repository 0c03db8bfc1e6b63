/**
 * Keeps the view's state in TensorBoard's URL, as `#summarystore&p.summarystore.KEY=VALUE`.
 *
 * Controls call `change`, `visit` or `go`, and the app then draws the new state. So every view has
 * a link, and the Back button works. Anyone can edit a URL, so the parsers here accept any text.
 */

const TAB = "summarystore";
const PREFIX = `p.${TAB}.`;
// Browsers ignore a page that rewrites its history too often.
const WRITE_DELAY_MS = 120;

/** This is TensorBoard's window, or the frame's own if that cannot be reached. */
export const host = window.frameElement ? window.parent : window;

/** @type {(() => void)[]} */
const listeners = [];
let state = read();
let pendingWrite = 0;

for (const type of ["hashchange", "popstate"]) {
  host.addEventListener(type, () => {
    if (!isShowing() || JSON.stringify(read()) === JSON.stringify(state)) return;
    clearTimeout(pendingWrite);
    state = read();
    notify();
  });
}

/** @returns {Readonly<State>} */
export function current() {
  return state;
}

/** @param {() => void} listener */
export function onChange(listener) {
  listeners.push(listener);
}

/** Says whether TensorBoard has this tab in front. */
export function isShowing() {
  return host === window || hashParts()[0] === TAB;
}

/**
 * Changes some keys; `undefined` removes one.
 * @param {State} changes
 */
export function change(changes) {
  remember(changes);
  notify();
}

/**
 * Records in the URL something that is already on screen.
 * @param {State} changes
 */
export function remember(changes) {
  state = Object.fromEntries(
    Object.entries({ ...state, ...changes }).filter(([, v]) => v !== undefined),
  );
  clearTimeout(pendingWrite);
  pendingWrite = setTimeout(write, WRITE_DELAY_MS);
}

/**
 * Changes some keys as a new entry in the browser's history, so that Back undoes it.
 * @param {State} changes
 */
export function visit(changes) {
  write();
  remember(changes);
  host.history.pushState(host.history.state, "", linkTo(state));
  notify();
}

/**
 * Visits another place, keeping only what applies everywhere.
 * @param {State} place
 */
export function go(place) {
  const { run, runs, step, filter, range, size, abandoned } = state;
  const cleared = Object.fromEntries(Object.keys(state).map((key) => [key, undefined]));
  visit({ ...cleared, run, runs, step, filter, range, size, abandoned, ...place });
}

/** @param {string | undefined} step `undefined` follows the latest. */
export function setStep(step) {
  change({ step, attempt: undefined });
}

/**
 * Stops following a live run, so that new data does not replace a summary that is playing.
 * @param {Write} summary
 */
export function stayOn({ step, attempt, attempts }) {
  if (state.step === undefined)
    change({ step, attempt: attempts > 1 ? String(attempt) : undefined });
}

/**
 * Returns the address of a state.
 * @param {State} view
 */
export function linkTo(view) {
  const others = hashParts().filter((part) => part && !part.startsWith(PREFIX));
  const ours = Object.entries(view)
    .filter(([, value]) => value !== undefined)
    .map(([key, value]) => `${PREFIX}${key}=${encodeURIComponent(value)}`);
  const url = new URL(host.location.href);
  url.hash = [...(others.length ? others : [TAB]), ...ours].join("&");
  return url.href;
}

function write() {
  host.history.replaceState(host.history.state, "", linkTo(state));
}

/** @returns {State} */
function read() {
  const pairs = [...new URLSearchParams(host.location.hash.slice(1))];
  const ours = pairs.filter(([key]) => key.startsWith(PREFIX));
  return Object.fromEntries(ours.map(([key, value]) => [key.slice(PREFIX.length), value]));
}

function hashParts() {
  return host.location.hash.slice(1).split("&");
}

function notify() {
  for (const listener of listeners) listener();
}

/**
 * Reads a position among `count` things. What is no such position gives the nearest, or 0.
 * @param {string | undefined} text
 * @param {number} count
 */
export function parseIndex(text, count) {
  return Math.max(0, Math.min(count - 1, Math.floor(Number(text)) || 0));
}

/**
 * Reads numbers such as "3,0,12", and returns null unless there are `count` of them.
 * @param {string | undefined} text
 * @param {number} count
 */
export function parseNumbers(text, count) {
  const numbers = text ? text.split(",").map(Number) : [];
  return text !== undefined && numbers.length === count && numbers.every(Number.isFinite)
    ? numbers
    : null;
}

/**
 * Reads a JSON list of strings, and returns null if the text is none.
 * @param {string | undefined} text
 * @returns {string[] | null}
 */
export function parseStrings(text) {
  try {
    const list = JSON.parse(text ?? "");
    return list.every((/** @type {unknown} */ each) => typeof each === "string") ? list : null;
  } catch {
    return null;
  }
}
