// The settings form. A field's name is the request's, and an empty field is left to the model's default.
import { button, byId, h, patch } from "../core/dom.js";
import { showPanel } from "../core/shell.js";
import { offsetOf, readValue } from "./values.js";

/** @typedef {HTMLInputElement | HTMLTextAreaElement | HTMLSelectElement} Field */

const MOST_WARNINGS = 5;
const form = byId("settings", HTMLFormElement);
const fields = /** @type {Field[]} */ ([...form.querySelectorAll("[name]")]);
/** Shown from a Send until the next edit, so as not to scold what is half typed. @type {{field: Field, remark: Remark} | null} */
let mistake = null;

const saved = () => JSON.parse(localStorage.getItem("settings") ?? "{}");
/** @param {Field} field */
const labelOf = (field) => field.labels?.[0].firstChild?.textContent?.trim() ?? field.name;

export function setUpSettings() {
  for (const field of fields) {
    const notes = Object.assign(document.createElement("div"), { id: `${field.name}-notes`, className: "notes" });
    field.closest("label")?.after(notes);
    field.setAttribute("aria-describedby", notes.id);
    // One field at a time, so that what another tab has set stays.
    field.oninput = () => save({ ...saved(), [field.name]: field.value });
  }
  form.onsubmit = (event) => event.preventDefault();
  byId("reset-settings").onclick = () => save({});
  addEventListener("storage", ({ key }) => key === "settings" && load());
  load();
}

/** @param {Record<string, string>} values */
function save(values) {
  localStorage.setItem("settings", JSON.stringify(values));
  load();
}

function load() {
  const values = saved();
  for (const field of fields) if (field.value !== (values[field.name] ?? "")) field.value = values[field.name] ?? "";
  mistake = null;
  draw();
}

function draw() {
  const chips = [];
  for (const field of fields) {
    const { warnings } = readValue(field.name, field.value),
      error = mistake?.field === field && mistake.remark;
    field.ariaInvalid = error ? "true" : null;
    patch(byId(`${field.name}-notes`), [
      error && h("p", { class: "error", role: "alert" }, error.message),
      ...warnings.slice(0, MOST_WARNINGS).map(({ message }) => h("p", { class: "warning" }, message)),
    ]);
    // The panel may be closed, so what shapes a reply unexpectedly is also named beside the message.
    const check = () => reveal(field, warnings[0]?.offset);
    if (warnings.length) chips.push(button(`Check ${labelOf(field)}`, check, { class: "chip warning" }));
    else if (field.matches("textarea") && field.value.trim())
      chips.push(button(labelOf(field), check, { class: "chip" }));
  }
  patch(byId("setting-chips"), chips);
  for (const section of form.querySelectorAll("details")) {
    section.classList.toggle(
      "changed",
      fields.some((field) => section.contains(field) && field.value.trim()),
    );
  }
}

/** Brings a field and its notes into view, with the caret at `offset`. @type {(field: Field, offset?: number) => void} */
function reveal(field, offset) {
  showPanel("settings", true);
  field.closest("details")?.setAttribute("open", "");
  if (offset !== undefined && !(field instanceof HTMLSelectElement)) {
    // A browser scrolls a field to its caret only as it gains the focus.
    field.blur();
    field.setSelectionRange(offset, offset);
  }
  field.focus();
  byId(`${field.name}-notes`).scrollIntoView({ block: "nearest" });
  field.closest("label")?.scrollIntoView({ block: "nearest" });
}

/** @type {(field: Field, remark: Remark) => void} */
function complain(field, remark) {
  mistake = { field, remark };
  draw();
  reveal(field, remark.offset);
}

/** The JSON text of each setting that is given. Null if one is wrong, which is then shown. */
export function readSettings() {
  /** @type {Record<string, string>} */
  const settings = {};
  for (const field of fields) {
    const { json, error } = readValue(field.name, field.value);
    if (error) return (complain(field, error), null);
    if (json) settings[field.name] = json;
  }
  mistake = null;
  draw();
  return settings;
}

/** Shows the service's refusal at the setting that it begins with, if there is one. @param {string} message */
export function showRefusal(message) {
  const field = fields.find(
    ({ name, value }) => value.trim() && message.match(/^\w+/)?.[0] === name && name !== "system",
  );
  if (!field) return false;
  complain(field, {
    message: message.replace(`${field.name}: `, ""),
    offset: offsetOf(field.name, field.value, message),
  });
  return true;
}

/** @param {Record<string, unknown>} defaults */
export function showDefaults(defaults) {
  for (const field of fields) {
    const value = defaults[field.name];
    if (value != null && !["seed", "max_tokens", "grammar"].includes(field.name)) {
      field.setAttribute("placeholder", JSON.stringify(value));
    }
  }
}
