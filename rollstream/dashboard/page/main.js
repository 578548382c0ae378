// The header and the tabs. It keeps the open tab up to date.
//
// A tab's module exports `applies(run)` and `refresh(runs)`. The latter is called after each
// overview and each change of the address, one call at a time, and returns true to be called soon.

import * as overview from "./charts.js";
import * as conversations from "./conversations.js";
import * as flow from "./flow.js";
import * as heldOut from "./held_out.js";
import * as rollouts from "./rollouts.js";
import { address, ask, attempt, byId, fill, inTurn, repeat } from "./shared.js";
import * as tasks from "./tasks.js";
import { showWarnings } from "./warnings.js";

const TABS = [
  ["overview", "Overview", overview],
  ["rollouts", "Rollouts", rollouts],
  ["tasks", "Tasks", tasks],
  ["held_out", "Held-out", heldOut],
  ["conversations", "Conversations", conversations],
].map(([name, title, module]) => {
  const link = address.link({ tab: name === "overview" ? "" : name }, title);
  link.hidden = true;
  const refresh = inTurn(() => attempt("tab", async () => (soon = (await module.refresh(runs)) === true)));
  return { name, module, link, refresh };
});
let runs = null;
let soon = false;

function showTab() {
  if (!runs) return;
  for (const tab of TABS) tab.link.hidden = !tab.module.applies(runs[0]);
  const open = TABS.find((tab) => tab.name === address.get("tab") && !tab.link.hidden) ?? TABS[0];
  for (const tab of TABS) {
    byId(`tab-${tab.name}`).hidden = tab !== open;
    tab.link.ariaCurrent = tab === open ? "page" : null;
  }
  return open.refresh();
}

async function showOverview() {
  runs = await ask("overview");
  const [run] = runs;
  document.title = `${run.label} · Rollstream`;
  document.body.dataset.run = run.name;
  fill(byId("name"), [run.label]);
  fill(byId("about"), [`${run.algorithm} on ${run.model}`]);
  showWarnings(run, runs.length > 1);
  flow.refresh(runs);
  await showTab();
}

fill(byId("tabs"), TABS.map((tab) => tab.link));
addEventListener("hashchange", showTab);
repeat("overview", showOverview, () => (runs?.every((each) => each.caught_up) && !soon ? 2000 : 300));
