/**
 * Puts the page together, and keeps it in step with the URL and with the log.
 *
 * Data flows one way. A control changes the state (lib/state.js), or a poll finds new data. `draw`
 * then loads the scene (scene.js) and hands it to the sidebar, the heading, the timeline and the
 * view. The view renders it in place (lib/dom.js), and returns what can be copied or downloaded.
 */

import { explain, get, readArray, request, serially, sleep, urlOf } from "../lib/api.js";
import { withOtherRun } from "../lib/comparison.js";
import { h, make, render } from "../lib/dom.js";
import { findingsFetcher, forgetWanted } from "../lib/findings.js";
import { hideToast, hideTooltip } from "../lib/popups.js";
import { literal, summaryTakeaway } from "../lib/selection.js";
import { change, current, isShowing, onChange, remember } from "../lib/state.js";
import { Heading } from "./heading.js";
import { Notices } from "./notices.js";
import { loadScene, loadSummary, loadView, moduleFor, placeOf, preloadViews } from "./scene.js";
import { Sidebar } from "./sidebar.js";
import { followHostTheme } from "./theme.js";
import { Timeline } from "./timeline.js";

const POLL_MS = 2000;
const PRELOAD_AFTER_MS = 200;

/**
 * Shows the tab in `root`, and looks for new data for as long as the page is open.
 * @param {HTMLElement} root
 * @param {Promise<unknown>} styled Views measure themselves, so they wait for the style sheets.
 */
export async function start(root, styled) {
  const app = new App();
  followHostTheme(() => app.hasStarted && app.refresh());
  await Promise.all([app.poll(), styled.then(() => root.prepend(app.element))]);
  app.hasStarted = true;
  onChange(() => app.refresh());
  document.addEventListener("keydown", (event) => app.onKey(event));
  // The keys then work without a click in the frame first.
  if (isShowing()) window.focus();
  app.refresh();
  app.drawing.then(() => setTimeout(preloadViews, PRELOAD_AFTER_MS));
  for (;;) {
    await sleep(POLL_MS);
    if (!isShowing() || document.hidden) continue;
    if (await app.poll()) app.refresh();
    else app.drawing.then(app.fetchFindings);
  }
}

class App {
  constructor() {
    /** @type {Log} */
    this.log = { logdirs: [], problems: [], runs: [] };
    /** @type {View | undefined} */
    this.view = undefined;
    /** A view is kept for as long as its module, run and tag stay the same. */
    this.viewKey = "";
    this.destination = "";
    this.hasStarted = false;
    this.leaving = new AbortController();
    this.sidebar = new Sidebar();
    this.notices = new Notices();
    this.heading = new Heading();
    this.timeline = new Timeline(() => this.drawing);
    this.stage = make("div", { class: "stage" });
    this.failure = make("p", { class: "failure", role: "status", hidden: true });
    this.main = make(
      "main",
      { "aria-busy": "true" },
      this.notices.element,
      this.heading.element,
      h("div", { class: "middle" }, this.stage, this.failure),
      this.timeline.element,
    );
    this.element = make(
      "div",
      { class: "app", "data-phase": "loading" },
      this.sidebar.element,
      this.main,
    );
    this.drawing = Promise.resolve();
    this.drawSerially = serially(() => this.drawOrExplain());
    this.fetchFindings = findingsFetcher(() => this.refresh());
  }

  /** Asks for the runs, and says whether anything changed. */
  async poll() {
    const before = JSON.stringify(this.log);
    try {
      this.log = await (await request(urlOf("runs"))).json();
    } catch (error) {
      this.log = { ...this.log, problems: [explain(error)] };
    }
    return JSON.stringify(this.log) !== before;
  }

  refresh() {
    const { run, tag, view } = current();
    const destination = JSON.stringify([run, tag, view]);
    // A slow tensor must not hold up someone who has moved on from it.
    if (destination !== this.destination) this.leaving.abort();
    this.destination = destination;
    this.main.ariaBusy = "true";
    this.drawing = this.drawSerially().then(() => void (this.main.ariaBusy = "false"));
    this.drawing.then(this.fetchFindings);
  }

  async drawOrExplain() {
    const { signal } = (this.leaving = new AbortController());
    const left = new Promise((_, reject) => (signal.onabort = reject));
    try {
      await Promise.race([this.draw(signal), left]);
      this.failure.hidden = true;
    } catch (error) {
      if (signal.aborted) {
        this.viewKey = "";
        return;
      }
      hideTooltip();
      this.heading.withdraw();
      render(this.failure, explain(error));
      this.failure.hidden = false;
    }
  }

  /** @param {AbortSignal} signal */
  async draw(signal) {
    const { log } = this;
    // Once a run is on screen it is named, so that no new one takes its place.
    if (current().run === undefined && log.runs.length && isShowing())
      remember({ run: log.runs[0].label });
    const state = current();
    const run = log.runs.find(({ label }) => label === (state.run ?? label));
    this.element.dataset.phase = run ? "ready" : state.run === undefined ? "empty" : "gone";
    forgetWanted();
    this.notices.update(log, run, placeOf(state));
    if (!run) {
      [this.view, this.viewKey] = [undefined, ""];
      this.sidebar.update(state, log.runs, run, []);
      render(this.stage, state.run === undefined && welcome(log.logdirs));
      if (state.run === undefined) return;
      throw new Error(`There is no run “${state.run}” in this log directory.`);
    }
    /** @type {Tag[]} */
    const tags = await get("tags", { run: run.label }, run.version);
    this.sidebar.update(state, log.runs, run, tags);
    let scene;
    try {
      scene = await loadScene(state, log.runs, run, tags);
      signal.throwIfAborted();
      // The steps come first, so that one can move away from a summary that fails to load.
      this.timeline.showSteps(scene);
      scene = await withOtherRun(await loadSummary(scene));
    } catch (error) {
      if (!signal.aborted) this.heading.show(state.open ?? state.tag ?? "");
      throw error;
    }
    signal.throwIfAborted();
    this.heading.update(scene);
    this.timeline.showLayers(scene);
    const view = await this.mount(scene, signal);
    const takeaway = (await view.update(scene)) ?? summaryTakeaway(scene);
    signal.throwIfAborted();
    this.heading.offer(scene, takeaway);
  }

  /**
   * Returns the view for a scene, and puts it on the stage if it is a new one.
   * @param {Scene} scene
   * @param {AbortSignal} signal
   */
  async mount(scene, signal) {
    const module = moduleFor(scene);
    const key = JSON.stringify([module, scene.run.label, scene.tag?.name]);
    if (!this.view || key !== this.viewKey) {
      const ViewClass = await loadView(module);
      signal.throwIfAborted();
      hideTooltip();
      hideToast();
      this.view = new ViewClass({ read: readArray, change });
      this.viewKey = key;
      render(this.stage, this.view.element);
    }
    return this.view;
  }

  /** @param {KeyboardEvent} event */
  onKey(event) {
    const isModified = event.ctrlKey || event.metaKey || event.altKey;
    if (event.defaultPrevented || isModified || isForFocusedElement(event)) return;
    if (this.view?.onKey?.(event) || this.timeline.onKey(event) || this.sidebar.onKey(event))
      event.preventDefault();
  }
}

/**
 * Says whether the focused element has its own use for a key.
 * @param {KeyboardEvent} event
 */
function isForFocusedElement({ target, key }) {
  if (!(target instanceof Element)) return false;
  if (target.matches("input[type=range], audio, video"))
    return /^(Arrow|Home|End|Page| )/.test(key);
  const sheet = target.closest(".sheet");
  if (sheet && /^Arrow(Left|Right)/.test(key) && sheet.scrollWidth > sheet.clientWidth) return true;
  if (sheet && /^Arrow(Up|Down)/.test(key) && sheet.scrollHeight > sheet.clientHeight) return true;
  if (target.matches("input[type=checkbox], button, a, summary"))
    return key === " " || key === "Enter";
  return target.matches("input, select") && key !== "Escape";
}

/**
 * Describes what the tab says before there is any data.
 * @param {string[]} logdirs
 */
function welcome([logdir = "logs"]) {
  const example = [
    "import numpy as np",
    "import summarystore as ss",
    "",
    `with ss.Writer(${literal(`${logdir.replace(/\/$/, "")}/first`)}) as writer:`,
    "    for step in range(10):",
    '        writer.write(step, {"weights": np.random.randn(32, 64), "loss": 0.9**step})',
  ];
  /** @param {string} text */
  const code = (text) => h("code", {}, text);
  return h(
    "div",
    { class: "welcome" },
    h("h1", {}, "No summaries yet"),
    h(
      "p",
      {},
      "Nothing has been written under ",
      code(logdir),
      ". Run this, and it will appear here:",
    ),
    h("pre", {}, example.join("\n")),
    h(
      "p",
      {},
      "The same call works inside ",
      code("jax.jit"),
      ". Event files from other writers show here too.",
    ),
  );
}
