"""Brings a model into memory, ready to step."""

import logging
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from bonsaiq.models.description import Model
from bonsaiq.models.roles import split_name
from bonsaiq.native.engine import Capacity, Engine
from bonsaiq.protocol.card import ModelCard
from bonsaiq.text.tokenizer import Tokenizer
from bonsaiq.worker.model.geometry import engine_geometry, tensor_layout, without_draft_head
from bonsaiq.worker.model.memory_plan import MemoryPlan, plan_memory
from bonsaiq.worker.model.tower import LoadedTower, tower_as_model, tower_capacity

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine
    card: ModelCard
    tokenizer: Tokenizer
    plan: MemoryPlan
    tower: LoadedTower | None = None

    def use_threads(self, threads: int) -> None:
        self.engine.use_threads(threads)
        if self.tower:
            self.tower.engine.use_threads(threads)

    def close(self) -> None:
        self.engine.close()
        if self.tower:
            self.tower.engine.close()


def load(model: Model, instruction_set: str | None = None, **options: Any) -> LoadedModel:
    """`options` are those of `plan_memory`."""
    plan = plan_memory(model, **options)
    plan.require_fit()
    if plan.ctx_size > model.card.trained_context:
        log.warning("the model was trained on %d tokens; longer replies will be poor", model.card.trained_context)
    card = model.card.model_copy(update={"context_limit": plan.ctx_size})
    with ExitStack() as on_failure:
        engine = on_failure.enter_context(closing(build_engine(model, plan.capacity, instruction_set)))
        tower = load_tower(model, plan.threads, instruction_set) if model.tower else None
        on_failure.pop_all()
    return LoadedModel(engine, card, model.tokenizer, plan, tower)


def load_tower(model: Model, threads: int, instruction_set: str | None = None) -> LoadedTower:
    return LoadedTower.of(model, build_engine(tower_as_model(model), tower_capacity(model, threads), instruction_set))


def build_engine(model: Model, capacity: Capacity, instruction_set: str | None = None) -> Engine:
    model = model if capacity.max_draft_rows else without_draft_head(model)
    engine = Engine(engine_geometry(model), capacity, instruction_set)
    try:
        # One tensor is read at a time, so the file never adds more than that to resident memory.
        for name, tensor in model.tensors.items():
            engine.load(*split_name(name), tensor_layout(model, name), tensor.read())
        engine.seal()
    except BaseException:
        engine.close()
        raise
    return engine
