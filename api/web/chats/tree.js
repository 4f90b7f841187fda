// A chat is a tree of messages, of which one branch is shown.

export class Tree {
  /** @type {Map<string, Message>} */
  #byId = new Map();
  /** @type {Map<string, Message[]>} */
  #children = new Map();

  /** @param {Message[]} messages */
  constructor(messages) {
    for (const message of messages.toSorted((a, b) => a.created - b.created)) {
      this.#byId.set(message.id, message);
      this.#children.set(message.parent, [...this.childrenOf(message.parent), message]);
    }
  }

  /** Oldest first. @param {string} id */
  childrenOf(id) {
    return this.#children.get(id) ?? [];
  }

  /** From the first question down to `id`. @param {string} id */
  pathTo(id) {
    const path = [];
    for (let at = this.#byId.get(id); at; at = this.#byId.get(at.parent)) path.push(at);
    return path.reverse();
  }

  /** The branch through `id`, which goes on by the newest of each fork. @param {string} id */
  branch(id) {
    const path = this.pathTo(id);
    for (let next; (next = this.childrenOf(path.at(-1)?.id ?? "").at(-1)); ) path.push(next);
    return path;
  }
}

/** @param {string} prompt @param {Markup} markup */
export const opensThought = (prompt, markup) =>
  Boolean(markup?.thought && prompt.trimEnd().endsWith(markup.thought.start));

/** @param {Reply} reply */
export function partsOf({ raw, markup, thinking }) {
  /** @param {string} text */
  const unwrapped = (text) => (markup?.wrappers ?? []).reduce((rest, wrapper) => rest.replaceAll(wrapper, ""), text);
  const { start, end } = markup?.thought ?? { start: "", end: "" };
  const opened = Boolean(start) && raw.trimStart().startsWith(start);
  if (!thinking && !opened) return { thought: "", answer: unwrapped(raw), stillThinking: false };
  const [thought, ...rest] = (opened ? raw.trimStart().slice(start.length) : raw).split(end);
  const answer = unwrapped(rest.join(end).replace(/^\n{1,2}/, ""));
  return { thought: thought.trim(), answer, stillThinking: !rest.length };
}

/** In a fence that nothing in `text` can close. @param {string} text */
export function fenced(text, language = "") {
  const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${fence}${language}\n${text.replace(/\n$/, "")}\n${fence}`;
}

/** A question as the model reads it, but for its images. @param {Question} question */
export function wordingOf({ text, attachments }) {
  const files = attachments.flatMap((file) =>
    file.text === undefined ? [] : `File: ${file.name}\n${fenced(file.text)}`,
  );
  return [...files, text].filter(Boolean).join("\n\n");
}

const TITLE_CHARS = 60;

/** @param {Question} question */
export function titleOf({ text, attachments }) {
  const words = text.trim().slice(0, 1000).replace(/\s+/g, " ") || attachments[0]?.name || "Chat";
  const letters = [...new Intl.Segmenter().segment(words)].map(({ segment }) => segment);
  return letters.length > TITLE_CHARS ? `${letters.slice(0, TITLE_CHARS).join("").trimEnd()}…` : words;
}
