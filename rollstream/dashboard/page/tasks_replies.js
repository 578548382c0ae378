// The open task: its text, its pass rate, and its replies by version.

import { Chart } from "./chart.js";
import { askWith, counted, joined, pager } from "./listing.js";
import { address, byId, element, figure, fill, html, isNew } from "./shared.js";
import { percent, rateLine, statusTag } from "./tasks_rates.js";

const GROUPS = 8;
const PARTS = ["task-name", "task-status", "task-about", "task-text", "task-replies", "task-pages"];
const chart = new Chart({ title: "This task's pass rate", unit: "version" });
const cards = new Map();
let shown = null;

export const node = html`
  <section id="task" class="opened" hidden>
    <h2 id="task-heading"><span id="task-name"></span> <span id="task-status"></span></h2>
    <p id="task-about" class="faint"></p>
    <div id="task-body">
      <div id="task-top"><pre id="task-text" class="task-text" tabindex="0"></pre></div>
      <form id="task-order">
        <label>Replies
          <select name="task_order">
            <option value="">from first to last, spread out</option>
            <option value="oldest">all, the oldest first</option>
            <option value="newest">all, the newest first</option>
          </select>
        </label>
      </form>
      <div id="task-replies" class="cards"></div>
      <p id="task-pages" class="pager faint"></p>
    </div>
  </section>`;
node.getElementById("task-heading").append(address.link({ task: "", task_replies_skip: "" }, "Close"));
node.getElementById("task-top").append(chart.node);
address.bind(node.getElementById("task-order").elements.task_order);
node.getElementById("task-order").oninput = () => address.set({ task_replies_skip: "" }, { replace: true });

function reply({ text, count, reward, passed, finish, failure, error }) {
  const facts = joined(failure ? `failed: ${failure}` : `reward ${figure(reward)}`, passed && "passed", count > 1 && `${count} times`, finish === "length" && "cut at the length limit");
  const className = `said ${failure ? "failed" : passed ? "passed" : ""}`;
  return element("div", { className }, element("small", {}, facts), element("pre", {}, failure ? error : text));
}

function card(group) {
  const link = address.link({ tab: "rollouts", group: group.group }, group.group);
  const outcome = group.trained_in == null ? group.outcome : `trained in ${group.trained_in}`;
  const passed = group.rollouts ? `${group.passed} of ${group.rollouts} passed` : "no reward";
  const notes = [group.left_out && `${counted(group.left_out, "more rollout")} would be too much to show.`, group.missing && `Replies are missing: ${group.missing}.`, !group.replies.length && group.detail];
  return element(
    "article",
    {},
    element("h3", {}, `Version ${group.version} `, element("small", {}, passed)),
    element("p", { className: "faint" }, link, ` · ${outcome}`),
    element("div", { className: "replies" }, group.replies.map(reply)),
    notes.filter(Boolean).map((text) => element("p", { className: "faint" }, text)),
  );
}

// A card that has not changed stays, with the reader's place in it.
function drawCards(groups) {
  const wanted = new Map(groups.map((group) => [JSON.stringify(group), group]));
  for (const [key, old] of cards) if (!wanted.has(key)) cards.delete(key), old.remove();
  [...wanted].forEach(([key, group], place) => {
    if (!cards.has(key)) cards.set(key, card(group));
    const here = byId("task-replies").children[place] ?? null;
    if (here !== cards.get(key)) byId("task-replies").insertBefore(cards.get(key), here);
  });
}

function drawTask({ task, total, groups }, isSpread) {
  const rate = task.rollouts > 0 && `${task.passed} of ${counted(task.rollouts, "rollout")} passed (${percent(task.pass_rate)})`;
  fill(byId("task-name"), [task.source ?? `Task ${task.id}`]);
  fill(byId("task-status"), [statusTag(task)]);
  fill(byId("task-about"), [joined(task.set, counted(task.groups, "group"), rate, task.failed > 0 && `${task.failed} failed`)]);
  if (!byId("task-text").hasChildNodes()) fill(byId("task-text"), [task.text]);
  fill(byId("task-pages"), isSpread ? [groups.length < total && `${groups.length} of ${counted(total, "group")}`] : pager("task_replies_skip", total, GROUPS, "group"));
  chart.draw(...rateLine(task.history));
}

export function clear() {
  shown = null;
  cards.clear();
  for (const id of PARTS) fill(byId(id), []);
  byId("task-body").hidden = byId("task").hidden = true;
}

// `list` is the answer for the table. The replies are fetched only when their groups change.
export async function refresh(list) {
  const [task, order] = [address.get("task"), address.get("task_order")];
  const isOther = isNew("open task", task);
  if (isOther || !task || list.reading !== shown?.reading) clear();
  if (!task) return;
  const offset = order && address.get("task_replies_skip");
  const query = { task, role: address.get("task_role"), spread: !order, newest_first: order === "newest", offset, limit: GROUPS };
  const wasEmpty = !shown;
  let found = list.caught_up === false ? { refused: "The log is still being read." } : await askWith("task", query);
  const key = JSON.stringify([query, found.groups]);
  if (!found.refused && key !== shown?.key) found = await askWith("replies", query);
  if (found.refused) {
    clear();
    fill(byId("task-about"), [found.refused]);
  } else {
    byId("task-body").hidden = byId("task").hidden = false;
    if (key !== shown?.key) drawCards(found.groups);
    if (isNew("task", [query, found.task]) || wasEmpty) drawTask(found, !order);
    shown = { key, reading: list.reading };
  }
  byId("task").hidden = false;
  if (isOther || (wasEmpty && shown)) byId("task").scrollIntoView();
}
