"""Suffix reuse: which stretches of a cached sequence come again in a new prompt, after an edit."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from bonsaiq.protocol.images import FIRST_IMAGE_KEY
from bonsaiq.worker.cache.entry import Entry, TokenArray, common_prefix
from bonsaiq.worker.cache.memory_tier import Match

# A donor must look like the same conversation: the same start, and mostly the same tokens.
MIN_COMMON_START = 64
MIN_OVERLAP = 0.55
# This many with the longest common start are tried, and as many of the newest.
DONORS_TRIED = 8
# Both ends of a stretch are computed afresh. Its first tokens took most from the text that stood before them, so they
# carry most of the error. That head is an eighth of it, within bounds. The tail gives what follows exact neighbours.
SHORTEST_HEAD, LONGEST_HEAD, HEAD_SHARE = 16, 64, 8
FRESH_TAIL = 16
MIN_MOVE = 64
_MIN_RUN = SHORTEST_HEAD + MIN_MOVE + FRESH_TAIL
MOST_MOVES = 6
# Any common run of two windows' length holds one whole window of the old tokens.
WINDOW = 32
# Text that repeats matches in many places. These bound the search; past them it may miss a run, but never errs.
MOST_PLACES_TRIED = 64
MOST_RUNS = 4096
SKIP_RUNS_FROM = 512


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
    newest = [match for match in matches if match.common >= MIN_COMMON_START]
    closest = sorted(newest, key=lambda match: -match.common)
    offers = []
    for donor, _ in dict.fromkeys(closest[:DONORS_TRIED] + newest[:DONORS_TRIED]):
        old = np.asarray(donor.tokens[: donor.computed], np.int64)
        if old.max(initial=0) >= FIRST_IMAGE_KEY:  # after an image, a key is not turned by its place in the cache
            continue
        checkpoints = donor.checkpoints if recurrent else None
        if _overlap(old, prompt) >= MIN_OVERLAP and (moves := plan_moves(old, prompt, start, checkpoints)):
            offers.append(Reuse(donor, moves))
    return max(offers, key=lambda offer: _tokens_in(offer.moves), default=None)


def plan_moves(old: TokenArray, new: TokenArray, start: int, checkpoints: Collection[int] | None = None) -> list[Move]:
    """What to keep of old[start:] for new[start:]. With a recurrent model, give old's `checkpoints`."""
    # These are not exact, since they follow an earlier move. But nothing before them has changed since.
    unedited = Move(start, start, common_prefix(old[start:], new[start:]))
    moves, edit = [_cut_end(unedited, 0, checkpoints)], unedited.end
    for to, source, length in _longest_runs_in_order(old[edit:], new[edit:]):
        head = min(max(length // HEAD_SHARE, SHORTEST_HEAD), LONGEST_HEAD)
        moves.append(_cut_end(Move(edit + to + head, edit + source + head, length - head), FRESH_TAIL, checkpoints))
    return [move for move in moves if move.length >= MIN_MOVE]


def _cut_end(run: Move, tail: int, checkpoints: Collection[int] | None) -> Move:
    """Moved tokens never pass through a recurrent state, so they must end where the donor has left one. A later one
    would have read text that is gone, or that is about to be read again."""
    if checkpoints is None:
        return run._replace(length=run.length - tail)
    end = max((position for position in checkpoints if position <= run.source + run.length), default=0)
    return run._replace(length=end - run.source)


def _longest_runs_in_order(old: TokenArray, new: TokenArray) -> list[Move]:
    runs = _equal_runs(old, new)
    chosen: list[Move] = []
    while runs and len(chosen) < MOST_MOVES:
        longest = max(runs, key=lambda run: run.length)
        chosen.append(longest)
        runs = [rest for run in runs if (rest := _beside(run, longest)).length >= _MIN_RUN]
    return sorted(chosen)


def _overlap(a: TokenArray, b: TokenArray) -> float:
    size = max(a.max(initial=0), b.max()) + 1
    shared = np.minimum(np.bincount(a, minlength=size), np.bincount(b, minlength=size)).sum()
    return float(2 * shared / (len(a) + len(b)))


def _equal_runs(old: TokenArray, new: TokenArray) -> list[Move]:
    places = defaultdict(list)
    for source in range(0, len(old) - WINDOW + 1, WINDOW):
        places[old[source : source + WINDOW].tobytes()].append(source)
    runs: list[Move] = []
    # For each distance between old and new, how far the runs found so far reach.
    reached: dict[int, int] = {}
    position = 0
    while position + WINDOW <= len(new) and len(runs) < MOST_RUNS:
        following = position + 1
        for source in places.get(new[position : position + WINDOW].tobytes(), ())[:MOST_PLACES_TRIED]:
            if reached.get(source - position, 0) <= position:
                runs.append(run := _widen(old, new, source, position))
                reached[source - position] = run.end
                following = max(following, run.end - WINDOW if run.length >= SKIP_RUNS_FROM else 0)
        position = following
    return [run for run in runs if run.length >= _MIN_RUN]


def _widen(old: TokenArray, new: TokenArray, source: int, to: int) -> Move:
    before = common_prefix(old[:source][::-1], new[:to][::-1])
    return Move(to - before, source - before, before + common_prefix(old[source:], new[to:]))


def _beside(run: Move, other: Move) -> Move:
    """The longer of the parts of `run` that lie before `other`, and after it, in both sequences."""
    before = min(run.length, other.to - run.to, other.source - run.source)
    skipped = max(0, other.end - run.to, other.source + other.length - run.source)
    if before >= run.length - skipped:
        return run._replace(length=before)
    return Move(run.to + skipped, run.source + skipped, run.length - skipped)


def _tokens_in(moves: Sequence[Move]) -> int:
    return sum(move.length for move in moves)
