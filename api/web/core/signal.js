// Waiting, and telling other modules that something has changed.

export class Signal {
  /** @type {(() => unknown)[]} */
  #listeners = [];

  /** @param {() => unknown} listener */
  listen(listener) {
    this.#listeners.push(listener);
  }

  send() {
    for (const listener of this.#listeners) listener();
  }
}

/** Ends early, and without an error, on an abort. @type {(ms: number, signal?: AbortSignal) => Promise<void>} */
export const pause = (ms, signal) =>
  new Promise((resolve) => {
    const end = () => (clearTimeout(timer), signal?.removeEventListener("abort", end), resolve());
    const timer = setTimeout(end, signal?.aborted ? 0 : ms);
    signal?.addEventListener("abort", end);
  });
