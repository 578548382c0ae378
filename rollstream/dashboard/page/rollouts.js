// The list of groups, and one group's rollouts side by side.

import { address, ask, byId, element, figure, fill, html, isNew } from "./shared.js";

const LEGENDS = {
  ratio: "Blue: the masker's weights find the token likelier than the sampler did. Red: less likely. Full colour is a log-ratio of 1.",
  version: "Each version that sampled has a colour of its own.",
  mask: "Green is kept by the masker, and red is masked.",
};
const UNSCORED = "This group has no log-ratios, since the masker did not score it. See masker.score.";
const TOOL_CALL = /<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>/;
const LONG_CONTEXT = 600;
let shown = null;

byId("tab-rollouts").append(html`
  <section>
    <h2>Rollouts <small id="count"></small></h2>
    <form id="filter">
      <label>Version <input name="version" type="number" min="0"></label>
      <label>Reward from <input name="min_reward" type="number" step="any"></label>
      <label>Reward up to <input name="max_reward" type="number" step="any"></label>
      <label>Outcome <select name="outcome"><option value="">any</option></select></label>
      <label class="wide">Task or group <input name="task" type="search" maxlength="2000"></label>
    </form>
    <div class="scroll">
      <table>
        <thead><tr><th>Group<th>Version<th>Reward<th>Outcome<th>Task</thead>
        <tbody id="groups"></tbody>
      </table>
    </div>
    <p><button id="newest" hidden>Newest</button> <button id="older" hidden>Older</button></p>
  </section>
  <section id="group" hidden>
    <h2 id="group-name"></h2>
    <p id="group-about"></p>
    <label>Colour tokens by
      <select id="colour">
        <option value="ratio">log-ratio</option>
        <option value="version">version</option>
        <option value="mask">mask</option>
      </select>
    </label>
    <p id="legend" class="faint"></p>
    <div id="prompt"></div>
    <div id="rollouts" class="cards"></div>
  </section>`);

async function listGroups() {
  const names = [...[...byId("filter").elements].map((field) => field.name), "skip"];
  const wanted = names.map((name) => [name, address.get(name)]).filter(([, value]) => value);
  const { groups, next, ...read } = await ask(`groups?${new URLSearchParams(wanted)}`);
  fill(byId("count"), [`${read.rollouts.toLocaleString("en")}${read.caught_up ? "" : ", still reading"}`]);
  const outcomes = byId("filter").elements.outcome;
  const listed = [...outcomes.options].map((option) => option.value);
  for (const value of read.outcomes.filter((each) => !listed.includes(each))) {
    outcomes.append(element("option", { value }, value));
  }
  outcomes.value = address.get("outcome");
  byId("newest").hidden = !address.get("skip");
  byId("older").hidden = next == null;
  byId("older").onclick = () => address.set({ skip: next });
  const none = element("tr", {}, element("td", { colSpan: 5, className: "faint" }, "No group fits."));
  if (isNew("groups", groups)) fill(byId("groups"), groups.length ? groups.map(row) : [none]);
  return read.caught_up;
}

function outcome(group) {
  return group.outcome === "trained" ? `trained in ${group.trained_in}` : group.outcome;
}

function row(group) {
  const link = address.link({ group: group.name }, group.name);
  const cells = [link, group.version ?? "–", figure(group.reward), outcome(group), group.task];
  return element("tr", {}, cells.map((cell) => element("td", {}, cell)));
}

function tint(segment, place) {
  const colouring = byId("colour").value;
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

function part(own, number) {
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

function card(rollout, firstOwn) {
  const facts = [
    rollout.advantage != null && `advantage ${figure(rollout.advantage)}`,
    ...Object.entries(rollout.reward_parts).map(([name, value]) => `${name} ${figure(value)}`),
    rollout.finish === "length" && "cut at the length limit",
  ];
  const heading = element("h3", { title: rollout.rollout }, `Reward ${figure(rollout.reward)}`);
  const about = element("p", { className: "faint" }, facts.filter(Boolean).join(" · "));
  return element("article", {}, heading, about, parts(rollout.segments).slice(firstOwn));
}

function drawGroup() {
  const scored = shown.scored_version == null ? "not scored by the masker" : `scored under version ${shown.scored_version}`;
  const more = shown.left_out && `${shown.left_out} rollouts are too large to show: use rollstream explain`;
  fill(byId("group-name"), [shown.name]);
  fill(byId("group-about"), [[outcome(shown), shown.detail, shown.source, scored, more].filter(Boolean).join(" · ")]);
  const colouring = byId("colour").value;
  const legend = colouring === "ratio" && shown.scored_version == null ? UNSCORED : LEGENDS[colouring];
  fill(byId("legend"), [legend, " Masked tokens are struck through."]);
  const [prompt, ...others] = shown.rollouts.map((rollout) => rollout.segments[0]);
  const shared = prompt && others.every((each) => each.text === prompt.text);
  fill(byId("prompt"), shared ? [part([prompt], 0)] : []);
  fill(byId("rollouts"), shown.rollouts.map((rollout) => card(rollout, shared ? 1 : 0)));
}

// Asks again when its row changes, as it does when the group ends or is erased.
async function openGroup() {
  const name = address.get("group");
  const query = new URLSearchParams({ name });
  const place = name && (await ask(`place?${query}`));
  if (!isNew("group", [name, place]) && shown) return;
  const isOther = name !== shown?.name;
  byId("group").hidden = true;
  shown = null;
  for (const id of ["prompt", "rollouts"]) fill(byId(id), []);
  if (!name) return;
  shown = await ask(`group?${query}`);
  drawGroup();
  byId("group").hidden = false;
  if (isOther) byId("group").scrollIntoView();
}

export const applies = () => true;

export async function refresh() {
  if (!(await listGroups())) return true;
  await openGroup();
}

for (const field of byId("filter").elements) address.bind(field);
address.bind(byId("colour"), "colour", "ratio");
byId("filter").oninput = () => address.set({ skip: "" }, { replace: true });
byId("newest").onclick = () => address.set({ skip: "" });
byId("filter").onsubmit = (event) => event.preventDefault();
addEventListener("hashchange", () => isNew("colour", address.get("colour")) && shown && drawGroup());
