// Where a question is written. Each chat keeps its own draft.
import { advanced } from "../chats/replies.js";
import { explain } from "../core/api.js";
import { button, byId, fitHeight, h, hasTouchKeyboard, isSendKey, oncePerBeat, patch } from "../core/dom.js";
import { whole } from "../core/format.js";
import { polled, service } from "../core/service.js";
import { attachmentOf, attachmentsView } from "./attachments.js";
import { currentModel, modelChanged } from "./models.js";
import { followEnd } from "./scroll.js";
import { ask, branch, changed, newQuestion, notify, runningReply, session, stopReply } from "./session.js";

const NEARLY_FULL = 0.85;
const DOUBLE_TAP_MS = 400;
const draft = byId("draft", HTMLTextAreaElement);

/** By chat. @type {Map<string, Attachment[]>} */
const attached = new Map();
/** The chat whose draft the field holds. @type {string | null} */
let draftOf = null;
let lastClick = -Infinity;

const attachments = (chat = session.id) => attached.get(chat) ?? [];
const savedText = (chat = session.id) => sessionStorage.getItem(`draft:${chat}`) ?? "";
const isBusy = () => Boolean(session.sending ?? runningReply());

/** @type {(chat: string, text: string, files?: Attachment[]) => void} */
function saveDraft(chat, text, files = attachments(chat)) {
  attached.set(chat, files);
  if (text) sessionStorage.setItem(`draft:${chat}`, text);
  else sessionStorage.removeItem(`draft:${chat}`);
}

export function focusDraft() {
  // A phone's keyboard would cover the chat.
  if (!hasTouchKeyboard()) draft.focus();
}

function moveToNewChat() {
  saveDraft("", [savedText(""), savedText()].filter(Boolean).join("\n\n"), [...attachments(""), ...attachments()]);
  saveDraft(session.id, "", []);
  location.hash = "";
}

function send() {
  const [chat, text, files] = [session.id, draft.value, attachments()];
  if (isBusy() || (!text.trim() && !files.length)) return;
  const question = newQuestion(branch().at(-1)?.id ?? "", text, files);
  function accepted() {
    // What was added meanwhile stays.
    const typed = savedText(chat);
    const others = attachments(chat).filter((file) => !files.includes(file));
    saveDraft(chat, "", []);
    saveDraft(question.chat, typed.startsWith(text) ? typed.slice(text.length) : typed, others);
    draftOf = null;
    followEnd();
    draw();
  }
  ask(question, { accepted });
}

/** @param {Iterable<File>} files */
async function attach(files) {
  const chat = session.id;
  const complaints = [];
  for (const file of [...files]) {
    try {
      const attachment = await attachmentOf(file, currentModel());
      attached.set(chat, [...attachments(chat), attachment]);
    } catch (error) {
      complaints.push(explain(error));
    }
  }
  notify(complaints.length ? { text: complaints.join("\n") } : null);
}

/** @param {Attachment} file */
function detach(file) {
  attached.set(
    session.id,
    attachments().filter((each) => each !== file),
  );
  notify(null);
  focusDraft();
}

function contextViews() {
  const reply = branch()
    .filter((message) => message.role === "assistant")
    .findLast((each) => each.promptTokens);
  const max = currentModel()?.max_model_len;
  if (!reply || !max) return [];
  const value = reply.promptTokens + reply.tokens;
  const meter = h("progress", {
    "aria-label": "Context used",
    value,
    max,
    class: value > NEARLY_FULL * max && "warning",
  });
  return [meter, `${whole(value)} / ${whole(max)} tokens`];
}

function noticeViews() {
  const { notice } = session;
  if (!notice) return [];
  return [
    h("span", { class: "plain" }, notice.text),
    notice.shorten && button("Leave out the oldest messages", notice.shorten),
    notice.shorten && button("Go on in a new chat", moveToNewChat),
  ];
}

function draw() {
  if (draftOf !== session.id) {
    draftOf = session.id;
    draft.value = savedText();
    fitHeight(draft);
  }
  patch(byId("attached"), [attachmentsView(attachments(), detach)]);
  patch(byId("context"), contextViews());
  patch(byId("notice"), noticeViews());
  byId("send").hidden = isBusy();
  byId("stop").hidden = !isBusy();
  const kinds = currentModel()?.architecture.input_modalities.includes("image") ? "images or text files" : "text files";
  byId("attach").title = byId("attach").ariaLabel = `Attach ${kinds}`;
}

/**
 * Send and Stop take each other's place, so the second click of a double one would undo the first.
 * @type {(act: () => void) => (event: MouseEvent) => void}
 */
const onSingleClick = (act) => (event) => {
  focusDraft();
  if (event.detail > 1 || (event.detail && event.timeStamp - lastClick < DOUBLE_TAP_MS)) return;
  lastClick = event.timeStamp;
  act();
};

function setUpAttaching() {
  const picker = byId("attach-file", HTMLInputElement);
  byId("attach").onclick = () => picker.click();
  picker.onchange = () => {
    attach(picker.files ?? []);
    picker.value = "";
  };
  draft.onpaste = (event) => {
    // A spreadsheet's cells come as text and as a picture of them.
    if (!event.clipboardData?.files.length || event.clipboardData.types.includes("text/plain")) return;
    event.preventDefault();
    attach(event.clipboardData.files);
  };
  document.ondragover = document.ondrop = (event) => {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    if (event.type === "drop") attach(event.dataTransfer.files);
  };
}

export function setUpComposer() {
  changed.listen(draw);
  modelChanged.listen(draw);
  advanced.listen(oncePerBeat(draw));
  polled.listen(() => session.notice?.passes && !service.trouble && currentModel() && notify(null));
  byId("send").onclick = onSingleClick(send);
  byId("stop").onclick = onSingleClick(stopReply);
  draft.oninput = () => {
    fitHeight(draft);
    saveDraft(session.id, draft.value);
  };
  draft.onkeydown = (event) => {
    if (!isSendKey(event)) return;
    event.preventDefault();
    send();
  };
  setUpAttaching();
  // Something may have been typed before this script came.
  if (draft.value) saveDraft("", draft.value);
  draw();
}
