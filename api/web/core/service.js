// What the page knows of the service. One poll keeps it fresh, and is the only judge of whether the service is well.
import { call, explain, Refusal } from "./api.js";
import { keyChanged } from "./key.js";
import { pause, Signal } from "./signal.js";

const POLL_MS = 2000;

export const service = {
  /** @type {Fleet | null} */
  fleet: null,
  /** @type {Model[]} */
  models: [],
  /** Empty while all is well. */
  trouble: "",
  needsKey: false,
};
export const polled = new Signal();
export const firstPoll = new Promise((resolve) => polled.listen(() => resolve(null)));

let interrupt = new AbortController();
export const pollNow = () => interrupt.abort();

export async function watchService() {
  keyChanged.listen(() => ((service.fleet = null), pollNow()));
  document.addEventListener("visibilitychange", pollNow);
  addEventListener("online", pollNow);
  for (;;) {
    const { signal } = (interrupt = new AbortController());
    if (!document.hidden) await poll(signal);
    await pause(POLL_MS, signal);
  }
}

/** @param {AbortSignal} signal */
async function poll(signal) {
  try {
    const [fleet, { data }] = await Promise.all(
      ["v1/status", "v1/models"].map((path) => call("GET", path, { signal })),
    );
    Object.assign(service, { fleet, models: data, trouble: "", needsKey: false });
  } catch (error) {
    if (signal.aborted) return;
    Object.assign(service, { trouble: explain(error), needsKey: error instanceof Refusal && error.status === 401 });
  }
  polled.send();
}
