// From a branch of a chat to a job.
import { newId } from "../chats/store.js";
import { dataUrl } from "../chats/transfer.js";
import { opensThought, partsOf, wordingOf } from "../chats/tree.js";
import { call } from "../core/api.js";
import { propsOf } from "./models.js";

/**
 * Also skips half of the earlier turns that are still sent. Leaving out many at once lets the next turns hit the cache.
 * @type {(path: Message[], skip: number) => number}
 */
export const skipMore = (path, skip) => Math.ceil((skip + Math.floor((path.length - 1) / 2)) / 2);

/** @param {Message} message @param {boolean} withImages */
async function wireForm(message, withImages) {
  if (message.role === "assistant") {
    const { thought, answer } = partsOf(message);
    // Where the template keeps the thought, the reply is then the very text that the worker has cached.
    return { role: "assistant", content: answer, reasoning_content: thought || null };
  }
  const text = wordingOf(message);
  const images = message.attachments.flatMap(({ image }) => (withImages && image) || []);
  if (!images.length) return { role: "user", content: text };
  const parts = (await Promise.all(images.map(dataUrl))).map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
}

/** @type {(model: Model, settings: Record<string, string>, path: Message[], withImages: boolean) => Promise<string>} */
async function bodyOf(model, { system, ...settings }, path, withImages) {
  const turns = await Promise.all(path.map((message) => wireForm(message, withImages)));
  const messages = system ? [{ role: "system", content: JSON.parse(system) }, ...turns] : turns;
  const fields = { ...settings, model: JSON.stringify(model.id), messages: JSON.stringify(messages) };
  return `{${Object.entries(fields).map(([name, json]) => `"${name}":${json}`)}}`;
}

/**
 * Queues a reply to the last message of `path`. Null if `signal` aborted it.
 * @param {Message[]} path
 * @param {{model: Model, settings: Record<string, string>, skip: number, signal: AbortSignal}} options
 * @returns {Promise<Reply | null>}
 */
export async function requestReply(path, { model, settings, skip, signal }) {
  const sent = path.slice(2 * skip);
  const { chat, id: parent } = path[path.length - 1];
  const { chat_format: markup } = await propsOf(model.id, signal);
  const { prompt = "" } = markup?.thought
    ? await call("POST", "apply-template", { body: await bodyOf(model, settings, sent, false), signal })
    : {};
  const body = await bodyOf(model, settings, sent, true);
  if (signal.aborted) return null;
  // Never given up: a slow service would still queue the job, and then nobody could cancel it.
  const { id: job } = await call("POST", "v1/jobs", { body, patienceMs: Infinity });
  if (signal.aborted) return cancel(job);
  const constraint = ["json_schema", "grammar"].find((name) => name in settings) ?? model.constraint;
  return {
    id: newId(),
    chat,
    parent,
    created: Date.now(),
    role: "assistant",
    model: model.id,
    job,
    state: "running",
    raw: "",
    tokens: 0,
    promptTokens: 0,
    contextLimit: model.max_model_len,
    skip,
    markup,
    thinking: opensThought(prompt, markup),
    language: !constraint ? null : ["grammar", "regex"].includes(constraint) ? "" : "json",
  };
}

/** Of a job that no chat holds. @param {string} job */
export function cancel(job) {
  call("DELETE", `v1/jobs/${job}`).catch(() => null);
  return null;
}
