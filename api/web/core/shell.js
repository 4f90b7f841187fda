// The frame: two side panels, which on a narrow screen are drawers over the page, and the theme.
import { byId } from "./dom.js";
import { setUpTheme } from "./theme.js";

/** @typedef {"chats" | "settings"} Panel */
const NARROW = { chats: matchMedia("(max-width: 52rem)"), settings: matchMedia("(max-width: 70rem)") };
const PANELS = /** @type {Panel[]} */ (Object.keys(NARROW));

/** @param {Panel} name */
const isOpen = (name) => !byId(`${name}-panel`).hidden;
const openDrawer = () => PANELS.find((name) => NARROW[name].matches && isOpen(name));

/** @type {(name: Panel, open: boolean) => void} */
export function showPanel(name, open) {
  byId(`${name}-panel`).hidden = !open;
  byId(`toggle-${name}`).ariaExpanded = String(open);
  const drawer = openDrawer();
  byId("scrim").hidden = !drawer;
  for (const id of ["centre", ...PANELS.map((each) => `${each}-panel`)]) {
    byId(id).inert = Boolean(drawer) && id !== `${drawer}-panel`;
  }
}

/** Whether there was one to close. */
export function closeDrawer() {
  const name = openDrawer();
  if (name) (showPanel(name, false), byId(`toggle-${name}`).focus());
  return Boolean(name);
}

export function setUpShell() {
  for (const name of PANELS) {
    const wanted = () => (localStorage.getItem(`${name}-panel`) ?? String(name === "chats")) === "true";
    const fit = () => showPanel(name, !NARROW[name].matches && wanted());
    const toggle = () => {
      showPanel(name, !isOpen(name));
      if (!NARROW[name].matches) localStorage.setItem(`${name}-panel`, String(isOpen(name)));
      byId(`${isOpen(name) ? "close" : "toggle"}-${name}`).focus();
    };
    byId(`toggle-${name}`).onclick = byId(`close-${name}`).onclick = toggle;
    NARROW[name].onchange = fit;
    fit();
  }
  byId("scrim").onclick = closeDrawer;
  for (const closer of document.querySelectorAll("dialog .cancel")) {
    closer.addEventListener("click", () => closer.closest("dialog")?.close());
  }
  setUpTheme(byId("theme", HTMLSelectElement));
}
