"""Opens the store that the settings name."""

import contextlib
import os
import re
import secrets
import tempfile
from pathlib import Path

from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.worker.cache.store.health import STORE_ERRORS, Health, cause_of, fault_of
from bonsaiq.worker.cache.store.location import Bucket, parse_location
from bonsaiq.worker.cache.store.objects import S3, Folder, Objects
from bonsaiq.worker.cache.store.store import Store

SECRET_FILE = "prompts-v1.secret"
_ERRORS = (*STORE_ERRORS, ValueError, RuntimeError)


def check_location(url: str) -> None:
    """Raises as `open_store` would for the place alone."""
    if location := parse_location(url):
        try:
            _objects(location)
        except _ERRORS as error:
            raise _unusable(location, error) from None


def open_store(
    url: str | None, data_dir: Path, secret: str, health: Health, *, size: int, ttl_s: float
) -> Store | None:
    """A store that was asked for and is wrong raises. Without the default one, a worker still serves."""
    location = data_dir if url is None else parse_location(url)
    if location is None:
        return None
    try:
        objects = _objects(location)
        key = secret.strip() or _own_secret(_absolute(data_dir))
    except _ERRORS as error:
        if url is not None:
            raise _unusable(location, error) from None
        health.fail("write", fault_of(error), f"{_cause(error)}; choose another --data-dir or --cache-store")
        return None
    return Store(objects, key, health, size=size, ttl_s=ttl_s)


def _cause(error: Exception) -> str:
    return f"{error.filename} is not a folder" if isinstance(error, FileExistsError) else cause_of(error)


def _unusable(location: Path | Bucket, error: Exception) -> BonsaiqError:
    return BonsaiqError(f"cannot use the prompt store {location}: {_cause(error)}")


def _absolute(folder: Path) -> Path:
    return folder.expanduser().absolute()


def _objects(location: Path | Bucket) -> Objects:
    """An S3 that is down may come back, and must not keep a fleet from starting. One that says no will not."""
    if isinstance(location, Path):
        return Folder(_absolute(location))
    objects = S3(location)
    try:
        objects.subfolders("0")
    except STORE_ERRORS as error:
        if re.search("status code: 40[0-4]|redirect", str(error)):
            raise
    return objects


def _own_secret(data_dir: Path) -> str:
    """Of workers that start together, one makes it and all read it."""
    path = data_dir / SECRET_FILE
    try:
        if not path.exists():
            data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=data_dir) as file, contextlib.suppress(FileExistsError):
                file.write(secrets.token_hex(32))
                file.flush()
                os.fsync(file.fileno())
                os.link(file.name, path)
        secret = path.read_text().strip()
    except (OSError, UnicodeError) as error:
        raise ValueError(f"no --cache-store-secret is set, and {path} cannot hold one: {_cause(error)}") from None
    if not secret:
        raise ValueError(f"{path} is empty; delete it to start afresh")
    return secret
