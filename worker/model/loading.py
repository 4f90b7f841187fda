"""Brings a model into memory, ready to step."""

import logging
from dataclasses import dataclass
from typing import Any

from bonsaiq.models.description import Model
from bonsaiq.models.roles import split_name
from bonsaiq.native.engine import Capacity, Engine
from bonsaiq.protocol.card import ModelCard
from bonsaiq.text.tokenizer import Tokenizer
from bonsaiq.worker.model.geometry import engine_geometry, tensor_layout, without_draft_head
from bonsaiq.worker.model.memory_plan import MemoryPlan, plan_memory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine
    card: ModelCard
    tokenizer: Tokenizer
    plan: MemoryPlan

    def close(self) -> None:
        self.engine.close()


def load(model: Model, **options: Any) -> LoadedModel:
    """`options` are those of `plan_memory`."""
    plan = plan_memory(model, **options)
    plan.require_fit()
    if plan.ctx_size > model.card.trained_context:
        log.warning("the model was trained on %d tokens; longer replies will be poor", model.card.trained_context)
    card = model.card.model_copy(update={"context_limit": plan.ctx_size})
    return LoadedModel(build_engine(model, plan.capacity), card, model.tokenizer, plan)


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
