"""The beginning of a file that is still on the Hub, so that its header can be checked before the rest is fetched."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import huggingface_hub
import numpy as np
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from numpy.typing import NDArray

from bonsaiq.models.files import ModelFile, changed

# Most headers are smaller, and one request then does.
_FIRST_BYTES = 1 << 24


class RemoteFile(ModelFile):
    """Each request is made within `errors()`, which puts its failure into words."""

    def __init__(self, path: Path, url: str, errors: Callable[[], AbstractContextManager[None]]) -> None:
        self.path, self._url, self._errors = path, url, errors
        self._fetch(_FIRST_BYTES)
        self._check_content()

    def read(self, offset: int, size_bytes: int) -> NDArray[np.uint8]:
        if offset + size_bytes > len(self._start):
            self._fetch(offset + size_bytes)
        if offset + size_bytes > len(self._start):
            raise changed()
        return np.frombuffer(self._start, np.uint8, size_bytes, offset)

    def _fetch(self, end: int) -> None:
        headers = build_hf_headers() | {"Range": f"bytes=0-{end - 1}", "Accept-Encoding": "identity"}
        timeout, self._start = constants.HF_HUB_DOWNLOAD_TIMEOUT, bytearray()
        stream = huggingface_hub.get_session().stream
        with (
            self._errors(),
            stream("GET", self._url, headers=headers, follow_redirects=True, timeout=timeout) as response,
        ):
            hf_raise_for_status(response)
            # A mirror may ignore the range and begin to send the whole file.
            size = response.headers.get("Content-Range") or response.headers["Content-Length"]
            self.size_bytes = int(size.rpartition("/")[2])
            for piece in response.iter_bytes():
                self._start += piece
                if len(self._start) >= end:
                    break
