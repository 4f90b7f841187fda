// An answer as Markdown. The service parses it; as it grows, only the blocks that may still change are sent again.
import { call, mayPass } from "../core/api.js";
import { copyButton } from "../core/clipboard.js";
import { h } from "../core/dom.js";
import { pause } from "../core/signal.js";

const LEAST_PAUSE_MS = 60;
const PAUSE_MS_PER_CHAR = 0.02;
const MOST_PAUSE_MS = 1000;
const RETRY_MS = 3000;
const TAGS = new Set("div p br hr em strong s code span blockquote ul ol li thead tbody tr th td".split(" "));

/** @type {WeakMap<ViewElement, View>} */
const dressed = new WeakMap();

/** @param {View} node @returns {string} */
const textOf = (node) => (Array.isArray(node) ? childrenOf(node).map(textOf).join("") : node || "");
/** @param {ViewElement} node */
const childrenOf = ([, , ...children]) => children;

/** The same view for the same block, so that `patch` skips it. @param {View} block */
function viewOfBlock(block) {
  if (!Array.isArray(block)) return block;
  if (!dressed.has(block)) dressed.set(block, dress(block));
  return dressed.get(block);
}

/** Only the tags and attributes that are named here reach the page. @param {View} node @returns {View} */
function dress(node) {
  if (!Array.isArray(node)) return node;
  const [tag, { class: kind, value, href, title, label }] = node;
  const children = childrenOf(node).map(dress);
  if (TAGS.has(tag)) return [tag, { class: kind, value }, ...children];
  // Below the page's own heading.
  if (/^h[1-6]$/.test(tag)) return h(`h${Math.min(6, Number(tag[1]) + 1)}`, {}, ...children);
  if (tag === "table") return h("div", { class: "scrolls", tabindex: 0 }, h("table", {}, ...children));
  if (tag === "a" && /^(https?|mailto):/i.test(String(href))) {
    return h("a", { href, title: title || href, target: "_blank", rel: "noopener noreferrer" }, ...children);
  }
  if (tag !== "pre") return textOf(node);
  const copy = copyButton("Copy code", () => textOf(node));
  const head = h("div", { class: "code-head" }, h("span", {}, String(label)), copy);
  return h("div", { class: "code-block" }, head, h("pre", { tabindex: 0 }, ["code", {}, ...children]));
}

export class Markdown {
  /**
   * The blocks of `#shown`. The first `#settled` of them, which take up `#offset` characters, are final.
   * @type {View[]}
   */
  blocks = [];
  #shown = "";
  #settled = 0;
  #offset = 0;
  #wanted = "";
  #isWorking = false;
  #isFailing = false;
  #isClosed = false;
  #language;
  #changed;

  /** @param {Reply} reply @param {string} answer @param {() => void} changed */
  constructor({ language, rendered }, answer, changed) {
    this.#language = language;
    this.#changed = changed;
    if (rendered?.length === answer.length) [this.blocks, this.#shown] = [rendered.blocks, answer];
  }

  get isWhole() {
    return this.#shown === this.#wanted;
  }

  close() {
    this.#isClosed = true;
  }

  /** Text that the service has not parsed is shown as it is, unless that is about to happen. @param {string} answer */
  views(answer) {
    this.#wanted = answer;
    if (!answer.startsWith(this.#shown)) [this.blocks, this.#shown, this.#settled, this.#offset] = [[], "", 0, 0];
    if (!this.isWhole && !this.#isWorking) this.#catchUp();
    if (this.isWhole || (this.#shown && !this.#isFailing)) return this.blocks.map(viewOfBlock);
    const rest = h("p", { class: "plain" }, answer.slice(this.#offset));
    return [...this.blocks.slice(0, this.#settled).map(viewOfBlock), rest];
  }

  async #catchUp() {
    this.#isWorking = true;
    while (!this.isWhole && !this.#isClosed) {
      const began = performance.now();
      try {
        await this.#parse(this.#wanted);
        this.#isFailing = false;
      } catch (error) {
        this.#isFailing = true;
        this.#isClosed ||= !mayPass(error);
      }
      this.#changed();
      // A long block is parsed and laid out whole each time, so it is sent less often, as it is to a busy service.
      const cost = PAUSE_MS_PER_CHAR * (this.#shown.length - this.#offset) + 3 * (performance.now() - began);
      const rest = Math.min(MOST_PAUSE_MS, LEAST_PAUSE_MS + cost);
      await pause(this.#isFailing ? RETRY_MS : rest);
    }
    this.#isWorking = false;
  }

  /** @param {string} answer */
  async #parse(answer) {
    const text = answer.slice(this.#offset);
    const tree = await call("POST", "web/markdown", { body: JSON.stringify({ text, language: this.#language }) });
    if (!this.#wanted.startsWith(answer)) return;
    this.blocks = [...this.blocks.slice(0, this.#settled), ...tree.blocks];
    this.#shown = answer;
    this.#settled += tree.settled_blocks;
    this.#offset += text.split(/(\r\n?|\n)/, 2 * tree.settled_lines).join("").length;
  }
}
