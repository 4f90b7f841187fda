// A short note in a corner, for what has no place of its own.
import { button, byId, h, iconButton, patch } from "./dom.js";

const SHOWN_MS = 12_000;
let timer = 0;

const hide = () => patch(byId("toast"), []);

/** @type {(text: string, action?: {label: string, run: () => unknown}) => void} */
export function toast(text, action) {
  const offer = action && button(action.label, () => (hide(), action.run()));
  patch(byId("toast"), [h("span", {}, text), offer, iconButton("close", "Dismiss", hide)]);
  clearTimeout(timer);
  timer = setTimeout(hide, SHOWN_MS);
}
