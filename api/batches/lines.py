"""A batch's input: one request a line. `bonsaiq batch` reads its lines here too."""

import codecs
from collections.abc import Collection
from typing import Any, NamedTuple

from bonsaiq.protocol.errors import InvalidRequest


class Line(NamedTuple):
    # Blank lines count, so that it is the number that an editor shows.
    number: int
    text: bytes


class LineSplitter:
    """Splits bytes, so that a line that is not UTF-8 is one bad line and the rest go on."""

    def __init__(self, longest: int) -> None:
        """A longer line is cut, but stays longer."""
        self._longest = longest
        self._rest = b""
        self._is_first = True
        self.lines_seen = 0

    def feed(self, chunk: bytes | None) -> list[Line]:
        """The whole lines that are not blank. None ends the file. Raises InvalidRequest if it is of another kind."""
        pieces = (self._rest + (chunk or b"")).splitlines(keepends=True)
        is_open = chunk is not None and pieces and not pieces[-1].endswith(b"\n")  # A CR may be half of a CRLF.
        self._rest = pieces.pop() if is_open else b""
        if len(self._rest) > self._longest + 2:
            self._rest = self._rest[: self._longest + 1] + self._rest[-1:]
        lines = []
        for self.lines_seen, piece in enumerate(pieces, self.lines_seen + 1):  # noqa: B020
            text = piece if len(piece) > self._longest + 1 else piece.removeprefix(codecs.BOM_UTF8).strip()
            if text:
                lines.append(Line(self.lines_seen, text))
        if lines and self._is_first:
            self._is_first = False
            _check_kind(lines[0])
        return lines


def _check_kind(first: Line) -> None:
    if b"\0" in first.text:
        raise InvalidRequest("the input is not UTF-8 text (it may be UTF-16); save it as UTF-8")
    if first.text.startswith(b"["):
        raise InvalidRequest("the input is a JSON array; it should have one JSON object on each line")


def request_of(record: Any, urls: Collection[str]) -> tuple[str | None, dict[str, Any]]:
    """The `url`, if it names one, and the body of an OpenAI batch line or a plain body. Raises InvalidRequest."""
    body = record.get("body", record) if isinstance(record, dict) else None
    if not isinstance(body, dict):
        raise InvalidRequest("a line, and its `body`, should be a JSON object")
    if str(record.get("method") or "POST").upper() != "POST":
        raise InvalidRequest("`method` should be POST")
    url = record.get("url") if "body" in record else None
    if url is not None and not (isinstance(url, str) and url in urls):
        raise InvalidRequest(f"`url` should be {'one of ' * (len(urls) > 1)}{', '.join(urls)}")
    return url, body
