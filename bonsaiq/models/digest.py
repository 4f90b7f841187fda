"""A digest of a model's weights, remembered so that a restart does not read gigabytes twice."""

import mmap
import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from blake3 import blake3

from bonsaiq.models.description import Model
from bonsaiq.models.files import reading

PIECE_BYTES = 16 << 20
_THREADS = 8


def weights_digest(model: Model) -> str:
    """Equal for equal files, wherever they lie."""
    digests = []
    for path in model.files:
        with reading(str(path)):
            digests.append(_file_digest(path.resolve()))
    return blake3(" ".join(digests).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    status = path.stat()
    stamp = f"{status.st_size} {status.st_mtime_ns} {PIECE_BYTES} "
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111, as it never raises
    entry = cache / "bonsaiq/digests" / blake3(bytes(path)).hexdigest()
    with suppress(OSError):
        if known := re.fullmatch(stamp + "([0-9a-f]{64})", entry.read_text("latin-1")):
            return known[1]

    with ThreadPoolExecutor(_THREADS) as pool:
        pieces = pool.map(partial(_piece_digest, path), range(0, status.st_size, PIECE_BYTES))
        digest = blake3(b"".join(pieces)).hexdigest()
    # A cache that cannot be written costs only time.
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=entry.parent, delete=False) as draft:
            draft.write(stamp + digest)
        Path(draft.name).replace(entry)
    return digest


def _piece_digest(path: Path, start: int) -> bytes:
    """Pieces spread the work over the cores, and keep the file from counting as resident memory. BLAKE3 is four times
    as quick as SHA-256, which would take most of a first start."""
    size_bytes = min(PIECE_BYTES, path.stat().st_size - start)
    with path.open("rb") as file, mmap.mmap(file.fileno(), size_bytes, access=mmap.ACCESS_READ, offset=start) as piece:
        return blake3(piece).digest()
