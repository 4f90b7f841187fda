"""Reads the settings that say where a store is and how large. Both raise ValueError with a message for the user."""

import re
from pathlib import Path
from typing import NamedTuple

_SMALLEST_BYTES = 2**20
_BUCKET = re.compile(r"s3://([a-z0-9][a-z0-9._-]{1,254})((?:/(?!\.\.?(?:/|$))[\w!.*'()=-]+)*)/?", re.I | re.A)


class Bucket(NamedTuple):
    name: str
    prefix: str

    def __str__(self) -> str:
        return f"s3://{self.name}/{self.prefix}".rstrip("/")


def parse_location(text: str) -> Path | Bucket | None:
    if text.lower() == "none":
        return None
    if match := _BUCKET.fullmatch(text):
        return Bucket(match[1], match[2].lstrip("/"))
    folder = text.removeprefix("file://")
    if not folder.strip() or not folder.isprintable() or re.match(r"[a-z][a-z0-9+]+:", folder, re.I):
        raise ValueError("give a folder, s3://BUCKET/PREFIX or none")
    return Path(folder)


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,9})?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise ValueError("give a size such as 500MB, 20G or 1TiB")
    size = int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    if size < _SMALLEST_BYTES:
        raise ValueError("the smallest store is 1MiB; `--cache-store none` turns it off")
    return size
