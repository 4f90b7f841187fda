// Follows every reply that is under way, in whichever chat. Each is a job, which outlives the page.
//
// A browser opens six connections to a host, for all its tabs together. So only the reply in view is streamed, and
// the others are polled.
import { call, explain, jobEvents, mayPass, Refusal } from "../core/api.js";
import { pause, Signal } from "../core/signal.js";
import { openReplies, saveReply, stored } from "./store.js";

const POLL_MS = 2000;
const QUEUE_POLL_MS = 700;
const RETRY_MS = 500;
const SAVE_MS = 1000;
const LOST = "The service no longer has the rest of this reply.";

/** Sent whenever a reply has grown, or its wait has changed. */
export const advanced = new Signal();
/** One that has ended stays until its end is read back from the store. @type {Map<string, Follower>} */
const followers = new Map();
let inView = "";

/** @param {Message} message */
const isOpen = (message) => message.role === "assistant" && ["running", "stopping"].includes(message.state);

class Follower {
  /** @type {Wait} */
  wait = {};
  interrupt = new AbortController();
  // How far the job's log has been read. After a reload this begins anew, behind the stored text.
  #read = { lastId: "", raw: "", tokens: 0 };
  #saved = 0;

  /** @param {Reply} reply */
  constructor(reply) {
    this.reply = reply;
    this.path = `v1/jobs/${encodeURIComponent(reply.job)}`;
  }

  async run() {
    while (isOpen(this.reply)) {
      const { signal } = (this.interrupt = new AbortController());
      const isStopping = this.reply.state === "stopping",
        isStreamed = inView === this.reply.id && !document.hidden;
      try {
        if (isStreamed && !isStopping) await this.#stream(signal);
        else this.#takeJob(await call(isStopping ? "DELETE" : "GET", this.path, { signal }));
      } catch (error) {
        if (signal.aborted) continue;
        if (mayPass(error)) this.wait.broken = true;
        else if (isStopping) this.reply.state = "stopped";
        else this.#end("lost", error instanceof Refusal && error.status === 404 ? LOST : explain(error));
      }
      advanced.send();
      await saveReply(this.reply).catch(reportError);
      if (isOpen(this.reply)) await pause(isStreamed ? RETRY_MS : POLL_MS, signal);
    }
  }

  /** @param {AbortSignal} signal */
  async #stream(signal) {
    const closed = new AbortController(),
      read = this.#read;
    this.#watchQueue(closed.signal);
    try {
      for await (const { id, event, data } of jobEvents(this.reply.job, read.lastId, signal)) {
        if (signal.aborted) return;
        read.lastId = id;
        this.wait.broken = false;
        if (event === "token") this.#grow((read.raw += data.text), (read.tokens += data.tokens.length));
        if (event === "progress") this.#takeProgress(data);
        if (event === "done") this.#finish(data);
        if (event === "error") this.#end("failed", data.error.message);
        advanced.send();
      }
    } finally {
      closed.abort();
    }
  }

  /** The log says nothing while a job waits. @param {AbortSignal} signal */
  async #watchQueue(signal) {
    for (;;) {
      await pause(QUEUE_POLL_MS, signal);
      if (signal.aborted) return;
      const job = await call("GET", this.path, { signal }).catch(() => null);
      if (job) Object.assign(this.wait, { job, broken: false });
      advanced.send();
      if (job && job.status !== "queued") return;
    }
  }

  /** @param {Job & {text: string, tokens: number[], error: {message: string}, finish_reason: string, timings: {}}} job */
  #takeJob(job) {
    Object.assign(this.wait, { job, broken: false });
    this.reply.promptTokens = job.usage.prompt_tokens;
    this.#grow(job.text, job.tokens.length);
    if (job.progress) this.#takeProgress(job.progress);
    if (job.status === "finished") this.#finish(job);
    else if (this.reply.state === "stopping") this.reply.state = "stopped";
    else if (job.error) this.#end("failed", job.error.message);
  }

  /** @param {Progress} progress */
  #takeProgress(progress) {
    const { since, progress: last } = this.wait;
    // The pace changes with the number of workers, and another worker's clock begins anew.
    const isSamePace = since && last && last.workers === progress.workers && last.elapsed_ms <= progress.elapsed_ms;
    Object.assign(this.wait, { progress, since: isSamePace ? since : progress });
    this.reply.promptTokens = progress.total;
  }

  /** @param {string} raw @param {number} tokens */
  #grow(raw, tokens) {
    if (tokens < this.reply.tokens) return;
    Object.assign(this.reply, { raw, tokens });
    if (Date.now() - this.#saved < SAVE_MS) return;
    this.#saved = Date.now();
    saveReply(this.reply).catch(reportError);
  }

  /** @param {{finish_reason: string, usage: Job["usage"], timings: Record<string, number>}} ending */
  #finish({ finish_reason, usage, timings }) {
    const counts = { promptTokens: usage.prompt_tokens, tokens: usage.completion_tokens };
    Object.assign(this.reply, { state: "done", result: { finish_reason, timings }, ...counts });
  }

  /** @param {Reply["state"]} state @param {string} error */
  #end(state, error) {
    Object.assign(this.reply, { state, error });
  }
}

/** @param {Reply} reply */
function follow(reply) {
  const known = followers.get(reply.id)?.reply;
  if (known && isOpen(known)) return;
  // If the end is known, as of a deleted chat that is brought back, the store has only to be told.
  if (known) return saveReply(known);
  const follower = new Follower(reply);
  followers.set(reply.id, follower);
  follower.run();
}

/** A stored message, or its newer form if it is being followed. @template {Message} M @param {M} message */
export function latest(message) {
  const known = followers.get(message.id)?.reply;
  if (known && !isOpen(known) && !isOpen(message)) followers.delete(message.id);
  return /** @type {M} */ (followers.get(message.id)?.reply ?? message);
}

/** @param {Reply} reply */
export const waitOf = (reply) => followers.get(reply.id)?.wait ?? {};

export const runningReplies = () =>
  [...followers.values()].map(({ reply }) => reply).filter(({ state }) => state === "running");

/** @param {string} id of the reply that the reader sees */
export function setInView(id) {
  if (id === inView) return;
  for (const each of [inView, id]) followers.get(each)?.interrupt.abort();
  inView = id;
}

/** At once, as far as the page goes. The service is told as soon as it listens. @param {Reply} reply */
export function stop(reply) {
  follow(reply);
  const follower = followers.get(reply.id);
  if (follower?.reply.state !== "running") return;
  follower.reply.state = "stopping";
  follower.interrupt.abort();
  advanced.send();
  return saveReply(follower.reply);
}

export function followReplies() {
  const resume = async () => ((await openReplies()).forEach(follow), advanced.send());
  stored.listen(resume);
  document.addEventListener("visibilitychange", () => {
    followers.get(inView)?.interrupt.abort();
    for (const reply of runningReplies()) saveReply(reply);
  });
  return resume();
}
