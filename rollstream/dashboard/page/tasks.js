// Each task's pass rate over time.

import { Chart } from "./chart.js";
import { Listing, askWith, bindFilter, counted, setOptions, whole } from "./listing.js";
import { address, byId, element, figure, fill, html, isNew } from "./shared.js";
import { STATUSES, percent, rateLine, sparkline, statusTag } from "./tasks_rates.js";
import * as replies from "./tasks_replies.js";

const ASKED = { status: "task_status", search: "task_search", set_name: "task_set", role: "task_role", sort: "task_sort", offset: "task_skip" };
const PAGE = 30;

function change({ change }) {
  if (change == null) return "–";
  const points = Math.round(100 * change);
  return element("span", { className: points > 0 ? "up" : points < 0 ? "down" : "faint" }, `${points > 0 ? "+" : ""}${points}`);
}

const number = (label, sort, title, cell) => ({ label, sort, title, cell, className: "number" });
const listing = new Listing({
  id: "tasks",
  noun: "task",
  usualSort: "pass_rate",
  names: { sort: "task_sort", skip: "task_skip" },
  columns: [
    { label: "Task", cell: (task) => Object.assign(address.link({ task: task.id, task_replies_skip: "" }, task.title || task.id), { title: task.title }), className: "rest" },
    { label: "Source", sort: "source", cell: (task) => element("span", { className: "faint" }, [task.set, task.source?.split("/").at(-1)].filter(Boolean).join(" · ")), className: "source" },
    { label: "Solved", cell: statusTag },
    { label: "Over time", title: "The pass rate from version 0 to the newest", cell: (task) => sparkline(task.history, task.lastVersion) },
    number("Pass rate", "pass_rate", "Of all its rollouts that got a reward", (task) => percent(task.pass_rate)),
    number("Change", "change", "From its first version's pass rate to its last, in percentage points", change),
    number("Reward", "reward", "The mean of its rollouts' rewards", (task) => figure(task.reward)),
    number("Groups", "-groups", "How often it was drawn", (task) => whole(task.groups)),
    number("Failed", "-failed", "Rollouts that got no reward, and so do not count", (task) => task.failed > 0 && whole(task.failed)),
  ],
});
const chart = new Chart({ title: "Pass rate by version", unit: "version" });
const tiles = Object.entries(STATUSES).map(([status, { title, tone }]) => {
  const onclick = () => address.set({ task_status: address.get("task_status") === status ? "" : status, task_skip: "" });
  const [count, share] = [element("strong"), element("small")];
  const node = element("button", { type: "button", className: tone, onclick }, element("span", {}, title), count, share);
  return { status, node, count, share };
});

byId("tab-tasks").append(html`
  <section id="task-list">
    <h2>Tasks <small id="task-count"></small></h2>
    <p id="task-rule" class="faint"></p>
    <div id="task-summary"><div id="task-counts"></div></div>
    <form id="task-filter" class="filter">
      <label class="wide">Task or source <input name="task_search" type="search" maxlength="2000"></label>
      <label hidden>Set <select name="task_set"><option value="">all</option></select></label>
      <label hidden>Reward of <select name="task_role"><option value="">the whole rollout</option></select></label>
    </form>
  </section>`, replies.node);
fill(byId("task-counts"), tiles.map((tile) => tile.node));
byId("task-summary").append(chart.node);
byId("task-list").append(listing.node);
bindFilter(byId("task-filter"), "task_skip");

function drawSummary({ counts, caught_up, solved_at, trimmed, over_time, roles, role }) {
  const all = Object.values(counts).reduce((sum, each) => sum + each);
  const rule = `A rollout passes with a reward of at least ${solved_at} (reward.solved_at). Dropped groups count, and failed rollouts do not.`;
  fill(byId("task-count"), [`${whole(all)}${caught_up ? "" : ", still reading"}`]);
  const notes = [trimmed && " The oldest rollouts are deleted from the log, and are left out.", roles.length > 0 && !role && " Choose a role below for its own pass rates."];
  if (isNew("task rule", [rule, notes])) fill(byId("task-rule"), [rule, ...notes]);
  for (const { status, node, count, share } of tiles) {
    node.ariaPressed = address.get("task_status") === status;
    node.hidden = status === "unscored" && !counts[status] && node.ariaPressed !== "true";
    fill(count, [whole(counts[status])]);
    fill(share, [all ? `${percent(counts[status] / all)} of ${counted(all, "task")}` : "–"]);
  }
  if (isNew("pass rate", over_time)) chart.draw(...rateLine(over_time));
}

async function listTasks() {
  const wanted = Object.fromEntries(Object.entries(ASKED).map(([name, own]) => [name, address.get(own)]));
  const found = await askWith("tasks", { ...wanted, limit: PAGE });
  const fields = byId("task-filter").elements;
  for (const [select, names] of [[fields.task_set, found.sets], [fields.task_role, found.roles]]) {
    setOptions(select, (names ?? []).map((name) => [name, name]));
    select.parentNode.hidden = select.options.length < 2;
  }
  if (!found.refused) drawSummary(found);
  const lastVersion = found.over_time?.at(-1)?.last_version || 1;
  const isFiltered = wanted.status || wanted.search || wanted.offset;
  const none = found.refused ?? (!found.caught_up ? "Reading…" : isFiltered ? "No task fits." : "No group has finished yet.");
  const rows = (found.tasks ?? []).map((task) => ({ ...task, lastVersion }));
  const isOpen = (task) => task.id === address.get("task");
  listing.draw({ rows, total: found.total ?? 0, size: PAGE, question: [wanted, found.reading, found.caught_up], isOpen, none });
  return found;
}

export const applies = (run) => !run.offline && !run.online;

export async function refresh() {
  const found = await listTasks();
  await replies.refresh(found);
  return found.caught_up === false;
}

// A closed tab is not kept up to date, so it must hold nothing that `forget` may erase.
addEventListener("hashchange", () => {
  if (address.get("tab") === "tasks") return;
  listing.clear();
  replies.clear();
});
