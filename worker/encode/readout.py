"""From a text's rows to its vector or score, with the same bits on every machine.

NumPy adds the rows of a matrix one after another, and the rest is arithmetic that IEEE 754 or Python defines exactly.
"""

import math
from collections.abc import Sequence
from decimal import Context, Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bonsaiq.protocol.encoder import Encoder, Pooling

Rows = NDArray[np.float32]

_DIGITS = Context(prec=20, traps=[])


def pool(encoder: Encoder, rows: Rows, body_start: int) -> Rows:
    skipped = 0 if encoder.pools_prompt else body_start
    return np.concatenate([_pooled(mode, rows[skipped:], skipped) for mode in encoder.pooling], dtype=np.float32)


def _pooled(mode: Pooling, rows: Rows, skipped: int) -> Any:
    match mode:
        case "cls":
            return rows[0]
        case "lasttoken":
            return rows[-1]
        case "max":
            return rows.max(axis=0)
        case "mean":
            return rows.sum(axis=0) / len(rows)
        case "mean_sqrt_len_tokens":
            return rows.sum(axis=0) / math.sqrt(len(rows))
        case "weightedmean":
            weights = range(skipped + 1, skipped + len(rows) + 1)
            return (rows * np.array(weights, np.float32)[:, None]).sum(axis=0) / sum(weights)


def vectors(rows: Sequence[Rows], dimensions: int, *, normalize: bool) -> Rows:
    values = np.array(rows, np.float64)[:, :dimensions]
    if normalize:
        values /= np.maximum(np.sqrt(np.cumsum(values * values, axis=1)[:, -1:]), 1e-12)
    return values.astype(np.float32)


def scores(rows: Sequence[Rows], *, normalize: bool) -> Rows:
    """A row of two holds the logits of yes and no."""
    logits = [float(row[0]) - float(row[1]) if len(row) == 2 else float(row[0]) for row in rows]
    return np.array([_sigmoid(logit) for logit in logits] if normalize else logits, np.float32)


def _sigmoid(logit: float) -> float:
    """The last bit of math.exp varies with the C library."""
    return 1 / (1 + float(_DIGITS.exp(Decimal(-logit))))
