"""POST /api/chat, /api/generate, /api/embed and /api/embeddings, Ollama's dialect."""

import re
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic_core
from pydantic import AliasChoices, BeforeValidator, Field, SkipValidation, TypeAdapter, model_validator

from bonsaiq.api.chat.images.sent import SentImages
from bonsaiq.api.chat.infill import Infill
from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.chat.prompt import Prompt, raw_prompts
from bonsaiq.api.chat.tools.offer import MAX_TOOLS, ToolOffer, read_arguments
from bonsaiq.api.chat.tools.parser import CallDelta
from bonsaiq.api.dialects.base import Delta
from bonsaiq.api.dialects.chat import ChatTool, Message
from bonsaiq.api.dialects.conversational import MAX_MESSAGES, ConversationDialect, ConversationRequest
from bonsaiq.api.dialects.embeddings import EmbeddingsRequest, floats
from bonsaiq.api.dialects.parts import Attachment
from bonsaiq.api.dialects.usage import finish_reason
from bonsaiq.api.http.body import Integer, JsonObject
from bonsaiq.api.http.errors import ApiError, prompt_too_long
from bonsaiq.api.http.json_stream import Pieces, to_json
from bonsaiq.api.request.constraints import Schema
from bonsaiq.api.request.encodings import Rows, Truncation, encoder_of
from bonsaiq.api.request.generations import Effort, Plan, SettingFields, TopLogprobs
from bonsaiq.api.request.texts import EncodePlan
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.events import Done

# With this template, editors say that they have written the whole prompt.
_RAW_TEMPLATE = "{{.Prompt}}"
# A number of seconds, or a duration as Go writes it.
_NO_TIME = re.compile(r"[+-]?[0.]+[a-z]*")
_Images = Annotated[list[str], Field(fail_fast=True)]
# A line of a `context`: who spoke, and what was said.
_TURN = TypeAdapter(tuple[Literal["system", "user", "assistant"], str])


class Options(SettingFields):
    # -2 fills the context, as -1 does.
    max_tokens: Annotated[Integer, BeforeValidator(lambda limit: -1 if limit == -2 else limit)] = Field(
        -1, ge=-1, validation_alias=AliasChoices("num_predict", "max_tokens")
    )


def _as_schema(value: Any) -> Any:
    if isinstance(value, str) and value not in ("", "json"):
        raise ValueError('should be "json", or a JSON Schema as an object')
    return {} if value == "json" else value


def _as_effort(value: Any) -> Any:
    return ("on" if value else "off") if isinstance(value, bool) else value


class OllamaRequest(ConversationRequest):
    stream: bool = True
    n: Integer = Field(1, ge=1, le=1)
    options: Options = Options()
    format: Annotated[Schema, BeforeValidator(_as_schema, Literal["", "json"] | JsonObject)] = None
    think: Annotated[Literal["on", "off", Effort], BeforeValidator(_as_effort, bool | Effort)] | None = None
    keep_alive: float | str | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    @abstractmethod
    def only_loads(self) -> bool:
        """A request that says nothing asks for the model to be made ready."""

    def common_fields(self) -> JsonObject:
        fields = {name: getattr(self.options, name) for name in self.options.model_fields_set - {"model"}}
        if self.think:
            effort = None if self.think in ("on", "off") else self.think
            fields |= {"enable_thinking": self.think not in ("off", "none"), "reasoning_effort": effort}
        return fields | ({"json_schema": self.format} if self.format else {})

    def given_constraints(self) -> list[str]:
        return ["format" if self.format and name == "json_schema" else name for name in super().given_constraints()]

    def logprobs_wanted(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def offer(self) -> ToolOffer:
        return ToolOffer()

    def plan(self, model: ServedModel) -> Plan:
        if not self.only_loads():
            return super().plan(model)
        # The least of jobs, since only a job makes an idle model load.
        request = self.model_copy(update={"max_tokens": 0, "cache_prompt": False})
        return Plan(request.generations(model, [Prompt([0])], None))


def _with_images(text: str, sources: list[str], images: SentImages | None, place: str, role: str) -> str:
    """The images stand before the text."""
    parts = (Attachment({"type": "image", "data": source}) for source in sources)
    return "".join(part.text(images, f"{place}[{index}]", role) for index, part in enumerate(parts)) + text


class OllamaMessage(Message):
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("thinking", "reasoning_content"))
    name: str | None = Field(None, validation_alias=AliasChoices("tool_name", "name"))
    images: _Images = Field([])

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, fields: Any) -> Any:
        """Ollama's clients leave out an empty text, and its server takes a role in any case."""
        match fields:
            case {"role": str(role)}:
                return fields | {"role": role.lower()} | ({"content": ""} if fields.get("content") is None else {})
        return fields

    def for_template(self, images: SentImages | None, place: str) -> JsonObject:
        fields = super().for_template(images, place)
        content = _with_images(fields["content"], self.images, images, f"{place}.images", fields["role"])
        return fields | {"content": content}


def _plain_schema(schema: Any) -> Any:
    """Clients write what a tool lacks as null or as "", and Python's writes a union as "integer, string"."""
    if not isinstance(schema, dict):
        return schema
    absent = {name for name in ("type", "properties", "required", "items", "enum") if schema.get(name) in (None, "")}
    plain = {name: value for name, value in schema.items() if name not in absent}
    if isinstance(kinds := plain.get("type"), str) and "," in kinds:
        plain["type"] = sorted(kind.strip() for kind in kinds.split(",", 7))
    if isinstance(properties := plain.get("properties"), dict):
        plain["properties"] = {name: _plain_schema(value) for name, value in properties.items()}
    return plain


class OllamaChatRequest(OllamaRequest):
    messages: list[OllamaMessage] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[ChatTool] = Field([], max_length=MAX_TOOLS)

    def only_loads(self) -> bool:
        return not self.messages

    def history(self, images: SentImages | None) -> list[JsonObject]:
        return [message.for_template(images, f"messages[{place}]") for place, message in enumerate(self.messages)]

    def offer(self) -> ToolOffer:
        tools = (tool.function for tool in self.tools)
        return ToolOffer([tool.model_copy(update={"parameters": _plain_schema(tool.parameters)}) for tool in tools])


class OllamaGenerateRequest(OllamaRequest):
    # The name `prompt` is that of the method which templates it.
    text: str = Field("", validation_alias="prompt")
    suffix: str = ""
    system: str = ""
    images: _Images = Field([])
    raw: bool = False
    template: str = ""
    context: list[Integer] = Field([], fail_fast=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.template.replace(" ", "") not in ("", _RAW_TEMPLATE):
            raise ValueError("template: Go templates are not run; write the whole prompt, and send `raw`")
        if not self.is_chat and (self.images or self.context or (self.system and not self.suffix)):
            raise ValueError("`images`, `context` and `system` need the template, which `raw` and `suffix` leave out")
        return self

    @property
    def is_chat(self) -> bool:
        return not (self.raw or self.template or self.suffix)

    def only_loads(self) -> bool:
        return not (self.text or self.suffix or self.images)

    def thinks(self, prompt: Prompt) -> bool:
        return not self.is_chat or super().thinks(prompt)

    def turns(self, model: ServedModel) -> list[tuple[str, str]]:
        """A `context` holds the turns, and not their prompt: a template cannot go on from text that it has made."""
        if len(self.context) > 2 * model.route.context_limit:
            raise prompt_too_long(len(self.context), model.route.context_limit, exact=False)
        model.check_tokens(self.context, "context")
        lines = model.tokenizer.decode(self.context).split("\n", MAX_MESSAGES)
        try:
            turns: list[tuple[str, str]] = [_TURN.validate_json(line) for line in lines if line.strip()]
        except ValueError:
            raise InvalidRequest("context: should be that of an earlier reply of this model on this server") from None
        if self.system:
            turns = [("system", self.system), *(turn for turn in turns if turn[0] != "system")]
        return [*turns, ("user", self.text)]

    def history(self, images: SentImages | None) -> list[JsonObject]:
        return [{"role": "user", "content": _with_images(self.text, self.images, images, "images", "user")}]

    def plan(self, model: ServedModel) -> Plan:
        if self.is_chat or self.only_loads():
            return super().plan(model)
        prompts = (
            [Infill.of(model, "suffix").whole(self.text, self.suffix)] if self.suffix else raw_prompts(model, self.text)
        )
        self.check_room(model, prompts)
        return Plan(self.generations(model, prompts, self.constraint(model)))

    def earlier_messages(self, model: ServedModel) -> list[JsonObject]:
        return [{"role": role, "content": text} for role, text in self.turns(model)[:-1]]


RequestT = TypeVar("RequestT", bound=OllamaRequest)


class OllamaDialect(ConversationDialect[RequestT]):
    """A stream is one JSON object a line. Clients parse every line, so it holds no comment and no blank one."""

    media_type = "application/x-ndjson"
    loading_frame = b""
    nothing_said: ClassVar[JsonObject]

    def __init__(self, request: RequestT, model: ServedModel) -> None:
        self._began_ns = time.monotonic_ns()
        super().__init__(request, model)

    @abstractmethod
    def said(self, delta: Delta) -> JsonObject: ...

    @classmethod
    def without_job(cls, request: RequestT) -> JsonObject | None:
        """A client that says nothing, with no time to keep the model, is done with it. Others may not be."""
        if not (request.only_loads() and _NO_TIME.fullmatch(str(request.keep_alive))):
            return None
        return {"created_at": _now(), **cls.nothing_said, "done": True, "done_reason": "unload"}

    @staticmethod
    def error_body(error: ApiError) -> JsonObject:
        return {"error": error.fields["message"]}

    def error_frame(self, error: ApiError) -> bytes:
        return _line(self.error_body(error))

    def keep_alive_frame(self) -> bytes:
        return _line(self.chunk(Delta()))

    def delta_frames(self, index: int, delta: Delta) -> Iterable[bytes]:
        if delta.content or delta.reasoning or delta.logprobs:
            yield _line(self.chunk(delta))

    def done_frames(self, index: int, done: Done) -> Iterable[bytes]:
        yield _line(self.chunk(Delta()) | self.ending(done))

    def whole(self, replies: Sequence[Delta], endings: Sequence[Done]) -> JsonObject:
        return self.chunk(replies[0]) | self.ending(endings[0])

    def chunk(self, delta: Delta) -> JsonObject:
        chunk = {"model": self.model.name, "created_at": _now(), **self.said(delta), "done": False}
        logprobs = (
            self._entry(token, entry.chosen) | {"top_logprobs": [self._entry(*other) for other in entry.top]}
            for token, entry in zip(delta.tokens, delta.logprobs, strict=True)
        )
        return chunk | ({"logprobs": logprobs} if delta.logprobs else {})

    def ending(self, done: Done) -> JsonObject:
        if self.request.only_loads():
            return {"done": True, "done_reason": "load"}
        # Clients divide by these.
        reading, writing = (max(1, round(ms * 1e6)) for ms in (done.prompt_ms, done.predicted_ms))
        total = max(time.monotonic_ns() - self._began_ns, reading + writing)
        return {
            "done": True,
            "done_reason": finish_reason(done),
            "total_duration": total,
            "load_duration": total - reading - writing,
            "prompt_eval_count": done.prompt_tokens,
            "prompt_eval_duration": reading,
            "eval_count": done.completion_tokens,
            "eval_duration": writing,
        }

    def _entry(self, token: int, logprob: float) -> JsonObject:
        return self.describe_token(token) | {"logprob": logprob}


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _line(value: JsonObject) -> bytes:
    # ASCII, since Python's client also splits lines at U+0085, U+2028 and U+2029.
    return pydantic_core.to_json(value, ensure_ascii=True, inf_nan_mode="null") + b"\n"


def _thinking(delta: Delta) -> JsonObject:
    return {"thinking": delta.reasoning} if delta.reasoning else {}


class OllamaChat(OllamaDialect[OllamaChatRequest]):
    request_type = OllamaChatRequest
    nothing_said: ClassVar[JsonObject] = {"message": {"role": "assistant", "content": ""}}

    def __init__(self, request: OllamaChatRequest, model: ServedModel) -> None:
        super().__init__(request, model)
        self._call_parts: list[CallDelta] = []

    def said(self, delta: Delta) -> JsonObject:
        return {"message": {"role": "assistant", "content": delta.content, **_thinking(delta)}}

    def delta_frames(self, index: int, delta: Delta) -> Iterable[bytes]:
        self._call_parts += delta.calls
        return super().delta_frames(index, delta)

    def done_frames(self, index: int, done: Done) -> Iterable[bytes]:
        """Arguments are an object and not a text, so calls go out whole."""
        if "tool_calls" in (chunk := self._with_calls(self.chunk(Delta()), self._call_parts, done))["message"]:
            yield _line(chunk)
        yield from super().done_frames(index, done)

    def whole(self, replies: Sequence[Delta], endings: Sequence[Done]) -> JsonObject:
        return self._with_calls(super().whole(replies, endings), replies[0].calls, endings[0])

    def _with_calls(self, chunk: JsonObject, parts: Sequence[CallDelta], done: Done) -> JsonObject:
        calls = []
        for call, own in groupby(parts, lambda part: part.call):
            arguments = read_arguments("".join(part.arguments for part in own))
            calls.append({"id": call.id, "function": {"index": call.index, "name": call.name, "arguments": arguments}})
        calls = calls if self.ends_with_calls(0, done) else calls[:-1]
        return chunk | {"message": chunk["message"] | {"tool_calls": calls}} if calls else chunk


class OllamaGenerate(OllamaDialect[OllamaGenerateRequest]):
    request_type = OllamaGenerateRequest
    nothing_said: ClassVar[JsonObject] = {"response": ""}

    def __init__(self, request: OllamaGenerateRequest, model: ServedModel) -> None:
        super().__init__(request, model)
        self._answer: list[str] = []
        self._context = self._encode(request.turns(model)) if request.is_chat and not request.only_loads() else []

    def said(self, delta: Delta) -> JsonObject:
        self._answer.append(delta.content)
        return {"response": delta.content, **_thinking(delta)}

    def ending(self, done: Done) -> JsonObject:
        if not self._context:
            return super().ending(done)
        return super().ending(done) | {"context": self._context + self._encode([("assistant", "".join(self._answer))])}

    def _encode(self, turns: list[tuple[str, str]]) -> list[int]:
        return self.model.tokenizer.encode(
            "".join(f"{to_json(turn).decode()}\n" for turn in turns), parse_special=False
        )


class OllamaEmbedRequest(EmbeddingsRequest):
    input: SkipValidation[str | list[int] | list[str | list[int]]] = ""
    truncate: Truncation = "end"
    normalize: bool | None = True
    _began_ns: int

    def plan(self, model: ServedModel) -> EncodePlan:
        self._began_ns = time.monotonic_ns()
        # Clients send nothing to learn whether the model is there.
        return EncodePlan([], encoder_of(model).dimensions, True) if self.input in ("", []) else super().plan(model)

    async def render(self, model: ServedModel, plan: EncodePlan, rows: Rows) -> Pieces:
        yield b'{"embeddings":['
        if plan.inputs:
            yield to_json(floats(await anext(rows)))
            async for row in rows:
                yield b"," + to_json(floats(row))
        costs = {"total_duration": time.monotonic_ns() - self._began_ns, "prompt_eval_count": plan.tokens}
        yield b"]," + to_json({"model": model.name, **costs}).removeprefix(b"{")


class OllamaEmbeddingsRequest(OllamaEmbedRequest):
    """The older route, for one text. Its vector is not scaled."""

    input: str = Field("", validation_alias="prompt")
    normalize: bool | None = False

    async def render(self, model: ServedModel, plan: EncodePlan, rows: Rows) -> Pieces:
        yield to_json({"embedding": [value async for row in rows for value in floats(row)] if plan.inputs else []})
