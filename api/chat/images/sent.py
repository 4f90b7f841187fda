"""The images of one request, on their way from its messages into its prompt.

A stand-in takes each image's place in the text, so that messages stay strings while they are merged, moved and
templated. In the finished text it gives way to the tower's markup.
"""

import re
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from bonsaiq.api.chat.images.decoding import decode, file_bytes, read_size
from bonsaiq.api.chat.images.sizing import Sizes, cut_tiles, plan_sizes
from bonsaiq.api.http.errors import prompt_too_long
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.images import ImageRules, Tile

MAX_IMAGES = 256
MAX_TOTAL_PIXELS = 1_000_000_000
# A small file can hold a vast picture, which takes up to 12 bytes a pixel to decode. Larger ones than this take turns.
_LARGE_PIXELS = 1 << 23
_large_turn = threading.Lock()

# No client knows this word, and no template changes it.
_WORD = secrets.token_hex(12)
STAND_IN = re.compile(f"{_WORD}x([0-9]{{3}})x")


class _Sent(NamedTuple):
    name: str
    data: bytes
    pixels: int
    low_detail: bool


class SentImages:
    def __init__(self, rules: ImageRules, token_text: str, context_limit: int) -> None:
        self._rules = rules
        self._token_text = token_text
        self._context_limit = context_limit
        self._images: list[_Sent] = []
        self._tokens = 0

    def add(self, name: str, source: str, *, low_detail: bool) -> str:
        """Checks all that the header tells, and gives the stand-in. `name` begins any message about the image."""
        with _named(name):
            if len(self._images) == MAX_IMAGES:
                raise ValueError(f"is an image too many: a request may hold {MAX_IMAGES}")
            data = file_bytes(source)
            width, height = read_size(data)
            self._images.append(_Sent(name, data, width * height, low_detail))
            if sum(image.pixels for image in self._images) > MAX_TOTAL_PIXELS:
                raise ValueError(f"takes the request's images past {MAX_TOTAL_PIXELS:,} pixels")
        self._tokens += sum(self._sizes(width, height, low_detail).tile_tokens)
        if self._tokens > self._context_limit:
            raise prompt_too_long(self._tokens, self._context_limit, exact=False)
        return f"{_WORD}x{len(self._images) - 1:03}x"

    def write_into(self, prompt: str) -> tuple[str, tuple[Tile, ...]]:
        """Decodes the images that the template has kept. The text gets one image token for each of their tiles."""
        first, *rest = STAND_IN.split(prompt)
        texts, tiles = [first], []
        for number, following in zip(rest[::2], rest[1::2], strict=True):
            image = self._images[int(number)]
            with _named(image.name), _large_turn if image.pixels > _LARGE_PIXELS else nullcontext():
                markup, cut = self._read(image)
            texts[-1] = texts[-1].removesuffix(self._rules.placeholder)
            texts += [markup, following]
            tiles += cut
        return "".join(texts), tuple(tiles)

    def spread(self, tokens: list[int], tiles: tuple[Tile, ...]) -> tuple[list[int], tuple[Tile, ...]]:
        """Repeats each tile's image token for all its places."""
        places = [place for place, token in enumerate(tokens) if token == self._rules.token]
        if len(places) != len(tiles):
            raise InvalidRequest(f"the model's chat template does not write an image as {self._rules.placeholder}")
        spread, placed, start = [], [], 0
        for place, tile in zip(places, tiles, strict=True):
            spread += tokens[start:place]
            placed.append(tile.model_copy(update={"at": len(spread)}))
            spread += [self._rules.token] * tile.tokens
            start = place + 1
        return spread + tokens[start:], tuple(placed)

    def _read(self, image: _Sent) -> tuple[str, list[Tile]]:
        picture = decode(image.data)
        sizes = self._sizes(*picture.size, image.low_detail)
        cut = cut_tiles(self._rules, picture, sizes)
        return sizes.markup, [Tile.of(pixels, self._rules.token_side) for pixels in cut]

    def _sizes(self, width: int, height: int, low_detail: bool) -> Sizes:
        return plan_sizes(self._rules, self._token_text, width, height, low_detail=low_detail)


@contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidRequest(f"{name} {error}") from None
