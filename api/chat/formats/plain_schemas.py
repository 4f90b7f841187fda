"""Tools for a template that prints schemas as type annotations, and fails on the forms that its author never met.

Only the prompt shows these. The grammar still comes from the client's own schema.
"""

import json
from typing import Any

from bonsaiq.api.http.body import JsonObject


def plain_tool(tool: JsonObject) -> JsonObject:
    return tool | {"function": tool["function"] | {"parameters": _plain(tool["function"]["parameters"])}}


def _plain(schema: Any) -> JsonObject:
    if not isinstance(schema, dict):
        return {}
    plain: JsonObject = {}
    for keyword, value in schema.items():
        match keyword, value:
            case "default", _ if not isinstance(value, str):
                plain[keyword] = json.dumps(value, ensure_ascii=False)
            case _, None:
                pass
            case "type", "null":
                plain["nullable"] = True
            case "type", list(types) if "null" in types:
                others = [one for one in types if one != "null"]
                plain |= {"type": others[0] if len(others) == 1 else others, "nullable": True}
            case "items", _:
                plain[keyword] = _plain(value)
            case "additionalProperties", dict():
                plain[keyword] = _plain(value)
            case "properties" | "$defs" | "definitions", dict():
                plain[keyword] = {name: _plain(inner) for name, inner in value.items()}
            case "anyOf" | "oneOf" | "allOf", list():
                plain[keyword] = [*map(_plain, value)]
            case _:
                plain[keyword] = value
    return plain
