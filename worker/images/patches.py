"""What enters a tower. NumPy only adds, multiplies and divides single values here, which every CPU does alike."""

import numpy as np
from numpy.typing import NDArray

from bonsaiq.models.description import TowerSpec
from bonsaiq.protocol.images import Pixels

Rows = NDArray[np.float32]


def patch_places(merge: int, rows: int, columns: int) -> NDArray[np.int32]:
    """(0, y, x) of each patch of so many tokens. The patches of a token lie together, so merging them is a reshape."""
    row, column, down, across = np.indices((rows, columns, merge, merge), np.int32).reshape(4, -1)
    return np.stack([np.zeros_like(row), row * merge + down, column * merge + across], axis=1)


def patch_values(spec: TowerSpec, pixels: Pixels, places: NDArray[np.int32]) -> Rows:
    """Each patch's values run by colour, y and x."""
    size = spec.patch_size
    patches = pixels.reshape(pixels.shape[0] // size, size, -1, size, 3)[places[:, 1], :, places[:, 2]]
    values = (patches / np.float32(255) - np.array(spec.mean, np.float32)) / np.array(spec.deviation, np.float32)
    return values.transpose(0, 3, 1, 2).reshape(len(places), -1).astype(np.float32, copy=False)


def learned_positions(table: Rows, places: NDArray[np.int32], height: int, width: int) -> Rows:
    """Samples the square `table` bilinearly, with its corners on those of `height` by `width` patches."""
    last = len(table) - 1

    def neighbours(coordinates: NDArray[np.int32], length: int) -> list[tuple[NDArray[np.int32], Rows]]:
        before, remainder = np.divmod(coordinates * last, max(length - 1, 1))
        share = (remainder / max(length - 1, 1)).astype(np.float32)[:, None]
        return [(before, 1 - share), (np.minimum(before + 1, last), share)]

    total = np.zeros((len(places), table.shape[-1]), np.float32)
    for y, y_share in neighbours(places[:, 1], height):
        for x, x_share in neighbours(places[:, 2], width):
            if (share := y_share * x_share).any():
                total += table[y, x] * share
    return total
