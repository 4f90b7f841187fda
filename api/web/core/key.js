// The API key: kept for this tab or, if asked, on this device.
import { Signal } from "./signal.js";

// Services under two paths of one host share the browser's storage, and must not get each other's keys.
const REMEMBERED = `key:${new URL("../..", import.meta.url).pathname}`;

export const keyChanged = new Signal();
export const currentKey = () => sessionStorage.getItem("key") ?? localStorage.getItem(REMEMBERED) ?? "";
export const isRemembered = () => localStorage.getItem(REMEMBERED) !== null;

/** An empty key forgets it. @type {(key: string, remember?: boolean) => void} */
export function setKey(key, remember = false) {
  sessionStorage.removeItem("key");
  localStorage.removeItem(REMEMBERED);
  if (key && remember) localStorage.setItem(REMEMBERED, key);
  else if (key) sessionStorage.setItem("key", key);
  keyChanged.send();
}
