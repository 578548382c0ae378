// Messages as a person reads them. Whatever is folded says how much it hides.

import { element, fill } from "./shared.js";

const FOLD_CHARS = 2000;

export const counted = (count, thing) => `${count.toLocaleString("en")} ${thing}${count === 1 ? "" : "s"}`;

// The text's beginning, and a button for the rest.
export function folded(text, limit = FOLD_CHARS) {
  if (text.length <= 1.25 * limit) return element("pre", {}, text);
  const shown = element("pre", {}, `${text.slice(0, limit).toWellFormed()}…`);
  const more = element("button", { className: "unfold" }, `Folded: show ${counted(text.length - limit, "more character")}`);
  more.onclick = () => {
    Object.assign(fill(shown, [text]), { tabIndex: -1 }).focus({ preventScroll: true });
    more.remove();
  };
  return element("div", {}, shown, more);
}

const asText = (details) => (typeof details === "string" ? details : JSON.stringify(details, null, 2));

// `about` follows the speaker's name. A reply may get rated, so it is whole unless it `folds`.
export function message({ role, name, reasoning, content, calls = [] }, { isReply = false, folds = !isReply, about = [] } = {}) {
  const limit = folds ? FOLD_CHARS : Infinity;
  const part = (className, label, text) => element("div", { className }, element("h5", {}, label), folded(text, limit));
  return element("div", { className: isReply ? "message replied" : "message" },
    element("h4", {}, role, element("small", {}, [name, ...about].filter(Boolean).map((each) => ` · ${each}`))),
    reasoning && part("reasoning", "reasoning", reasoning),
    content ? folded(content, limit) : !calls.length && element("p", { className: "faint" }, "(empty)"),
    calls.map((call) => part("call", `tool call: ${call.name}`, asText(call.details))));
}

export function tools(offered) {
  if (!offered.length) return element("p", { className: "faint" }, "No tools are offered from here on.");
  const summary = element("summary", {}, `Folded: ${counted(offered.length, "tool")} on offer`);
  return element("details", {}, summary, offered.map((tool) => folded(`${tool.name} ${asText(tool.details)}`)));
}
