"""From the bytes of a request to checked fields."""

import codecs
import re
from typing import Annotated, Any, Self

import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from starlette.requests import Request

from bonsaiq.api.http.errors import ApiError
from bonsaiq.protocol.errors import InvalidRequest

MAX_BODY_BYTES = 8 << 20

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


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the request body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


def parse_json(body: bytes) -> JsonObject:
    """The parser refuses NaN, invalid UTF-8, lone surrogates, nesting past 200 and numbers past 4,300 digits."""
    try:
        fields = pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        cause = str(error).replace("unexpected end of hex escape", "lone surrogate in a \\u escape")
        cause = cause.replace("recursion limit exceeded", "nested more than 200 levels deep")
        raise InvalidRequest(f"the request body is not valid JSON: {cause}") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("the request body must be a JSON object")
    return fields
