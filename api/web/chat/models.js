// The choice of a model.
import { call } from "../core/api.js";
import { byId, h, patch } from "../core/dom.js";
import { polled, service } from "../core/service.js";
import { Signal } from "../core/signal.js";
import { showDefaults } from "../settings/form.js";

const select = byId("model", HTMLSelectElement);
let defaultsOf = "";

export const modelChanged = new Signal();
export const currentModel = () => service.models.find(({ id }) => id === select.value);

/** @type {(model: string, signal?: AbortSignal) => Promise<{chat_format: Markup, default_generation_settings: any}>} */
export const propsOf = (model, signal) => call("GET", `props?${new URLSearchParams({ model })}`, { signal });

/** @param {Model} model */
const option = ({ id, state }) => h("option", { key: id, value: id }, state === "ready" ? id : `${id} (${state})`);

async function draw() {
  const models = service.models.filter(({ architecture }) => architecture.output_modalities.includes("text"));
  const wanted = select.value || localStorage.getItem("model");
  patch(select, models.length ? models.map(option) : [h("option", { value: "" }, "No model")]);
  const chosen = models.find(({ id }) => id === wanted) ?? models[0];
  if (chosen && select.value !== chosen.id) select.value = chosen.id;
  modelChanged.send();
  if (!chosen || chosen.id === defaultsOf) return;
  const props = await propsOf(chosen.id).catch(() => null);
  if (!props || chosen.id !== select.value) return;
  showDefaults(props.default_generation_settings.params);
  defaultsOf = chosen.id;
}

export function setUpModels() {
  polled.listen(draw);
  select.onchange = () => {
    localStorage.setItem("model", select.value);
    draw();
  };
}
