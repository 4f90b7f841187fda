"""Rotates an encoder's matrices before they are rounded to 8 bits. The engine rotates their inputs alike.

A few of BERT's values are tens of times the rest, and would take the precision of all that share their scale. A
Hadamard transform spreads them out and changes no product. On MiniLM that leaves 40% of the error.
"""

from dataclasses import dataclass, replace

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from bonsaiq.models.description import Hadamard, Model, Tensor, TensorType
from bonsaiq.models.roles import split_name
from bonsaiq.models.towers.base import as_floats

# The values that share a scale. A longer block is no more accurate.
_BLOCK = 32
# Attention's output has no such values.
_ROLES = {f"{role}.weight" for role in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up", "ffn_down")}


def with_rotation(model: Model) -> Model:
    chosen = {
        name: tensor
        for name, tensor in model.tensors.items()
        if split_name(name)[1] in _ROLES and not tensor.columns % _BLOCK
    }
    signs = {tensor.columns: _signs(tensor.columns) for tensor in chosen.values()}
    rotated = {name: _Rotated(TensorType.F32, t.rows, t.columns, t.file, t.offset, t) for name, t in chosen.items()}
    hadamard = Hadamard(_BLOCK, signs, frozenset(chosen), rotated_embedding=False, grouped_values=False)
    return replace(model, tensors={**model.tensors, **rotated}, hadamard=hadamard)


def _signs(width: int) -> NDArray[np.int8]:
    """Fixed, but in no pattern, since the transform would gather what all values have in common into one."""
    return np.where(np.frombuffer(blake3().digest(width), np.uint8) & 1, 1, -1).astype(np.int8)


@dataclass(frozen=True)
class _Rotated(Tensor):
    stored: Tensor

    def read(self) -> NDArray[np.uint8]:
        """By sums and differences, since a library's matrix product has no fixed order."""
        x = as_floats(self.stored) * (_signs(self.columns) / np.sqrt(np.float32(_BLOCK)))
        x = x.reshape(-1, _BLOCK).T.copy()
        for level in range(_BLOCK.bit_length() - 1):
            low, high = x.reshape(-1, 2, x.shape[1] << level).transpose(1, 0, 2)
            low[:], high[:] = low + high, low - high
        return np.frombuffer(x.T.tobytes(), np.uint8)
