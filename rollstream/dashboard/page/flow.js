// The run's state, which every tab shows, and each role's state and rate.

import { ask, byId, element, figure, fill, html, repeat } from "./shared.js";

byId("status").append(html`<p id="verdict"></p>`);
byId("flow-section").append(html`<h2>Flow</h2><ol id="flow"></ol>`);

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

// Called with each overview, whichever tab is open.
export function refresh() {}

repeat("flow", showFlow, () => 4000);
