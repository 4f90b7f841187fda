"""Results that are dear to compute, kept in the user's cache folder. Losing one costs only time."""

import os
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from blake3 import blake3

# Of each kind. The ones that were used longest ago go.
MOST_FILES = 32
_DIGEST_BYTES = 32


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111, as it never raises
    return Path(home, "bonsaiq")


def write_whole(path: Path, data: bytes) -> None:
    """In one step, since other processes may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remembered(kind: str, source: bytes, code: Iterable[Path], build: Callable[[], bytes]) -> bytes:
    """What `build` makes of `source`. The files of its `code` are part of the name, so no release reads another's."""
    name = blake3(b"".join(blake3(part).digest() for part in (source, *map(Path.read_bytes, sorted(code)))))
    path = cache_folder() / kind / name.hexdigest()
    with suppress(OSError):
        stored = path.read_bytes()
        if blake3(data := stored[_DIGEST_BYTES:], key=name.digest()).digest() == stored[:_DIGEST_BYTES]:
            with suppress(OSError):
                os.utime(path)
            return data
    data = build()
    with suppress(OSError):
        write_whole(path, blake3(data, key=name.digest()).digest() + data)
        for old in sorted(path.parent.iterdir(), key=lambda each: each.stat().st_mtime_ns)[:-MOST_FILES]:
            old.unlink()
    return data
