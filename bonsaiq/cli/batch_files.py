"""The two files of `bonsaiq batch`: requests in, results out, one JSON object a line."""

import codecs
import fcntl
import hashlib
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

import pydantic_core

from bonsaiq.api.batches.lines import LineSplitter, request_of
from bonsaiq.cli.batch_replies import Expected, cut_off, expected_of
from bonsaiq.protocol.errors import BonsaiqError, InvalidRequest

ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/completion"),
    *("/v1/embeddings", "/embeddings", "/v1/rerank", "/rerank"),
)
# A plain body goes to the route of the field that it has.
_ROUTE_OF_FIELD = {"messages": "/v1/chat/completions", "prompt": "/v1/completions", "documents": "/v1/rerank"}
_READ_BYTES = 1 << 20
_RESULT_START = b'{"id": "batch_req_'


@dataclass(frozen=True)
class Line:
    number: int
    # Made from the line's content and not its place, so that lines may be added or mended between two runs.
    id: str
    custom_id: Any = None
    route: str = ""
    body: dict[str, Any] | None = None
    fault: str | None = None


class Indexed(NamedTuple):
    """What is held of every line at once: not its body."""

    number: int
    custom_id: str
    expected: Expected


Index = Mapping[str, Indexed]


def index_lines(file: IO[bytes]) -> Index:
    lines = read_lines(file)
    return {line.id: Indexed(line.number, json.dumps(line.custom_id), expected_of(line.body or {})) for line in lines}


def read_lines(file: IO[bytes]) -> Iterator[Line]:
    file.seek(0)
    repeats: Counter[bytes] = Counter()
    splitter = LineSplitter(sys.maxsize)
    chunks = chain(iter(lambda: file.read(_READ_BYTES), b""), [None])
    for number, raw in chain.from_iterable(map(splitter.feed, chunks)):
        record = fault = None
        try:
            record = pydantic_core.from_json(raw, allow_inf_nan=False)
            raw = pydantic_core.to_json(record)
            route, body = _request(record)
        except (ValueError, InvalidRequest) as error:
            route, body = "", None
            fault = str(error) if record is not None else "not valid JSON: " + re.sub("line 1 ", "", str(error))
        digest = hashlib.sha256(raw).digest()[:12]
        repeats[digest] += 1
        custom_id = record.get("custom_id") if isinstance(record, dict) else None
        yield Line(number, f"batch_req_{digest.hex()}_{repeats[digest]}", custom_id, route, body, fault)


def _request(record: Any) -> tuple[str, dict[str, Any]]:
    url, body = request_of(record, ROUTES)
    if url:
        return url, body
    routes = [route for field, route in _ROUTE_OF_FIELD.items() if body.get(field) is not None]
    if not routes and body.get("input") is not None:
        return "/v1/embeddings", body
    if len(routes) != 1:
        raise ValueError("a request needs either `messages` or `prompt`, or `input` to embed, or `documents` to rerank")
    return routes[0], body


class Results:
    """The output file. A run keeps the replies of earlier runs, and tries their failed lines again."""

    def __init__(self, file: IO[bytes], answered: set[str], set_aside: int = 0) -> None:
        self._file = file
        self.answered = answered
        self.set_aside = set_aside
        self.failures: list[str] = []

    def add(self, line: Line, *, response: dict[str, Any] | None = None, error: tuple[str, str] | None = None) -> None:
        fault = error and {"code": error[0], "message": f"line {line.number}: {error[1]}"}
        record = {"id": line.id, "custom_id": line.custom_id, "line": line.number, "response": response, "error": fault}
        self._file.write(_row(record))
        self._file.flush()
        if fault:
            self.failures.append(fault["message"])
        else:
            self.answered.add(line.id)


def aside_path(output: Path) -> Path:
    """Where the earlier replies to mended lines go. They may have taken hours, so none is deleted."""
    return output.with_name(output.name + ".old")


@contextmanager
def open_results(path: Path, index: Index) -> Iterator[Results]:
    with _open_locked(path) as file:
        custom_ids = {record["id"]: json.dumps(record.get("custom_id")) for record in _replies(file, path, index)}
        answered = custom_ids.keys() & index.keys()
        if not file.tell():
            yield Results(file, answered)
            return

        # A line that is gone was mended if another has its `custom_id`. Without one, any new line may be its successor.
        taken = {line.custom_id for key, line in index.items() if line.custom_id != "null" or key not in answered}
        stale = {key for key, custom_id in custom_ids.items() if key not in index and custom_id in taken}
        if stale:
            with _open_locked(aside_path(path)) as aside:
                _write_durably(aside, (row for row in _replies(file, path, index) if row["id"] in stale), like=path)
        # Replaced in one step, so that an interruption here loses no reply.
        path = path.resolve()
        with _open_locked(path.with_name(path.name + ".tmp")) as copy:
            copy.truncate(0)
            _write_durably(copy, (row for row in _replies(file, path, index) if row["id"] not in stale), like=path)
            Path(copy.name).replace(path)
            yield Results(copy, answered, len(stale))


def _row(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _write_durably(file: IO[bytes], records: Iterator[dict[str, Any]], like: Path) -> None:
    os.fchmod(file.fileno(), like.stat().st_mode)
    file.writelines(map(_row, records))
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def _open_locked(path: Path) -> Iterator[IO[bytes]]:
    if path.exists() and not path.is_file():
        raise BonsaiqError(f"{path}: the output must be a plain file, since a later run reads it")
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BonsaiqError(f"{path}: another run is writing to it") from None
        yield file


def _replies(file: IO[bytes], path: Path, index: Index) -> Iterator[dict[str, Any]]:
    """The rows that hold a whole reply: not errors, nor a last row that was cut off as it was written."""
    file.seek(0)
    for number, raw in enumerate(file, 1):
        raw = raw.removeprefix(codecs.BOM_UTF8)
        try:
            record = json.loads(raw)
        except (ValueError, RecursionError):
            record = None
        match record:
            case {"id": str(line_id), "line": int(), "error": None, "response": {"body": reply}}:
                if line_id not in index:
                    yield record
                elif not cut_off(index[line_id].expected, reply):
                    yield record | {"line": index[line_id].number}
            case {"id": str(), "line": int(), "error": dict()}:
                pass
            case None if not raw.strip() or (not raw.endswith(b"\n") and _RESULT_START.startswith(raw[:18])):
                pass
            case _:
                raise BonsaiqError(f"{path}: line {number} is not a result of `bonsaiq batch`; name another output")
