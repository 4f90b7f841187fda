import { call, explain, pause } from "./api.js";
import * as chat from "./chat.js";
import { byId, element } from "./dom.js";
import { showFleet, showFleetTrouble } from "./fleet.js";
import { setUpSettings, showDefaults } from "./settings.js";

const FLEET_POLL_MS = 1500;
const draft = byId("draft"), model = byId("model"), toggle = byId("toggle-panel");

function setUpControls() {
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    const question = draft.value;
    draft.focus();
    if (question.trim()) chat.ask(question, () => draft.value === question && (draft.value = ""));
  };
  draft.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("composer").requestSubmit();
  };
  byId("stop").onclick = () => (chat.stop(), draft.focus());
  byId("new-chat").onclick = () => (chat.clear(), (toggle.ariaExpanded = "false"), draft.focus());
  toggle.onclick = () => (toggle.ariaExpanded = String(toggle.ariaExpanded !== "true"));
  model.onchange = () => (localStorage.setItem("model", model.value), loadDefaults());
  document.onkeydown = (event) => {
    if (event.key === "Escape" && !byId("key-dialog").open) chat.stop();
  };
}

async function loadDefaults() {
  const props = await call("GET", `props?${new URLSearchParams({ model: model.value })}`).catch(() => null);
  if (props) showDefaults(props.default_generation_settings.params);
}

async function loadModels() {
  const names = (await call("GET", "v1/models")).data.map(({ id }) => id);
  if (String(names) === String([...model.options].map(({ value }) => value))) return;
  const wanted = localStorage.getItem("model");
  model.replaceChildren(...names.map((name) => element("option", { value: name, selected: name === wanted }, name)));
  await loadDefaults();
}

async function watchFleet() {
  for (; ; await pause(FLEET_POLL_MS)) {
    if (document.hidden) continue;
    try {
      showFleet(await call("GET", "v1/status"));
      await loadModels();
    } catch (error) {
      showFleetTrouble(explain(error));
    }
  }
}

setUpSettings();
setUpControls();
chat.restore();
watchFleet();
