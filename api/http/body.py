"""From the bytes of a request to checked fields."""

import json
import re
import time
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from bonsaiq.api.http.errors import ApiError
from bonsaiq.api.http.uploads import HUGE_BODY_BYTES, MAX_BODY_BYTES, too_large
from bonsaiq.protocol.errors import InvalidRequest

MAX_DEPTH = 200
MAX_PARTS = 250_000
# Templates and tools print what they are given in one call into C, which holds up every stream for 0.1 ms a thousand.
MAX_VALUES = 500_000
# These hold token ids, which are never printed so.
_TOKEN_FIELDS = ("prompt", "tokens")
# As strings, these hold JSON or a list that is parsed later.
_PACKED_FIELDS = frozenset({"arguments", "dry_sequence_breakers", "samplers"})
_TOKEN_TURNS_S = 0.005
# The start of a string that may hold an image. Base64 has no quote, so the next one ends it.
_IMAGE_START = re.compile(rb'"(?:url|image_url|data)"\s{0,8}:\s{0,64}"')
# Ollama's are a list of such strings.
_IMAGE_LIST_START = re.compile(rb'"images"\s{0,8}:\s{0,64}\[\s{0,64}"')
_NEXT_IN_LIST = re.compile(rb'(?<!\\)"\s{0,8},\s{0,64}"')
_MOST_IMAGE_STRINGS = 4096

JsonObject = dict[str, Any]


def _whole_number(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


# JSON has one kind of number, so 40.0 is an integer.
Integer = Annotated[int, BeforeValidator(_whole_number)]


class Fields(BaseModel):
    """Part of a request. Unknown fields are ignored, null means absent, and no type is converted to another."""

    model_config = ConfigDict(strict=True, extra="ignore", allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("should be an object")
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def parse(cls, fields: JsonObject) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InvalidRequest(describe(error)) from None


def describe(error: ValidationError) -> str:
    """The first fault and its place, such as `messages[2].role: ...`. The value is left out: it may be a secret."""
    fault = error.errors(include_url=False, include_input=False)[0]
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"]).lstrip(".")
    message = re.sub(r"^(Value error,|Input) ", "", fault["msg"])
    message = {"missing": "is required", "extra_forbidden": "is not a known setting"}.get(fault["type"], message)
    return f"{place}: {message}" if place else message


def parse_json(body: bytes) -> JsonObject:
    """Refuses NaN, invalid UTF-8, lone surrogates, deep nesting and numbers past 4,300 digits."""
    if len(body) > MAX_BODY_BYTES and size_without_images(body) > MAX_BODY_BYTES:
        raise too_large()
    _check_part_count(body)
    try:
        _let_streams_run(body)
        text = body.decode("utf-8-sig")
        _let_streams_run(body)
        # A parser that stays in C holds the interpreter, and so every stream, for 0.1 s. Each hook lets others run.
        fields = json.loads(
            text,
            parse_int=_parse_integer,
            parse_float=lambda digits: float(digits),
            parse_constant=_refuse_constant,
            object_hook=lambda fields: fields,
        )
        del text
        _let_streams_run(body)
        values = _count_values(fields)
    except json.JSONDecodeError as error:
        is_trailing = error.doc.startswith(("}", "]"), error.pos) and error.doc[: error.pos].rstrip().endswith(",")
        fault = "trailing comma" if is_trailing else error.msg.removesuffix(" at").lower()
        cause = f"{fault} at line {error.lineno} column {error.colno}"
    except UnicodeDecodeError as error:
        cause = f"invalid unicode at byte {error.start}; send UTF-8"
    except UnicodeEncodeError:
        cause = "lone surrogate in a \\u escape"
    except RecursionError:
        cause = f"nested more than {MAX_DEPTH} levels deep"
    except ValueError as error:
        cause = str(error)
    else:
        if not isinstance(fields, dict):
            raise InvalidRequest("the request body must be a JSON object")
        if values > MAX_VALUES:
            raise ApiError(413, f"the request body has more than {MAX_VALUES:,} values, with those in calls' arguments")
        return fields
    raise InvalidRequest(f"the request body is not valid JSON: {cause}")


def size_without_images(body: bytes) -> int:
    """An image is one string, which costs little to parse. Other JSON takes up to fifty times its size."""
    starts = islice(_image_starts(body), _MOST_IMAGE_STRINGS)
    return len(body) - sum(max(body.find(b'"', start) - start, 0) for start in starts)


def _image_starts(body: bytes) -> Iterator[int]:
    yield from (match.end() for match in _IMAGE_START.finditer(body))
    for first in _IMAGE_LIST_START.finditer(body):
        match: re.Match[bytes] | None = first
        while match:
            yield match.end()
            end = body.find(b'"', match.end())
            match = _NEXT_IN_LIST.match(body, end) if end >= 0 else None


def _let_streams_run(body: bytes) -> None:
    """Between two long calls into C. A token takes the event loop several turns, and each would wait for one."""
    if len(body) > HUGE_BODY_BYTES:
        time.sleep(_TOKEN_TURNS_S)


def _check_part_count(body: bytes) -> None:
    """Before parsing, since three bytes of JSON can make an object of sixty."""
    if body.count(b'"') // 2 + body.count(b"[") + body.count(b"{") > MAX_PARTS:
        stretches = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_PARTS + 2)
        outside_strings = b"".join(stretches[::2])
        if len(stretches) // 2 + outside_strings.count(b"[") + outside_strings.count(b"{") > MAX_PARTS:
            raise ApiError(413, f"the request body has more than {MAX_PARTS:,} strings, arrays and objects")


def _parse_integer(digits: str) -> int:
    try:
        return int(digits)
    except ValueError:
        raise ValueError("number out of range") from None


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


def _count_values(value: Any, depth: int = 1) -> int:
    """It checks them too."""
    if isinstance(value, str) and not value.isascii():
        value.encode()
    if not isinstance(value, dict | list):
        return 1
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, list):
        return 1 + sum(1 if type(item) is int else _count_values(item, depth + 1) for item in value)
    count = 1
    for name, item in value.items():
        name.encode()
        inner = _count_values(item, depth + 1)
        if isinstance(item, str) and (name in _PACKED_FIELDS or (name == "input" and depth > 1)):
            inner += sum(map(item.count, ",;[{"))
        count += 1 if depth == 1 and name in _TOKEN_FIELDS else inner
    return count
