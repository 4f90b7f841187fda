// The list of chats, its search, and the dialog that renames, exports or deletes one.
import { explain } from "../core/api.js";
import { byId, h, isComposing, oncePerFrame, patch } from "../core/dom.js";
import { count } from "../core/format.js";
import { toast } from "../core/toast.js";
import { advanced, runningReplies, stop } from "./replies.js";
import { add, allChats, amend, read, remove, stored } from "./store.js";
import { exportJson, exportMarkdown, importJson } from "./transfer.js";
import { partsOf, wordingOf } from "./tree.js";

const DAY_MS = 86_400_000;
const EXCERPT_CHARS = 80;
const search = byId("search", HTMLInputElement);

/** @type {Chat[]} */
let chats = [];
/** While there is a search: what each chat says. @type {Map<string, {text: string, plain: string}> | null} */
let texts = null;
/** @type {Promise<void> | null} */
let loadingTexts = null;
let current = "",
  busy = "";

/** Without case or accents. @param {string} text */
const folded = (text) =>
  text
    .normalize("NFD")
    .replace(/\p{Mn}/gu, "")
    .toLowerCase();

/** Null if the chat lacks a word, and otherwise the text around the first. @type {(chat: Chat, words: string[]) => string | null} */
function excerpt(chat, words) {
  const title = folded(chat.title),
    missing = words.filter((word) => !title.includes(word));
  if (!missing.length) return "";
  const { text = "", plain = "" } = texts?.get(chat.id) ?? {};
  if (!missing.every((word) => plain.includes(word))) return null;
  const line = text.split("\n")[plain.slice(0, plain.indexOf(missing[0])).split("\n").length - 1];
  const start = Math.max(0, folded(line).indexOf(missing[0]) - 12);
  return `${start ? "…" : ""}${line.slice(start, start + EXCERPT_CHARS)}`;
}

/** @param {number} time */
function periodOf(time) {
  const days = Math.ceil((new Date().setHours(0, 0, 0, 0) - time) / DAY_MS);
  return days < 1
    ? "Today"
    : days < 2
      ? "Yesterday"
      : days < 8
        ? "Last 7 days"
        : days < 31
          ? "Last 30 days"
          : "Earlier";
}

const draw = oncePerFrame(() => {
  const words = folded(search.value).split(/\s+/).filter(Boolean);
  /** @type {View[]} */
  const rows = [];
  let period = "";
  for (const chat of chats) {
    const found = excerpt(chat, words);
    if (found === null) continue;
    const own = periodOf(chat.updated);
    if (own !== period) rows.push(h("li", { key: own, class: "period" }, own));
    period = own;
    rows.push(row(chat, found));
  }
  const nothing = h("li", { class: "period" }, words.length ? "No chat matches." : "Your chats will be listed here.");
  patch(byId("chat-list"), rows.length ? rows : [nothing]);
});

/** @type {(chat: Chat, found: string) => View} */
function row(chat, found) {
  const link = { href: `#chat/${encodeURIComponent(chat.id)}`, "aria-current": chat.id === current && "page" };
  const options = {
    type: "button",
    class: "bare",
    "aria-label": `Options for ${chat.title}`,
    onclick: () => manage(chat),
  };
  return h(
    "li",
    { key: chat.id, class: "chat-row" },
    h("a", link, h("span", { dir: "auto" }, chat.title), found && h("small", {}, found)),
    busy.includes(chat.id) && h("span", { class: "pulse", role: "img", "aria-label": "Replying" }),
    h("button", options, "⋯"),
  );
}

async function load() {
  loadingTexts = search.value ? loadTexts() : null;
  if (loadingTexts) await loadingTexts;
  else texts = null;
  chats = (await allChats()).sort((a, b) => b.updated - a.updated);
  draw();
}

async function loadTexts() {
  const found = new Map();
  for (const message of (await read()).messages) {
    const text = message.role === "user" ? wordingOf(message) : partsOf(message).answer;
    found.set(message.chat, `${found.get(message.chat) ?? ""}\n${text}`);
  }
  texts = new Map([...found].map(([id, text]) => [id, { text, plain: folded(text) }]));
}

/** @param {Chat} chat */
export function manage({ id, title }) {
  const dialog = byId("chat-dialog", HTMLDialogElement),
    field = byId("chat-title", HTMLInputElement);
  field.value = title;
  byId("chat-form").onsubmit = () => amend(id, { title: field.value.trim() });
  byId("export-markdown").onclick = async () => exportMarkdown(await read(id));
  byId("export-json").onclick = async () => exportJson(await read(id), title);
  byId("delete-chat").onclick = async () => {
    dialog.close();
    await Promise.all(
      runningReplies()
        .filter((reply) => reply.chat === id)
        .map(stop),
    );
    const removed = await remove(id);
    toast(`Deleted “${title}”.`, { label: "Undo", run: () => add(removed) });
  };
  dialog.showModal();
}

/** @param {string} id */
export function markCurrent(id) {
  current = id;
  draw();
}

export function setUpList() {
  stored.listen(load);
  advanced.listen(() => {
    const now = String(runningReplies().map(({ chat }) => chat));
    if (now !== busy) draw();
    busy = now;
  });
  search.oninput = () => (loadingTexts ? loadingTexts.then(draw) : load());
  search.onkeydown = (event) => {
    if (event.key !== "Escape" || !search.value || isComposing(event)) return;
    event.preventDefault();
    search.value = "";
    load();
  };
  const picker = byId("import-file", HTMLInputElement);
  byId("export-all").onclick = async () => exportJson(await read(), "bonsaiq-chats");
  byId("import").onclick = () => picker.click();
  picker.onchange = async () => {
    const [file] = picker.files ?? [];
    picker.value = "";
    if (file) toast(await importJson(file).then((chats) => `Imported ${count(chats, "chat")}.`, explain));
  };
  return load();
}
