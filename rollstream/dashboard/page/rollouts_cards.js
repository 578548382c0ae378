// One rollout as a card, with its tokens coloured.

import { counted, joined } from "./listing.js";
import { address, element, figure } from "./shared.js";

const TOOL_CALL = /<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>/;
const LONG_CONTEXT = 600;

function tint(segment, place) {
  const colouring = address.get("colour") || "ratio";
  if (colouring === "version") return `hsl(${(segment.version * 67 + 210) % 360} 80% 55% / 0.3)`;
  if (colouring === "mask" && segment.keep) return `hsl(${segment.keep[place] ? 140 : 0} 70% 45% / 0.3)`;
  const ratio = colouring === "ratio" ? segment.ratios?.[place] : null;
  return ratio ? `hsl(${ratio > 0 ? 215 : 0} 85% 55% / ${Math.min(Math.abs(ratio), 1) * 0.6})` : "";
}

function token(segment, piece, place) {
  const masked = segment.keep?.[place] === false;
  const ratio = segment.ratios && `log-ratio ${figure(segment.ratios[place])}`;
  const facts = [`log-prob ${figure(segment.logprobs[place])}`, ratio, masked && "masked"];
  const title = facts.filter(Boolean).join(", ");
  const span = element("span", { className: masked ? "masked" : "", title }, piece);
  span.style.background = tint(segment, place);
  return span;
}

// A grammar cuts a reply into forced and free segments, which are shown as one.
function parts(segments) {
  const runs = [];
  segments.forEach((segment, number) => {
    const pair = segment.parent >= 0 && segment.parent === number - 1 && [segments[number - 1], segment];
    const goesOn = pair && pair.some((each) => each.forced) && pair.every((each) => each.forced || each.pieces);
    if (goesOn) runs.at(-1).own.push(segment);
    else runs.push({ number, own: [segment] });
  });
  return runs.map(({ number, own }) => part(own, number));
}

function tokens(segment) {
  if (segment.pieces) return segment.pieces.map((piece, place) => token(segment, piece, place));
  return element("span", { className: "faint", title: "forced by the grammar" }, segment.text);
}

export function part(own, number) {
  const [first] = own;
  const branch = first.parent < 0 ? "a new root" : `a branch after ${first.parent + 1}`;
  const notes = [first.parent !== number - 1 && branch, first.images && `${first.images} image(s)`];
  const numbers = own.length > 1 ? `${number + 1}–${number + own.length}` : number + 1;
  const label = (...words) => `${numbers}. ${[...words, ...notes].filter(Boolean).join(" · ")}`;
  const text = own.map((each) => each.text ?? each.pieces.join("")).join("");
  const sampled = own.find((each) => each.pieces);
  if (!sampled) {
    const summary = element("summary", {}, label(number ? "context" : "prompt"));
    const open = text.length < LONG_CONTEXT;
    return element("details", { open }, summary, element("pre", { className: "faint" }, text));
  }
  const kind = TOOL_CALL.test(text) ? "tool call" : "reply";
  const summary = element("summary", {}, label(kind, sampled.role, `version ${sampled.version}`));
  return element("details", { open: true, className: "reply" }, summary, element("pre", {}, own.flatMap(tokens)));
}

const signed = (value) => `${value > 0 ? "+" : ""}${figure(value)}`;

function heading(rollout, run) {
  if (run.algorithm === "sft") return "Example";
  if (run.offline) return rollout.reward > 0 ? "Chosen" : "Rejected";
  return rollout.reward == null ? "No reward yet" : `Reward ${figure(rollout.reward)}`;
}

// `firstOwn` is 1 if the prompt is shown above the cards.
export function card(rollout, firstOwn, { group, run }) {
  const title = rollout.rollout;
  if (rollout.reason) {
    const about = rollout.reason !== group.outcome && element("p", { className: "faint" }, rollout.meaning);
    return element("article", { className: "failed" }, element("h3", { title }, `Failed: ${rollout.reason}`), about, element("pre", {}, rollout.detail));
  }
  const scores = [
    ...Object.entries(rollout.advantages).map(([role, value]) => `advantage ${role && `of ${role} `}${signed(value)}`),
    ...[rollout.reward_parts, rollout.role_rewards].flatMap(Object.entries).map(([name, value]) => `${name} ${figure(value)}`),
    rollout.unscored && "it reached a limit, and gets the group's lowest reward",
  ];
  const facts = joined(run.offline ? [] : scores, counted(rollout.tokens, "token"), rollout.finish === "length" && "cut at the length limit");
  const about = element("p", { className: "faint" }, facts);
  return element("article", {}, element("h3", { title }, heading(rollout, run)), about, parts(rollout.segments).slice(firstOwn));
}
