// Finds what a JSON Schema says to no effect. By the standard an unknown keyword is no error, so the service takes it.

/** @param {string} text */
const words = (text) => text.split(/\s+/);

// Keywords whose value is a schema or a list of them; an object of named schemas; and anything else.
const OF_SCHEMAS = words(`items prefixItems additionalItems unevaluatedItems contains additionalProperties propertyNames
  unevaluatedProperties allOf anyOf oneOf not if then else contentSchema`);
const OF_NAMED_SCHEMAS = words("properties patternProperties dependencies dependentSchemas $defs definitions");
const KEYWORDS = [
  ...OF_SCHEMAS,
  ...OF_NAMED_SCHEMAS,
  ...words(`type enum const nullable required dependentRequired
  minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength pattern format minItems maxItems
  uniqueItems minContains maxContains minProperties maxProperties $ref $dynamicRef $recursiveRef $schema $id id $anchor
  $dynamicAnchor $recursiveAnchor $vocabulary $comment title description default examples example deprecated readOnly
  writeOnly contentEncoding contentMediaType discriminator`),
];

/** @param {import("./json.js").Place} schema @returns {Generator<Remark>} */
export function* idleKeywords(schema) {
  yield* repeatedKeys(schema);
  for (const place of schema.children) {
    const { key, offset, kind, children } = place;
    if (OF_NAMED_SCHEMAS.includes(key)) yield* repeatedKeys(place);
    if (!KEYWORDS.includes(key) && !key.startsWith("x-")) {
      const meant = KEYWORDS.find((keyword) => isNear(key.toLowerCase(), keyword.toLowerCase()));
      yield {
        offset,
        message: `“${key}” is not a keyword, and has no effect.${meant ? ` Did you mean “${meant}”?` : ""}`,
      };
    }
    const inner = OF_NAMED_SCHEMAS.includes(key)
      ? children
      : !OF_SCHEMAS.includes(key)
        ? []
        : kind === "array"
          ? children
          : [place];
    for (const each of inner) if (each.kind === "object") yield* idleKeywords(each);
  }
}

/** @param {import("./json.js").Place} place */
function* repeatedKeys({ children }) {
  const seen = new Set();
  for (const { key, offset } of children) {
    if (seen.has(key)) yield { offset, message: `“${key}” is given twice, and only the last counts.` };
    seen.add(key);
  }
}

/** Whether they differ in one stretch of at most two letters. @type {(a: string, b: string) => boolean} */
function isNear(a, b) {
  const shortest = Math.min(a.length, b.length),
    longest = Math.max(a.length, b.length);
  let head = 0,
    tail = 0;
  while (head < shortest && a[head] === b[head]) head++;
  while (head + tail < shortest && a.at(-1 - tail) === b.at(-1 - tail)) tail++;
  return longest - head - tail <= Math.min(2, longest / 2);
}
