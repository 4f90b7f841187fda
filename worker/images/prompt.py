"""One job's images. A tile is encoded only when the engine is about to read it, so a cached one never is."""

from collections.abc import Sequence

import numpy as np

from bonsaiq.native.engine import Span
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.images import Tile
from bonsaiq.worker.images.encoding import Work, encode
from bonsaiq.worker.images.patches import Rows
from bonsaiq.worker.images.places import places_of
from bonsaiq.worker.model.tower import LoadedTower


class PromptImages:
    def __init__(self, tower: LoadedTower | None, tiles: Sequence[Tile]) -> None:
        """Raises InvalidRequest, since a queued job may move to a worker with other flags."""
        if tiles and not tower:
            raise InvalidRequest("the prompt has an image, and this model is no longer served with its vision tower")
        if tiles and tower and (largest := max(tile.tokens for tile in tiles)) > tower.tile_tokens:
            raise InvalidRequest(f"an image has {largest} tokens, but this model now takes {tower.tile_tokens} at once")
        self._tower = tower
        self._tiles = tiles
        # Empty if the model gives an image's tokens the positions of text.
        self._grids = [(tile.at, tile.rows, tile.columns) for tile in tiles if tower and tower.spec.sections]
        # By a tile's first token.
        self._rows: dict[int, Rows] = {}
        self._work: tuple[Tile, Work] | None = None

    def awaits(self, rows: range) -> bool:
        """Whether the tower must work before the engine reads these rows. It forgets the tiles before them."""
        if not (self._tower and self._tiles):
            return False
        tiles = self._among(rows)
        self._rows = {at: held for at, held in self._rows.items() if at + held.shape[1] > rows.start}
        if self._work is None and (tile := next((tile for tile in tiles if tile.at not in self._rows), None)):
            self._work = tile, encode(self._tower, tile)
        return self._work is not None

    def advance(self) -> bool:
        """One slice of what it awaits. True if the tower is then free for another job. Raises InvalidRequest."""
        assert self._work
        tile, work = self._work
        try:
            return next(work)
        except StopIteration as done:
            self._rows[tile.at], self._work = done.value, None
            return True

    @property
    def is_waiting(self) -> bool:
        return self._work is not None

    def placed(self, span: Span) -> Span:
        """With M-RoPE's places, which every layer needs."""
        return span._replace(places=places_of(self._grids, _rows_of(span))) if self._grids else span

    def filled(self, span: Span) -> Span:
        """With the tower's rows, which the first layers need. It must not await them."""
        if not (self._tiles and (tiles := self._among(rows := _rows_of(span)))):
            return span
        indices = [np.arange(max(tile.at, rows.start), min(tile.end, rows.stop), dtype=np.int32) for tile in tiles]
        vectors = [self._rows[tile.at][:, inside - tile.at] for tile, inside in zip(tiles, indices, strict=True)]
        return span._replace(image_rows=np.concatenate(indices) - rows.start, image_vectors=np.hstack(vectors))

    def _among(self, rows: range) -> list[Tile]:
        return [tile for tile in self._tiles if tile.at < rows.stop and rows.start < tile.end] if rows else []


def _rows_of(span: Span) -> range:
    return range(span.position, span.position + len(span.tokens))
