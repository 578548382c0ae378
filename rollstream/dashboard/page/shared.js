// Building elements and asking the server. Text only ever becomes text nodes, never markup.

export const byId = (id) => document.getElementById(id);

// Control characters but the line break and the tab, and the marks that reorder a line.
const UNSAFE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;

function spell(character) {
  const hex = character.charCodeAt(0).toString(16);
  return hex.length > 2 ? `\\u${hex}` : `\\x${hex.padStart(2, "0")}`;
}

export function fill(parent, children) {
  parent.replaceChildren();
  for (const child of children) {
    if (child instanceof Node) parent.append(child);
    else if (child != null && child !== false) parent.append(String(child).replace(UNSAFE, spell));
  }
  return parent;
}

export function element(tag, properties = {}, ...children) {
  return fill(Object.assign(document.createElement(tag), properties), children.flat());
}

export function figure(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size && size < 0.001) return value.toExponential(1);
  const digits = size < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 };
  return value.toLocaleString("en", { ...digits, notation: size < 1e5 ? "standard" : "compact" });
}

// Out of the address bar and the history. Not a cookie, which every port of this host would get.
const given = new URLSearchParams(location.search).get("token");
if (given) {
  localStorage.setItem("token", given);
  history.replaceState(null, "", location.pathname + location.hash);
}

export async function ask(route, body) {
  const address = new URL(`api/${route}`, location.href);
  address.searchParams.set("token", localStorage.getItem("token") ?? "");
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("key") ?? ""}` };
  const post = body && { method: "POST", body: JSON.stringify(body) };
  const answer = await fetch(address, { headers, ...post }).catch(() => {
    document.body.classList.add("gone");
    const run = document.body.dataset.run ?? "RUN";
    throw new Error(`The run has ended, or its dashboard was stopped, and this is the last that it showed. For the whole run: rollstream dashboard ${run}`);
  });
  document.body.classList.remove("gone");
  if (answer.status === 401) {
    byId("key").hidden = false;
    if (post) byId("key").elements.key.focus(); // the button may be a screen below it
  }
  const found = await answer.json().catch(() => ({ error: answer.statusText }));
  if (!answer.ok) throw new Error(found.error);
  return found;
}

const troubles = new Map();

// Shows what went wrong until the same work goes right.
export async function attempt(name, work) {
  try {
    await work();
    troubles.delete(name);
  } catch (error) {
    troubles.set(name, error.message);
  }
  fill(byId("trouble"), [[...new Set(troubles.values())].join(" ")]).hidden = !troubles.size;
}

const drawn = new Map();

// Drawing the same again would lose the reader's selection.
export function isNew(name, data) {
  const before = drawn.get(name);
  drawn.set(name, JSON.stringify(data));
  return before !== drawn.get(name);
}
