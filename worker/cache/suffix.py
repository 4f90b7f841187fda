"""Suffix reuse: which stretches of a cached sequence come again in a new prompt, after an edit."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bonsaiq.worker.cache.entry import Entry, TokenArray, common_prefix
from bonsaiq.worker.cache.store import Match

# A donor must look like the same conversation: the same start, and mostly the same tokens.
MIN_COMMON_START = 64
MIN_OVERLAP = 0.55
MOST_DONORS_TRIED = 16
# The end of each stretch is computed afresh, so that what follows it has exact neighbours.
FRESH_TAIL = 16
MIN_MOVE = 64
MOST_MOVES = 6
# Any common run of two windows' length holds one whole window of the old tokens.
WINDOW = 32
MOST_PLACES_TRIED = 8


class Move(NamedTuple):
    to: int
    source: int
    length: int

    @property
    def end(self) -> int:
        return self.to + self.length


class Reuse(NamedTuple):
    donor: Entry
    moves: list[Move]


def best_reuse(matches: Sequence[Match], prompt: TokenArray, start: int, *, recurrent: bool) -> Reuse | None:
    """Conversations that share a system message all look alike up to the edit, so several donors are tried."""
    likely = sorted((match for match in matches if match.common >= MIN_COMMON_START), key=lambda match: -match.common)
    offers = []
    for donor, _ in likely[:MOST_DONORS_TRIED]:
        # Moved tokens never pass through a recurrent state, so they need one that has already seen them.
        known = donor.checkpoint_before(donor.computed) if recurrent else donor.computed
        old = np.asarray(donor.tokens[:known], np.int32)
        if _overlap(old, prompt) >= MIN_OVERLAP and (moves := plan_moves(old, prompt, start)):
            offers.append(Reuse(donor, moves))
    return max(offers, key=lambda offer: _tokens_in(offer.moves), default=None)


def plan_moves(old: TokenArray, new: TokenArray, start: int) -> list[Move]:
    """The longest stretches of old[start:] that stand, in the same order, in new[start:]."""
    runs = [run._replace(length=run.length - FRESH_TAIL) for run in _equal_runs(old, new, start)]
    return _longest(_heaviest_in_order(_longest([run for run in runs if run.length >= MIN_MOVE], 64)), MOST_MOVES)


def _overlap(a: TokenArray, b: TokenArray) -> float:
    size = max(a.max(initial=0), b.max()) + 1
    shared = np.minimum(np.bincount(a, minlength=size), np.bincount(b, minlength=size)).sum()
    return float(2 * shared / (len(a) + len(b)))


def _equal_runs(old: TokenArray, new: TokenArray, start: int) -> list[Move]:
    places = defaultdict(list)
    for source in range(start, len(old) - WINDOW + 1, WINDOW):
        places[old[source : source + WINDOW].tobytes()].append(source)
    runs: list[Move] = []
    floor = position = start
    while position + WINDOW <= len(new):
        sources = places.get(new[position : position + WINDOW].tobytes())
        if not sources:
            position += 1
            continue
        # Where text repeats, prefer the copies that follow the last run.
        after = runs[-1].source + runs[-1].length if runs else start
        tried = [source for source in sources if source >= after][:MOST_PLACES_TRIED] or sources[:MOST_PLACES_TRIED]
        widened = (_widen(old[start:], new[floor:], source - start, position - floor) for source in tried)
        run = max(widened, key=lambda run: run.length)
        runs.append(Move(floor + run.to, start + run.source, run.length))
        floor = position = runs[-1].end
    return runs


def _widen(old: TokenArray, new: TokenArray, source: int, to: int) -> Move:
    before = common_prefix(old[:source][::-1], new[:to][::-1])
    return Move(to - before, source - before, before + common_prefix(old[source:], new[to:]))


def _longest(moves: Sequence[Move], count: int) -> list[Move]:
    return sorted(sorted(moves, key=lambda move: -move.length)[:count])


def _heaviest_in_order(moves: Sequence[Move]) -> list[Move]:
    chains: list[list[Move]] = []
    for move in moves:
        earlier = [chain for chain in chains if chain[-1].source + chain[-1].length <= move.source]
        chains.append([*max(earlier, key=_tokens_in, default=[]), move])
    return max(chains, key=_tokens_in, default=[])


def _tokens_in(moves: Sequence[Move]) -> int:
    return sum(move.length for move in moves)
