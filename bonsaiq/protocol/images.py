"""Images in a prompt: how a model wants them, and the resized pixels that a job carries."""

import hashlib
import struct
import zlib
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.record import Record

# A key of the prefix cache from here on stands for a place in an image. Below, it is a token's id.
FIRST_IMAGE_KEY = 1 << 62
MAX_FILE_BYTES = 32 << 20
DEFAULT_IMAGE_TOKENS, MAX_IMAGE_TOKENS = 1024, 4096

# By row, column and colour.
Pixels = NDArray[np.uint8]


class Tiling(Record):
    """The tower takes squares of one size. An image is cut into those, and an overview of it follows."""

    # In tokens.
    side: PositiveInt
    # Tiles along the image's longer side.
    most_across: PositiveInt
    # What stands before a tile, with {row} and {column} from 1, and before the overview.
    label: str
    overview_label: str


class ImageRules(Record):
    """What an API needs to turn an image into tokens and tiles."""

    # The control token that stands at each place of an image, and the text around a run of them.
    token: NonNegativeInt
    opening: str
    closing: str
    # What the chat template writes for an image.
    placeholder: str
    # A token covers a square of this many pixels a side.
    token_side: PositiveInt
    min_tokens: PositiveInt
    max_tokens: PositiveInt
    # Without one, an image is a single tile of about its own shape.
    tiling: Tiling | None = None
    # The digest of the tower's weights and settings.
    tower: str = ""


class Tile(Record):
    """Pixels that the tower sees at once, and that become `rows` times `columns` tokens from `at` on."""

    at: NonNegativeInt = 0
    rows: int = Field(ge=1, le=MAX_IMAGE_TOKENS)
    columns: int = Field(ge=1, le=MAX_IMAGE_TOKENS)
    digest: bytes = Field(min_length=32, max_length=32)
    # Each row of 8-bit RGB less the row above it, under zlib.
    packed: bytes = Field(repr=False)

    @classmethod
    def of(cls, pixels: Pixels, token_side: int) -> Self:
        height, width, _ = pixels.shape
        changes = np.diff(pixels, axis=0, prepend=np.uint8(0))
        packed = zlib.compress(changes.tobytes(), 1)
        return cls(rows=height // token_side, columns=width // token_side, digest=_digest(pixels), packed=packed)

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.at + self.tokens

    def pixels(self, token_side: int) -> Pixels:
        shape = (self.rows * token_side, self.columns * token_side, 3)
        try:
            changes = zlib.decompressobj().decompress(self.packed, shape[0] * shape[1] * 3)
            pixels = np.frombuffer(changes, np.uint8).reshape(shape).cumsum(axis=0, dtype=np.uint8)
            if _digest(pixels) == self.digest:
                return pixels
        except (zlib.error, ValueError):
            pass
        raise InvalidRequest(f"the image at token {self.at} is damaged, or was sized for another model")


def _digest(pixels: Pixels) -> bytes:
    return hashlib.sha256(struct.pack("<3I", *pixels.shape) + pixels.tobytes()).digest()


def prefix_keys(tokens: Sequence[int], tiles: Sequence[Tile]) -> list[int]:
    """All images share one token, so caches compare these instead. Each of a tile's keys has 62 bits of its hash."""
    keys = list(tokens)
    for tile in tiles:
        words = np.frombuffer(hashlib.shake_256(tile.digest).digest(8 * tile.tokens), "<u8")
        keys[tile.at : tile.end] = (words >> 2 | FIRST_IMAGE_KEY).tolist()
    return keys
