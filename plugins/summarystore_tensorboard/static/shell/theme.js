/** Takes on TensorBoard's theme and typeface, neither of which reaches a frame by itself. */

import { host } from "../lib/state.js";

/** @param {() => void} onChange It is called when the theme has changed. */
export function followHostTheme(onChange) {
  const apply = () => {
    const dark = host.document.body.classList.contains("dark-mode");
    if (dark === document.documentElement.classList.contains("dark")) return;
    document.documentElement.classList.toggle("dark", dark);
    onChange();
  };
  new MutationObserver(apply).observe(host.document.body, { attributeFilter: ["class"] });
  apply();
  borrowFonts();
}

/** Copies TensorBoard's font rules, with their addresses made relative to the frame. */
function borrowFonts() {
  const rules = [...host.document.querySelectorAll("style")].flatMap((style) => [
    ...(style.sheet?.cssRules ?? []),
  ]);
  const style = document.createElement("style");
  style.textContent = rules
    .filter((rule) => rule.type === CSSRule.FONT_FACE_RULE)
    .map((rule) =>
      rule.cssText.replace(
        /url\("\/?(font-roboto[^"]*)"\)/g,
        (_, path) => `url("../../../${path}")`,
      ),
    )
    .join("\n");
  document.head.append(style);
}
