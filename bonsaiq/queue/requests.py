"""Packs a request's jobs so that a large value is stored once, however many of them have it."""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgpack

from bonsaiq.protocol.jobs import AnyJob
from bonsaiq.queue.affinity import prefix_hashes
from bonsaiq.queue.job import RqJob

# A smaller value lies in each job that has it.
_INLINE_BYTES = 1024
# Where a value starts in the shared string, and where the next one does.
Span = tuple[int, int]


class PackedRequest(NamedTuple):
    # As the enqueue script takes them.
    jobs: list[dict[str, Any]]
    shared: bytes


class _Packer:
    """Choices hold the very same objects, so those are known by identity and packed only once."""

    def __init__(self, tenant: str) -> None:
        self._tenant = tenant
        self.spans: dict[bytes, Span] = {}
        self._end = 0
        self._fields: dict[tuple[str, int], tuple[Any, Span | None]] = {}
        self._prefixes: dict[tuple[int, ...], bytes] = {}

    def _share(self, value: bytes) -> Span | None:
        if len(value) > _INLINE_BYTES and value not in self.spans:
            self.spans[value] = self._end, self._end + len(value)
            self._end += len(value)
        return self.spans.get(value)

    def _field(self, job: AnyJob, name: str) -> tuple[Any, Span | None]:
        key = name, id(getattr(job, name))
        if key not in self._fields:
            value = job.model_dump(include={name})[name]
            self._fields[key] = value, self._share(msgpack.packb(value))
        return self._fields[key]

    def pack(self, job_id: str, job: AnyJob) -> dict[str, Any]:
        fields = {name: self._field(job, name) for name in type(job).model_fields}
        spans = {name: span for name, (_, span) in fields.items() if span}
        cost = job.cost()
        if (prefixes := self._prefixes.get(cost.cacheable)) is None:
            prefixes = self._prefixes[cost.cacheable] = prefix_hashes(self._tenant, cost.cacheable)
        prefix_span = self._share(prefixes)
        inline = {name: value for name, (value, span) in fields.items() if not span}
        return {
            "id": job_id,
            "kind": job.kind,
            "data": RqJob.pack_data(job.kind, inline),
            "spans": msgpack.packb(spans) if spans else None,
            "prefixes": None if prefix_span else prefixes,
            "prefixes_at": prefix_span and "{} {}".format(*prefix_span),
            "prompt_tokens": cost.prompt_tokens,
            "need": cost.context,
            "flexible": cost.flexible,
        }


def pack_request(tenant: str, jobs: Sequence[AnyJob]) -> PackedRequest:
    """Slow for a large request, so call it off the event loop."""
    request_id, packer = secrets.token_hex(10), _Packer(tenant)
    packed = [packer.pack(f"{request_id}{index:04x}", job) for index, job in enumerate(jobs)]
    return PackedRequest(packed, b"".join(packer.spans))
