// Starts the page, and shows what the address names: #chat/ID, #fleet, or a new chat.
import { focusDraft, setUpComposer } from "./chat/composer.js";
import { redraw, setUpConversation } from "./chat/conversation.js";
import { setUpModels } from "./chat/models.js";
import { followEnd, setUpScroll } from "./chat/scroll.js";
import { openChat, reload, stopReply } from "./chat/session.js";
import { markCurrent, setUpList } from "./chats/list.js";
import { followReplies } from "./chats/replies.js";
import { stored } from "./chats/store.js";
import { adoptTabConversation } from "./chats/transfer.js";
import { setUpAccess } from "./core/access.js";
import { explain } from "./core/api.js";
import { byId, isComposing } from "./core/dom.js";
import { watchService } from "./core/service.js";
import { closeDrawer, setUpShell } from "./core/shell.js";
import { toast } from "./core/toast.js";
import { refreshFleet, setUpFleet } from "./fleet/view.js";
import { setUpSettings } from "./settings/form.js";

async function route() {
  const isFleet = location.hash === "#fleet",
    id = decodeURIComponent(location.hash.match(/^#chat\/(.*)/)?.[1] ?? "");
  byId("fleet-view").hidden = !isFleet;
  for (const part of ["chat", "model"]) byId(part).hidden = isFleet;
  byId("open-fleet").ariaCurrent = isFleet ? "page" : null;
  markCurrent(id);
  redraw();
  if (isFleet) return refreshFleet();
  await openChat(id);
  followEnd();
  focusDraft();
}

/** Escape does one thing, and stops a reply only if it has nothing to close. @param {KeyboardEvent} event */
function onEscape(event) {
  if (event.key !== "Escape" || event.repeat || event.defaultPrevented || isComposing(event)) return;
  if (document.querySelector("dialog[open]") || closeDrawer()) return;
  if (!byId("chat").hidden && !document.activeElement?.matches("select, input, aside *")) stopReply();
}

// An error that nothing expected must not pass unseen.
addEventListener("unhandledrejection", ({ reason }) => toast(explain(reason)));
addEventListener("error", ({ error }) => error && toast(explain(error)));
addEventListener("hashchange", route);
addEventListener("keydown", onEscape);
byId("chats-panel").onclick = ({ target }) => void (target instanceof Element && target.closest("a") && closeDrawer());
stored.listen(reload);

setUpShell();
setUpAccess();
setUpSettings();
setUpModels();
setUpScroll();
setUpConversation();
setUpComposer();
setUpFleet();
watchService();
setUpList();
followReplies();
const adopted = await adoptTabConversation();
if (adopted) location.replace(`#chat/${adopted}`);
else route();
