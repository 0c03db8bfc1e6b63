/** What the tab says before there is any data. */

import { h } from "../lib/dom.js";
import { literal } from "../lib/snippets.js";

/** @param {string[]} logdirs */
export function welcome([logdir = "logs"]) {
  const example = [
    "import numpy as np",
    "import summarystore as ss",
    "",
    `with ss.Writer(${literal(`${logdir.replace(/\/$/, "")}/first`)}) as writer:`,
    "    for step in range(10):",
    '        writer.write(step, {"weights": np.random.randn(32, 64), "loss": 0.9**step})',
  ];
  return h(
    "div",
    { class: "welcome" },
    h("h1", {}, "No summaries yet"),
    h(
      "p",
      {},
      "Nothing has been written under ",
      h("code", {}, logdir),
      ". Run this, and it will appear here:",
    ),
    h("pre", {}, example.join("\n")),
    h(
      "p",
      {},
      "The same call works inside ",
      h("code", {}, "jax.jit"),
      ". Event files from other writers show here too.",
    ),
  );
}
