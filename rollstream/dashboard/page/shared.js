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

// A section's fixed markup: html`<h2>Flow</h2>`. It takes no values, so no text can become markup.
export function html([markup], ...values) {
  if (values.length) throw new Error("html takes no values: use element or fill");
  return Object.assign(document.createElement("template"), { innerHTML: markup }).content;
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

const remembered = () => new URLSearchParams(location.hash.slice(1));

// The page's state, kept after the # so that reload, Back and sharing work. An empty value is left out.
export const address = {
  get: (name) => remembered().get(name) ?? "",

  // For a link: this address with some values changed.
  with(changes) {
    const state = remembered();
    for (const [name, value] of Object.entries(changes)) {
      if (value == null || value === "") state.delete(name);
      else state.set(name, value);
    }
    return `#${state}`;
  },

  // `replace` adds no entry to the history, as suits typing and dragging.
  set(changes, { replace = false } = {}) {
    const next = address.with(changes);
    if (next === `#${remembered()}`) return;
    history[replace ? "replaceState" : "pushState"](null, "", next);
    dispatchEvent(new Event("hashchange"));
  },

  // A link that changes some values, and keeps the others as they are when it is followed.
  link(changes, ...children) {
    const link = element("a", { href: address.with(changes) }, ...children);
    link.onpointerdown = link.onfocus = link.onclick = () => void (link.href = address.with(changes));
    return link;
  },

  // Keeps a field and the address's value of that name alike. `usual` stands for no value.
  bind(field, name = field.name, usual = "") {
    const show = () => {
      const value = address.get(name) || usual;
      if (field.value !== value) field.value = value;
    };
    let isTyping = false;
    field.addEventListener("input", () => {
      address.set({ [name]: field.value === usual ? "" : field.value }, { replace: isTyping });
      isTyping = field.tagName !== "SELECT";
    });
    field.addEventListener("change", () => (isTyping = false));
    addEventListener("hashchange", show);
    show();
  },
};

// An error has the answer's `status`, or 0 if there was none. That of a POST is the caller's to show.
export async function ask(route, body) {
  const url = new URL(`api/${route}`, location.href);
  url.searchParams.set("token", localStorage.getItem("token") ?? "");
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("key") ?? ""}` };
  const post = body && { method: "POST", body: JSON.stringify(body) };
  const answer = await fetch(url, { headers, ...post }).catch(() => null);
  if (!post) {
    document.body.classList.toggle("gone", !answer);
    if (answer?.ok || answer?.status === 401) byId("key").hidden = answer.ok;
  }
  const found = await answer?.json().catch(() => undefined);
  if (answer?.ok && found !== undefined) return found;
  const silence = (!post && document.body.dataset.gone) || "The dashboard does not answer.";
  const message = answer && !answer.ok ? (found?.error ?? answer.statusText) : silence;
  throw Object.assign(new Error(message), { status: answer && !answer.ok ? answer.status : 0 });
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

// Wraps `work` so that it runs one call at a time, and a slow answer never replaces a later one.
// The calls that arrive meanwhile share the next.
export function inTurn(work) {
  let [last, waiting] = [Promise.resolve(), null];
  return () => (waiting ??= last = last.catch(() => {}).then(() => ((waiting = null), work())));
}

const repeated = new Map();

// Does the work again and again, while somebody looks at the page.
export async function repeat(name, work, pause) {
  repeated.set(name, inTurn(() => attempt(name, work)));
  for (;;) {
    if (!document.hidden) await repeated.get(name)();
    await new Promise((resolve) => setTimeout(resolve, pause()));
  }
}

// Does all repeated work now, even in a hidden tab. Such work must not wait for this.
export const refreshAll = () => Promise.all([...repeated.values()].map((work) => work()));

const drawn = new Map();

// Drawing the same again would lose the reader's selection.
export function isNew(name, data) {
  const before = drawn.get(name);
  drawn.set(name, JSON.stringify(data));
  return before !== drawn.get(name);
}

byId("key").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", event.target.elements.key.value.replace(/[^!-~]/g, ""));
  event.target.hidden = true;
  refreshAll();
};

byId("share").onclick = () => {
  const link = new URL(location.href);
  link.searchParams.set("token", localStorage.getItem("token") ?? "");
  prompt("Whoever has this link can read the run, until its dashboard stops.", link);
};
