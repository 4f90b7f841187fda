// A question, its editor, and the switch between branches.
import { copyButton } from "../core/clipboard.js";
import { button, byId, fitHeight, h, iconButton, isComposing, isSendKey } from "../core/dom.js";
import { attachmentsView } from "./attachments.js";
import { followEnd, stayPut } from "./scroll.js";
import { ask, changed, newQuestion, session, showBranch } from "./session.js";

let editing = { id: "", attachments: /** @type {Attachment[]} */ ([]) };

const editor = () => byId("editor", HTMLTextAreaElement);

/** Branches share an element, so the focus stays on the button that switched them. @param {Message} message */
export const keyOf = ({ chat, parent }) => `${chat}/${parent}`;

/** @param {Message} message */
export function branchesView(message) {
  const siblings = session.tree.childrenOf(message.parent);
  const at = siblings.findIndex(({ id }) => id === message.id);
  /** @type {(name: string, label: string, other?: Message) => View} */
  const step = (name, label, other) =>
    iconButton(name, label, () => other && (stayPut(), showBranch(other)), { "aria-disabled": String(!other) });
  const steps = [step("left", "Previous branch", siblings[at - 1]), step("right", "Next branch", siblings[at + 1])];
  return siblings.length > 1 && h("span", { class: "branches" }, steps[0], `${at + 1} / ${siblings.length}`, steps[1]);
}

/** @param {Question} question */
export function questionView(question) {
  const attributes = { key: keyOf(question), class: "user" };
  if (editing.id === question.id) return h("li", attributes, editorView(question));
  return h(
    "li",
    attributes,
    attachmentsView(question.attachments),
    question.text && h("div", { class: "bubble plain", dir: "auto" }, question.text),
    h(
      "div",
      { class: "actions" },
      copyButton("Copy question", () => question.text),
      iconButton("edit", "Edit question", () => beginEdit(question)),
      branchesView(question),
    ),
  );
}

/** @param {Question} question */
function beginEdit({ id, attachments }) {
  editing = { id, attachments };
  stayPut();
  changed.send();
  fitHeight(editor());
  editor().focus();
  editor().selectionStart = editor().value.length;
}

function endEdit() {
  editing = { id: "", attachments: [] };
  changed.send();
  byId("scroller").focus();
}

/** @param {Question} question */
function editorView(question) {
  function send() {
    if (!editor().value.trim() && !editing.attachments.length) return;
    ask(newQuestion(question.parent, editor().value, editing.attachments), {
      accepted: () => (endEdit(), followEnd()),
    });
  }
  /** @param {KeyboardEvent} event */
  function onkeydown(event) {
    const act = isSendKey(event) ? send : event.key === "Escape" && !isComposing(event) && endEdit;
    if (!act) return;
    event.preventDefault();
    act();
  }
  /** @param {Attachment} file */
  function remove(file) {
    editing.attachments = editing.attachments.filter((each) => each !== file);
    changed.send();
  }
  const field = { id: "editor", "aria-label": "Edited question", dir: "auto", rows: 1 };
  return h(
    "div",
    { key: "editor", class: "editor" },
    attachmentsView(editing.attachments, remove),
    h("textarea", { ...field, onkeydown, oninput: () => fitHeight(editor()) }, question.text),
    h(
      "div",
      { class: "buttons" },
      button("Cancel", endEdit),
      button("Send as a new branch", send, { class: "primary" }),
    ),
  );
}
