"""A model's chat template, run in a sandbox under the conventions of Hugging Face's transformers."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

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


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": [{"type": "text", "text": message["content"] or ""}]}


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
        messages = variables["messages"]
        return self._render({**variables, "messages": map(_with_parts, messages) if self._wants_parts else messages})

    @cached_property
    def _wants_parts(self) -> bool:
        """Some templates of models that also see images read only a list of parts, and print nothing for a string."""

        def shows(message: dict[str, Any]) -> bool:
            try:
                return "probeask" in self._render({"messages": [message]})
            except InvalidRequest:
                return False

        question = {"role": "user", "content": "probeask"}
        return not shows(question) and shows(_with_parts(question))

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
