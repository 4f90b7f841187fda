"""A model that tries to write a given text, behind the real prompt, reply, sampler, grammar and parser."""

import json
import random
import re
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from unittest import mock

import numpy as np
import pytest

from bonsaiq.api.chat.formats import chat_format, hermes
from bonsaiq.api.chat.formats.probes import CallHabits, ThoughtHabits
from bonsaiq.api.chat.model import ModelText, ServedModel
from bonsaiq.api.dialects.base import Delta
from bonsaiq.api.dialects.chat import Chat, ChatRequest
from bonsaiq.models.load import CHATML
from bonsaiq.queue.routing import Route
from bonsaiq.text.tables import BYTE_ALPHABET
from bonsaiq.worker.reply.reply import Reply, ReplyTools
from tests.api.served import IM_END, served

_SAPLING = served().card
# In a script, the end token.
END = "<|im_end|>"
# How a vocabulary holds markers: as control tokens, as ordinary tokens, or not at all.
KINDS = ("control", "added", "text")
# For tests of every template or syntax.
KINDS_MOSTLY_SLOW = [KINDS[0], *(pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS[1:])]
_TAG = re.compile("</?[|a-z_:]+>|<[|\uff5c](?!DSML)[^<>\\s]+>|\\[/?[A-Z_]{4,}\\]|\uff5cDSML\uff5c")
_COMMON = {"<|endoftext|>", "<|im_start|>", "<|im_end|>"}
# Tokens that run on past the end of a marker, as in real vocabularies.
_OVERRUNS = (">\n", ">\n\n", ">{", '>{"', ">The", "]\n", '":{"', '":', "]{", ">\n<", "(x")


@cache
def model_with(template, kind, markup=""):
    """Sapling's vocabulary, with the tags that `markup` and the template hold in place of its own."""
    tokenizer = json.loads(_SAPLING.tokenizer_json)
    vocabulary = tokenizer["model"]["vocab"]
    added = [token for token in tokenizer["added_tokens"] if token["content"] in _COMMON]
    for token in tokenizer["added_tokens"]:
        vocabulary.pop(token["content"], None)
    for token in added:
        vocabulary[token["content"]] = token["id"]
    for text in _OVERRUNS:
        vocabulary.setdefault("".join(BYTE_ALPHABET[byte] for byte in text.encode()), max(vocabulary.values()) + 1)
    tags = [] if kind == "text" else sorted(set(_TAG.findall(markup + template)) - _COMMON)
    for token, tag in enumerate(tags, max(vocabulary.values()) + 1):
        added.append(added[0] | {"id": token, "content": tag, "special": kind == "control"})
    changes = {
        "tokenizer_json": json.dumps(tokenizer | {"added_tokens": added}),
        "vocab_size": max(vocabulary.values()) + 1 + len(tags),
        "chat_template": template,
        "end_tokens": (IM_END,),
    }
    card = _SAPLING.model_copy(update=changes)
    return ServedModel(ModelText(card), Route(card.name, "fingerprint", 1, 0, (1 << 16,)))


@cache
def model_using(kind, calls=hermes.CALLS, thought=None):
    """One whose template is plain ChatML, and whose markup is given instead of probed."""
    markup = calls.all_markup() + (" ".join([thought.start, thought.end, *thought.wrappers]) if thought else "")
    with (
        mock.patch.object(chat_format, "probe_calls", lambda _: CallHabits(calls, is_native=True)),
        mock.patch.object(chat_format, "probe_thoughts", lambda *_: thought and ThoughtHabits(thought)),
    ):
        return model_with.__wrapped__((thought.asked_by if thought else "") + CHATML, kind, markup)


@dataclass
class Outcome:
    # All that the worker wrote.
    text: str
    end: str
    stop_word: str | None
    reasoning: str
    content: str
    # Each a name, and the text of its arguments.
    calls: list[tuple[str, str]]
    thought_tokens: int
    events: list = field(repr=False)

    @property
    def parts(self):
        return self.reasoning, self.content, [(name, json.loads(arguments)) for name, arguments in self.calls]


def read(dialect, events):
    deltas = [*(dialect.read(0, event) for event in events), dialect.flush(0) or Delta()]
    calls = {}
    for part in (part for delta in deltas for part in delta.calls):
        calls[part.call] = calls.get(part.call, "") + part.arguments
    reasoning, content = "".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas)
    return reasoning, content, [(call.name, arguments) for call, arguments in calls.items()]


def chat(model, **body):
    body = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 1500, **body}
    return Chat(ChatRequest.parse(body), model)


@cache
def _tools(model):
    return ReplyTools(model.tokenizer, model.card.end_tokens)


def _logits(model, rest, shuffle):
    """Any token that the script goes on with. Failing that the end token, and then the lowest id."""
    tokenizer = model.tokenizer
    logits = np.zeros(tokenizer.vocab_size, np.float32)
    logits[IM_END] = 1
    added = [text.encode() for text in tokenizer.added_tokens]
    # An added token is written as that token, and never in parts.
    room = min((found for text in added if (found := rest.find(text, 0, 80)) > 0), default=len(rest))
    for token in _by_first_byte(model).get(rest[:1], ()):
        if rest.startswith(piece := tokenizer.pieces[token]) and (piece in added or len(piece) <= room):
            logits[token] = 500 if piece in added else 2 + (shuffle.random() if shuffle else len(piece))
    return logits


@cache
def _by_first_byte(model):
    tokens = {}
    for token, piece in enumerate(model.tokenizer.pieces):
        tokens.setdefault(piece[:1], []).append(token)
    return tokens | {b"": []}


def run(model, script, *, seed=None, history=(), dialect=None, **body):
    """The model takes the longest token that fits the script, or with `seed` any. It skips a denied end."""
    dialect = dialect or chat(model, **body)
    shuffle = None if seed is None else random.Random(seed)
    rest, events = script.encode(), list(history)
    with closing(Reply(dialect.generations[0], "tenant", _tools(model))) as reply:
        reply.replay(history)
        while reply.end is None:
            events.append(reply.advance(_logits(model, rest, shuffle)))
            cut = events[-1].thought_cut is not None
            rest = rest.removeprefix(END.encode() if cut else model.tokenizer.pieces[events[-1].tokens[0]])
        parts = read(dialect, events)
        text = "".join(event.text for event in events)
        return Outcome(text, reply.end, reply.stop_word, *parts, dialect.thought_tokens(0), events)
