"""A job as RQ stores it. Nothing here unpickles, imports or calls what a job hash names."""

from typing import Any, NoReturn, get_args

import msgpack
import redis
from rq.job import Job
from rq.queue import Queue

from bonsaiq.protocol.jobs import AnyJob
from bonsaiq.protocol.record import pack_fields, unpack_fields

# RQ's function name tags a job's kind. It cannot be imported, so a stock RQ worker that is given the job fails it.
_KIND_OF_FUNCTION: dict[str, type[AnyJob]] = {f"bonsaiq.{job.kind}": job for job in get_args(AnyJob)}
_HOOK_FIELDS = (b"success_callback_name", b"failure_callback_name", b"stopped_callback_name", b"webhooks", b"meta")


class ForeignJob(Exception):
    """The hash is not one that our enqueue wrote. The message quotes nothing from it."""


class MsgpackSerializer:
    dumps = staticmethod(msgpack.packb)
    loads = staticmethod(msgpack.unpackb)


class RqJob(Job):
    """RQ falls back to pickle wherever a caller forgets the serializer, so this class ignores the argument."""

    def __init__(self, id: str | None = None, connection: redis.Redis | None = None, serializer: Any = None) -> None:
        super().__init__(id, connection, MsgpackSerializer)

    @staticmethod
    def pack_data(kind: str, fields: dict[str, Any]) -> bytes:
        """RQ's `data` field: function, instance, arguments, keyword arguments."""
        return MsgpackSerializer.dumps([f"bonsaiq.{kind}", None, [pack_fields(fields)], {}])

    @classmethod
    def job_in(cls, job_id: str, fields: dict[bytes, bytes], shared: bytes, connection: redis.Redis) -> AnyJob:
        """`shared` is the string of its request, into which the field `spans` points."""
        if any(fields.get(field) for field in _HOOK_FIELDS):
            raise ForeignJob("it carries a callback, a webhook or metadata")
        try:
            job = cls(job_id, connection)
            job.restore(fields)
            match job.func_name, job.instance, job.args, job.kwargs:
                case name, None, [bytes(packed)], {} if name in _KIND_OF_FUNCTION and not job.kwargs:
                    spans = msgpack.unpackb(fields[b"spans"]) if b"spans" in fields else {}
                    large = {field: msgpack.unpackb(shared[start:end]) for field, (start, end) in spans.items()}
                    return _KIND_OF_FUNCTION[name].from_stored(unpack_fields(packed) | large)
        except Exception:  # RQ's parser raises all sorts, assertions among them
            raise ForeignJob("it does not hold a job in msgpack") from None
        raise ForeignJob(f"it is not a call of {' or '.join(_KIND_OF_FUNCTION)}")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ForeignJob("a job hash never chooses what runs")

    perform = send_webhooks = _refuse
    func = success_callback = failure_callback = stopped_callback = property(_refuse)


class RqQueue(Queue):
    job_class = RqJob

    def __init__(self, name: str, connection: redis.Redis | None = None, **options: Any) -> None:
        options.update(serializer=MsgpackSerializer, job_class=RqJob)
        super().__init__(name, connection, **options)
