// A table with sortable columns and pages, whose state is in the address.

import { address, ask, element, fill, isNew } from "./shared.js";

const STEADY_MS = 3000;

export const whole = (number) => number.toLocaleString("en");
export const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const joined = (...parts) => parts.flat().filter(Boolean).join(" · ");
export const versions = (first, last) => (first == null ? "–" : first === last ? `${first}` : `${first}–${last}`);

// Asks with the values that are not empty. A bad one comes back as `refused`, to be shown in place.
export async function askWith(route, values) {
  const given = Object.entries(values).filter(([, value]) => value !== "" && value != null);
  try {
    return await ask(`${route}?${new URLSearchParams(given)}`);
  } catch (error) {
    if (error.status !== 400) throw error;
    return { refused: error.message };
  }
}

// Keeps a form's fields in the address, and goes back to the first page at each change.
export function bindFilter(form, skip) {
  for (const field of form.elements) if (field.name) address.bind(field);
  form.oninput = () => address.set({ [skip]: "" }, { replace: true });
  form.onsubmit = (event) => event.preventDefault();
}

// Sets a select's options after the first, given as [value, label], and selects the address's.
export function setOptions(select, options) {
  const chosen = address.get(select.name);
  const all = !chosen || options.some(([value]) => value === chosen) ? options : [...options, [chosen, chosen]];
  // Changing the options of an open menu would close it, or move them under the pointer.
  const shape = [document.activeElement === select ? all.map(([value]) => value) : all];
  if (isNew(`options of ${select.name}`, shape)) {
    fill(select, [select.options[0], ...all.map(([value, label]) => element("option", { value }, label))]);
  }
  select.value = chosen;
}

export function pager(name, total, size, noun) {
  const skip = Number(address.get(name)) || 0;
  const button = (label, to, disabled) => {
    const onclick = () => address.set({ [name]: to > 0 ? to : "" });
    return element("button", { type: "button", disabled, onclick }, label);
  };
  if (!skip && total <= size) return [total ? counted(total, noun) : ""];
  const shown = skip < total ? `${whole(skip + 1)}–${whole(Math.min(skip + size, total))}` : "none";
  const lastPage = Math.floor((total - 1) / size) * size;
  const previous = button("Previous", Math.min(skip - size, lastPage), !skip);
  return [previous, button("Next", skip + size, skip + size >= total), `${shown} of ${counted(total, noun)}`];
}

export class Listing {
  // A column is {label, cell(row), and perhaps sort, className, title}. `sort` is the order of its
  // first click, such as "-reward". `names` are those of the order and the offset in the address.
  constructor({ id, noun, columns, usualSort, names }) {
    Object.assign(this, { id, noun, columns, usualSort, names, movedAt: -Infinity });
    this.headings = columns.map((column) => this.heading(column));
    this.body = element("tbody", { id });
    this.pager = element("p", { className: "pager faint" });
    const table = element("table", {}, element("thead", {}, element("tr", {}, this.headings)), this.body);
    this.frame = element("div", { className: "scroll" }, table);
    this.node = element("div", { className: "listing" }, this.frame, this.pager);
    this.node.onpointermove = () => (this.movedAt = performance.now());
  }

  get sort() {
    return address.get(this.names.sort) || this.usualSort;
  }

  heading({ label, sort, className = "", title = "" }) {
    const onclick = () => {
      const reversed = sort.startsWith("-") ? sort.slice(1) : `-${sort}`;
      const next = this.sort === sort ? reversed : sort;
      address.set({ [this.names.sort]: next === this.usualSort ? "" : next, [this.names.skip]: "" });
    };
    const content = sort ? element("button", { type: "button", onclick }, label) : label;
    return element("th", { className: `${className} ${sort ? "sorts" : ""}`, title, scope: "col" }, content);
  }

  // `question` is what was asked. While it stays, rows do not change under a moving pointer.
  draw({ rows, total, size = 1, question, isOpen, none }) {
    const isOther = isNew(`question of ${this.id}`, question);
    if (!isOther && performance.now() - this.movedAt < STEADY_MS) return this.mark(isOpen);
    this.columns.forEach(({ sort }, place) => {
      const isSorted = sort?.replace("-", "") === this.sort.replace("-", "");
      this.headings[place].ariaSort = !isSorted ? null : this.sort.startsWith("-") ? "descending" : "ascending";
    });
    if (isNew(`pages of ${this.id}`, [total, question])) this.keepingFocus(this.pager, pager(this.names.skip, total, size, this.noun));
    if (isNew(`rows of ${this.id}`, [rows, none])) {
      const empty = element("tr", {}, element("td", { colSpan: this.columns.length, className: "faint none" }, none));
      this.rows = rows;
      this.keepingFocus(this.body, rows.length ? rows.map((row) => this.row(row)) : [empty]);
    }
    if (isOther) this.frame.scrollTop = 0;
    this.mark(isOpen);
  }

  clear() {
    this.draw({ rows: [], total: 0, question: null, none: "Reading…" });
  }

  row(row) {
    const cells = this.columns.map(({ label, cell, className = "" }) => {
      const node = element("td", { className }, cell(row));
      node.dataset.label = label;
      return node;
    });
    const onclick = (event) => event.target.closest("a") || `${getSelection()}` || cells[0].querySelector("a").click();
    return element("tr", { onclick }, cells);
  }

  mark(isOpen) {
    this.rows.forEach((row, place) => this.body.rows[place].classList.toggle("open", isOpen(row)));
  }

  keepingFocus(parent, children) {
    const focused = parent.contains(document.activeElement) && document.activeElement.textContent;
    fill(parent, children);
    [...parent.querySelectorAll("a, button")].find((each) => each.textContent === focused)?.focus({ preventScroll: true });
  }
}
