"""Small schemas and values over a few keys and scalars, so that they often meet."""

KEYS = ["a", "b", "ab", "c"]
SCALARS = [
    None,
    True,
    False,
    0,
    1,
    2,
    -3,
    6,
    10,
    0.5,
    2.5,
    -0.25,
    "",
    "a",
    "b",
    "ab",
    "ba",
    "abc",
    "1",
    'é"',
    "2024-02-29",
]
# No `.` and no `$`: the judge runs Python's `re`, which differs from ECMA-262 on line ends.
PATTERNS = ["^a", r"b\Z", "a", r"^[ab]*\Z", r"^[\s\S]{2}\Z", r"^(a|ab)\Z", "^(?!a)", r"^[0-9]+\Z"]
TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]


def random_value(rng, depth=2):
    kind = rng.random()
    if depth == 0 or kind < 0.45:
        return rng.choice(SCALARS)
    if kind < 0.7:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {key: random_value(rng, depth - 1) for key in rng.sample([*KEYS, "z"], rng.randrange(4))}


def random_schema(rng, depth, *, may_refer=False):
    if rng.random() < 0.08:
        return {"$ref": "#"} if may_refer and rng.random() < 0.5 else rng.random() < 0.6

    def same():
        return random_schema(rng, depth - 1, may_refer=may_refer)

    def inner():
        return random_schema(rng, depth - 1, may_refer=True)

    def some(make, most=3):
        return [make() for _ in range(rng.randint(1, most))]

    def keyed(keys, make):
        return {key: make() for key in rng.sample(keys, rng.randint(1, 2))}

    def size():
        return rng.randrange(4)

    def keys():
        return rng.sample(KEYS, rng.randint(1, 2))

    leaves = {
        "number": {
            **dict.fromkeys(
                ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
                lambda: rng.choice([-3, 0, 0.5, 1, 2, 10]),
            ),
            "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        },
        "string": {
            "minLength": size,
            "maxLength": size,
            "pattern": lambda: rng.choice(PATTERNS),
            "format": lambda: rng.choice(["date", "ipv4"]),
        },
        "array": {"minItems": size, "maxItems": size},
        "object": {"required": keys, "minProperties": lambda: rng.randrange(3), "maxProperties": size},
        "any": {
            "type": lambda: rng.sample(TYPES, rng.randint(1, 3)),
            "enum": lambda: some(lambda: random_value(rng, 1), 5),
            "const": lambda: random_value(rng, 1),
        },
    }
    branches = {
        "array": {
            **dict.fromkeys(("items", "contains", "unevaluatedItems"), inner),
            "prefixItems": lambda: some(inner, 2),
            "minContains": size,
            "maxContains": size,
            "uniqueItems": lambda: True,
        },
        "object": {
            **dict.fromkeys(("additionalProperties", "propertyNames", "unevaluatedProperties"), inner),
            "properties": lambda: keyed(KEYS, inner),
            "patternProperties": lambda: keyed(PATTERNS, inner),
            "dependentRequired": lambda: keyed(KEYS, keys),
            "dependentSchemas": lambda: keyed(KEYS, same),
        },
    }
    kind = rng.choice(["number", "string", "array", "object", "object", "any"])
    makers = leaves[kind] | (branches.get(kind, {}) if depth else {})
    schema = {keyword: makers[keyword]() for keyword in rng.sample(list(makers), rng.randint(1, min(3, len(makers))))}
    if kind != "any" and rng.random() < 0.6:
        schema["type"] = rng.choice(["number", "integer"]) if kind == "number" else kind
    if depth and kind == "object" and rng.random() < 0.5:
        schema["properties"] = keyed(KEYS, inner)
    if depth and rng.random() < 0.6:
        keyword = rng.choice(["allOf", "anyOf", "oneOf", "oneOf", "not", "if"])
        schema[keyword] = some(same) if keyword.endswith("Of") else same()
        if keyword == "if":
            schema |= keyed(["then", "else"], same)
    return schema
