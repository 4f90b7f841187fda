// Shows the OpenAPI description: each route, its parameters and its body's fields, and a form that tries it.
import { byId, element } from "./dom.js";

const BOUNDS = { minimum: "≥", exclusiveMinimum: ">", maximum: "≤", exclusiveMaximum: "<", maxItems: "items ≤", maxLength: "length ≤" };

const named = (schema) => schema.$ref?.split("/").pop();
const choices = (schema) => (schema.anyOf ?? schema.oneOf)?.filter((choice) => choice.type !== "null");

function typeOf(schema) {
  if (choices(schema)) return choices(schema).map(typeOf).join(" | ");
  if (schema.enum || "const" in schema) return (schema.enum ?? [schema.const]).map((value) => JSON.stringify(value)).join(" | ");
  const bounds = Object.entries(BOUNDS).flatMap(([key, sign]) => (Math.abs(schema[key]) <= Number.MAX_SAFE_INTEGER ? `${sign} ${schema[key]}` : []));
  const type = named(schema) ?? (schema.type === "array" ? `[${typeOf(schema.items ?? {})}]` : schema.type ?? "any");
  return bounds.length ? `${type} (${bounds.join(", ")})` : type;
}

const namesIn = (schema) => named(schema) ? [named(schema)] : (choices(schema) ?? [schema.items].filter(Boolean)).flatMap(namesIn);

// Filled when it is first opened, since an object may hold its own kind.
function section(title, fill) {
  const node = element("details", {}, element("summary", {}, ...title));
  node.addEventListener("toggle", () => node.append(...fill()), { once: true });
  return node;
}

function fields({ properties = {}, required = [] }, schemas) {
  return element("dl", {}, ...[...new Set([...required, ...Object.keys(properties)])].flatMap((name) => {
    const schema = properties[name];
    const hasDefault = schema.default != null && !named(schema);
    const note = required.includes(name) ? ", required" : hasDefault ? `, default ${JSON.stringify(schema.default)}` : "";
    return [element("dt", {}, element("code", {}, name)), element("dd", {}, typeOf(schema) + note, ...objects(schema, schemas))];
  }));
}

const objects = (schema, schemas) => [...new Set(namesIn(schema))].map((name) => section([name], () => [fields(schemas[name], schemas)]));

function trial(method, path, hasBody) {
  const address = element("input", { value: path, className: "code" });
  const key = element("input", { type: "password", autocomplete: "off", value: sessionStorage.getItem("key") ?? "" });
  const body = element("textarea", { className: "code", rows: 4, value: "{}", spellcheck: false });
  const answer = element("pre");
  let running;
  async function onsubmit(event) {
    event.preventDefault();
    running?.abort();
    const { signal } = (running = new AbortController());
    try {
      const headers = key.value ? { "X-Api-Key": key.value.trim() } : {};
      const response = await fetch(`.${address.value}`, { method, headers, signal, body: hasBody ? body.value : undefined });
      answer.textContent = `${response.status}\n`;
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let read; !(read = await reader.read()).done; ) answer.append(read.value);
    } catch (error) {
      if (!signal.aborted) answer.textContent = error.message;
    }
  }
  const inputs = [["Path", address], ["API key, if there are keys", key], ...(hasBody ? [["Body", body]] : [])];
  return element("form", { onsubmit }, ...inputs.map((pair) => element("label", {}, ...pair)), element("button", { className: "primary" }, "Send"), answer);
}

function route(method, path, operation, schemas) {
  const body = operation.requestBody?.content["application/json"].schema;
  const properties = Object.fromEntries((operation.parameters ?? []).map((each) => [`${each.name} (${each.in})`, each.schema]));
  return section([element("code", {}, `${method} ${path}`), " ", element("span", { className: "quiet" }, operation.summary)], () => [
    element("p", {}, operation.description ?? ""),
    fields({ properties }, schemas),
    ...objects(body ?? {}, schemas),
    trial(method, path, Boolean(body)),
  ]);
}

try {
  const { paths, components } = await (await fetch("openapi.json")).json();
  for (const [path, operations] of Object.entries(paths)) {
    for (const [method, operation] of Object.entries(operations)) {
      byId("routes").append(route(method.toUpperCase(), path, operation, components.schemas));
    }
  }
} catch {
  byId("notice").textContent = "The service cannot be reached.";
}
