"""The fastest that a step could be here: the longer of reading what it must read and multiplying what it must."""

import statistics
from dataclasses import dataclass
from typing import Literal

from bonsaiq.models.active import active_share, read_share
from bonsaiq.models.description import Model
from bonsaiq.models.roles import EMBEDDING, OUTPUT, is_matrix
from bonsaiq.native.engine import PAGE_TOKENS, Capacity, KvType, measure
from bonsaiq.native.probe import Probe
from bonsaiq.worker.model.geometry import engine_geometry, tensor_layout, without_draft_head
from bonsaiq.worker.model.machine import usable_memory_bytes

_PROBE_BYTES = 2**30
_FEW_ROWS = 12
# The last layer runs these only for the rows whose logits are wanted.
_AFTER_THE_MIXER = ("attn_output.", "ssm_out.", "shortconv.out_proj.", "ffn_", "inp_gate.", "proj.")

Bound = Literal["memory", "products"]


@dataclass(frozen=True)
class StepShape:
    """Each sequence feeds `tokens` tokens after `depth` earlier ones, and wants the logits of the last."""

    sequences: int
    tokens: int
    depth: int

    @property
    def rows(self) -> int:
        return self.sequences * self.tokens


@dataclass(frozen=True)
class StepCost:
    rows: int
    read_bytes: int
    multiply_adds: int


@dataclass(frozen=True)
class Limits:
    read_bytes_per_s: float
    multiply_adds_per_s: float
    # Of a step that is too small for table look-ups.
    few_rows_multiply_adds_per_s: float

    def tokens_per_s(self, cost: StepCost) -> float:
        return cost.rows / max(self._seconds(cost).values())

    def bound(self, cost: StepCost) -> Bound:
        seconds = self._seconds(cost)
        return max(seconds, key=seconds.__getitem__)

    def _seconds(self, cost: StepCost) -> dict[Bound, float]:
        rate = self.multiply_adds_per_s if cost.rows > _FEW_ROWS else self.few_rows_multiply_adds_per_s
        return {"memory": cost.read_bytes / self.read_bytes_per_s, "products": cost.multiply_adds / rate}


def open_probe(threads: int, instruction_set: str | None = None) -> Probe:
    return Probe(threads, min(_PROBE_BYTES, usable_memory_bytes() // 4), instruction_set)


def measure_limits(probe: Probe, passes: int = 5) -> Limits:
    return Limits(
        statistics.median(probe.read_bytes_per_s() for _ in range(passes)),
        statistics.median(probe.multiply_adds_per_s(large_batch=True) for _ in range(passes)),
        statistics.median(probe.multiply_adds_per_s(large_batch=False) for _ in range(passes)),
    )


def step_cost(model: Model, kv_type: KvType, shape: StepShape) -> StepCost:
    """Counts active weights, keys, values and recurrent states. Writes, norms and the DeltaNet rule count as free."""
    model = without_draft_head(model)
    a = model.architecture
    for_logit_rows = (OUTPUT, EMBEDDING, *(f"blk.{len(a.layers) - 1}.{role}" for role in _AFTER_THE_MIXER))

    read_bytes = multiply_adds = 0
    for name, tensor in model.tensors.items():
        share, rows = active_share(model, name), shape.sequences if name.startswith(for_logit_rows) else shape.rows
        read_bytes += round(read_share(share, rows) * min(tensor.size_bytes, tensor_layout(model, name).loaded_bytes))
        multiply_adds += round(share * rows * tensor.rows * tensor.columns) if is_matrix(name) else 0

    sizes = measure(engine_geometry(model), Capacity(kv_type, threads=1, max_rows=1, max_logit_rows=1))
    read_bytes += shape.sequences * (sizes.state_bytes + shape.depth * sizes.page_bytes // PAGE_TOKENS)
    # A query meets each key and each value up to its own position, within its window.
    ends = range(shape.depth + 1, shape.depth + shape.tokens + 1)
    for attention in a.attentions:
        pairs = shape.sequences * sum(min(end, attention.window or end) for end in ends)
        multiply_adds += 2 * pairs * attention.heads * attention.head_size
    return StepCost(shape.rows, read_bytes, multiply_adds)
