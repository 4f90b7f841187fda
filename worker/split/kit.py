"""What a worker brings to a line, as its owner or as a partner: an engine, a spare state, a wire and a known pace."""

import time
from dataclasses import dataclass

from bonsaiq.native.engine import PAGE_TOKENS, Engine, Span
from bonsaiq.queue.wire import Wire
from bonsaiq.worker.cache.memory_tier import MemoryTier
from bonsaiq.worker.model.memory_plan import MemoryPlan
from bonsaiq.worker.split.messages import Vectors
from bonsaiq.worker.split.plan import Shape

# Of a row that gives no logits, the last layer computes only the mixer's inputs and attention.
_LAST_LAYER_SHARE = 0.25
# Hybrids repeat their pattern of layers within this many.
_TIMED_LAYERS = 4
# Measurements that took this long together outweigh all before them.
_MEMORY_S = 4.0


@dataclass
class SplitCounts:
    """Running totals."""

    # Prompt tokens that this worker's jobs had read by several workers, and that it read for other workers' jobs.
    owned_tokens: int = 0
    helped_tokens: int = 0
    helping_s: float = 0.0
    # Times that a line of its own lost a partner or a message.
    breaks: int = 0


class Kit:
    def __init__(self, engine: Engine, plan: MemoryPlan, tier: MemoryTier, wire: Wire) -> None:
        self.engine, self.tier, self.wire = engine, tier, wire
        self.state = plan.spare_state
        self.max_logit_rows = plan.max_logit_rows
        self.counts = SplitCounts()
        sizes = engine.part_sizes(engine.all_layers)
        self.shape = Shape(
            last_cut=plan.last_cut,
            own_layers=plan.image_layers,
            row_unit=engine.row_unit,
            max_rows=plan.max_rows,
            overhead_rows=plan.sparsity,
            row_bytes=4 * engine.width,
            kv_bytes=sizes.page_bytes // PAGE_TOKENS,
            state_bytes=sizes.state_bytes,
            ffn_share=plan.ffn_share,
        )
        self.tail_layers = len(engine.trunk) - plan.last_cut - (0 if plan.draft_head else 1 - _LAST_LAYER_SHARE)
        # What one row takes through one layer.
        self.layer_s = self._time_a_few_layers()

    def _time_a_few_layers(self) -> float:
        """So that even a worker that has read nothing yet gets its fair share. The first run faults pages in."""
        rows, layers = self.shape.row_unit, range(min(_TIMED_LAYERS, self.shape.last_cut))
        pages, times_s = [self.tier.take_page()], []
        for _ in range(2):
            began = time.perf_counter()
            self.engine.step_to_vectors([Span([0] * rows, 0, pages, self.state, rows)], layers)
            times_s.append(time.perf_counter() - began)
        self.tier.pages.give_back(pages)
        return min(times_s) / len(layers) / (rows + self.shape.overhead_rows)

    def note_whole(self, rows: int, seconds: float) -> None:
        """A step of the worker's own, through all layers."""
        self.note(rows, self.shape.last_cut + self.tail_layers, seconds)

    def note(self, rows: int, layers: float, seconds: float) -> None:
        if rows >= self.shape.row_unit:
            measured_s = seconds / layers / (rows + self.shape.overhead_rows)
            self.layer_s += (measured_s - self.layer_s) * min(max(seconds / _MEMORY_S, 1 / 16), 1 / 2)


class Passage:
    """A chunk on its way through one worker's layers. It goes a few at a time, so that nobody waits long for it."""

    def __init__(
        self, kit: Kit, span: Span, layers: range, *, takes_ffn: bool = False, leaves_ffn: bool = False
    ) -> None:
        """It may first run the FFN of the layer before these, or leave out that of the last."""
        self._kit, self._layers = kit, layers
        self._takes_ffn, self._leaves_ffn = takes_ffn, leaves_ffn
        self._span = span._replace(state=kit.state, logit_rows=len(span.tokens))

    def advance(self, budget_s: float) -> Vectors | None:
        """At least one layer or FFN. Gives the rows once they have passed the last."""
        kit, rows = self._kit, len(self._span.tokens)
        layers = self._layers[: max(1, int(budget_s / (rows * kit.layer_s)))]
        began = time.perf_counter()
        if self._takes_ffn:
            assert self._span.vectors is not None
            vectors, work = kit.engine.run_ffn(layers.start - 1, self._span.vectors), kit.shape.ffn_share
            self._takes_ffn, layers = False, range(0)
        elif self._leaves_ffn and layers == self._layers:
            vectors, work = kit.engine.step_to_ffn([self._span], layers), len(layers) - kit.shape.ffn_share
        else:
            vectors, work = kit.engine.step_to_vectors([self._span], layers), len(layers)
        kit.note(rows, work, time.perf_counter() - began)
        self._span, self._layers = self._span._replace(vectors=vectors), self._layers[len(layers) :]
        return None if self._layers else vectors
