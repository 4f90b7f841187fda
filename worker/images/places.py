"""Where M-RoPE has each token of a prompt with images: at (t, y, x)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# A tile's first token, and its rows and columns of tokens.
Grid = tuple[int, int, int]


def places_of(grids: Sequence[Grid], rows: range) -> NDArray[np.int32]:
    """Text counts up in all three. An image spreads from where that count stands, and adds its longer side to it."""
    indices = np.arange(rows.start, rows.stop, dtype=np.int32)
    places, saved = np.repeat(indices[:, None], 3, axis=1), 0
    for at, height, width in grids:
        if at >= rows.stop:
            break
        inside = (at <= indices) & (indices < at + height * width)
        y, x = np.divmod(indices[inside] - at, width)
        places[inside] = at - saved + np.stack([np.zeros_like(y), y, x], axis=1)
        places[indices >= at + height * width] -= height * width - max(height, width)
        saved += height * width - max(height, width)
    return places
