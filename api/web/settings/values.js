// From what is typed in a field to JSON text. No value passes through a JavaScript number, which would round it.
import { JsonError, placesIn, pointers } from "./json.js";
import { idleKeywords } from "./schema.js";

const TEXTS = ["system", "grammar", "reasoning_effort"];
const DOCUMENTS = ["json_schema", "dry_sequence_breakers"];
/** The service takes values outside these, as llama-server does, but they are seldom meant. @type {Record<string, number[]>} */
const USUAL = {
  temperature: [0, 2],
  top_k: [0, Infinity],
  top_p: [0, 1],
  min_p: [0, 1],
  xtc_probability: [0, 1],
  max_tokens: [1, Infinity],
  repeat_penalty: [1, 2],
  presence_penalty: [-2, 2],
  dry_multiplier: [0, 5],
  dry_base: [1, 8],
};

/** `json` is absent if the text is empty or wrong. @typedef {{json?: string, error?: Remark, warnings: Remark[]}} Reading */

/** @type {(name: string, text: string) => Reading} */
export function readValue(name, text) {
  if (!text.trim()) return { warnings: [] };
  if (TEXTS.includes(name)) return { json: JSON.stringify(text), warnings: [] };
  if (!DOCUMENTS.includes(name)) return readNumber(name, text.trim());
  try {
    const root = placesIn(text);
    return { json: text, warnings: name === "json_schema" && root.kind === "object" ? [...idleKeywords(root)] : [] };
  } catch (error) {
    if (error instanceof JsonError) return { error, warnings: [] };
    throw error;
  }
}

/** @type {(name: string, text: string) => Reading} */
function readNumber(name, text) {
  // Some phones' number pads have only a comma. One that could be grouping thousands is not guessed at.
  const pointed = text.replace(/^0,|,(?=\d{1,2}$)/, (comma) => comma.replace(",", "."));
  const [, sign, digits, fraction = "", power = ""] =
    pointed.match(/^([+-]?)(?=\.?\d)0*(\d*)(?:\.(\d*))?(e[+-]?\d+)?$/i) ?? [];
  if (sign === undefined) return { error: { message: "This should be a number such as 0.8 or 1000." }, warnings: [] };
  const json = `${sign.replace("+", "")}${digits || 0}${fraction && `.${fraction}`}${power}`;
  const number = Number(json),
    [low, high] = USUAL[name] ?? [-Infinity, Infinity];
  if ((low <= number && number <= high) || (number === -1 && high === Infinity)) return { json, warnings: [] };
  const range = high === Infinity ? `${low} or more` : `from ${low} to ${high}`;
  const guess =
    high === 1 && number > 1 && number <= 100 ? ` Did you mean ${Number((number / 100).toPrecision(12))}?` : "";
  return { json, warnings: [{ message: `${text} is unusual: this is normally ${range}.${guess}` }] };
}

/** The place in a field's text that the service's refusal names. @type {(name: string, text: string, message: string) => number | undefined} */
export function offsetOf(name, text, message) {
  if (name === "json_schema") {
    const named = [...pointers(placesIn(text))].filter(([pointer]) => message.includes(` ${pointer}`));
    return named.sort(([a], [b]) => b.length - a.length)[0]?.[1].offset;
  }
  const [, line, column] = (message.match(/at line (\d+), column (\d+)/) ?? []).map(Number);
  if (!line) return undefined;
  const lines = text.split("\n");
  return [...lines.slice(0, line - 1), [...(lines[line - 1] ?? "")].slice(0, column - 1).join("")].join("\n").length;
}
