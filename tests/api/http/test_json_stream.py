import asyncio
import json
import math
from array import array

from hypothesis import given, settings
from hypothesis import strategies as st

from bonsaiq.api.http import pacing
from bonsaiq.api.http.json_stream import LongText, json_pieces, to_json
from bonsaiq.api.request.logprobs import LogprobList
from bonsaiq.protocol.events import Logprobs

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(max_examples=100, derandomize=True)
@given(VALUES)
def test_pieces_join_to_the_whole(value):
    assert b"".join(json_pieces(value)) == to_json(value)
    assert b"".join(json_pieces([{"a": iter([value] * 2), "b": iter([])}])) == to_json([{"a": [value] * 2, "b": []}])


def test_long_lists_come_in_short_pieces():
    value = {"tokens": list(range(100_000)), "rows": [{"text": "x" * 1000}] * 1000}
    pieces = list(json_pieces(value))
    assert json.loads(b"".join(pieces)) == value
    assert max(map(len, pieces)) < 32_000


def test_a_long_text_and_a_compact_array():
    value = [{"text": LongText(['a"', "", "\n盆"]), "some": array("i", [1, 2]), "none": array("i")}]
    assert json.loads(b"".join(json_pieces(value))) == [{"text": 'a"\n盆', "some": [1, 2], "none": []}]


def test_a_compact_list_gives_back_its_entries():
    entries = [Logprobs(chosen=-math.pi * n, top=[(2**21 - i, -math.e * i) for i in range(n)]) for n in (2, 0, 3)]
    compact = LogprobList(entries)
    assert (list(compact), compact[-1], list(compact[1:])) == (entries, entries[-1], entries[1:])


def test_an_accounts_responses_together_get_one_slice_of_each_pass(monkeypatch):
    class Clock:
        now = 1.0

        def monotonic(self):
            return self.now

    clock, pacer = Clock(), pacing.Pacer()
    monkeypatch.setattr(pacing, "time", clock)

    async def render():
        for _ in range(20):
            await pacer.turn()
            clock.now += 0.001

    async def longest_pass():
        rendering, longest = asyncio.gather(*(render() for _ in range(100))), 0
        while not rendering.done():
            before = clock.now
            await asyncio.sleep(0)
            longest = max(longest, clock.now - before)
        return longest

    assert 0 < asyncio.run(longest_pass()) < 0.005
