"""A multipart form with one file, read as it comes, so that the file is never whole in memory."""

import asyncio
from collections.abc import AsyncGenerator

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from bonsaiq.api.http.errors import ApiError
from bonsaiq.api.http.uploads import SILENCE_S, SLOWEST_BYTES_PER_S, next_chunk
from bonsaiq.protocol.errors import InvalidRequest

_MAX_PARTS, _MAX_FIELD_BYTES = 16, 1024
# For the boundaries, the parts' headers and the other fields.
_FRAMING_BYTES = 64 << 10


class Form:
    """Read `file` to its end. Then `fields` and `filename` are whole, whichever came first."""

    def __init__(self, request: Request, max_file_bytes: int) -> None:
        self.fields: dict[str, str] = {}
        self.filename: str | None = None
        self._request, self._max_file_bytes = request, max_file_bytes
        self._file, self._value = bytearray(), bytearray()
        self._header_name, self._header_value, self._disposition = b"", b"", b""
        self._name = ""
        self._parts = self._file_bytes = 0
        self._has_ended = False

    async def file(self, chunk_bytes: int) -> AsyncGenerator[bytes, None]:
        """The part named `file`, in chunks of this size and a last one that is shorter or empty."""
        self._check_size(int(self._request.headers.get("content-length", 0)) - _FRAMING_BYTES)
        clock, stream, size = asyncio.get_running_loop().time, self._request.stream(), 0
        began = clock()
        try:
            parser = self._parser()
            while data := await next_chunk(stream, min(clock(), began + size / SLOWEST_BYTES_PER_S) + SILENCE_S):
                size += len(data)
                parser.write(data)
                self._check_size(max(self._file_bytes, size - _FRAMING_BYTES))
                while len(self._file) >= chunk_bytes:
                    paused = clock()
                    yield bytes(self._file[:chunk_bytes])
                    del self._file[:chunk_bytes]
                    began += clock() - paused  # Our own time does not count against the client.
        except FormParserError as error:
            raise InvalidRequest(f"the request body is not a valid multipart form: {error}") from None
        if not self._has_ended:
            raise InvalidRequest("the multipart form ends before its last boundary")
        if self.filename is None:
            raise InvalidRequest("file: is required")
        yield bytes(self._file)

    def _check_size(self, size: int) -> None:
        if size > self._max_file_bytes:
            raise ApiError(413, f"the file is over the limit of {self._max_file_bytes >> 20} MiB")

    def _parser(self) -> MultipartParser:
        kind, options = parse_options_header(self._request.headers.get("content-type"))
        if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise InvalidRequest("send multipart/form-data with `file` and `purpose`, as `curl -F` does")
        return MultipartParser(
            options[b"boundary"],
            {
                "on_header_field": self._on_header_name,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_headers_finished,
                "on_part_data": self._on_data,
                "on_part_end": self._on_part_end,
                "on_end": self._on_end,
            },
        )

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _on_headers_finished(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._name, self._disposition = options.get(b"name", b"").decode(errors="replace"), b""
        self._parts += 1
        if self._parts > _MAX_PARTS:
            raise InvalidRequest(f"the form has more than {_MAX_PARTS} parts")
        if self._name == "file":
            if self.filename is not None:
                raise InvalidRequest("file: send one in each request")
            self.filename = options.get(b"filename", b"upload").decode(errors="replace")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self._file += data[start:end]
            self._file_bytes += end - start
            return
        self._value += data[start:end]
        if len(self._value) > _MAX_FIELD_BYTES:
            raise InvalidRequest(f"the field {self._name!r:.40} is over {_MAX_FIELD_BYTES} bytes; a file's is `file`")

    def _on_part_end(self) -> None:
        self.fields[self._name] = self._value.decode(errors="replace")
        self._value.clear()

    def _on_end(self) -> None:
        self._has_ended = True
