// The dialog for the key, and the banner that says what is wrong with the service.
import { button, byId, h, patch } from "./dom.js";
import { currentKey, isRemembered, setKey } from "./key.js";
import { polled, service } from "./service.js";

const dialog = byId("key-dialog", HTMLDialogElement);
const field = byId("key", HTMLInputElement),
  remember = byId("remember-key", HTMLInputElement);
/** The refused key that the dialog last opened for by itself. Once dismissed, it does not nag. @type {string | null} */
let askedAbout = null;

export function askForKey() {
  const key = currentKey();
  byId("key-state").textContent = key ? `The key in use ends in “${key.slice(-4)}”.` : "No key is in use.";
  byId("key-error").textContent = key && service.needsKey ? `It was refused: ${service.trouble}.` : "";
  byId("forget-key").hidden = !key;
  remember.checked = isRemembered();
  if (!dialog.open) dialog.showModal();
}

function showTrouble() {
  const { trouble, needsKey } = service;
  const keyless = currentKey() ? `The key was refused: ${trouble}.` : "This service needs a key.";
  const views = needsKey ? [h("span", {}, keyless), button("Enter a key", askForKey)] : [h("span", {}, trouble)];
  patch(byId("trouble"), trouble ? views : []);
  if (needsKey && askedAbout !== currentKey()) askForKey();
  askedAbout = needsKey ? currentKey() : null;
}

export function setUpAccess() {
  polled.listen(showTrouble);
  byId("open-key").onclick = askForKey;
  byId("key-form").onsubmit = () => ((askedAbout = null), setKey(field.value.trim(), remember.checked));
  byId("forget-key").onclick = () => ((askedAbout = ""), setKey(""), dialog.close());
  dialog.onclose = () => (field.value = "");
}
