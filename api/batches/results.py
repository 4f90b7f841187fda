"""The lines of a batch's output and error files."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from bonsaiq.api.batches.endpoints import Spent
from bonsaiq.api.batches.input import Entry
from bonsaiq.api.http.body import JsonObject
from bonsaiq.api.http.errors import ApiError
from bonsaiq.api.http.json_stream import to_json
from bonsaiq.queue.batches import Batch, BatchState, Stop
from bonsaiq.queue.files import CHUNK_BYTES, pack_chunk

_STOP_CAUSES = {"cancelled": "the batch was cancelled first", "expired": "the batch's `completion_window` ended first"}
# Python's `splitlines` breaks at these too, which JSON allows in a string.
_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


class Result(NamedTuple):
    row: bytes
    # None for an error.
    spent: Spent | None = None


def _head(batch: Batch, entry: Entry) -> JsonObject:
    line_id = f"batch_req_{batch.id.removeprefix('batch_')}_{entry.number}"
    return {"id": line_id, "custom_id": entry.custom_id, "line": entry.number}


def answered(batch: Batch, entry: Entry, job_id: str, body: bytes, spent: Spent) -> Result:
    fields = _head(batch, entry) | {"error": None, "response": {"status_code": 200, "request_id": job_id}}
    return Result(b'%b,"body":%b}}' % (to_json(fields).removesuffix(b"}}"), body), spent)


def _failed(batch: Batch, entry: Entry, code: str, cause: str, response: JsonObject | None = None) -> Result:
    error = {"code": code, "message": f"line {entry.number}: {cause}"}
    return Result(to_json(_head(batch, entry) | {"error": error, "response": response}))


def refused(batch: Batch, entry: Entry, error: ApiError) -> Result:
    response = {"status_code": error.status, "request_id": "", "body": {"error": error.fields}}
    return _failed(batch, entry, f"http_{error.status}", str(error), response)


def unread(batch: Batch, entry: Entry) -> Result:
    return _failed(batch, entry, "invalid_line", entry.fault or "")


def stopped(batch: Batch, entry: Entry, stop: Stop) -> Result:
    return unread(batch, entry) if entry.fault else _failed(batch, entry, f"batch_{stop}", _STOP_CAUSES[stop])


def add_results(batch: Batch, results: Sequence[Result]) -> tuple[BatchState, list[dict[str, Any]]]:
    """The state that counts them, and the chunks that hold them. Call it off the event loop."""
    spendings = [result.spent for result in results if result.spent]
    added = {name: sum(getattr(spent, name) for spent in spendings) for name in Spent._fields}
    added |= {"completed": len(spendings), "failed": len(results) - len(spendings)}
    state = batch.state.model_copy(update={name: getattr(batch.state, name) + more for name, more in added.items()})

    chunks = []
    for file_id, is_error in ((batch.order.output_file_id, False), (batch.order.error_file_id, True)):
        text = b"".join(result.row + b"\n" for result in results if (result.spent is None) == is_error)
        for character, escape in _LINE_BREAKS.items():
            text = text.replace(character, escape)
        starts = range(0, len(text), CHUNK_BYTES)
        chunks += [pack_chunk(text[start : start + CHUNK_BYTES]) | {"file": file_id} for start in starts]
    return state, chunks
