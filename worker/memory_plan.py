"""Sizes everything that a worker will hold, before any of it is allocated."""

from dataclasses import dataclass, replace

from bonsaiq.models.description import Model
from bonsaiq.native.engine import PAGE_TOKENS, Capacity, KvType, Sizes, measure
from bonsaiq.protocol.errors import ModelError
from bonsaiq.worker.geometry import engine_geometry, tensor_layout
from bonsaiq.worker.machine import usable_cores, usable_memory_bytes

LARGEST_DEFAULT_CONTEXT = 32_768
# A default context below this would refuse most chats, so a machine that small is told so at start.
SMALLEST_DEFAULT_CONTEXT = 512
# Past this many prompt rows, a larger step is no faster.
PREFILL_ROWS = 256
# Python, the tokenizer and compiled grammars.
PROCESS_BYTES = 512 * 2**20


@dataclass(frozen=True)
class MemoryPlan:
    ctx_size: int
    # Slots and parking places. Each has a recurrent state and pages for a whole context, so none ever lacks one.
    states: int
    kv_type: KvType
    threads: int
    max_rows: int
    max_logit_rows: int
    weight_bytes: int
    sizes: Sizes
    available_bytes: int

    @property
    def pages(self) -> int:
        return self.states * -(-self.ctx_size // PAGE_TOKENS)

    @property
    def kv_bytes(self) -> int:
        return self.pages * self.sizes.page_bytes

    @property
    def state_bytes(self) -> int:
        return self.states * self.sizes.state_bytes

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.kv_bytes + self.state_bytes + self.sizes.scratch_bytes + PROCESS_BYTES

    @property
    def fits(self) -> bool:
        return self.total_bytes <= self.available_bytes

    @property
    def largest_context(self) -> int:
        spare_bytes = self.available_bytes - (self.total_bytes - self.kv_bytes)
        return max(0, spare_bytes // max(1, self.states * self.sizes.page_bytes) * PAGE_TOKENS)

    @property
    def capacity(self) -> Capacity:
        return Capacity(
            self.kv_type, self.threads, self.max_rows, self.max_logit_rows, self.pages, self.states, self.weight_bytes
        )

    def require_fit(self) -> None:
        if self.fits:
            return
        advice = "use fewer slots or a smaller model"
        if self.largest_context:
            advice = f"use --ctx-size {self.largest_context} or less, or fewer slots"
        raise ModelError(
            f"the model with {self.states} contexts of {self.ctx_size:,} tokens needs {self.total_bytes:,} bytes of "
            f"memory, but {self.available_bytes:,} are available; {advice}"
        )


def plan_memory(
    model: Model,
    *,
    slots: int,
    parking_places: int,
    ctx_size: int | None,
    threads: int | None,
    kv_type: KvType,
    share: float = 1.0,
) -> MemoryPlan:
    """`share` is this worker's part of the machine's cores and memory. The plan may not fit: ask it."""
    threads = threads or max(1, int(usable_cores() * share + 1e-9))
    capacity = Capacity(kv_type, threads, max_rows=PREFILL_ROWS + slots, max_logit_rows=slots)
    trained_context = model.card.trained_context
    plan = MemoryPlan(
        ctx_size=ctx_size or min(trained_context, LARGEST_DEFAULT_CONTEXT),
        states=slots + parking_places,
        kv_type=kv_type,
        threads=threads,
        max_rows=capacity.max_rows,
        max_logit_rows=capacity.max_logit_rows,
        sizes=measure(engine_geometry(model), capacity),
        weight_bytes=sum(tensor_layout(model, name).loaded_bytes for name in model.tensors),
        available_bytes=int(usable_memory_bytes() * share),
    )
    if ctx_size is None and not plan.fits:
        return replace(plan, ctx_size=min(plan.ctx_size, max(plan.largest_context, SMALLEST_DEFAULT_CONTEXT)))
    return plan
