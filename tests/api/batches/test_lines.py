import codecs

import pytest

from bonsaiq.api.batches.lines import LineSplitter


def split(content, size, longest=20):
    splitter = LineSplitter(longest)
    chunks = [content[start : start + size] for start in range(0, len(content), size)]
    return [line for chunk in [*chunks, None] for line in splitter.feed(chunk)]


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_lines_and_their_numbers_do_not_depend_on_line_ends_or_chunks(ending):
    content = codecs.BOM_UTF8 + ending.join([b"{1}", b"", b" \t", b" {2} ", b"x" * 50, "{\u2028}".encode()])
    for size in range(1, len(content) + 1):
        first, second, long, last = split(content, size)
        assert [first, second, last] == [(1, b"{1}"), (4, b"{2}"), (6, "{\u2028}".encode())]
        assert long.number == 5 and len(long.text) > 20
    assert len(split(content, 1)[2].text) < 30
