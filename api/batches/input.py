"""Reads a batch's stored input, and checks the whole of it before any line runs."""

import hashlib
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

from bonsaiq.api.access.auth import Caller
from bonsaiq.api.batches.lines import Line, LineSplitter, request_of
from bonsaiq.api.http.body import JsonObject, parse_json
from bonsaiq.api.http.errors import ApiError
from bonsaiq.api.service import Service
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.queue.batches import BatchFault, BatchOrder

MAX_REQUESTS = 50_000
MAX_LINE_BYTES = 8 << 20
MAX_CUSTOM_ID_CHARS = 512
_MAX_LINES = 10 * MAX_REQUESTS
_MAX_FAULTS = 20
_MAX_MODEL_NAMES, _MAX_MODEL_NAME_CHARS = 16, 200


class Entry(NamedTuple):
    """A line, read."""

    number: int
    custom_id: str | int | None
    body: JsonObject
    fault: str | None = None


def read_entry(line: Line, endpoint: str) -> Entry:
    custom_id = None
    try:
        if len(line.text) > MAX_LINE_BYTES:
            raise InvalidRequest(f"the line is over the limit of {MAX_LINE_BYTES >> 20} MiB")
        record = parse_json(line.text)
        given = record.get("custom_id")
        if given is not None and (type(given) not in (str, int) or len(str(given)) > MAX_CUSTOM_ID_CHARS):
            raise InvalidRequest(f"`custom_id` should be a string of at most {MAX_CUSTOM_ID_CHARS} characters")
        custom_id = given
        return Entry(line.number, custom_id, request_of(record, [endpoint])[1])
    except (InvalidRequest, ApiError) as error:
        fault = str(error).replace("the request body", "it").replace("at line 1 column", "at column")
        return Entry(line.number, custom_id, {}, fault)


async def read_lines(service: Service, caller: Caller, file_id: str) -> AsyncGenerator[list[Line], None]:
    """A chunk's worth at a time. Raises InvalidRequest for a file that is no batch."""
    splitter = LineSplitter(MAX_LINE_BYTES)
    async with aclosing(service.queue.files.read(file_id)) as chunks:
        async for chunk in chunks:
            yield await service.compute(caller, splitter.feed, chunk)
            if splitter.lines_seen > _MAX_LINES:
                raise InvalidRequest(f"the input has more than {_MAX_LINES:,} lines, with the blank ones")
    yield await service.compute(caller, splitter.feed, None)


class Survey:
    """A bad line fails alone, when its turn comes. The batch fails only if its results could not be used."""

    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint
        self._first_use: dict[bytes, int] = {}
        self._bad_lines: list[BatchFault] = []
        self._has_good_line = False
        self.faults: list[BatchFault] = []
        self.total = 0
        self.model_names: set[str] = set()

    async def take(self, service: Service, caller: Caller, order: BatchOrder) -> None:
        try:
            async with aclosing(read_lines(service, caller, order.input_file_id)) as groups:
                async for lines in groups:
                    await service.compute(caller, self._add, lines)
        except InvalidRequest as error:
            self.faults = [BatchFault(code="invalid_file", message=str(error))]
        if not (self.faults or self._has_good_line):
            self.faults = self._bad_lines or [BatchFault(code="empty_file", message="the input holds no requests")]

    def _add(self, lines: list[Line]) -> None:
        for line in lines:
            self.total += 1
            if self.total > MAX_REQUESTS:
                raise InvalidRequest(
                    f"the input has more than {MAX_REQUESTS:,} requests; split it at line {line.number}"
                )
            entry = read_entry(line, self._endpoint)
            if entry.fault:
                _note(self._bad_lines, "invalid_line", line, entry.fault)
                continue
            self._has_good_line = True
            name = entry.body.get("model") or ""
            if (
                isinstance(name, str)
                and len(name) <= _MAX_MODEL_NAME_CHARS
                and len(self.model_names) < _MAX_MODEL_NAMES
            ):
                self.model_names.add(name)
            if entry.custom_id is not None:
                digest = hashlib.sha256(repr(entry.custom_id).encode()).digest()
                if (first := self._first_use.setdefault(digest, line.number)) != line.number:
                    _note(self.faults, "duplicate_custom_id", line, f"its `custom_id` is also that of line {first}")


def _note(faults: list[BatchFault], code: str, line: Line, cause: str) -> None:
    if len(faults) < _MAX_FAULTS:
        faults.append(BatchFault(code=code, message=f"line {line.number}: {cause}", line=line.number))
