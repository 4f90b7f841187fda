// The conversation. Each reply is a job, which outlives the page, so after a reload it is simply read again.
import { call, explain, jobEvents, pause } from "./api.js";
import { byId } from "./dom.js";
import { opensThought, partsOf, questionView, ReplyView } from "./message.js";
import { BadSetting, readSettings, showErrorInPlace } from "./settings.js";

const QUEUE_POLL_MS = 700;

// [{question, reply}]. Each tab has its own.
let turns = JSON.parse(sessionStorage.getItem("turns") ?? "[]");
let lastView = null;
// Set while a job is being sent or followed.
let activity = null;

const save = () => sessionStorage.setItem("turns", JSON.stringify(turns));

export function restore() {
  render();
  if (turns.length && !turns.at(-1).reply.ended) return busy((signal) => follow(turns.at(-1).reply, signal));
}

// `accepted` is called once the service has taken the question. Until then nothing on the page changes.
export function ask(question, accepted, earlier = turns) {
  if (activity) return;
  return busy(async (signal) => {
    const reply = await submit(earlier, question);
    if (!reply) return;
    if (signal.aborted) return cancel(reply);
    turns = [...earlier, { question, reply }];
    save();
    render();
    accepted?.();
    await follow(reply, signal);
  });
}

export function stop() {
  const reply = turns.at(-1)?.reply;
  if (reply && !reply.ended) cancel(reply);
  else activity?.abort();
}

export function clear() {
  stop();
  activity?.abort();
  turns = [];
  save();
  render();
}

function cancel(reply) {
  reply.stopped = true;
  call("DELETE", `v1/jobs/${reply.job}`).catch((error) => (byId("notice").textContent = explain(error)));
}

async function busy(work) {
  activity = new AbortController();
  byId("notice").textContent = "";
  showControls();
  try {
    await work(activity.signal);
  } finally {
    activity = null;
    showControls();
  }
}

async function submit(earlier, question) {
  try {
    const { system, ...settings } = readSettings();
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...earlier.flatMap(messagesOf)];
    const body = { ...settings, model: byId("model").value, messages: [...messages, { role: "user", content: question }] };
    const { prompt } = await call("POST", "apply-template", body);
    const { chat_format: markup } = await call("GET", `props?${new URLSearchParams({ model: body.model })}`);
    const { id } = await call("POST", "v1/jobs", body);
    const verbatim = "grammar" in settings || "json_schema" in settings;
    return { job: id, raw: "", tokens: 0, markup, thinking: opensThought(prompt, markup), verbatim };
  } catch (error) {
    const message = error instanceof BadSetting ? error.message : explain(error);
    if (!showErrorInPlace(message)) byId("notice").textContent = message;
  }
}

function messagesOf({ question, reply }) {
  const { thought, answer } = partsOf(reply);
  // Where the template keeps the thought, the reply is then the very text that the worker has cached.
  return [{ role: "user", content: question }, { role: "assistant", content: answer, reasoning_content: thought || null }];
}

async function follow(reply, signal) {
  Object.assign(reply, { raw: "", tokens: 0, progress: null });
  const view = lastView;
  const show = oncePerFrame(() => keepingTheEndInView(() => view.show(reply)));
  watchQueue(reply, show, signal);
  try {
    for await (const { event, data } of jobEvents(reply.job, signal)) {
      reply.broken = event === "broken";
      if (event === "token") (reply.raw += data.text), (reply.tokens += data.tokens.length);
      if (event === "progress") reply.progress = data;
      if (event === "done") reply.done = data;
      if (event === "error" && !reply.stopped) reply.error = data.error.message;
      show();
    }
  } catch (error) {
    reply.error = explain(error);
  }
  reply.ended = true;
  save();
  keepingTheEndInView(() => view.show(reply));
  byId("announcer").textContent = partsOf(reply).answer;
}

async function watchQueue(reply, show, signal) {
  for (;;) {
    await pause(QUEUE_POLL_MS);
    if (signal.aborted || reply.ended || reply.tokens || reply.progress) return;
    const job = await call("GET", `v1/jobs/${reply.job}`).catch(() => null);
    Object.assign(reply, { place: job?.queue_position, blocked: job?.blocked });
    show();
  }
}

function render() {
  lastView = null;
  byId("messages").replaceChildren(
    ...turns.flatMap(({ question, reply }) => {
      lastView = new ReplyView();
      lastView.show(reply);
      lastView.again.onclick = () => ask(question, () => byId("draft").focus(), turns.slice(0, -1));
      return [questionView(question), lastView.node];
    }),
  );
  showControls();
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

function showControls() {
  byId("send").hidden = Boolean(activity);
  byId("stop").hidden = !activity;
  if (lastView) lastView.again.hidden = Boolean(activity);
}

// Unless the reader has scrolled up.
function keepingTheEndInView(change) {
  const scroller = byId("scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function oncePerFrame(draw) {
  let waiting = false;
  return () => {
    if (!waiting) requestAnimationFrame(() => ((waiting = false), draw()));
    waiting = true;
  };
}
