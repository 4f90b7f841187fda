"""What is kept of a Response, so that a later request can go on from it. It lies with its job, and goes with it."""

import re
import zlib
from collections.abc import Collection, Sequence
from typing import Self

from bonsaiq.api.dialects.responses_items import Item
from bonsaiq.api.http.body import JsonObject
from bonsaiq.api.http.json_stream import to_json
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.record import Record

_ID = re.compile("resp_([0-9a-f]{1,64})|(?:rs|msg|fc|in)_([0-9a-f]{1,64})_[0-9]{1,9}")


def response_id(job_id: str) -> str:
    return f"resp_{job_id}"


def item_id(prefix: str, job_id: str, place: int) -> str:
    return f"{prefix}_{job_id}_{place}"


def job_of(any_id: str) -> str | None:
    """Of a response or an item."""
    match = _ID.fullmatch(any_id)
    return match[1] or match[2] if match else None


class StoredResponse(Record):
    """It holds compressed JSON, which can be sent again without being parsed."""

    response: bytes
    # One item a line: the whole input, so that a conversation outlives its first responses, and then the output.
    items: bytes
    item_ids: tuple[str, ...]
    input_count: int

    @classmethod
    def of(cls, response: JsonObject, job_id: str, inputs: Sequence[Item]) -> Self:
        items = [_as_listed(item, item_id("in", job_id, place)) for place, item in enumerate(inputs)]
        items += response["output"]
        return cls(
            response=zlib.compress(to_json(response), 1),
            items=zlib.compress(b"\n".join(map(to_json, items)), 1),
            item_ids=tuple(item["id"] for item in items),
            input_count=len(inputs),
        )

    def whole(self) -> bytes:
        return zlib.decompress(self.response)

    def history(self) -> list[bytes]:
        return zlib.decompress(self.items).split(b"\n")

    def find(self, ids: Collection[str]) -> dict[str, bytes]:
        return {name: item for name, item in zip(self.item_ids, self.history(), strict=True) if name in ids}

    def input_page(self, limit: int, after: str | None, *, newest_first: bool) -> bytes:
        items = list(zip(self.item_ids, self.history(), strict=True))[: self.input_count]
        if newest_first:
            items.reverse()
        if after:
            # Clients may give two items one id. From the last of them, paging always comes to an end.
            places = {name: place for place, (name, _) in enumerate(items)}
            if after not in places:
                raise InvalidRequest(f"after: the response has no input item {after!r:.100}")
            items = items[places[after] + 1 :]
        ids = [name for name, _ in items[:limit]] or [""]
        head = to_json({"object": "list", "has_more": len(items) > limit, "first_id": ids[0], "last_id": ids[-1]})
        return b'%b,"data":[%b]}' % (head[:-1], b",".join(item for _, item in items[:limit]))


def _as_listed(item: Item, spare_id: str) -> JsonObject:
    """A listed item has an id, a type and a status, and a message has parts."""
    listed = item.sent | {"id": item.id or spare_id, "type": item.type, "status": item.status or "completed"}
    if item.type == "message" and not isinstance(listed.get("content"), list):
        part = {"type": "output_text", "annotations": []} if item.role == "assistant" else {"type": "input_text"}
        listed["content"] = [part | {"text": listed.get("content") or ""}]
    return listed
