// An online run's conversations: the search, and one page of those that fit.
// A rating is trained on, so nothing here moves unless the reader asks. New ones wait behind a button.

import { Card } from "./conversation_card.js";
import { address, ask, attempt, byId, element, fill, html, inTurn } from "./shared.js";
import { keepSteady } from "./steady.js";

const FIELDS = { user: "user", said: "text", rated: "rated", before: "before" };
// A click this soon after a move was aimed at what was there before.
const SETTLE_MS = 500;

const tab = byId("tab-conversations");
tab.append(html`
  <form id="conversation-search" class="search">
    <label class="wide">Id, user or text <input name="said" type="search" maxlength="2000"></label>
    <label>User, exactly <input name="user" type="search" maxlength="1024"></label>
    <label>Show
      <select name="rated">
        <option value="">all</option>
        <option value="waiting">waiting for a rating</option>
        <option value="yes">rated</option>
      </select>
    </label>
    <button id="new-conversations" type="button" aria-disabled="true">None is new</button>
  </form>
  <div id="conversations"></div>
  <p class="pages"><button id="newest-conversations" hidden>Newest</button> <button id="older-conversations" hidden>Older</button></p>`);

const list = byId("conversations");
let cards = [];
let shown = null;
let moves = 0;
let isSettled = false;
const steady = keepSteady(tab, () => isSettled && cards.length > 0);

export const applies = (run) => run.online;

const search = () => Object.fromEntries(Object.entries(FIELDS).map(([name, field]) => [field, address.get(name)]).filter(([, value]) => value));
const isShown = () => shown?.search === JSON.stringify(search());

function lock(change = 0) {
  moves += change;
  list.ariaDisabled = moves || !isShown() ? "true" : null;
}

async function whileMoving(work) {
  lock(1);
  try {
    await work();
  } finally {
    setTimeout(() => lock(-1), SETTLE_MS);
  }
}

const note = (text) => element("p", { className: "faint" }, text);

async function load() {
  const wanted = search();
  const found = await ask(`conversations?${new URLSearchParams(wanted)}`);
  shown = found && { search: JSON.stringify(wanted), since: found.since };
  cards = (found?.conversations ?? []).map((each) => new Card(each, (work) => attempt("tab", () => whileMoving(work))));
  const none = Object.keys(wanted).length ? "No conversation fits." : "No conversation has come yet.";
  fill(list, cards.length ? cards.map((card) => card.node) : [note(found ? none : "Reading the conversations…")]);
  byId("newest-conversations").hidden = !wanted.before;
  byId("older-conversations").hidden = found?.older == null;
  byId("older-conversations").onclick = () => address.set({ before: found.older });
  offerNew({ new: 0 });
  // New cards take no rating yet, so the page may still find its layout.
  isSettled = false;
  steady();
  if (tab.getBoundingClientRect().top < 0) scrollTo(0, 0);
  setTimeout(() => {
    isSettled = true;
    steady();
  }, SETTLE_MS / 2);
}

function offerNew(news) {
  const label = news.new ? `Show ${news.new}${news.more ? "+" : ""} new` : "None is new";
  const button = byId("new-conversations");
  if (button.textContent !== label) fill(button, [label]).ariaDisabled = news.new ? null : "true";
}

async function watch() {
  const asked = cards.map((card) => [card, card.updates]);
  const query = { ...JSON.parse(shown.search), since: shown.since, shown: JSON.stringify(cards.map((card) => card.id)) };
  const news = await ask(`conversation_news?${new URLSearchParams(query)}`);
  if (!news) return;
  // An answer that a rating has overtaken would take that rating off the card.
  for (const [card, updates] of asked) if (card.updates === updates) card.update(news.states[card.id]);
  if (news.new && !cards.length && !query.before) await whileMoving(load);
  else offerNew(news);
}

export const refresh = inTurn(async () => {
  await (isShown() ? watch() : whileMoving(load));
  return !shown;
});

function showNewest() {
  shown = null;
  lock();
  address.set({ before: "" });
  attempt("tab", refresh);
}

for (const field of byId("conversation-search").querySelectorAll("[name]")) {
  address.bind(field);
  field.addEventListener("input", () => address.set({ before: "" }, { replace: true }));
}
byId("conversation-search").onsubmit = (event) => event.preventDefault();
byId("new-conversations").onclick = (event) => event.target.ariaDisabled || showNewest();
byId("newest-conversations").onclick = showNewest;
addEventListener("hashchange", () => lock());
