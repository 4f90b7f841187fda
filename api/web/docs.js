// Shows the OpenAPI description: each route, its parameters and its body's fields, and a form that tries it.
import { call, explain, textOf } from "./core/api.js";
import { byId, h, patch } from "./core/dom.js";
import { currentKey } from "./core/key.js";
import { applyTheme } from "./core/theme.js";

/** A JSON Schema, or another part of the description. @typedef {Record<string, any>} Schema */

const BOUNDS = {
  minimum: "≥",
  exclusiveMinimum: ">",
  maximum: "≤",
  exclusiveMaximum: "<",
  maxItems: "items ≤",
  maxLength: "length ≤",
};
/** @type {Record<string, Schema>} */
let schemas = {};

/** @type {(schema: Schema) => string | undefined} */
const named = (schema) => schema.$ref?.split("/").pop();
/** @type {(schema: Schema) => Schema[] | undefined} */
const choices = (schema) =>
  (schema.anyOf ?? schema.oneOf)?.filter((/** @type {Schema} */ choice) => choice.type !== "null");

/** @param {Schema} schema @returns {string} */
function typeOf(schema) {
  /** @type {unknown[] | undefined} */
  const values = "const" in schema ? [schema.const] : schema.enum;
  const listed = choices(schema)?.map(typeOf) ?? values?.map((value) => JSON.stringify(value));
  if (listed) return listed.join(" | ");
  const bounds = Object.entries(BOUNDS).filter(([key]) => Math.abs(schema[key]) <= Number.MAX_SAFE_INTEGER);
  const type = named(schema) ?? (schema.type === "array" ? `[${typeOf(schema.items ?? {})}]` : (schema.type ?? "any"));
  return bounds.length ? `${type} (${bounds.map(([key, sign]) => `${sign} ${schema[key]}`).join(", ")})` : type;
}

/** @type {(schema: Schema) => string[] | string} */
const namesIn = (schema) => named(schema) ?? (choices(schema) ?? [schema.items].filter(Boolean)).flatMap(namesIn);

/** Filled when it is opened, since an object may hold its own kind. @type {(title: View[], fill: () => View[]) => View} */
function section(title, fill) {
  const summary = h("summary", {}, ...title);
  return h(
    "details",
    { ontoggle: (/** @type {{target: Element}} */ { target }) => patch(target, [summary, ...fill()]) },
    summary,
  );
}

/** @param {Schema} schema @returns {View} */
function fields({ properties = {}, required = [] }) {
  const names = [...new Set([...required, ...Object.keys(properties)])];
  return (
    names.length > 0 &&
    h(
      "dl",
      {},
      ...names.flatMap((name) => {
        const schema = properties[name],
          hasDefault = schema.default != null && !named(schema);
        const note = required.includes(name)
          ? ", required"
          : hasDefault
            ? `, default ${JSON.stringify(schema.default)}`
            : "";
        return [h("dt", {}, h("code", {}, name)), h("dd", {}, typeOf(schema) + note, ...objects(schema))];
      }),
    )
  );
}

/** @param {Schema} schema */
const objects = (schema) =>
  [...new Set([namesIn(schema)].flat())].map((name) => section([name], () => [fields(schemas[name])]));

/** @type {(method: string, path: string, hasBody: boolean) => View} */
function trial(method, path, hasBody) {
  let running = new AbortController();
  /** @param {SubmitEvent} event */
  async function onsubmit(event) {
    event.preventDefault();
    running.abort();
    const { signal } = (running = new AbortController()),
      form = /** @type {HTMLFormElement} */ (event.target);
    const given = new FormData(form),
      key = String(given.get("key")).trim(),
      answer = form.getElementsByTagName("pre")[0];
    try {
      const headers = key ? { "X-Api-Key": key } : undefined;
      const response = await fetch(`.${given.get("path")}`, { method, headers, signal, body: given.get("body") });
      answer.textContent = `${response.status}\n`;
      for await (const text of textOf(response)) answer.append(text);
    } catch (error) {
      if (!signal.aborted) answer.textContent = explain(error);
    }
  }
  const code = { class: "code", spellcheck: "false", autocapitalize: "none", autocorrect: "off" };
  return h(
    "form",
    { onsubmit },
    h("label", {}, "Path", h("input", { ...code, name: "path", value: path })),
    h(
      "label",
      {},
      "API key, if there are keys",
      h("input", { name: "key", type: "password", autocomplete: "off", value: currentKey() }),
    ),
    hasBody && h("label", {}, "Body", h("textarea", { ...code, name: "body", rows: 4 }, "{}")),
    h("button", { class: "primary" }, "Send"),
    h("pre", { tabindex: 0 }),
  );
}

/** @type {(method: string, path: string, operation: Schema) => View} */
function route(method, path, { requestBody, parameters = [], description = "" }) {
  const body = requestBody?.content["application/json"]?.schema;
  const properties = Object.fromEntries(
    parameters.map((/** @type {Schema} */ each) => [`${each.name} (${each.in})`, each.schema]),
  );
  const [, summary, rest] = description.match(/^(.*?(?:\.(?=\s)|$))\s*(.*)/s);
  return section([h("code", {}, `${method} ${path}`), " ", h("span", { class: "quiet" }, summary)], () => [
    rest && h("p", {}, rest),
    fields({ properties }),
    ...objects(body ?? {}),
    // The form cannot upload a file.
    (body || !requestBody) && trial(method, path, Boolean(body)),
  ]);
}

applyTheme();
try {
  const { paths, components } = await call("GET", "openapi.json");
  schemas = components.schemas;
  patch(
    byId("routes"),
    Object.entries(paths).flatMap(([path, operations]) =>
      Object.entries(operations).map(([method, operation]) => route(method.toUpperCase(), path, operation)),
    ),
  );
} catch (error) {
  byId("notice").textContent = explain(error);
}
