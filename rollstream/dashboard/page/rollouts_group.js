// The open group: what became of it, its task, and its rollouts side by side.

import { counted, joined, versions, whole } from "./listing.js";
import { card, part } from "./rollouts_cards.js";
import { address, ask, byId, element, figure, fill, html, isNew } from "./shared.js";

const LEGENDS = {
  ratio: "Blue: the masker's weights find the token likelier than the sampler did. Red: less likely. Full colour is a log-ratio of 1.",
  version: "Each version that sampled has a colour of its own.",
  mask: "Green is kept by the masker, and red is masked.",
};
const ORDERS = { reward: "worst", lowest: "worst", highest: "worst", "-reward": "best", "-lowest": "best", "-highest": "best", "-tokens": "longest" };
const PARTS = ["group-name", "group-outcome", "group-about", "group-drops", "group-task", "prompt", "rollouts"];
let shown = null;

export const node = html`
  <section id="group" class="opened" hidden>
    <h2 id="group-heading"><span id="group-name"></span> <span id="group-outcome"></span></h2>
    <p id="group-about" class="faint"></p>
    <div id="group-drops"></div>
    <div id="group-task"></div>
    <div id="group-colour">
      <label>Colour tokens by
        <select id="colour">
          <option value="ratio">log-ratio</option>
          <option value="version">version</option>
          <option value="mask">mask</option>
        </select>
      </label>
      <p id="legend" class="faint"></p>
    </div>
    <div id="prompt"></div>
    <div id="rollouts" class="cards"></div>
  </section>`;
node.getElementById("group-heading").append(address.link({ group: "" }, "Close"));
address.bind(node.getElementById("colour"), "colour", "ratio");

export function outcomeTag(group) {
  const [label, tone] = group.trained_in != null ? [`trained in ${group.trained_in}`, "good"]
    : group.stage ? [group.outcome, group.reward == null ? "bad" : "mixed"]
    : [group.is_group ? "open" : "not a group", ""];
  return element("span", { className: `tag ${tone}`, title: group.meaning ?? "" }, label);
}

function drop(what, { reason, meaning, detail }) {
  const said = element("p", {}, element("strong", {}, `${what} (${reason}).`), " ", meaning);
  return element("div", { className: "drop" }, said, detail ? element("pre", {}, detail) : null);
}

function drops(group) {
  const own = group.stage && drop(`Dropped by the ${group.stage}`, { ...group, reason: group.outcome });
  const hasCard = (each) => each.scope === "rollout" && group.cards.some((one) => one.reason === each.reason && one.detail === each.detail);
  const lesser = group.drops.filter((each) => !hasCard(each)).map((each) => {
    const what = each.scope === "rollout" ? `${counted(each.count, "rollout")} failed` : `The ${each.stage} passed over ${counted(each.count, "record")}`;
    return drop(what, each);
  });
  const more = group.left_out && `${counted(group.left_out, "more rollout")} would be too much to show: rollstream explain prints them.`;
  const notes = [more, group.missing && `Rollouts are missing: ${group.missing}.`].filter(Boolean);
  return [own, ...lesser, ...notes.map((text) => element("p", { className: "drop" }, text))];
}

function about(group, run) {
  const scored = group.scored_version != null && ` under version ${group.scored_version}`;
  const facts = joined(
    group.set_name,
    group.source,
    !run.offline && group.version != null && `version ${versions(group.version, group.last_version)}`,
    !run.offline && group.reward != null && `mean reward ${figure(group.reward)}`,
    group.mask && `${whole(group.mask.masked)} of ${counted(group.mask.tokens, "token")} masked${scored || ""}`,
  );
  const hasFigures = group.task && group.closed && !run.offline && !run.online;
  return [facts, ...(hasFigures ? [" · ", address.link({ tab: "tasks", task: group.task, task_replies_skip: "" }, "This task over time")] : [])];
}

function legend(group) {
  const colouring = address.get("colour") || "ratio";
  if (colouring !== "version" && !group.mask) return "This group has no log-ratios and no mask, since the masker has not passed it on.";
  if (colouring !== "ratio" || group.scored_version != null) return LEGENDS[colouring];
  if (group.outcome === "all_masked") return "The log keeps no log-ratios of a group that is wholly masked.";
  return "This group has no log-ratios, since the masker did not score it. See masker.score.";
}

function draw({ group, run }) {
  const [prompt, ...others] = group.cards.filter((each) => each.segments).map((each) => each.segments[0]);
  const shared = prompt && others.every((each) => each.text === prompt.text);
  const task = element("details", { open: true }, element("summary", {}, "task"), element("pre", { className: "task-text", tabIndex: 0 }, group.task_text));
  fill(byId("group-name"), [group.name]);
  fill(byId("group-outcome"), [outcomeTag(group)]);
  fill(byId("group-about"), about(group, run));
  fill(byId("group-drops"), drops(group));
  fill(byId("group-task"), group.task_text == null ? [] : [task]);
  byId("group-colour").hidden = !prompt || run.offline;
  fill(byId("legend"), [legend(group), group.mask?.masked ? " Masked tokens are struck through." : ""]);
  fill(byId("prompt"), shared ? [part([prompt], 0)] : []);
  fill(byId("rollouts"), group.cards.map((rollout) => card(rollout, shared ? 1 : 0, { group, run })));
}

export function clear() {
  shown = null;
  for (const id of PARTS) fill(byId(id), []);
  byId("group-colour").hidden = byId("group").hidden = true;
}

// Asks for the text again only when the group's row changes, as when it ends or is erased.
export async function refresh(run) {
  const name = address.get("group");
  const isOther = isNew("open group", name);
  if (isOther || !name) clear();
  if (!name) return;
  const query = new URLSearchParams({ name, order: ORDERS[address.get("sort")] ?? "log" });
  const { caught_up, ...place } = await ask(`place?${query}`);
  const key = JSON.stringify([`${query}`, place]);
  const wasEmpty = !shown;
  if (!place.group || (!caught_up && !place.group.closed)) {
    clear();
    fill(byId("group-name"), [name]);
    fill(byId("group-about"), [caught_up ? "The log has no such group." : "The log is still being read."]);
  } else if (key !== shown?.key) {
    if (place.reading !== shown?.reading) clear();
    shown = { group: await ask(`group?${query}`), run, key, reading: place.reading };
    draw(shown);
  }
  byId("group").hidden = false;
  if (isOther || (wasEmpty && shown)) byId("group").scrollIntoView();
}

isNew("colour", address.get("colour"));
addEventListener("hashchange", () => isNew("colour", address.get("colour")) && shown && draw(shown));
