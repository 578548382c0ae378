// An online run's conversations, and rating them.

import { ask, attempt, byId, element, figure, fill, html, isNew } from "./shared.js";

let unsentRating = null;

byId("tab-conversations").append(html`
  <h2>Conversations to rate</h2>
  <div id="conversations" class="cards"></div>`);

export const applies = (run) => run.online;

function rate(rating) {
  unsentRating = rating;
  return attempt("rating", async () => {
    await ask("rate", rating);
    unsentRating = null;
    await refresh();
  });
}

export async function refresh() {
  const conversations = await ask("conversations");
  if (!isNew("conversations", conversations)) return;
  const cards = conversations.map((each) => {
    const button = (label, reward) =>
      element("button", { onclick: () => rate({ reward, interaction_id: each.turn }) }, label);
    const rated = each.reward != null && ` rated ${figure(each.reward)}`;
    const messages = each.messages.map((text) => element("pre", {}, text));
    return element("article", {}, element("h3", {}, each.id), messages,
      element("p", {}, button("Good", 1), " ", button("Bad", -1), rated));
  });
  fill(byId("conversations"), cards.length ? cards : ["None is waiting."]);
}

addEventListener("keygiven", () => unsentRating && rate(unsentRating));
