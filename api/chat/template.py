"""A model's chat template, run in a sandbox under the conventions of Hugging Face's transformers."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cached_property
from itertools import pairwise
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bonsaiq.api.chat.images.sent import STAND_IN
from bonsaiq.protocol.errors import InvalidRequest

MAX_RENDERED_CHARS = 16 << 20
NO_TEMPLATE = (
    "has no chat template, so it takes a `prompt` and no messages; "
    "to chat, start it with --chat-template FILE or --chat-template chatml"
)

# From least to most. A template knows only some of these names, and raises on the others.
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in the prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_as_json, **options)


def _as_json(value: Any) -> Any:
    """For what filters such as `map` give."""
    return None if isinstance(value, jinja2.Undefined) else list(value)


class _Blank(jinja2.Undefined):
    """Authors assume that every tool and parameter has a description, a type and so on. What is missing is no text."""

    def __getattr__(self, name: str) -> Any:
        # The sandbox's refusals are undefined values too, and stay errors.
        is_missing = self._undefined_exception is jinja2.UndefinedError and not name.startswith("__")
        return self if is_missing else super().__getattr__(name)

    def __add__(self, other: Any) -> Any:
        return other

    __radd__ = __add__


class _Given(list[Any]):
    """The messages, which a template must not change."""


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Kimi's templates keep a queue of call ids.
        return (type(obj) is list and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)


_ENVIRONMENT = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, undefined=_Blank, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now(UTC).strftime(pattern)


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _with_image_parts(text: str) -> list[dict[str, str]]:
    """Each stand-in stays, right behind its image's part."""
    starts = [match.start() for match in STAND_IN.finditer(text)]
    parts = [_text_part(text[: starts[0]])] if starts[0] else []
    for start, end in pairwise([*starts, len(text)]):
        parts += [{"type": "image"}, _text_part(text[start:end])]
    return parts


class ChatTemplate:
    def __init__(self, source: str, constants: Mapping[str, str]) -> None:
        self._source = source
        self._constants = constants

    @cached_property
    def _compiled(self) -> jinja2.Template:
        try:
            return _ENVIRONMENT.from_string(self._source)
        except jinja2.TemplateSyntaxError as error:
            raise InvalidRequest(f"the model's chat template is broken at line {error.lineno}: {error}") from None

    def check(self) -> None:
        """Raises InvalidRequest for a syntax error."""
        _ = self._compiled

    def render(self, variables: Mapping[str, Any]) -> str:
        return self._render({**variables, "messages": map(self._as_taken, variables["messages"])})

    def _as_taken(self, message: dict[str, Any]) -> dict[str, Any]:
        text = message["content"] or ""
        if message["role"] == "user" and STAND_IN.search(text) and self._takes_images:
            return message | {"content": _with_image_parts(text)}
        return message | {"content": [_text_part(text)]} if self._wants_parts else message

    def _question(self, content: Any) -> str:
        try:
            return self._render({"messages": [{"role": "user", "content": content}]})
        except InvalidRequest:
            return ""

    @cached_property
    def _takes_images(self) -> bool:
        """One that does not would print the list of parts as Python does, or drop it."""
        text = self._question([{"type": "image"}, _text_part("probeask")])
        return "probeask" in text and "'probeask'" not in text

    @cached_property
    def _wants_parts(self) -> bool:
        """Some templates of models that also see images read only a list of parts, and print nothing for a string."""
        return "probeask" not in self._question("probeask") and "probeask" in self._question([_text_part("probeask")])

    def _render(self, variables: Mapping[str, Any]) -> str:
        template = self._compiled
        today = datetime.now(UTC).strftime("%d %b %Y")
        assumed = {"enable_thinking": True, "date_string": today, "datetime": today}
        fixed = {"messages": _Given(variables["messages"]), **self._constants}
        parts, length = [], 0
        try:
            for part in template.generate({**assumed, **variables, **fixed}):
                parts.append(part)
                length += len(part)
                if length > MAX_RENDERED_CHARS:
                    raise OverflowError(f"its output is over {MAX_RENDERED_CHARS} characters")
        except Exception as error:  # A template is a program: it can raise anything.
            raise InvalidRequest(f"the model's chat template refused the request: {error}") from None
        return "".join(parts)

    @cached_property
    def _efforts(self) -> list[str]:
        def is_accepted(effort: str) -> bool:
            try:
                self.render({"messages": [{"role": "user", "content": "?"}], "reasoning_effort": effort})
            except InvalidRequest:
                return False
            return True

        return [effort for effort in EFFORTS if is_accepted(effort)]

    def nearest_effort(self, effort: str) -> str:
        """The least effort from `effort` up that this template knows, else its greatest."""
        higher = [known for known in self._efforts if EFFORTS.index(known) >= EFFORTS.index(effort)]
        return (higher or self._efforts[::-1] or [effort])[0]
