// Light or dark. Without a choice the page follows the system.

export const applyTheme = () => (document.documentElement.style.colorScheme = localStorage.getItem("theme") ?? "");

/** @param {HTMLSelectElement} select */
export function setUpTheme(select) {
  select.value = applyTheme();
  select.onchange = () => (localStorage.setItem("theme", select.value), applyTheme());
}
