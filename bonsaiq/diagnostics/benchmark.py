"""Times the engine alone on prefill, decode and batched decode."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from bonsaiq.diagnostics.limits import Bound, Limits, StepShape, measure_limits, open_probe, step_cost
from bonsaiq.models.description import Model
from bonsaiq.native.engine import PAGE_TOKENS, Engine, KvType, Span
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.worker.model.loading import build_engine
from bonsaiq.worker.model.memory_plan import PREFILL_ROWS, MemoryPlan, plan_memory, prefill_rows

PREFILL_TOKENS = 128


@dataclass(frozen=True)
class Rate:
    workload: str
    shape: StepShape
    steps: int
    tokens_per_s: float
    limit_tokens_per_s: float
    bound: Bound
    # Means over the steps.
    stage_s: dict[str, float]


@dataclass(frozen=True)
class Report:
    model: str
    weight_bytes: int
    kv_type: KvType
    instruction_set: str
    threads: int
    load_s: float
    limits: Limits
    rates: list[Rate]


def run_benchmark(
    model: Model,
    *,
    threads: int | None,
    kv_type: KvType,
    streams: int,
    depth: int,
    seconds: float,
    announce: Callable[[str], None],
) -> Report:
    """Each workload repeats for about `seconds`, and at least once. `announce` hears what is under way."""
    if model.card.encoder:
        raise BonsaiqError(f"{model.card.name} can only {model.card.task}, and `bench` times models that write text")
    # As in a worker, a model with experts reads more at once.
    prefill_tokens = PREFILL_TOKENS * prefill_rows(model) // PREFILL_ROWS
    ctx_size = depth + prefill_tokens
    plan = plan_memory(
        model, slots=streams, parking_places=0, ctx_size=ctx_size, threads=threads, kv_type=kv_type, checkpoints=0
    )
    if not plan.fits:
        raise BonsaiqError(
            f"the model with --streams {streams} and --depth {depth} needs {plan.total_bytes:,} bytes of memory, "
            f"but {plan.available_bytes:,} are available"
        )

    announce("Measuring the machine")
    # The probe's memory is given back before the model takes its own.
    with open_probe(plan.threads) as probe:
        limits = measure_limits(probe)

    announce("Loading the model")
    began = time.perf_counter()
    with build_engine(model, plan.capacity) as engine:
        load_s = time.perf_counter() - began
        _fill_contexts(engine, plan)
        workloads = {
            "prefill": StepShape(1, prefill_tokens, depth),
            "decode": StepShape(1, 1, depth),
            "batched": StepShape(streams, 1, depth),
        }
        rates = []
        for name, shape in workloads.items():
            announce(f"Timing {name}")
            step_times_s, stage_s = _time_steps(engine, _spans(engine, plan, shape), seconds)
            cost = step_cost(model, kv_type, shape)
            rate = shape.rows / statistics.median(step_times_s)
            rates.append(
                Rate(name, shape, len(step_times_s), rate, limits.tokens_per_s(cost), limits.bound(cost), stage_s)
            )
        name, instruction_set = model.card.name, engine.instruction_set
    return Report(name, plan.weight_bytes, kv_type, instruction_set, plan.threads, load_s, limits, rates)


def _spans(engine: Engine, plan: MemoryPlan, shape: StepShape) -> list[Span]:
    pages = plan.pages // plan.states
    # An engine starts a recurrent state afresh at position 0, which a decode step never has to do.
    position = shape.depth if shape.tokens > 1 else max(shape.depth, 1)
    spans = []
    for sequence in range(shape.sequences):
        tokens = [(37 * index + sequence) % engine.vocab_size for index in range(shape.tokens)]
        spans.append(Span(tokens, position, list(range(sequence * pages, (sequence + 1) * pages)), sequence, 1))
    return spans


def _fill_contexts(engine: Engine, plan: MemoryPlan) -> None:
    """A step costs the same whatever its context says, so one computed page is copied to all the others."""
    engine.step(_spans(engine, plan, StepShape(1, PAGE_TOKENS, 0)))
    for page in range(1, plan.pages):
        engine.copy_page(page, 0)
    for state in range(1, plan.states):
        engine.copy_state(state, 0, PAGE_TOKENS)


def _time_steps(engine: Engine, spans: list[Span], seconds: float) -> tuple[list[float], dict[str, float]]:
    before = engine.stage_seconds()
    times_s: list[float] = []
    stop_at = time.perf_counter() + seconds
    while (began := time.perf_counter()) < stop_at or not times_s:
        for span in spans:
            engine.move_state(span.state, span.position)
        engine.step(spans)
        times_s.append(time.perf_counter() - began)
    return times_s, {stage: (total - before[stage]) / len(times_s) for stage, total in engine.stage_seconds().items()}
