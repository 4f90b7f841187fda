// Calls to the service. Addresses are relative, so the page also works under a proxy's base path.
import { currentKey } from "./key.js";

const ANSWER_MS = 10_000;
// A stream may be rightly silent for longer, if keep-alives are off. To open it again then does no harm.
const SILENCE_MS = 40_000;

/** The service answered, and said no. */
export class Refusal extends Error {
  /** @param {number} status @param {{message?: string, type?: string, n_prompt_tokens?: number, n_ctx?: number}} fields */
  constructor(status, fields) {
    super(fields.message ?? `The service answered ${status}.`);
    this.status = status;
    this.fields = fields;
  }
}

/** No answer came. */
export class Unreachable extends Error {}

/** Whether the same request may succeed later. @param {unknown} error */
export const mayPass = (error) =>
  error instanceof Unreachable ||
  (error instanceof Refusal && (error.status >= 500 || [401, 429].includes(error.status)));

/** @param {unknown} error */
export const explain = (error) => (error instanceof Error ? error.message : String(error));

/** Aborts a request that has been silent for too long, or whose caller has left. */
class Watchdog extends AbortController {
  #timer = 0;
  #outer;
  #leave = () => this.abort();

  /** @param {AbortSignal} [outer] */
  constructor(outer) {
    super();
    this.#outer = outer;
    outer?.addEventListener("abort", this.#leave);
  }

  /** @param {number} ms */
  allow(ms) {
    clearTimeout(this.#timer);
    if (ms < Infinity) this.#timer = setTimeout(() => this.abort(new Unreachable("The service is not answering.")), ms);
  }

  /** @param {unknown} error */
  blame(error) {
    if (error instanceof Refusal) return error;
    const { reason } = this.signal;
    return reason instanceof Unreachable ? reason : new Unreachable("The service cannot be reached.");
  }

  end() {
    clearTimeout(this.#timer);
    this.#outer?.removeEventListener("abort", this.#leave);
  }
}

/** @type {(path: string, options: RequestInit) => Promise<Response>} */
async function send(path, { headers, ...options }) {
  const key = currentKey();
  // Chromium's cache would make a request wait for an earlier one to the same address, hung or not.
  const all = { ...headers, ...(key && { "X-Api-Key": key }) };
  const response = await fetch(path, { ...options, headers: all, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error ?? {});
}

/**
 * @param {string} method
 * @param {string} path
 * @param {{body?: string, signal?: AbortSignal, patienceMs?: number}} [options]
 * @returns {Promise<any>}
 */
export async function call(method, path, { body, signal, patienceMs = ANSWER_MS } = {}) {
  const watchdog = new Watchdog(signal);
  watchdog.allow(patienceMs);
  try {
    const headers = body ? { "Content-Type": "application/json" } : undefined;
    return await (await send(path, { method, body, headers, signal: watchdog.signal })).json();
  } catch (error) {
    throw watchdog.blame(error);
  } finally {
    watchdog.end();
  }
}

/**
 * A job's events after `lastId`, until the stream closes. EventSource cannot send a key.
 * @param {string} job @param {string} lastId @param {AbortSignal} signal
 * @returns {AsyncGenerator<{id: string, event: string, data: any}>}
 */
export async function* jobEvents(job, lastId, signal) {
  const watchdog = new Watchdog(signal);
  watchdog.allow(ANSWER_MS);
  try {
    const options = { signal: watchdog.signal, headers: { "Last-Event-ID": lastId } };
    let held = "";
    for await (const text of textOf(await send(`v1/jobs/${encodeURIComponent(job)}/events`, options))) {
      watchdog.allow(SILENCE_MS);
      const frames = (held + text).split("\n\n");
      held = frames.pop() ?? "";
      for (const frame of frames) {
        const { id, event, data } = Object.fromEntries(frame.split("\n").map((line) => line.split(/: (.*)/s, 2)));
        if (data) yield { id, event, data: JSON.parse(data) };
      }
    }
  } catch (error) {
    throw watchdog.blame(error);
  } finally {
    watchdog.end();
  }
}

/** A response's text as it comes, beginning with "" for its headers. @param {Response} response */
export async function* textOf(response) {
  yield "";
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let read; reader && !(read = await reader.read()).done; ) yield read.value;
}
