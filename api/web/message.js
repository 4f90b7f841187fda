// One message on the page. A reply is {raw, markup, thinking, verbatim, job, ...}; it has ended once `ended` is set.
import { count, element, formatted } from "./dom.js";

// `markup` is the `chat_format` of /props.
export const opensThought = (prompt, markup) => Boolean(markup?.thought) && prompt.trimEnd().endsWith(markup.thought.start);

export function partsOf({ raw, markup, thinking }) {
  const unwrapped = (text) => (markup?.wrappers ?? []).reduce((rest, wrapper) => rest.replaceAll(wrapper, ""), text);
  const { start, end } = markup?.thought ?? {};
  const opened = Boolean(start) && raw.trimStart().startsWith(start);
  if (!thinking && !opened) return { thought: "", answer: unwrapped(raw) };
  const [thought, ...rest] = (opened ? raw.trimStart().slice(start.length) : raw).split(end);
  const answer = unwrapped(rest.join(end).replace(/^\n{1,2}/, ""));
  return { thought: thought.trim(), answer, stillThinking: !rest.length };
}

export const questionView = (question) => element("li", { className: "user text" }, question);

export class ReplyView {
  #summary = element("summary");
  #thought = element("div", { className: "text" });
  #fold = element("details", { className: "thought" }, this.#summary, this.#thought);
  #answer = element("div", { className: "answer text" });
  #error = element("p", { className: "error", role: "alert" });
  #progress = element("progress", { ariaLabel: "Prompt read" });
  #figures = element("span", { className: "figures" });
  again = element("button", { type: "button", hidden: true }, "Regenerate");
  node = element("li", { className: "assistant" }, this.#fold, this.#answer, this.#error,
    element("footer", {}, this.#progress, this.#figures, this.again));

  show(reply) {
    const { thought, answer, stillThinking } = partsOf(reply);
    this.#fold.hidden = !thought;
    this.#summary.textContent = stillThinking && !reply.ended ? "Thinking…" : "Thought";
    this.#thought.textContent = thought;
    // What a grammar or schema has shaped is shown to the letter.
    this.#answer.replaceChildren(...(reply.verbatim && answer ? [element("pre", {}, answer)] : formatted(answer)));
    this.#error.hidden = !reply.error;
    this.#error.textContent = reply.error ?? "";
    this.#progress.hidden = Boolean(reply.ended || reply.tokens || !reply.progress);
    if (reply.progress) this.#progress.value = reply.progress.processed / reply.progress.total;
    this.#figures.textContent = figuresOf(reply);
    this.node.ariaBusy = String(!reply.ended);
  }
}

function figuresOf({ ended, done, stopped, broken, tokens, progress, place, blocked }) {
  if (done) return resultOf(done);
  if (ended) return stopped ? `Stopped after ${count(tokens, "token")}` : "";
  if (broken) return "Reconnecting…";
  if (tokens) return count(tokens, "token");
  if (progress) return `Reading the prompt: ${progress.processed.toLocaleString("en")} of ${count(progress.total, "token")}`;
  return blocked ?? (place ? `Number ${place} in the queue` : "Starting…");
}

function resultOf({ usage, timings, finish_reason }) {
  return [
    count(usage.completion_tokens, "token") + (finish_reason === "length" ? " (limit reached)" : ""),
    timings.predicted_per_second > 0 && `${timings.predicted_per_second.toFixed(1)} tokens/s`,
    `prompt ${usage.prompt_tokens} in ${(timings.prompt_ms / 1000).toFixed(2)} s, ${timings.cache_n} cached`,
    timings.draft_n > 0 && `${timings.draft_n_accepted} of ${count(timings.draft_n, "draft")} kept`,
  ].filter(Boolean).join(" · ");
}
