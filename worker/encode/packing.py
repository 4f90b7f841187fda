"""Which tokens a step reads. Texts lie end to end, with no padding. It knows only lengths."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

# A job that is nearer its end goes first, but no job sits out more than this many steps in a row for that.
PATIENCE_STEPS = 3


@dataclass(eq=False)
class Cursor:
    """How far a job has come."""

    lengths: Sequence[int]
    text: int = 0
    # Into that text.
    position: int = 0
    # In all.
    processed: int = 0
    steps_passed: int = 0

    def __post_init__(self) -> None:
        self.total = sum(self.lengths)

    @property
    def left(self) -> int:
        return self.total - self.processed


C = TypeVar("C", bound=Cursor)


class Piece(NamedTuple, Generic[C]):
    cursor: C
    text: int
    start: int
    stop: int


def take_step(cursors: Sequence[C], rows: int) -> list[Piece[C]]:
    """Moves the cursors past what it returns. That is up to `rows` tokens.

    One job leads, and others join only if all that is left of them fits. So queries share a step, and a query's step is
    never filled up with someone's documents.
    """
    pieces: list[Piece[C]] = []
    for cursor in sorted(cursors, key=_urgency):
        cursor.steps_passed += 1
        if not pieces or cursor.left <= rows:
            cursor.steps_passed, before = 0, cursor.processed
            pieces += _advance(cursor, rows)
            rows -= cursor.processed - before
    return pieces


def _urgency(cursor: Cursor) -> tuple[int, int]:
    return -cursor.steps_passed if cursor.steps_passed >= PATIENCE_STEPS else 0, cursor.left


def _advance(cursor: C, rows: int) -> Iterator[Piece[C]]:
    """Only a text that begins a step is divided, so a job never has two that are unfinished."""
    is_first = True
    while cursor.left:
        count = cursor.lengths[cursor.text] - cursor.position
        if count > rows:
            if not is_first:
                return
            count = rows
        yield Piece(cursor, cursor.text, cursor.position, cursor.position + count)
        cursor.position += count
        cursor.processed += count
        if cursor.position == cursor.lengths[cursor.text]:
            cursor.text, cursor.position = cursor.text + 1, 0
        rows, is_first = rows - count, False
