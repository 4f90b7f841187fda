"""The constraint drafter: where a mask leaves little choice, the token that a model most likely takes."""

from collections.abc import Sequence

import numpy as np

from bonsaiq.worker.reply.constraints.base import Mask

# A mask with more non-zero words than this leaves a real choice.
NARROW_WORDS = 48


def forced_guess(mask: Mask, pieces: Sequence[bytes]) -> tuple[int, bool] | None:
    """A token, and whether the text is forced: all other allowed tokens are beginnings of one and the same."""
    if np.count_nonzero(mask) > NARROW_WORDS:
        return None
    words = np.flatnonzero(mask)
    rows, bits = np.nonzero(np.unpackbits(mask[words].view(np.uint8), bitorder="little").reshape(-1, 32))
    allowed: list[int] = (32 * words[rows] + bits).tolist()
    longest = max(allowed, key=lambda token: len(pieces[token]))
    forced = all(pieces[longest].startswith(pieces[token]) for token in allowed)
    if forced and pieces[longest][-1:].isalnum():
        return longest, True
    # Punctuation merges with what follows in many ways. Earlier merges have lower ids and are commoner.
    return next((token for token in allowed if len(pieces[token]) > 1), longest), forced
