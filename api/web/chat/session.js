// The chat that is open in this tab, and what can be done to it.
import { latest, stop } from "../chats/replies.js";
import { add, amend, newId, read } from "../chats/store.js";
import { titleOf, Tree } from "../chats/tree.js";
import { askForKey } from "../core/access.js";
import { explain, Refusal, Unreachable } from "../core/api.js";
import { whole } from "../core/format.js";
import { firstPoll, pollNow, service } from "../core/service.js";
import { Signal } from "../core/signal.js";
import { readSettings, showRefusal } from "../settings/form.js";
import { currentModel } from "./models.js";
import { cancel, requestReply, skipMore } from "./request.js";

/**
 * Why the last message was not sent. One that `passes` goes once the service is well. `shorten` is set if the context
 * is full and there are earlier turns to leave out.
 * @typedef {{text: string, passes?: boolean, shorten?: () => unknown}} Notice
 */

export const session = {
  /** Empty for a new chat. */
  id: "",
  /** @type {Chat | undefined} */
  chat: undefined,
  tree: new Tree([]),
  /** Each tab shows a branch of its own. */
  leaf: "",
  /** @type {AbortController | null} */
  sending: null,
  /** @type {Notice | null} */
  notice: null,
};
export const changed = new Signal();

export const branch = () => session.tree.branch(session.leaf).map(latest);

export function runningReply() {
  const last = branch().at(-1);
  return last?.role === "assistant" && last.state === "running" ? last : undefined;
}

/** @param {Notice | null} notice */
export function notify(notice) {
  session.notice = notice;
  changed.send();
}

/** @param {string} id */
export async function openChat(id) {
  if (id === session.id) return;
  Object.assign(session, { id, chat: undefined, tree: new Tree([]), leaf: "", sending: null });
  notify(null);
  await reload();
}

export async function reload() {
  const { id } = session;
  if (!id) return;
  const { chats, messages } = await read(id);
  if (id !== session.id) return;
  if (!chats.length && location.hash !== "#fleet") return location.replace("#");
  const tree = new Tree(messages);
  const leaf = tree.branch(session.leaf || chats[0]?.leaf || "").at(-1)?.id ?? "";
  Object.assign(session, { chat: chats[0], tree, leaf });
  changed.send();
}

/** @param {Message} message */
export function showBranch(message) {
  session.leaf = session.tree.branch(message.id).at(-1)?.id ?? "";
  notify(null);
  return amend(session.id, { leaf: session.leaf });
}

/** @type {(parent: string, text: string, attachments: Attachment[]) => Question} */
export function newQuestion(parent, text, attachments) {
  return { id: newId(), chat: session.id || newId(), parent, created: Date.now(), role: "user", text, attachments };
}

/**
 * Asks for a reply to a question, new or old. Nothing changes until the service has taken it; then `accepted` runs.
 * @param {Question} question
 * @param {{accepted?: () => void, skip?: number, shorten?: boolean}} [options]
 */
export async function ask(question, options = {}) {
  const settings = !session.sending && readSettings();
  if (!settings) return;
  const path = [...session.tree.pathTo(question.parent).map(latest), question];
  const skip = options.skip ?? path.findLast((message) => message.role === "assistant")?.skip ?? 0;
  const sending = (session.sending = new AbortController());
  notify(null);
  try {
    await firstPoll;
    const model = currentModel();
    if (service.needsKey) return askForKey();
    if (!model) throw new Unreachable(service.trouble || "No model can chat yet.");
    const reply = await requestReply(path, { model, settings, skip, signal: sending.signal });
    if (!reply) return;
    await keep(question, reply);
    options.accepted?.();
    if (session.sending === sending) await showReply(reply);
  } catch (error) {
    if (session.sending !== sending) return;
    session.sending = null;
    const fewer = skipMore(path, skip);
    const shorten = fewer > skip ? () => ask(question, { ...options, skip: fewer, shorten: true }) : undefined;
    session.notice = noticeOf(error, shorten);
    if (options.shorten) await session.notice?.shorten?.();
  } finally {
    if (session.sending === sending) session.sending = null;
    changed.send();
  }
}

/** @type {(question: Question, reply: Reply) => Promise<void>} */
async function keep(question, reply) {
  const chat = { id: reply.chat, title: titleOf(question), updated: reply.created, leaf: reply.id };
  try {
    await add({ chats: [chat], messages: [question, reply] });
  } catch (error) {
    cancel(reply.job);
    throw error;
  }
}

/** @param {Reply} reply */
function showReply({ chat, id }) {
  Object.assign(session, { id: chat, leaf: id });
  if (location.hash !== "#fleet") location.hash = `chat/${encodeURIComponent(chat)}`;
  return reload();
}

/** @type {(error: unknown, shorten?: () => unknown) => Notice | null} */
function noticeOf(error, shorten) {
  const { status = 0, fields = {} } = error instanceof Refusal ? error : {};
  if (fields.type === "exceed_context_size_error") {
    const subject = shorten ? "The context is full: the chat" : "Too long: the message";
    const figures = `${whole(fields.n_prompt_tokens ?? 0)} tokens, and this model holds ${whole(fields.n_ctx ?? 0)}`;
    return { text: `${subject} has ${figures}, which must also fit the reply.`, shorten };
  }
  if (status === 413) return { text: `Not sent: ${explain(error)}.`, shorten };
  if (status === 400 && showRefusal(explain(error))) return null;
  pollNow();
  return { text: `Not sent. ${explain(error)}`, passes: error instanceof Unreachable || status === 401 };
}

export function stopReply() {
  const reply = runningReply();
  session.sending?.abort();
  session.sending = null;
  if (reply) stop(reply);
  changed.send();
}
