// What Fleet's sections are made of.
import { h } from "../core/dom.js";

/** @template T @param {T[]} items @param {(item: T) => number} of */
export const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);

/** @type {(id: string, title: string, ...content: View[]) => ViewElement} */
export const card = (id, title, ...content) =>
  h("section", { key: id, id, class: "card" }, h("h2", {}, title), ...content);

/** @param {string} text */
export const quiet = (text) => h("p", { class: "quiet" }, text);

/** @param {string} state */
export const badge = (state) => h("span", { class: `badge ${state}` }, state);

/** @type {(label: string, value: number, max: number, text: string) => View} */
export const gauge = (label, value, max, text) =>
  h("span", { class: "gauge" }, h("progress", { "aria-label": label, value, max: max || 1 }), text);

/**
 * A heading that begins with # is of figures. On a phone each row is a block, whose cells show their headings.
 * @template T
 * @param {T[]} items
 * @param {(item: T) => string} keyOf
 * @param {Record<string, (item: T) => View>} columns
 * @param {string} whenEmpty
 */
export function table(items, keyOf, columns, whenEmpty) {
  if (!items.length) return quiet(whenEmpty);
  const looks = Object.keys(columns).map((name) => ({
    class: name[0] === "#" && "right",
    "data-heading": name.replace("#", ""),
  }));
  const head = h("tr", {}, ...looks.map((look) => h("th", look, look["data-heading"])));
  /** @param {T} item */
  const cells = (item) => Object.values(columns).map((cell, at) => h("td", looks[at], cell(item)));
  const rows = items.map((item) => h("tr", { key: keyOf(item) }, ...cells(item)));
  return h("div", { class: "scrolls", tabindex: 0 }, h("table", {}, h("thead", {}, head), h("tbody", {}, ...rows)));
}
