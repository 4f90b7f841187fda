"""A folder and an S3 bucket behind the same few calls. Each blocks, and may raise STORE_ERRORS."""

import contextlib
import math
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from obstore.store import LocalStore, S3Store

from bonsaiq.worker.cache.store.addresses import FORMAT, PATH
from bonsaiq.worker.cache.store.location import Bucket

# No write takes this long, so what is unfinished after it belongs to a dead writer.
ABANDONED_S = 60.0
# A store leaves a tenth of its disk free, or this much if that is less.
_MOST_RESERVED_BYTES = 5 * 2**30
_DELETED_AT_ONCE = 1000
_MOUNTS = Path("/proc/self/mountinfo")
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[\w./-]*)?", re.ASCII)
# With none of these the client would ask a metadata address that nobody named.
_CREDENTIALS = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ("AWS_METADATA_ENDPOINT",),
)


class Listed(NamedTuple):
    path: str
    size: int
    written_at: float


class Objects:
    kind: str
    is_in_memory = False

    def __init__(self, client: LocalStore | S3Store) -> None:
        self._client = client

    def has(self, path: str) -> bool:
        try:
            self._client.head(path)
        except FileNotFoundError:
            return False
        return True

    def get(self, path: str, size: int) -> memoryview | None:
        """None if it has another size, which is then not read at all."""
        found = self._client.get(path)
        return memoryview(found.bytes()) if found.meta["size"] == size else None

    def put(self, path: str, data: bytes | bytearray) -> None:
        """Whole or not at all. A multipart upload would leave its parts behind if the writer died."""
        self._client.put(path, data, use_multipart=False)

    def delete(self, paths: Sequence[str]) -> None:
        for start in range(0, len(paths), _DELETED_AT_ONCE):
            self._client.delete(paths[start : start + _DELETED_AT_ONCE])

    def subfolders(self, folder: str) -> list[str]:
        return [path.rpartition("/")[2] for path in self._client.list_with_delimiter(folder)["common_prefixes"]]

    def everything(self) -> Iterator[Listed]:
        for chunk in self._client.list(chunk_size=1000):
            yield from (Listed(meta["path"], meta["size"], meta["last_modified"].timestamp()) for meta in chunk)

    def spare_bytes(self) -> float:
        """How much more its medium may take. Below 0, it should give that much back."""
        return math.inf

    def remove_litter(self) -> None:
        """What a killed writer left that `everything` does not show."""


class Folder(Objects):
    kind = "folder"

    def __init__(self, parent: Path) -> None:
        self._path = parent / FORMAT
        self._make()
        self.is_in_memory = _is_in_memory(self._path)
        super().__init__(LocalStore(self._path, automatic_cleanup=True))

    def _make(self) -> None:
        for folder in (self._path.parent, self._path):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def delete(self, paths: Sequence[str]) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError):  # another worker was first
                self._client.delete(path)

    def spare_bytes(self) -> float:
        self._make()  # deleting the folder is how a user empties the store
        disk = shutil.disk_usage(self._path)
        return disk.free - min(disk.total // 10, _MOST_RESERVED_BYTES)

    def remove_litter(self) -> None:
        """obstore writes PATH#1 and renames it, and neither lists nor deletes such a file."""
        for folder, _, names in os.walk(self._path, topdown=False):
            for path in [Path(folder, name) for name in names if "#" in name]:
                with contextlib.suppress(FileNotFoundError):
                    is_ours = PATH.fullmatch(path.relative_to(self._path).as_posix().partition("#")[0])
                    if is_ours and time.time() - path.stat().st_mtime > ABANDONED_S:
                        path.unlink()
                        names.remove(path.name)
            if not names and folder != str(self._path):
                with contextlib.suppress(OSError):  # it is not empty
                    Path(folder).rmdir()


def _is_in_memory(folder: Path) -> bool:
    """Whether its files take memory, which a cgroup counts and cannot reclaim."""
    device = folder.stat().st_dev
    mount = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (tmpfs|ramfs) "
    return _MOUNTS.exists() and bool(re.search(mount, _MOUNTS.read_text(errors="replace"), re.MULTILINE))


class S3(Objects):
    kind = "s3"

    def __init__(self, bucket: Bucket) -> None:
        """Takes the rest from the AWS_* variables. Raises ValueError if they cannot work."""
        if not any(all(map(os.environ.get, names)) for names in _CREDENTIALS):
            raise ValueError("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the variables of a role")
        for name, value in os.environ.items():
            if name.startswith("AWS_") and not value.isprintable():
                raise ValueError(f"{name} holds a line break or another control character")
        names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        endpoint = next((os.environ[name] for name in names if name in os.environ), None)
        if endpoint is not None and not _ENDPOINT.fullmatch(endpoint):
            raise ValueError("AWS_ENDPOINT_URL must be http://HOST[:PORT] or https://HOST[:PORT]")
        is_plain = bool(endpoint and endpoint.startswith("http://"))
        client = S3Store(
            bucket.name,
            prefix=f"{bucket.prefix}/{FORMAT}".lstrip("/"),
            client_options={"allow_http": is_plain, "connect_timeout": "3s", "timeout": "20s"},
            retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=5)},
        )
        super().__init__(client)
