// One conversation. It changes its size only when its reader asks for more.

import { RatingRow } from "./rating.js";
import { address, ask, element, fill } from "./shared.js";
import { counted, message, tools } from "./transcript.js";

const GONE = "This conversation was erased, or deleted for its age.";

export class Card {
  #turns = [];
  #states = [];
  #whileMoving;
  #body = element("div");
  #further = element("button", { className: "further", onclick: () => this.#readOn() });
  #isReading = false;
  isGone = false;
  updates = 0;

  // `whileMoving` runs work that moves the page, and takes no rating meanwhile.
  constructor(about, whileMoving) {
    this.id = about.id;
    this.#whileMoving = whileMoving;
    const facts = [
      about.user && ["user ", address.link({ user: about.user, said: "", before: "" }, about.user)],
      about.key && `key ${about.key}`,
      about.name && about.id,
      about.continues && ["continues ", address.link({ user: "", said: about.continues, rated: "", before: "" }, about.continues)],
      new Date(about.began * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" }),
    ].filter(Boolean);
    const line = element("p", { className: "faint" }, facts.flatMap((each, number) => [number > 0 && " · ", each].flat()));
    this.node = element("article", {}, element("h3", {}, about.name ?? about.id), line, this.#body, this.#further);
    this.#add(about.turns, about.state);
  }

  // Takes the turns' states, in runs of equal ones. None at all means that it is gone.
  update(state) {
    if (this.isGone) return;
    this.updates++;
    if (!state.length) return this.#erase();
    this.#states = state.flatMap((each) => Array(each.count).fill(each));
    this.#turns.forEach(({ row }, number) => this.#states[number] && row.show(this.#states[number]));
    const left = this.#states.length - this.#turns.length;
    const label = left > 0 ? `Not shown: ${counted(left, "further turn")}. Read on` : "No further turn";
    if (this.#further.textContent !== label) fill(this.#further, [label]).ariaDisabled = left > 0 ? null : "true";
  }

  #erase() {
    this.isGone = true;
    this.#turns = [];
    this.node.style.height = `${this.node.getBoundingClientRect().height}px`;
    const hadFocus = this.node.contains(document.activeElement);
    fill(this.node, [element("p", { className: "faint erased" }, GONE)]);
    if (hadFocus) Object.assign(this.node, { tabIndex: -1 }).focus({ preventScroll: true });
    this.#body.replaceChildren();
  }

  async #readOn() {
    if (this.#isReading || this.#further.ariaDisabled) return;
    this.#isReading = true;
    await this.#whileMoving(async () => {
      const query = new URLSearchParams({ id: this.id, start: this.#turns.length });
      const { turns, state } = await ask(`conversation?${query}`);
      if (!this.isGone) this.#add(turns, state);
    });
    this.#isReading = false;
  }

  // Buttons show where a branch or a role's part ends, and where a rating is or a group ends.
  #add(turns, state) {
    const added = turns.map((turn) => ({ turn, row: new RatingRow(turn.id, (now) => this.update(now)) }));
    this.#turns.push(...added);
    this.update(state);
    if (this.isGone) return;
    const continued = new Set(turns.filter((each) => this.#turns[each.follows]?.turn.role === each.role).map((each) => each.follows));
    for (const { turn, row } of added) {
      const [own, next] = this.#states.slice(turn.number);
      const standsOut = !continued.has(turn.number) || own.reward != null || own.sent_as !== next?.sent_as || own.why_not !== next?.why_not;
      row.node.hidden = !standsOut;
      this.#body.append(this.#draw(turn, row, own.open && !standsOut));
    }
  }

  #draw(turn, row, offersRating) {
    const about = [
      turn.role,
      `turn ${turn.number + 1}`,
      turn.forwarded && "from the provider",
      turn.versions.length && `version ${turn.versions.join(", ")}`,
      turn.cut && "cut at the length limit",
    ];
    const reply = message(turn.reply, { isReply: true, about });
    reply.title = turn.id;
    const offer = offersRating && element("button", { className: "unfold" }, "Rate this reply");
    if (offer) {
      offer.onclick = () => this.#whileMoving(() => {
        Object.assign(row.node, { hidden: false, tabIndex: -1 }).focus({ preventScroll: true });
        offer.remove();
      });
    }
    return element("section", { className: "turn" },
      turn.branch && element("p", { className: "branch" }, turn.branch),
      turn.tools && tools(turn.tools),
      turn.messages.map((each) => message(each)), reply, offer, row.node);
  }
}
