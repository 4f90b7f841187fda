"""OpenAI's Files, for the input and the results of batches."""

import contextlib
import re
from contextlib import aclosing

from fastapi import APIRouter, Request, Response

from bonsaiq.api.http.body import JsonObject
from bonsaiq.api.http.json_stream import Pieces, json_response, stream_json
from bonsaiq.api.http.multipart import Form
from bonsaiq.api.http.openapi import parameters
from bonsaiq.api.http.query import choice, page_size
from bonsaiq.api.service import admit_user, hold
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.queue.batches import KEPT_S
from bonsaiq.queue.errors import Unavailable
from bonsaiq.queue.files import CHUNK_BYTES, File, FileLabel, new_id, pack_chunk

MAX_FILE_BYTES = 200 << 20
MAX_PAGE = 10_000
SHORTEST_LIFETIME_S = 3600
_MAX_FILENAME_CHARS = 255
_FILES_PER_CALL = 100
# What an upload or a download has in memory at a time.
_TRANSFER_BYTES = 4 * CHUNK_BYTES

_FORM = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"const": "batch"},
        "expires_after[seconds]": {"type": "integer", "minimum": SHORTEST_LIFETIME_S, "maximum": KEPT_S},
    },
}

router = APIRouter(prefix="/v1/files")


@router.post(
    "", openapi_extra={"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}}
)
async def upload_file(request: Request) -> Response:
    service, caller = await admit_user(request)
    hold(request, service.memory(caller, b"", 0, _TRANSFER_BYTES))
    files, form, file_id = service.queue.files, Form(request, MAX_FILE_BYTES), new_id("file-")
    space, count = await service.file_space(), 0
    try:
        async with aclosing(form.file(CHUNK_BYTES)) as chunks:
            async for chunk in chunks:
                await files.write(
                    caller.tenant, file_id, count, await service.compute(caller, pack_chunk, chunk), space
                )
                count += 1
        file = await files.publish(file_id, count, _label(form), _lifetime_s(form))
    except Exception:
        with contextlib.suppress(Unavailable):
            await files.remove(file_id)
        raise
    return json_response(_describe(file))


def _label(form: Form) -> FileLabel:
    if form.fields.get("purpose") != "batch":
        raise InvalidRequest("purpose: should be 'batch', since files serve nothing else here")
    return FileLabel(filename=(form.filename or "")[:_MAX_FILENAME_CHARS], purpose="batch")


def _lifetime_s(form: Form) -> int:
    seconds = form.fields.get("expires_after[seconds]", str(KEPT_S))
    if not (re.fullmatch("[0-9]{1,9}", seconds) and SHORTEST_LIFETIME_S <= int(seconds) <= KEPT_S):
        raise InvalidRequest(f"expires_after.seconds: should be from {SHORTEST_LIFETIME_S} to {KEPT_S}")
    return int(seconds)


@router.get(
    "",
    openapi_extra=parameters("query", purpose="string", limit="integer", order="string", after="string", user="string"),
)
async def list_files(request: Request) -> Response:
    service, caller = await admit_user(request)
    limit, oldest_first = (
        page_size(request, MAX_PAGE, MAX_PAGE),
        choice(request, "order", ("asc", "desc"), "desc") == "asc",
    )
    purpose, after = request.query_params.get("purpose"), request.query_params.get("after") or None
    files: list[File] = []
    while len(files) <= limit:
        page = await service.queue.files.page(caller.tenant, _FILES_PER_CALL, after, oldest_first=oldest_first)
        files += (file for file in page if not purpose or file.label.purpose == purpose)
        if len(page) < _FILES_PER_CALL:
            break
        after = page[-1].id
    return await service.respond(caller, listing([_describe(file) for file in files], limit))


def listing(items: list[JsonObject], limit: int) -> JsonObject:
    """A page in OpenAI's form. An item beyond `limit` shows that there are more."""
    ids = [item["id"] for item in items[:limit]] or [None]
    return {
        "object": "list",
        "data": items[:limit],
        "first_id": ids[0],
        "last_id": ids[-1],
        "has_more": len(items) > limit,
    }


@router.get("/{file_id}", openapi_extra=parameters("query", user="string"))
async def get_file(request: Request, file_id: str) -> Response:
    service, caller = await admit_user(request)
    return json_response(_describe(await service.queue.files.get(caller.tenant, file_id)))


@router.get("/{file_id}/content", openapi_extra=parameters("query", user="string"))
async def get_file_content(request: Request, file_id: str) -> Response:
    service, caller = await admit_user(request)
    await service.queue.files.get(caller.tenant, file_id)
    hold(request, service.memory(caller, b"", 0, _TRANSFER_BYTES))

    async def content() -> Pieces:
        async with aclosing(service.queue.files.read(file_id)) as chunks:
            async for chunk in chunks:
                yield chunk
                await service.pacer(caller).turn()

    response = await stream_json(content(), service.connections)
    # Whatever was uploaded, a browser must not show it as a page of ours.
    response.headers.update({"Content-Type": "application/octet-stream", "X-Content-Type-Options": "nosniff"})
    return response


@router.delete("/{file_id}", openapi_extra=parameters("query", user="string"))
async def delete_file(request: Request, file_id: str) -> Response:
    """A batch that is reading the file goes on."""
    service, caller = await admit_user(request)
    await service.queue.files.get(caller.tenant, file_id)
    await service.queue.files.remove(file_id)
    return json_response({"id": file_id, "object": "file", "deleted": True})


def _describe(file: File) -> JsonObject:
    times = {"created_at": file.created, "expires_at": file.expires}
    return {"id": file.id, "object": "file", "bytes": file.size, "status": "processed", **times, **dict(file.label)}
