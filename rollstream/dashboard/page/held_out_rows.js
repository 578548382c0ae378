// One held-out row: its prompt, and the replies of one version or of two.

import { element, figure } from "./shared.js";
import { counted, folded, message } from "./transcript.js";

const FIRST_REPLIES = 3;
const LABELS = { data: "The data's reply", chosen: "Chosen", rejected: "Rejected" };

const line = (parts) => parts.filter(Boolean).join(" · ");
const named = (figures) => Object.entries(figures ?? {}).map(([name, value]) => `${name} ${figure(value)}`);
const badge = (kind, text = kind) => element("span", { className: `badge ${kind}` }, text);

function outcome(row) {
  if (row.left_out) return badge("broken", `left out: ${row.left_out}`);
  return row.passed ? badge("fixed", "passed") : badge("unchanged", "not passed");
}

function reply(own, number, all) {
  const about = line([
    LABELS[own.label] ?? (all.length > 1 && `Reply ${number + 1}`),
    own.reward != null && all.length > 1 && `reward ${figure(own.reward)}`,
    ...named(own.reward_parts),
    own.finish === "length" && "cut at the length limit",
  ]);
  const error = [own.failure, own.error].filter(Boolean).join(": ");
  return element("div", { className: "rollout" },
    about && element("p", { className: "faint" }, about),
    own.messages.map((each) => message(each, { isReply: each.role === "assistant", folds: true })),
    error && element("div", { className: "error" }, folded(error)));
}

function replies(row) {
  const list = element("div", {}, row.replies.slice(0, FIRST_REPLIES).map((each, number) => reply(each, number, row.replies)));
  const left = row.replies.length - FIRST_REPLIES;
  if (left > 0) {
    const onclick = (event) => event.target.replaceWith(...row.replies.map(reply).slice(FIRST_REPLIES));
    list.append(element("button", { className: "unfold", onclick }, `Folded: show ${left.toLocaleString("en")} more of ${row.replies.length} replies`));
  }
  return list;
}

function card({ row: number, set }, row, mark, ...rest) {
  const heading = element("h3", {}, `Row ${number} `, mark, " ", element("small", {}, line([set, row?.source])));
  const data = row && element("details", {},
    element("summary", {}, `Folded: the data's row, with ${counted(Object.keys(row.task).length, "field")}`),
    folded(JSON.stringify(row.task, null, 2)));
  return element("article", {}, heading, data, row?.prompt.map((each) => message(each)), ...rest);
}

const figures = (row) => element("p", { className: "figures" }, line(named(row.figures)));

export const rowCard = (row) => card(row, row, outcome(row), figures(row), replies(row));

export function pairCard(pair, found) {
  const row = pair.after ?? pair.before;
  // Outside RL the replies are the data's own, and so the same under both versions.
  const areShared = row?.replies.every((each) => each.label);
  const sides = ["before", "after"].map((name) => {
    const own = pair[name];
    const heading = element("h4", {}, `Version ${found[name]} `, own && outcome(own));
    const gone = element("p", { className: "faint" }, "kafka.keep_gb has deleted its replies.");
    return element("div", { className: name }, heading, own ? [figures(own), !areShared && replies(own)] : gone);
  });
  return card(pair, row, badge(pair.change), areShared && replies(row), element("div", { className: "sides" }, sides));
}
