// Keeps each part of the page up to date, while somebody looks at it.

import { charts } from "./charts.js";
import { listGroups, openGroup } from "./rollouts.js";
import { ask, attempt, byId, element, figure, fill, isNew } from "./shared.js";

let caughtUp = false;
let unsentRating = null;

async function showOverview() {
  const runs = await ask("overview");
  const [run] = runs;
  caughtUp = runs.every((each) => each.caught_up);
  document.title = `${run.name} · Rollstream`;
  document.body.dataset.run = run.name;
  fill(byId("name"), [run.name]);
  fill(byId("about"), [`${run.algorithm} on ${run.model}`]);
  fill(byId("count"), [`${run.rollouts.toLocaleString("en")}${caughtUp ? "" : ", still reading"}`]);
  byId("online").hidden = !run.online;
  if (isNew("warnings", run.warnings)) {
    fill(byId("warnings"), Object.values(run.warnings).map((text) => element("p", { className: "warning" }, text)));
  }
  if (isNew("curves", runs.map((each) => each.curves))) {
    const drawn = charts(runs);
    fill(byId("curves"), drawn.length ? drawn : ["Nothing has been measured yet."]);
  }
  const outcomes = byId("filter").elements.outcome;
  const listed = [...outcomes.options].map((option) => option.value);
  for (const value of run.outcomes.filter((each) => !listed.includes(each))) {
    outcomes.append(element("option", { value }, value));
  }
  await attempt("groups", listGroups);
  if (caughtUp) await attempt("group", openGroup);
  if (run.online) await showConversations();
}

async function showFlow() {
  const flow = await ask("flow");
  fill(byId("verdict"), [`Version ${flow.version} of ${flow.steps ?? "?"}: ${flow.bottleneck}`]);
  fill(byId("flow"), Object.entries(flow.roles).map(([role, stage]) =>
    element("li", { className: role === flow.slowest ? "slowest" : "" },
      element("h3", {}, role),
      element("p", { className: `state ${stage.state}` }, stage.state, role === flow.slowest && ", the bottleneck"),
      stage.rate != null && element("p", {}, `${figure(stage.rate)} ${stage.rate_unit}/min`),
      stage.lag != null && element("p", { className: "faint" }, `${figure(stage.lag)} ${stage.backlog_unit} to do`),
    )));
}

function rate(rating) {
  unsentRating = rating;
  return attempt("rating", async () => {
    await ask("rate", rating);
    unsentRating = null;
    await showConversations();
  });
}

async function showConversations() {
  const conversations = await ask("conversations");
  if (!isNew("conversations", conversations)) return;
  const cards = conversations.map((each) => {
    const button = (label, reward) =>
      element("button", { onclick: () => rate({ reward, interaction_id: each.turn }) }, label);
    const rated = each.reward != null && ` rated ${figure(each.reward)}`;
    const messages = each.messages.map((text) => element("pre", {}, text));
    return element("article", {}, element("h3", {}, each.id), messages,
      element("p", {}, button("Good", 1), " ", button("Bad", -1), rated));
  });
  fill(byId("conversations"), cards.length ? cards : ["None is waiting."]);
}

async function repeat(name, work, pause) {
  for (;;) {
    if (!document.hidden) await attempt(name, work);
    await new Promise((resolve) => setTimeout(resolve, pause()));
  }
}

byId("key").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", event.target.elements.key.value.replace(/[^!-~]/g, ""));
  event.target.hidden = true;
  if (unsentRating) rate(unsentRating);
};
repeat("overview", showOverview, () => (caughtUp ? 2000 : 300));
repeat("flow", showFlow, () => 4000);
