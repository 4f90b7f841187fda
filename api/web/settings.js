// The settings form. A field's name is the request's, and an empty field is left to the model's default.
import { byId, element } from "./dom.js";

const form = byId("settings");
const fields = [...form.elements];
const TEXTS = ["system", "grammar", "reasoning_effort"];
const DOCUMENTS = ["json_schema", "dry_sequence_breakers"];

// Its message begins with the field's name, as the service's do.
export class BadSetting extends Error {}

export function setUpSettings() {
  const saved = JSON.parse(localStorage.getItem("settings") ?? "{}");
  for (const field of fields) field.value = saved[field.name] ?? "";
  markChanged();
  form.addEventListener("input", () => {
    localStorage.setItem("settings", JSON.stringify(Object.fromEntries(new FormData(form))));
    clearError();
    markChanged();
  });
}

export function showDefaults(defaults) {
  for (const field of fields) {
    const value = defaults[field.name];
    if (value != null && !["seed", "max_tokens", "grammar"].includes(field.name)) field.placeholder = JSON.stringify(value);
  }
}

export function readSettings() {
  clearError();
  return Object.fromEntries(fields.filter((field) => field.value.trim()).map((field) => [field.name, valueOf(field)]));
}

function valueOf({ name, value }) {
  if (TEXTS.includes(name)) return value;
  if (!DOCUMENTS.includes(name)) {
    // Some phones' number pads have only a comma. One that could be grouping thousands is not guessed at.
    const number = Number(value.trim().replace(/^0,|,(?=\d{1,2}$)/, (comma) => comma.replace(",", ".")));
    if (Math.abs(number) <= Number.MAX_SAFE_INTEGER) return number;
    throw new BadSetting(`${name}: should be a number such as 0.8 or 1000, of at most 15 digits`);
  }
  try {
    return JSON.parse(value);
  } catch (error) {
    throw new BadSetting(`${name}: ${error.message}`);
  }
}

// Shows the message under the field that it names first, if it names one.
export function showErrorInPlace(message) {
  const words = message.match(/[a-z_]+/g) ?? [];
  const field = words.map((word) => form.elements.namedItem(word)).find((named) => named?.value.trim() && named.name !== "system");
  if (!field) return false;
  field.closest("label").after(element("p", { className: "error", id: "setting-error", role: "alert" }, message));
  field.ariaInvalid = "true";
  field.setAttribute("aria-describedby", "setting-error");
  field.closest("details").open = true;
  byId("toggle-panel").ariaExpanded = "true";
  field.focus();
  return true;
}

function clearError() {
  byId("setting-error")?.remove();
  for (const field of fields) field.ariaInvalid = null;
}

// A folded section still shows that something in it is set.
function markChanged() {
  for (const section of form.querySelectorAll("details")) {
    section.classList.toggle("changed", fields.some((field) => section.contains(field) && field.value.trim()));
  }
}
