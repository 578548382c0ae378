// The buttons under one reply, what became of the reply, and why a rating of it failed.
// The row never changes its size, and a message lies over the page, so neither moves anything.

import { address, ask, element, figure, fill } from "./shared.js";

const CHOICES = [["Good", 1], ["Bad", -1]];
const NO_ANSWER = "The dashboard did not answer, so the rating is not confirmed. It will not be sent again.";

function refusal({ status, message }) {
  return status ? `${status === 504 ? "Not confirmed" : "Not rated"}: ${message}.` : NO_ANSWER;
}

function fate({ open, reward, why_not: whyNot, group }) {
  if (open && whyNot) return `Will not be trained: ${whyNot}`;
  if (open) return reward == null ? "" : "Can be changed until it goes to training";
  if (whyNot) return `Not trained: ${whyNot}`;
  if (!group) return "Closed";
  if (group.outcome === "trained") return `Trained in version ${group.trained_in}`;
  if (["unsent", "open"].includes(group.outcome)) return "Waits for a training step";
  return `Not trained: ${[group.outcome, group.detail || group.meaning].filter(Boolean).join(": ")}`;
}

export class RatingRow {
  #turn;
  #onRated;
  #state = { open: false };
  #drawn = "";
  #isSending = false;
  #status = element("p", { className: "fate", role: "status" });
  #message = element("div", { className: "notice", role: "alert", hidden: true });
  #buttons = CHOICES.map(([label, reward]) =>
    element("button", { className: label.toLowerCase(), onclick: (event) => this.#onClick(event, label, reward) }, label));
  node = element("div", { className: "rating" }, this.#buttons, this.#status, this.#message);

  // `turn` is the id of the response above the row. `onRated` gets its conversation's new state.
  constructor(turn, onRated) {
    this.#turn = turn;
    this.#onRated = onRated;
    this.node.addEventListener("keydown", (event) => event.key === "Escape" && this.#clear());
  }

  // A state that has no group yet keeps the one that is known.
  show(news = {}) {
    const state = (this.#state = { ...this.#state, ...news });
    this.#buttons.forEach((button, number) => {
      // Not `disabled`, which would take the keyboard's focus away.
      button.ariaDisabled = state.open && !this.#isSending ? null : "true";
      button.ariaPressed = String(state.reward === CHOICES[number][1]);
    });
    const rated = state.reward == null ? state.open && "Not rated" : `Rated ${figure(state.reward)}`;
    const text = this.#isSending ? "Sending…" : [rated, fate(state)].filter(Boolean).join(" · ");
    const group = !this.#isSending && state.group && state.group.outcome !== "unsent" && state.sent_as;
    if (this.#drawn === `${text} ${group}`) return;
    this.#drawn = `${text} ${group}`;
    fill(this.#status, [text, group && " · ", group && address.link({ tab: "rollouts", group }, "its group")]);
  }

  #onClick(event, label, reward) {
    // The second click of a double click may have been meant for what was here before.
    if (event.detail > 1 || event.target.closest("[aria-disabled=true]")) return;
    this.#rate(label, reward);
  }

  // Sends it once. Nothing keeps a rating for later.
  async #rate(label, reward) {
    this.#clear();
    this.#isSending = true;
    this.show();
    try {
      const answer = await ask("rate", { reward, interaction_id: this.#turn });
      for (const form of document.querySelectorAll(".rating form")) fill(form.parentNode, []).hidden = true;
      this.#onRated(answer.state);
      if (answer.notice) this.#say(`Rated, but ${answer.notice}.`);
    } catch (error) {
      if (error.status === 401) this.#askForKey(label, reward, refusal(error));
      else this.#say(refusal(error));
    }
    this.#isSending = false;
    this.show();
  }

  // The form's button names the rating that it sends, and closing the form drops that rating.
  #askForKey(label, reward, cause) {
    const field = element("input", { type: "password", autocomplete: "off", required: true, maxLength: 256, ariaLabel: "The run's admin key", placeholder: "The run's admin key" });
    const form = element("form", {}, field, element("button", {}, `Rate ${label.toLowerCase()} with this key`));
    form.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem("key", field.value.replace(/[^!-~]/g, "") || "?");
      this.#rate(label, reward);
    };
    const isAtRow = this.node.contains(document.activeElement) || document.activeElement === document.body;
    this.#say(sessionStorage.getItem("key") ? `That key is wrong. ${cause}` : cause, form);
    sessionStorage.removeItem("key");
    if (isAtRow) field.focus({ preventScroll: true });
  }

  #say(text, form) {
    const close = element("button", { className: "close", ariaLabel: "Close", onclick: () => this.#clear() }, "×");
    fill(this.#message, [element("p", {}, text), form, close]).hidden = false;
    const roomBelow = innerHeight - this.node.getBoundingClientRect().bottom;
    this.#message.classList.toggle("above", roomBelow < this.#message.offsetHeight);
  }

  #clear() {
    const hadFocus = this.#message.contains(document.activeElement);
    fill(this.#message, []).hidden = true;
    // Not on a button, where a second Enter would rate.
    if (hadFocus) Object.assign(this.node, { tabIndex: -1 }).focus({ preventScroll: true });
  }
}
