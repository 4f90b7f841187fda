"""A vision tower in memory. It is an engine of its own, and runs on the CPU whatever the model runs on."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bonsaiq.models.architecture import Architecture
from bonsaiq.models.description import Model, TowerSpec
from bonsaiq.models.towers.base import as_floats
from bonsaiq.native.engine import Capacity, Engine, measure
from bonsaiq.worker.model.geometry import engine_geometry, tensor_layout


@dataclass(frozen=True)
class LoadedTower:
    engine: Engine
    architecture: Architecture
    spec: TowerSpec
    # By row, column and width.
    positions: NDArray[np.float32]
    tile_tokens: int

    @classmethod
    def of(cls, model: Model, engine: Engine) -> "LoadedTower":
        assert model.tower
        tower, side = model.tower, model.tower.spec.position_side
        positions = as_floats(tower.positions).reshape(side, side, -1)
        return cls(engine, tower.architecture, tower.spec, positions, _tile_tokens(model))


def tower_as_model(model: Model) -> Model:
    """For `build_engine`."""
    assert model.tower
    return replace(model, architecture=model.tower.architecture, tensors=model.tower.tensors, hadamard=None, tower=None)


def tower_capacity(model: Model, threads: int) -> Capacity:
    assert model.tower
    own = tower_as_model(model)
    weight_bytes = sum(tensor_layout(own, name).loaded_bytes for name in own.tensors)
    return Capacity("f16", threads, _tile_tokens(model) * model.tower.spec.merge**2, 1, weight_bytes=weight_bytes)


def tower_bytes(model: Model, threads: int, jobs: int, step_rows: int) -> int:
    """Its weights and scratch, and what each job holds of its images."""
    if (tower := model.tower) is None:
        return 0
    capacity, tokens = tower_capacity(model, threads), _tile_tokens(model)
    scratch_bytes = measure(engine_geometry(tower_as_model(model)), capacity).scratch_bytes
    # A tile's pixels and two layers' rows, and the results of the tiles that one step reaches into.
    in_progress = capacity.max_rows * (3 * tower.spec.patch_size**2 + 2 * 4 * tower.architecture.width)
    results = 4 * (2 * tokens + step_rows) * (1 + len(tower.spec.deepstack)) * model.architecture.width
    position_bytes = 4 * tower.positions.rows * tower.positions.columns
    return capacity.weight_bytes + scratch_bytes + position_bytes + jobs * (in_progress + results)


def _tile_tokens(model: Model) -> int:
    rules = model.card.images
    assert rules
    return rules.tiling.side**2 if rules.tiling else rules.max_tokens
