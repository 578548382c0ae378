// The run's warnings, each with a reply that shows it.

import { address, ask, byId, element, fill, isNew } from "./shared.js";

// Long enough to read it, although a live run has a newer one every few seconds.
const SAMPLE_MILLISECONDS = 30_000;
const shown = new Map();

async function showSample(name, warning) {
  warning.due = Date.now() + SAMPLE_MILLISECONDS;
  const sample = await ask(`sample?${new URLSearchParams({ name })}`).catch(() => void (warning.due = 0));
  if (sample === undefined) return; // the overview says what is wrong with the server
  const rows = [
    ["Prompt", sample.prompt != null && element("pre", {}, sample.prompt)],
    ["Reply", sample.reply != null && element("pre", {}, sample.reply)],
    ["Group", sample.group && address.link({ tab: "rollouts", group: sample.group }, sample.group)],
  ].filter(([, content]) => content);
  fill(warning.sample, rows.flatMap(([term, content]) => [element("dt", {}, term), element("dd", {}, content)]));
}

export function showWarnings(run, isCompared) {
  // The log is read anew after `forget`, which may have erased a sample.
  const isReadAnew = isNew("reading", run.reading);
  for (const [name, warning] of shown) {
    if (!isReadAnew && name in run.warnings) continue;
    warning.node.remove();
    shown.delete(name);
  }
  for (const [name, text] of Object.entries(run.warnings)) {
    if (!shown.has(name)) {
      const parts = { text: element("p"), sample: element("dl", { className: "sample" }) };
      const node = element("div", { className: "warning" }, parts.text, parts.sample);
      shown.set(name, { ...parts, node, due: 0 });
      byId("warnings").append(node);
    }
    const warning = shown.get(name);
    const whole = isCompared ? `${run.label}: ${text}` : text;
    if (warning.text.textContent !== whole) fill(warning.text, [whole]);
    if (Date.now() >= warning.due) showSample(name, warning);
  }
}
