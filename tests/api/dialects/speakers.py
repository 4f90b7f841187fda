"""One conversation in each chat dialect: the body that says it, and what the reply on the wire holds."""

import json
from typing import NamedTuple

from bonsaiq.api.dialects.anthropic import Messages
from bonsaiq.api.dialects.base import Delta
from bonsaiq.api.dialects.chat import Chat
from bonsaiq.api.dialects.ollama import OllamaChat
from bonsaiq.api.dialects.responses import Responses
from bonsaiq.protocol.events import Done
from tests.support.scripted_model import run


class Heard(NamedTuple):
    thought: str
    text: str
    # Each a name and its arguments.
    calls: list


class Speaker:
    """A message has a `role`, and perhaps `content`, `calls` as {id: arguments} of the tool `weather`, or an `id`."""

    def __init__(self, model):
        self.model = model

    def dialect(self, messages, tools=(), schema=None, **fields):
        body = self.body(messages, tools, schema) | {"temperature": 0, "max_tokens": 500, "enable_thinking": True}
        dialect = self.dialect_type(self.dialect_type.request_type.parse(body | fields), self.model)
        dialect.job_ids = ["0"]
        return dialect

    def prompt(self, *arguments, **fields):
        return self.model.tokenizer.decode(self.dialect(*arguments, **fields).generations[0].prompt)

    def whole(self, script, *arguments, **fields):
        """The reply of a model that tries to write `script`."""
        outcome = run(self.model, script, dialect=self.dialect(*arguments, **fields))
        dialect = self.dialect(*arguments, **fields)
        deltas = [*(dialect.read(0, event) for event in outcome.events), dialect.flush(0) or Delta()]
        reply = Delta("".join(each.content for each in deltas), "".join(each.reasoning for each in deltas))
        reply.calls = [part for each in deltas for part in each.calls]
        counts = {"prompt_tokens": len(dialect.generations[0].prompt), "completion_tokens": len(outcome.events)}
        return dialect.whole([reply], [Done(reason=outcome.end, prompt_ms=1, predicted_ms=1, **counts)])

    def reply(self, *arguments, **fields):
        return self.hear(self.whole(*arguments, **fields))


class ChatSpeaker(Speaker):
    dialect_type = Chat

    def body(self, messages, tools, schema):
        def translated(message):
            calls = [
                {"id": call_id, "function": {"name": "weather", "arguments": json.dumps(arguments)}}
                for call_id, arguments in message.get("calls", {}).items()
            ]
            return message | {"tool_calls": calls, "tool_call_id": message.get("id")}

        return {
            "messages": [*map(translated, messages)],
            "tools": [{"type": "function", "function": tool} for tool in tools],
            "response_format": schema and {"type": "json_schema", "json_schema": {"schema": schema}},
        }

    def hear(self, whole):
        message = whole["choices"][0]["message"]
        calls = [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in message.get("tool_calls", ())]
        return Heard(message.get("reasoning_content", ""), message["content"], calls)


class ResponsesSpeaker(Speaker):
    dialect_type = Responses

    def body(self, messages, tools, schema):
        items = []
        for message in messages:
            if message["role"] == "tool":
                items.append({"type": "function_call_output", "call_id": message["id"], "output": message["content"]})
            elif "content" in message or "calls" not in message:
                items.append({"role": message["role"], "content": message.get("content")})
            for call_id, arguments in message.get("calls", {}).items():
                called = {"call_id": call_id, "name": "weather", "arguments": json.dumps(arguments)}
                items.append({"type": "function_call", **called})
        text = {"format": schema and {"type": "json_schema", "schema": schema}}
        return {"input": items, "tools": [{"type": "function", **tool} for tool in tools], "text": text}

    def hear(self, whole):
        def text_of(kind):
            return "".join(item["content"][0]["text"] for item in whole["output"] if item["type"] == kind)

        calls = [(item["name"], json.loads(item["arguments"])) for item in whole["output"] if "call_id" in item]
        return Heard(text_of("reasoning"), text_of("message"), calls)


class MessagesSpeaker(Speaker):
    dialect_type = Messages

    def body(self, messages, tools, schema):
        def translated(message):
            if message["role"] == "tool":
                result = {"type": "tool_result", "tool_use_id": message["id"], "content": message["content"]}
                return {"role": "user", "content": [result]}
            blocks = [{"type": "text", "text": message["content"]}] if "content" in message else []
            for call_id, arguments in message.get("calls", {}).items():
                blocks.append({"type": "tool_use", "id": call_id, "name": "weather", "input": arguments})
            return {"role": message["role"], "content": blocks or None}

        return {
            "messages": [*map(translated, messages)],
            "tools": [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in tools],
            "output_config": {"format": schema and {"type": "json_schema", "schema": schema}},
        }

    def hear(self, whole):
        texts = ("".join(block.get(kind, "") for block in whole["content"]) for kind in ("thinking", "text"))
        return Heard(*texts, [(block["name"], block["input"]) for block in whole["content"] if "input" in block])


class OllamaSpeaker(Speaker):
    dialect_type = OllamaChat

    def body(self, messages, tools, schema):
        def translated(message):
            calls = [
                {"id": call_id, "function": {"name": "weather", "arguments": arguments}}
                for call_id, arguments in message.get("calls", {}).items()
            ]
            return message | {"tool_calls": calls, "tool_call_id": message.get("id")}

        offered = [{"type": "function", "function": tool} for tool in tools]
        return {"messages": [*map(translated, messages)], "tools": offered, "format": schema}

    def hear(self, whole):
        message = whole["message"]
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
        return Heard(message.get("thinking", ""), message["content"], calls)


SPEAKERS = [ChatSpeaker, ResponsesSpeaker, MessagesSpeaker, OllamaSpeaker]
