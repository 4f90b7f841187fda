import { h, icon } from "./dom.js";
import { toast } from "./toast.js";

const CONFIRM_MS = 1500;

/** @type {(label: string, text: () => string) => ViewElement} */
export function copyButton(label, text) {
  /** @param {MouseEvent} event */
  async function onclick(event) {
    const { classList } = /** @type {Element} */ (event.currentTarget);
    if (!(await copy(text()))) return toast("The browser did not let this page copy.");
    classList.add("copied");
    setTimeout(() => classList.remove("copied"), CONFIRM_MS);
  }
  const attributes = { type: "button", class: "bare copy", "aria-label": label, title: label, onclick };
  return h("button", attributes, icon("copy"), icon("check"));
}

/** @param {string} text */
async function copy(text) {
  if (isSecureContext)
    return navigator.clipboard.writeText(text).then(
      () => true,
      () => false,
    );
  // A page that comes over plain HTTP from another machine has no `navigator.clipboard`.
  document.oncopy = (event) => (event.clipboardData?.setData("text/plain", text), event.preventDefault());
  const copied = document.execCommand("copy");
  document.oncopy = null;
  return copied;
}
