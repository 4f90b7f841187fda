"""A digest of a model's weights, remembered so that a restart does not read gigabytes twice."""

import hashlib
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from bonsaiq.models.description import Model
from bonsaiq.models.files import reading


def weights_digest(model: Model) -> str:
    """Equal for equal files, wherever they lie. For a model in one file it is that file's SHA-256."""
    digests = []
    for path in model.files:
        with reading(str(path)):
            digests.append(_file_digest(path.resolve()))
    return digests[0] if len(digests) == 1 else hashlib.sha256(" ".join(digests).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    status = path.stat()
    stamp = f"{status.st_size} {status.st_mtime_ns} "
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111, as it never raises
    entry = cache / "bonsaiq/digests" / hashlib.sha256(bytes(path)).hexdigest()
    with suppress(OSError):
        if known := re.fullmatch(stamp + "([0-9a-f]{64})", entry.read_text("latin-1")):
            return known[1]

    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    # A cache that cannot be written costs only time.
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=entry.parent, delete=False) as draft:
            draft.write(stamp + digest)
        Path(draft.name).replace(entry)
    return digest
