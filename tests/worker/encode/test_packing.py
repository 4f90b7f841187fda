from hypothesis import given
from hypothesis import strategies as st

from bonsaiq.worker.encode.packing import PATIENCE_STEPS, Cursor, take_step

ROWS = 16


@given(st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=12), min_size=1, max_size=4))
def test_every_token_is_read_once_and_in_order(jobs):
    cursors = [Cursor(lengths) for lengths in jobs]
    read = {cursor: [] for cursor in cursors}
    while waiting := [cursor for cursor in cursors if cursor.left]:
        pieces = take_step(waiting, ROWS)
        assert 0 < sum(piece.stop - piece.start for piece in pieces) <= ROWS
        assert max(cursor.steps_passed for cursor in waiting) < PATIENCE_STEPS + len(waiting)
        for cursor, text, start, stop in pieces:
            assert cursor.lengths[text] > ROWS or (start, stop) == (0, cursor.lengths[text])
            read[cursor] += [(text, position) for position in range(start, stop)]
    for cursor, places in read.items():
        assert places == [(text, position) for text, length in enumerate(cursor.lengths) for position in range(length)]


def test_queries_share_a_step_that_no_documents_fill():
    documents, queries = Cursor([4] * 100), [Cursor([3]), Cursor([5])]
    assert len(take_step([documents], ROWS)) == 4
    assert [piece.cursor for piece in take_step([documents, *queries], ROWS)] == queries


def test_a_stream_of_queries_does_not_starve_documents():
    documents = Cursor([4] * 100)
    for _ in range(PATIENCE_STEPS + 1):
        take_step([documents, Cursor([3])], ROWS)
    assert documents.processed == ROWS
