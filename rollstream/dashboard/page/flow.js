// The run's state and crashes, which every tab shows, and each role's state and rate.

import { ask, byId, element, figure, fill, html, isNew, refreshAll, repeat } from "./shared.js";

byId("status").append(html`
  <p id="headline" hidden><b id="run-state" role="status"></b><span id="version"></span><progress id="progress" aria-label="Steps done"></progress><span id="eta" class="faint"></span></p>
  <p id="verdict"></p>
  <details id="crashes" hidden><summary></summary><ol></ol></details>`);
byId("flow-section").append(html`<h2>Flow</h2><ol id="flow"></ol>`);

const ENDED = ["done", "solved", "failed", "stopped"];
const capital = (text) => text[0].toUpperCase() + text.slice(1);
const withCode = (text) => text.split(/`([^`]+)`/).map((part, number) => (number % 2 ? element("code", {}, part) : part));
let flow = null;
let failure = null; // as `up` has told it, since a broker that has failed cannot

function drawState() {
  const state = failure ? "failed" : flow.state;
  const hasEnded = ENDED.includes(state);
  document.body.classList.toggle("ended", hasEnded);
  byId("status").className = state;
  byId("headline").hidden = false;
  if (isNew("state", state)) fill(byId("run-state"), [capital(state)]);
  const line = [`Version ${flow.version} of ${flow.steps ?? "?"}`, hasEnded ? null : flow.eta, flow.cause ?? failure ?? flow.bottleneck];
  if (isNew("line", line)) ["version", "eta", "verdict"].forEach((id, number) => fill(byId(id), withCode(line[number] ?? "")));
  Object.assign(byId("progress"), { hidden: !flow.steps, max: flow.steps || 1, value: flow.version });
  const what = hasEnded
    ? "This page is no longer served, and shows the run as it ended."
    : "The dashboard does not answer, and this is the last that it showed.";
  document.body.dataset.gone = `${what} To open it again: ${flow.command}`;
}

function crashItem(crash, isLast) {
  const time = new Date(crash.time * 1000);
  const cause = crash.cause.startsWith(`${crash.role}: `) ? crash.cause.slice(crash.role.length + 2) : crash.cause;
  const when = time.toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
  return element("li", {},
    element("p", {}, element("time", { dateTime: time.toISOString() }, when), element("b", {}, crash.role), withCode(cause)),
    crash.trace !== "" && element("details", { open: isLast }, element("summary", {}, "Traceback"), element("pre", {}, crash.trace)));
}

function drawCrashes() {
  const { crashes, crash_count: count } = flow;
  const box = byId("crashes");
  box.hidden = !count;
  if (isNew("failed", flow.state === "failed")) box.open = flow.state === "failed";
  if (!isNew("crashes", crashes) || !count) return;
  const leftOut = count > crashes.length ? `, of which these are the last ${crashes.length}` : "";
  fill(box.firstChild, [`${figure(count)} ${count === 1 ? "crash" : "crashes"}${leftOut}`]);
  fill(box.lastChild, crashes.toReversed().map((crash, number) => crashItem(crash, number === 0)));
}

function drawRoles() {
  const hasEnded = ENDED.includes(flow.state);
  fill(byId("flow"), Object.entries(flow.roles).map(([role, stage]) => {
    const state = failure && !flow.cause ? "stopped" : stage.state;
    const holdsUp = role === flow.slowest && !failure;
    return element("li", { className: `${holdsUp ? "slowest" : ""} ${state}` },
      element("h3", {}, role),
      element("p", { className: `state ${state}` }, state, holdsUp && state === "up" && ", the bottleneck"),
      stage.rate != null && (hasEnded || state === "up") &&
        element("p", {}, `${figure(stage.rate)} ${stage.rate_unit}/min`, hasEnded && element("small", {}, " at the end")),
      stage.lag != null && element("p", { className: "faint" }, `${figure(stage.lag)} ${stage.backlog_unit} to do`),
    );
  }));
}

function draw() {
  drawState();
  drawCrashes();
  drawRoles();
}

async function showFlow() {
  flow = await ask("flow");
  draw();
}

// `up` says when it ends, and waits until this page has drawn the end and closed the socket.
async function awaitTheEnd() {
  const url = new URL((await ask("socket")).path, location.href);
  const socket = new WebSocket(url.href.replace(/^http/, "ws"));
  socket.onopen = () => (failure = null);
  socket.onmessage = async (message) => {
    ({ failure } = JSON.parse(message.data));
    if (flow) draw();
    await refreshAll();
    socket.close();
    fill(byId("trouble"), [document.body.dataset.gone]).hidden = false;
  };
  await new Promise((resolve) => (socket.onclose = resolve));
}

async function keepAwaitingTheEnd() {
  for (;;) {
    await awaitTheEnd().catch(() => {}); // the other requests show what is wrong
    await new Promise((resolve) => setTimeout(resolve, 4000));
  }
}

// Called with each overview, whichever tab is open.
export function refresh() {}

repeat("flow", showFlow, () => 3000);
keepAwaitingTheEnd();
