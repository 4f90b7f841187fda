"""Stored records: a reader skips what a later release adds, and nothing else."""

import msgpack
import pytest

from bonsaiq.protocol.card import ModelCard
from bonsaiq.protocol.constraint import GbnfSource, Trigger
from bonsaiq.protocol.events import Done, Logprobs, Tokens, unpack_event
from bonsaiq.protocol.generation import Generation
from bonsaiq.protocol.job import Cost
from tests.support.fake_worker import FAKE_CARD

GRAMMAR = GbnfSource(text='root ::= "a"', triggers=(Trigger(kind="word", value="a"),))


def from_a_later_release(value):
    if isinstance(value, list):
        return [from_a_later_release(part) for part in value]
    if isinstance(value, dict) and value:
        return {name: from_a_later_release(part) for name, part in value.items()} | {"novelty": [1, {"deep": 2}]}
    return value


@pytest.mark.parametrize(
    ("record", "unpack"),
    [
        (Generation(prompt=(1, 2), max_tokens=3, constraint=GRAMMAR), Generation.unpack),
        (Tokens(tokens=(1,), text="a", logprobs=(Logprobs(chosen=-1),)), unpack_event),
        (Done(reason="eos", prompt_tokens=1, completion_tokens=1, prompt_ms=1, predicted_ms=1), unpack_event),
        (FAKE_CARD, ModelCard.unpack),
    ],
)
def test_unknown_fields_are_skipped_at_every_depth(record, unpack):
    assert unpack(msgpack.packb(from_a_later_release(msgpack.unpackb(record.pack())))) == record


def test_a_misspelt_field_in_our_own_code_and_a_bad_stored_value_are_refused():
    with pytest.raises(ValueError, match="max_token"):
        Generation(prompt=(1,), max_tokens=1, max_token=2)
    with pytest.raises(ValueError, match="max_tokens"):
        Generation.unpack(msgpack.packb([1, {"prompt": [1], "max_tokens": -1}]))
    with pytest.raises(ValueError, match="format version"):
        Generation.unpack(msgpack.packb([2, {"prompt": [1], "max_tokens": 1}]))


@pytest.mark.parametrize(("open_ended", "context", "limit"), [(True, 10, 7), (True, 500, 97), (False, 10, 97)])
def test_only_a_job_without_a_limit_shrinks_to_a_context(open_ended, context, limit):
    job = Generation(prompt=(1, 2, 3), max_tokens=97, open_ended=open_ended)
    assert job.cost() == Cost(3, 100, open_ended, (1, 2, 3))
    assert job.within(context).max_tokens == limit
