// A field that searches the names of the metrics.

import { element, fill } from "./shared.js";

const MOST_OPTIONS = 100;

// `names` gives those on offer, and `onPick` gets the chosen one.
export function makePicker(field, list, names, onPick) {
  let found = [];
  let active = 0;

  function show() {
    const words = field.value.toLowerCase().split(/\s+/);
    const fitting = names().filter((name) => words.every((word) => name.toLowerCase().includes(word)));
    found = fitting.sort((a, b) => (b === field.value) - (a === field.value)).slice(0, MOST_OPTIONS);
    active = Math.max(Math.min(active, found.length - 1), 0);
    const options = found.map((name, number) =>
      element("li", { id: `${list.id}-${number}`, role: "option", ariaSelected: number === active, onclick: () => pick(name) }, name));
    const more = fitting.length - found.length;
    const note = more ? `${more} more: type to narrow them down` : !found.length && "No other metric fits.";
    fill(list, [...options, note && element("li", { className: "faint" }, note)]).hidden = false;
    field.ariaExpanded = true;
    field.setAttribute("aria-activedescendant", options[active]?.id ?? "");
    options[active]?.scrollIntoView({ block: "nearest" });
  }

  function hide() {
    list.hidden = true;
    field.ariaExpanded = false;
  }

  function pick(name) {
    field.value = "";
    hide();
    onPick(name);
  }

  field.onfocus = field.onclick = field.oninput = () => {
    active = 0;
    show();
  };
  field.onblur = hide;
  list.onmousedown = (event) => event.preventDefault(); // the field keeps the focus
  field.onkeydown = (event) => {
    if (event.key === "Escape") hide();
    else if (event.key === "Enter" && !list.hidden && found.length) pick(found[active]);
    else if (event.key === "ArrowDown" || event.key === "ArrowUp") {
      event.preventDefault();
      if (!list.hidden) active += event.key === "ArrowDown" ? 1 : -1;
      show();
    }
  };
}
