"""The base of everything stored in Redis, and its msgpack form."""

from typing import Any, Self

import msgpack
from pydantic import BaseModel, ConfigDict

# Part of every key and payload. Stored records hold every field, so a changed default never changes a queued job.
# A new field with a default needs no new version.
FORMAT_VERSION = 1


class Record(BaseModel):
    """Immutable and checked on the way in, since whoever can write to Redis can write anything."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def pack(self) -> bytes:
        return pack_fields(self.model_dump())

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        """Raises ValueError unless `packed` is such a record."""
        return cls.from_stored(unpack_fields(packed))

    @classmethod
    def from_stored(cls, fields: Any) -> Self:
        """Skips fields that it does not know, at any depth: a later release may have written them."""
        return cls.model_validate(fields, extra="ignore")


def pack_fields(fields: dict[str, Any]) -> bytes:
    return msgpack.packb([FORMAT_VERSION, fields])


def unpack_fields(packed: bytes) -> Any:
    match msgpack.unpackb(packed):
        case [version, fields] if version == FORMAT_VERSION:
            return fields
    raise ValueError(f"not a record of format version {FORMAT_VERSION}")
