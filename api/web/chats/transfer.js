// Chats as files: Markdown to read, and JSON that keeps every branch and can be imported.
import { add, newId, STATES } from "./store.js";
import { fenced, partsOf, titleOf, Tree, wordingOf } from "./tree.js";

const FORMAT = "bonsaiq-chats",
  VERSION = 1;
const MAX_FILE_BYTES = 256 << 20;

/** @param {Blob} blob @returns {Promise<string>} */
export const dataUrl = (blob) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });

/** @type {(name: string, text: string) => void} */
function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** The branch that was shown last. @param {Archive} archive of one chat */
export function exportMarkdown({ chats: [chat], messages }) {
  const sections = new Tree(messages).branch(chat.leaf).map((message) => {
    if (message.role === "user") {
      const images = message.attachments.filter(({ image }) => image).map(({ name }) => `Image: ${name}\n\n`);
      return `## You\n\n${images.join("")}${wordingOf(message)}`;
    }
    const { thought, answer } = partsOf(message);
    const quoted = thought && `${thought.replace(/^/gm, "> ")}\n\n`;
    return `## ${message.model}\n\n${quoted}${message.language === null ? answer : fenced(answer, message.language)}`;
  });
  download(`${chat.title}.md`, `# ${chat.title}\n\n${sections.join("\n\n")}\n`);
}

/** @type {(archive: Archive, name: string) => Promise<void>} */
export async function exportJson({ chats, messages }, name) {
  /** @param {Attachment} file */
  const packed = async (file) => ({ ...file, image: file.image && (await dataUrl(file.image)) });
  const plain = messages.map(async (message) =>
    message.role === "user"
      ? { ...message, attachments: await Promise.all(message.attachments.map(packed)) }
      : { ...message, rendered: undefined },
  );
  const content = { format: FORMAT, version: VERSION, chats, messages: await Promise.all(plain) };
  download(`${name}.json`, JSON.stringify(content, null, 1));
}

/** Adds to what is there, and returns the number of chats in the file. @param {File} file */
export async function importJson(file) {
  if (file.size > MAX_FILE_BYTES) throw new Error(`${file.name} is over the limit of 256 MiB.`);
  let archive;
  try {
    archive = unpack(JSON.parse(await file.text()));
  } catch (error) {
    throw new Error(`${file.name} cannot be imported: ${/** @type {Error} */ (error).message}`, { cause: error });
  }
  await add(archive);
  return archive.chats.length;
}

/** @type {(record: any, types: Record<string, string>) => any} */
function checked(record, types) {
  for (const [field, type] of Object.entries(types)) {
    const found = Array.isArray(record?.[field]) ? "list" : typeof record?.[field];
    if (!type.split(" or ").includes(found)) throw new Error(`a field "${field}" should be of type ${type}.`);
  }
  return record;
}

/** @param {any} content @returns {Archive} */
function unpack(content) {
  if (content?.format !== FORMAT) throw new Error("it was not exported from this page.");
  if (content.version !== VERSION)
    throw new Error(`its version is ${content.version}, and this page reads ${VERSION}.`);
  /** @type {{chats: any[], messages: any[]}} */
  const { chats, messages } = checked(content, { chats: "list", messages: "list" });
  const archive = {
    chats: chats.map((chat) => checked(chat, { id: "string", title: "string", updated: "number", leaf: "string" })),
    messages: messages.map(unpackMessage),
  };
  // Walking down from the roots finds every message once, unless one lacks its parent or is its own ancestor.
  const tree = new Tree(archive.messages),
    ids = new Set([""]);
  for (const id of ids) tree.childrenOf(id).forEach((child) => ids.add(child.id));
  if (ids.size !== messages.length + 1) throw new Error("its messages do not form conversations.");
  return archive;
}

/** @param {any} message @returns {Message} */
function unpackMessage(message) {
  checked(message, { id: "string", chat: "string", parent: "string", created: "number" });
  if (message.role === "user") {
    const { attachments } = checked(message, { text: "string", attachments: "list" });
    return { ...message, attachments: attachments.map(unpackAttachment) };
  }
  if (message.role !== "assistant" || !STATES.includes(message.state))
    throw new Error("a message is of no known kind.");
  checked(message, { model: "string", job: "string", raw: "string", tokens: "number", skip: "number" });
  if (message.markup) checked(message.markup, { wrappers: "list" });
  if (message.markup?.thought) checked(message.markup.thought, { start: "string", end: "string" });
  if (message.result) checked(checked(message.result, { timings: "object" }).timings, { prompt_ms: "number" });
  return { ...checked(message, { error: "string or undefined" }), rendered: undefined };
}

/** @param {any} file @returns {Attachment} */
function unpackAttachment(file) {
  const { name, text, image } = checked(file, { name: "string", [file?.image ? "image" : "text"]: "string" });
  if (!image) return { name, text };
  const [, type, digits] = image.match(/^data:(image\/(?:png|jpeg|webp|gif));base64,(.*)$/s) ?? [];
  if (!type) throw new Error(`${name} is not an image.`);
  return { name, image: new Blob([Uint8Array.from(atob(digits), (char) => char.charCodeAt(0))], { type }) };
}

/** The first release kept one conversation for each tab, as [{question, reply}]. Returns the chat that it became. */
export async function adoptTabConversation() {
  /** @type {{question: string, reply: any}[]} */
  const turns = JSON.parse(sessionStorage.getItem("turns") ?? "[]");
  if (!turns.length) return "";
  const chat = newId(),
    created = Date.now();
  /** @type {Message[]} */
  const messages = [];
  const next = () => ({ id: newId(), chat, parent: messages.at(-1)?.id ?? "", created });
  for (const { question, reply } of turns) {
    const { job, raw, tokens, thinking, done, error, ended, verbatim } = reply;
    const markup = reply.markup ?? { thought: { start: "<think>", end: "</think>" }, wrappers: [] };
    messages.push({ ...next(), role: "user", text: question, attachments: [] });
    messages.push({
      ...next(),
      role: "assistant",
      model: localStorage.getItem("model") ?? "Model",
      job,
      raw,
      tokens,
      markup,
      thinking,
      state: done ? "done" : error ? "failed" : ended ? "stopped" : "running",
      error,
      result: done,
      promptTokens: done?.usage.prompt_tokens ?? 0,
      contextLimit: 0,
      skip: 0,
      language: verbatim ? "" : null,
    });
  }
  const title = titleOf(/** @type {Question} */ (messages[0]));
  await add({ chats: [{ id: chat, title, updated: created, leaf: messages[messages.length - 1].id }], messages });
  sessionStorage.removeItem("turns");
  return chat;
}
