// Calls to the service. Addresses are relative, so the page also works behind a path prefix.
import { byId } from "./dom.js";

const RETRY_MS = 1000;

// The service answered, and said no. Any other error means that it could not be reached.
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
export const explain = (error) => (error instanceof Refusal ? error.message : "The service cannot be reached.");

let asking = null;

// Requests that are refused together share one dialog.
function askForKey(complaint) {
  asking ??= new Promise((resolve) => {
    const dialog = byId("key-dialog");
    dialog.querySelector(".error").textContent = complaint;
    dialog.onclose = () => {
      const field = dialog.querySelector("input");
      if (field.validity.valid) sessionStorage.setItem("key", field.value.trim());
      field.value = "";
      asking = null;
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

async function send(path, { headers, ...options }) {
  for (;;) {
    const key = sessionStorage.getItem("key");
    const response = await fetch(path, { ...options, headers: { ...headers, ...(key && { "X-Api-Key": key }) } });
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    const message = body?.error?.message ?? `The service answered ${response.status}.`;
    if (response.status !== 401) throw new Refusal(response.status, message);
    if (key === sessionStorage.getItem("key")) await askForKey(key ? message : "");
  }
}

export async function call(method, path, body) {
  const headers = body && { "Content-Type": "application/json" };
  return (await send(path, { method, headers, body: body && JSON.stringify(body) })).json();
}

// A job's events from its first on, as {event, data}. A stream that breaks is taken up where it stopped.
// EventSource would do that too, but it cannot send a key.
export async function* jobEvents(id, signal) {
  let lastId = "";
  for (;;) {
    try {
      const response = await send(`v1/jobs/${id}/events`, { signal, headers: { "Last-Event-ID": lastId } });
      for await (const frame of frames(response.body)) {
        lastId = frame.id;
        yield { event: frame.event, data: JSON.parse(frame.data) };
        if (frame.event === "done" || frame.event === "error") return;
      }
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof Refusal && error.status < 500 && error.status !== 429) throw error;
    }
    yield { event: "broken" };
    await pause(RETRY_MS);
  }
}

async function* frames(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let held = "";
  for (let read; !(read = await reader.read()).done; ) {
    const blocks = (held + read.value).split("\n\n");
    held = blocks.pop();
    for (const block of blocks) {
      const frame = Object.fromEntries(block.split("\n").map((line) => line.split(/: (.*)/s, 2)));
      if (frame.data) yield frame;
    }
  }
}
