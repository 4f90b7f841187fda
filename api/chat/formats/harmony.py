"""gpt-oss. A reply is several messages, each on a channel: `analysis` for thought, `final` or `commentary` for text."""

from bonsaiq.api.chat.formats.thought import ThoughtSyntax
from bonsaiq.api.chat.tools.syntax import CallSyntax

_NEXT_MESSAGE = "<|end|><|start|>assistant"
_FINAL, _COMMENTARY = "<|channel|>final<|message|>", "<|channel|>commentary<|message|>"
# The 20B sometimes writes this before the real header.
_STRAY = "<|channel|>commentary"
_CHANNELS = ("", "<|channel|>commentary", "<|channel|>analysis", _STRAY + "<|channel|>commentary")

THOUGHT = ThoughtSyntax(
    start="<|channel|>analysis<|message|>",
    end=_NEXT_MESSAGE,
    end_is_header=True,
    wrappers=(_FINAL, _COMMENTARY, _NEXT_MESSAGE, _STRAY + _FINAL, "<|channel|>final <|constrain|>json<|message|>"),
)

# The recipient stands before the channel in a history, and mostly after it in a reply.
CALLS = CallSyntax(
    name="harmony",
    tags=tuple(f"{channel} to=functions." for channel in _CHANNELS),
    heads=(
        "@name@<|channel|>commentary json<|message|>",
        "@name@<|channel|>commentary <|constrain|>json<|message|>",
        "@name@<|channel|>commentary<|message|>",
        "@name@ <|constrain|>json<|message|>",
        "@name@ json<|message|>",
        "@name@<|message|>",
    ),
    separator=None,
    preamble=_COMMENTARY + "{}" + _NEXT_MESSAGE,
)
