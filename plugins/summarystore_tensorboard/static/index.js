/** This is the module that TensorBoard loads into the tab's frame. The page starts in shell/app.js. */

import { make } from "./lib/dom.js";
import { start } from "./shell/app.js";

/** TensorBoard calls this once. */
export async function render() {
  document.documentElement.lang = "en";
  // The style sheets load while the first request for data is under way.
  const href = new URL("styles.css", import.meta.url).href;
  const styled = new Promise((done) =>
    document.head.append(make("link", { rel: "stylesheet", href, onload: done, onerror: done })),
  );
  await start(document.body, styled);
}
