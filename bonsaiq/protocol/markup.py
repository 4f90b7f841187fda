"""The markers that divide a reply into thought, answer and tool calls. A model's chat format supplies them."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, model_validator

from bonsaiq.protocol.record import Record
from bonsaiq.protocol.sampling import Token

# Tokens and text, end to end. A token is matched by its id, so text that merely spells it is not the marker.
Marker = Annotated[tuple[Token | Annotated[str, Field(min_length=1)], ...], Field(min_length=1)]


class Reasoning(Record):
    """The reply may think first."""

    # The reply may begin with one of these. There are none if the prompt has opened the thought.
    starts: tuple[Marker, ...] = ()
    end: Marker
    # After this many tokens of thought, the reply is given `closing` and then `end`, without a draw.
    budget: NonNegativeInt | None = None
    closing: tuple[Token, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _from_single_tokens(cls, fields: Any) -> Any:
        """Stored jobs may name each tag as one token."""
        if not isinstance(fields, dict) or "end_token" not in fields:
            return fields
        fields = dict(fields)
        start, end = fields.pop("start_token", None), fields.pop("end_token")
        return fields | {"starts": [] if start is None else [[start]], "end": [end]}


class Answer(Record):
    """What follows any thought: text, and then perhaps calls, which last to the end of the reply."""

    # Markup that stands for no text, such as the header of gpt-oss's final channel.
    wrappers: tuple[Marker, ...] = ()
    call_starts: tuple[Marker, ...] = ()
    # Whether text may come before a call. If not, an answer that does not begin with a call has none.
    text_first: bool = False
    # Whether the constraint binds only the calls, from the start of their marker.
    text_is_free: bool = False
    # No call is allowed, so the reply ends where one opens, without its marker.
    ends_at_call: bool = False
    # The beginning of the answer, which the prompt holds. A constraint that admits it goes on from there.
    prefill: str = ""
