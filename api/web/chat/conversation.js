// Draws the open chat's branch.
import { manage } from "../chats/list.js";
import { advanced, setInView, waitOf } from "../chats/replies.js";
import { saveReply } from "../chats/store.js";
import { partsOf } from "../chats/tree.js";
import { copyButton } from "../core/clipboard.js";
import { button, byId, h, iconButton, oncePerBeat, oncePerFrame, patch } from "../core/dom.js";
import { count, dotted } from "../core/format.js";
import { polled, service } from "../core/service.js";
import { figuresOf, filledContext } from "./figures.js";
import { Markdown } from "./markdown.js";
import { currentModel, modelChanged } from "./models.js";
import { branchesView, keyOf, questionView } from "./question.js";
import { skipMore } from "./request.js";
import { followEnd } from "./scroll.js";
import { ask, branch, changed, runningReply, session } from "./session.js";

/** Of the replies in view. @type {Map<string, Markdown>} */
const markdowns = new Map();
let wasRunning = "";

export const redraw = oncePerFrame(draw);
const drawGrowth = oncePerBeat(draw);

function draw() {
  const messages = branch();
  const views = messages.map((each, at) =>
    each.role === "user" ? questionView(each) : replyView(each, messages.slice(0, at)),
  );
  const skip = messages.findLast((message) => message.role === "assistant")?.skip ?? 0;
  const divider = h(
    "li",
    { key: "skipped", class: "divider" },
    `The model is not sent the ${count(skip, "turn")} above`,
  );
  patch(byId("messages"), skip ? views.toSpliced(2 * skip, 0, divider) : views);
  for (const [id, markdown] of markdowns) {
    if (messages.some((message) => message.id === id)) continue;
    markdown.close();
    markdowns.delete(id);
  }
  drawFrame(messages.at(-1));
}

/** @param {Message} [last] */
function drawFrame(last) {
  const isShown = !byId("chat").hidden;
  const running = runningReply()?.id ?? "";
  setInView(isShown ? running : "");
  if (!running && last?.id === wasRunning && last.role === "assistant")
    patch(byId("announcer"), [partsOf(last).answer]);
  wasRunning = running;
  byId("welcome").hidden = Boolean(session.id);
  byId("manage-chat").hidden = !isShown || !session.chat;
  const title = isShown ? session.chat?.title : "Fleet";
  patch(byId("title"), [title ?? "New chat"]);
  const tabTitle = title ? `${title} · bonsaiq` : "bonsaiq";
  if (document.title !== tabTitle) document.title = tabTitle;
}

/** @type {(reply: Reply, answer: string) => View[]} */
function answerViews(reply, answer) {
  const markdown = markdowns.get(reply.id) ?? new Markdown(reply, answer, drawGrowth);
  markdowns.set(reply.id, markdown);
  const views = markdown.views(answer);
  if (reply.state !== "running" && markdown.isWhole && reply.rendered?.length !== answer.length) {
    reply.rendered = { length: answer.length, blocks: markdown.blocks };
    saveReply(reply);
  }
  return views;
}

/** @type {(reply: Reply, path: Message[]) => ViewElement} */
function replyView(reply, path) {
  const { thought, answer, stillThinking } = partsOf(reply);
  const wait = waitOf(reply);
  const isRunning = reply.state === "running";
  const progress = isRunning && !reply.tokens && wait.progress;
  const model = reply.model !== (currentModel()?.id ?? reply.model) && reply.model;
  const fewer = skipMore(path, reply.skip);
  /** @type {(skip: number) => unknown} */
  const retry = (skip) => ask(/** @type {Question} */ (path.at(-1)), { skip, accepted: followEnd });
  return h(
    "li",
    { key: keyOf(reply), class: "assistant", "aria-busy": String(isRunning) },
    thought &&
      h(
        "details",
        { class: "thought" },
        h("summary", {}, stillThinking && isRunning ? "Thinking…" : "Thought"),
        h("div", { class: "plain", dir: "auto" }, thought),
      ),
    h(
      "div",
      { class: reply.language === null ? "answer" : "answer verbatim", dir: "auto" },
      ...answerViews(reply, answer),
    ),
    reply.error && h("p", { class: "error", role: "alert" }, reply.error),
    filledContext(reply) &&
      h(
        "div",
        { class: "note" },
        h("span", {}, "The context is full, so the reply ends here."),
        fewer > reply.skip && button("Retry without the oldest messages", () => retry(fewer)),
        h("a", { class: "button", href: "#" }, "Start a new chat"),
      ),
    h(
      "div",
      { class: "actions" },
      branchesView(reply),
      !isRunning && answer && copyButton("Copy reply", () => answer),
      !isRunning && iconButton("retry", "Retry", (event) => event.detail < 2 && retry(reply.skip)),
      progress && h("progress", { "aria-label": "Prompt read", value: progress.processed, max: progress.total }),
      !progress && isRunning && h("span", { class: "pulse" }),
      h("span", { class: "figures" }, dotted(model, figuresOf(reply, wait, Boolean(service.trouble)))),
    ),
  );
}

export function setUpConversation() {
  changed.listen(draw);
  for (const signal of [advanced, polled, modelChanged]) signal.listen(drawGrowth);
  byId("manage-chat").onclick = () => session.chat && manage(session.chat);
}
