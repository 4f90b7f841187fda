"""The source of a constraint on a reply. The API checks it; the worker compiles it."""

from typing import Annotated, Literal

from pydantic import Field

from bonsaiq.protocol.record import Record


class Trigger(Record):
    """What wakes a lazy grammar: a token id, a word, a pattern found anywhere, or a pattern over the whole text."""

    kind: Literal["token", "word", "pattern", "pattern_full"]
    value: int | str


class GbnfSource(Record):
    kind: Literal["gbnf"] = "gbnf"
    text: str
    root: str = "root"
    # With triggers the grammar is lazy: it masks nothing until one fires.
    triggers: tuple[Trigger, ...] = ()


class LarkSource(Record):
    """A JSON Schema or a regex, as the API translated it into llguidance's Lark dialect."""

    kind: Literal["lark"] = "lark"
    text: str


ConstraintSource = Annotated[GbnfSource | LarkSource, Field(discriminator="kind")]
