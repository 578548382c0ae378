// Finding groups: the filter and the list.

import { Listing, askWith, bindFilter, setOptions, versions, whole } from "./listing.js";
import * as group from "./rollouts_group.js";
import { address, byId, element, figure, fill, html } from "./shared.js";

const FILTERS = ["search", "outcome", "from_version", "to_version", "min_reward", "max_reward"];

function outcome(row) {
  const failed = row.failed > 0 && row.failed < row.rollouts && `${row.failed} failed`;
  const passedOver = row.drops.find((each) => each.scope === "record")?.reason;
  const tags = [failed, passedOver].filter(Boolean).map((text) => element("span", { className: "tag bad" }, text));
  return [group.outcomeTag(row), ...tags];
}

// The error that was asked for, or that left the group without any reward.
function error(row) {
  const asked = row.drops.find((each) => each.reason === address.get("outcome"));
  return asked?.detail ?? (row.reward == null ? row.detail || row.drops[0]?.detail : "");
}

function task(row) {
  const cause = row.error && element("div", { className: "error", title: row.error }, row.error);
  return [element("div", { className: "faint", title: row.title ?? "" }, row.title), cause || null];
}

// SFT and pairs have no use for what is "sampled".
const sampled = (label, sort, title, cell) => ({ label, sort, title, cell, className: "number sampled" });
const listing = new Listing({
  id: "groups",
  noun: "group",
  usualSort: "-time",
  names: { sort: "sort", skip: "skip" },
  columns: [
    { label: "Group", sort: "-time", title: "Sorts by time", cell: (row) => address.link({ group: row.name }, row.name) },
    sampled("Version", "version", "The versions that sampled it", (row) => versions(row.version, row.last_version)),
    sampled("Reward", "reward", "The mean of its rollouts' rewards", (row) => figure(row.reward)),
    sampled("Worst", "lowest", "The reward of its worst rollout", (row) => figure(row.lowest)),
    sampled("Best", "-highest", "The reward of its best rollout", (row) => figure(row.highest)),
    { label: "Tokens", sort: "-tokens", title: "The length of its longest reply", cell: (row) => figure(row.tokens), className: "number" },
    { label: "Outcome", cell: outcome },
    { label: "Task", cell: task, className: "rest" },
  ],
});

byId("tab-rollouts").append(html`
  <section id="group-list">
    <h2>Rollouts <small id="count"></small></h2>
    <form id="filter" class="filter">
      <label class="wide">Task, group or error <input name="search" type="search" maxlength="2000"></label>
      <label>Outcome <select name="outcome"><option value="">any</option></select></label>
      <div class="sampled">Version
        <span class="range">
          <input name="from_version" type="number" min="0" placeholder="from" aria-label="From version">
          <input name="to_version" type="number" min="0" placeholder="to" aria-label="To version">
        </span>
      </div>
      <div class="sampled">A rollout's reward
        <span class="range">
          <input name="min_reward" type="number" step="any" placeholder="from" aria-label="Lowest reward">
          <input name="max_reward" type="number" step="any" placeholder="to" aria-label="Highest reward">
        </span>
      </div>
    </form>
  </section>`, group.node);
byId("group-list").append(listing.node);
bindFilter(byId("filter"), "skip");

async function listGroups() {
  const wanted = Object.fromEntries([...FILTERS, "sort", "skip"].map((name) => [name, address.get(name)]));
  const found = await askWith("groups", wanted);
  const isFiltered = FILTERS.some((name) => wanted[name]) || wanted.skip;
  const none = found.refused ?? (!found.caught_up ? "Reading…" : isFiltered ? "No group fits." : "The log has no rollouts yet.");
  if (!found.refused) {
    fill(byId("count"), [`${whole(found.rollouts)}${found.caught_up ? "" : ", still reading"}`]);
    setOptions(byId("filter").elements.outcome, Object.entries(found.outcomes).map(([name, count]) => [name, `${name} (${whole(count)})`]));
  }
  const rows = (found.groups ?? []).map((row) => ({ ...row, error: error(row) }));
  const isOpen = (row) => row.name === address.get("group");
  listing.draw({ rows, total: found.total ?? 0, size: found.page, question: [wanted, found.reading, found.caught_up], isOpen, none });
  return found.caught_up === false;
}

export const applies = () => true;

export async function refresh([run]) {
  byId("tab-rollouts").classList.toggle("offline", run.offline);
  const isReading = await listGroups();
  await group.refresh(run);
  return isReading;
}

// A closed tab is not kept up to date, so it must hold nothing that `forget` may erase.
addEventListener("hashchange", () => {
  if (address.get("tab") === "rollouts") return;
  listing.clear();
  group.clear();
});
