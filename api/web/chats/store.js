// Chats in IndexedDB. Each message is a record, and each change one transaction, so tabs cannot overwrite each other.
import { Signal } from "../core/signal.js";

const NAME = `bonsaiq:${new URL("../..", import.meta.url).pathname}`;
const VERSION = 1;
// Several tabs may follow one reply. Of what they learn of its state, the later in this list holds.
export const STATES = ["running", "lost", "stopping", "failed", "stopped", "done"];

/** Sent when this tab or another has changed a chat. A reply's growth does not count. */
export const stored = new Signal();
const otherTabs = new BroadcastChannel(NAME);
otherTabs.onmessage = () => stored.send();

// `crypto.randomUUID` is missing over plain HTTP.
export const newId = () => [...crypto.getRandomValues(new Uint32Array(3))].map((word) => word.toString(36)).join("");

/** @template T @param {IDBRequest<T>} request @returns {Promise<T>} */
const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function open() {
  const request = indexedDB.open(NAME, VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("chats", { keyPath: "id" });
    const messages = request.result.createObjectStore("messages", { keyPath: "id" });
    for (const field of ["chat", "state"]) messages.createIndex(field, field);
  };
  const database = await result(request);
  // Another tab runs a later version of the page, or the user has cleared the site's data.
  database.onversionchange = database.onclose = () => (database.close(), (opened = undefined));
  return database;
}

/** @type {Promise<IDBDatabase> | undefined} */
let opened;

/**
 * @template T
 * @param {IDBTransactionMode} mode
 * @param {(chats: IDBObjectStore, messages: IDBObjectStore) => Promise<T>} work
 */
async function transact(mode, work) {
  try {
    const transaction = (await (opened ??= open())).transaction(["chats", "messages"], mode);
    const committed = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const working = work(transaction.objectStore("chats"), transaction.objectStore("messages"));
    return (await Promise.all([working, committed]))[0];
  } catch (error) {
    const cause = error instanceof Error ? error.message || error.name : "the change was aborted";
    throw new Error(`This browser cannot keep chats: ${cause}`, { cause: error });
  }
}

/** @template T @param {(chats: IDBObjectStore, messages: IDBObjectStore) => Promise<T>} work */
async function change(work) {
  const outcome = await transact("readwrite", work);
  announce();
  return outcome;
}

function announce() {
  otherTabs.postMessage(null);
  stored.send();
}

/** @returns {Promise<Chat[]>} */
export const allChats = () => transact("readonly", (chats) => result(chats.getAll()));

/** Of one chat, which may be absent, or of all. @param {string} [id] @returns {Promise<Archive>} */
export const read = (id) =>
  transact("readonly", async (chats, messages) => ({
    chats: await result(chats.getAll(id)),
    messages: await result(messages.index("chat").getAll(id)),
  }));

/** Those whose jobs are still to be followed or cancelled. @returns {Promise<Reply[]>} */
export const openReplies = () =>
  transact("readonly", async (_, messages) => {
    const lists = ["running", "stopping"].map((state) => result(messages.index("state").getAll(state)));
    return (await Promise.all(lists)).flat();
  });

/** Adds what is not there yet. A chat that is keeps its title. @param {Archive} archive */
export const add = (archive) =>
  change(async (chats, messages) => {
    for (const chat of archive.chats) {
      const old = await result(chats.get(chat.id));
      if (!old || old.updated <= chat.updated) chats.put({ ...chat, title: old?.title ?? chat.title });
    }
    for (const message of archive.messages) {
      if (!(await result(messages.count(message.id)))) messages.add(message);
    }
  });

/** @type {(id: string, fields: Partial<Chat>) => Promise<void>} */
export const amend = (id, fields) =>
  change(async (chats) => {
    const chat = await result(chats.get(id));
    if (chat) chats.put({ ...chat, ...fields });
  });

/** Returns what it removed, which `add` can put back. @param {string} id @returns {Promise<Archive>} */
export const remove = (id) =>
  change(async (chats, messages) => {
    const removed = {
      chats: await result(chats.getAll(id)),
      messages: await result(messages.index("chat").getAll(id)),
    };
    chats.delete(id);
    for (const message of removed.messages) messages.delete(message.id);
    return removed;
  });

/** Never shortens a reply, takes back its end, or brings a deleted one back. @param {Reply} reply */
export async function saveReply(reply) {
  const isNews = await transact("readwrite", async (_, messages) => {
    /** @type {Reply | undefined} */
    const old = await result(messages.get(reply.id));
    if (!old) return false;
    const later = STATES.indexOf(old.state) > STATES.indexOf(reply.state) ? old : reply;
    const { raw, tokens } = old.raw.length > reply.raw.length ? old : reply;
    messages.put({ ...later, raw, tokens, rendered: reply.rendered ?? old.rendered });
    return later.state !== old.state;
  });
  if (isNews) announce();
}
