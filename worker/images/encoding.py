"""Takes a tile through the tower, a slice of work at a time."""

from collections.abc import Generator, Iterator

import numpy as np

from bonsaiq.native.engine import Span
from bonsaiq.protocol.images import Tile
from bonsaiq.worker.images.patches import Rows, learned_positions, patch_places, patch_values
from bonsaiq.worker.model.tower import LoadedTower

# Multiply-adds: about 25 ms on two cores. How the work is cut changes no bit.
SLICE_WORK = 4e9
# Every instruction set's product fills its passes over the weights with a multiple of this.
_ROW_UNIT = 96

# It pauses after each slice, and says whether the tower is then free for another tile.
Work = Generator[bool, None, Rows]


def encode(tower: LoadedTower, tile: Tile) -> Work:
    """Returns [level, token, width]: the rows that replace the tile's embeddings, and then deepstack's."""
    a, spec, engine = tower.architecture, tower.spec, tower.engine
    pixels, places = tile.pixels(spec.token_side), patch_places(spec.merge, tile.rows, tile.columns)
    count = len(places)
    residual = np.empty((count, a.width), np.float32)
    for rows in _slices(count, a.projections[0].inputs * a.width):
        positions = learned_positions(tower.positions, places[rows], tile.rows * spec.merge, tile.columns * spec.merge)
        residual[rows] = engine.project(0, patch_values(spec, pixels, places[rows])) + positions
        yield True

    deep: list[Rows] = []
    for number, layer in enumerate(a.layers):
        span = Span([0] * count, 0, (), 0, 0, vectors=residual, places=places)
        engine.step_to_vectors([span], range(number, number + 1))
        for rows in _slices(count, a.width * (a.width + 2 * layer.ffn.width + 2 * count)):
            yield False
            residual[rows] = engine.next_vectors(rows.stop - rows.start, normed=number == len(a.layers) - 1)
        yield True
        if number in spec.deepstack:
            deep.append((yield from _merged(tower, 1 + len(deep), residual)))
    return np.stack([(yield from _merged(tower, 0, residual)), *deep])


def _merged(tower: LoadedTower, level: int, patches: Rows) -> Work:
    projections = tower.architecture.projections
    each = (len(projections) - 1) // (1 + len(tower.spec.deepstack))
    values = patches.reshape(-1, patches.shape[1] * tower.spec.merge**2)
    for number in range(1 + level * each, 1 + (level + 1) * each):
        inputs, values = values, np.empty((len(values), projections[number].outputs), np.float32)
        for rows in _slices(len(values), inputs.shape[1] * values.shape[1]):
            values[rows] = tower.engine.project(number, inputs[rows])
            yield True
    return values


def _slices(count: int, row_work: int) -> Iterator[slice]:
    size = max(int(SLICE_WORK / row_work / _ROW_UNIT), 1) * _ROW_UNIT
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
