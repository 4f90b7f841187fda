// Reads JSON for its places. `JSON.parse` gives none, words its errors differently in each browser, and rounds numbers.

const MAX_DEPTH = 190;
const SPACE = /[ \t\r\n]*/y;
const LITERAL = /-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?|true|false|null/y;
const OPEN_STRING = /"(?:[ !#-[\]-\uffff]+|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*/y;

/**
 * A value, and where it begins: at its key, if it has one. An array's keys are its indices.
 * @typedef {{key: string, offset: number, kind: "object" | "array" | "scalar", children: Place[]}} Place
 */

export class JsonError extends Error {
  /** @param {string} text @param {number} offset @param {string} cause */
  constructor(text, offset, cause) {
    const lines = text.slice(0, offset).split("\n");
    super(`This is not JSON: at line ${lines.length}, column ${[...lines[lines.length - 1]].length + 1}, ${cause}.`);
    this.offset = offset;
  }
}

/** @param {string} text */
export function placesIn(text) {
  let at = 0;

  /** @param {RegExp} pattern */
  function take(pattern) {
    pattern.lastIndex = at;
    const found = pattern.exec(text)?.[0] ?? "";
    at += found.length;
    return found;
  }

  /** @param {string} mark */
  const skips = (mark) => (take(SPACE), text[at] === mark && ++at > 0);

  /** @param {string} what */
  const expected = (what) =>
    new JsonError(
      text,
      at,
      /['“”‘’]/.test(text[at] ?? "") ? 'only straight double quotes (") work' : `${what} should come`,
    );

  function string() {
    const begun = take(OPEN_STRING);
    if (text[at] === "\\") throw new JsonError(text, at, "a backslash should be written twice");
    if (text[at] !== '"') throw expected("a closing quote");
    at++;
    return JSON.parse(`${begun}"`);
  }

  /** @type {(key: string, offset: number, depth: number) => Place} */
  function value(key, offset, depth) {
    if (depth > MAX_DEPTH) throw new JsonError(text, at, `it is nested over ${MAX_DEPTH} levels deep`);
    const kind = skips("{") ? "object" : skips("[") ? "array" : "scalar";
    if (kind !== "scalar") return { key, offset, kind, children: members(kind === "object" ? "}" : "]", depth + 1) };
    if (text[at] === '"') string();
    else if (!take(LITERAL)) throw expected("a value");
    return { key, offset, kind, children: [] };
  }

  /** @type {(closer: string, depth: number) => Place[]} */
  function members(closer, depth) {
    /** @type {Place[]} */
    const found = [];
    while (!skips(closer)) {
      const comma = at;
      if (found.length && !skips(",")) throw expected(`a comma or ${closer}`);
      if (skips(closer)) throw new JsonError(text, comma, "the comma has nothing after it");
      const offset = at;
      if (closer === "}" && text[at] !== '"') throw expected("a key in double quotes");
      const key = closer === "}" ? string() : String(found.length);
      if (closer === "}" && !skips(":")) throw expected("a colon");
      found.push(value(key, offset, depth));
    }
    return found;
  }

  const root = value("", take(SPACE).length, 0);
  take(SPACE);
  if (at < text.length) throw expected("nothing more");
  return root;
}

/** Each place by its JSON pointer. @param {Place} place @returns {Generator<[string, Place]>} */
export function* pointers(place, pointer = "#") {
  yield [pointer, place];
  for (const child of place.children) {
    yield* pointers(child, `${pointer}/${child.key.replaceAll("~", "~0").replaceAll("/", "~1")}`);
  }
}
