"""Decides which models are in memory. It knows no process, clock or Redis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

# A busy model keeps its room for this many times its load, so that at most a fifth of the time goes on loading.
_LOADS_PER_TURN = 4
_SHORTEST_TURN_S = 5.0
# A client's next request often follows at once, so a model counts as idle only after a part of its load's time.
_LINGER_PER_LOAD, _SHORTEST_LINGER_S, _LONGEST_LINGER_S = 0.25, 0.5, 5.0
# Background jobs count as if they had come this much later.
BACKGROUND_DELAY_S = 60.0


class Phase(Enum):
    UNLOADED = auto()
    LOADING = auto()
    READY = auto()
    DRAINING = auto()


@dataclass(eq=False)
class Standing:
    """A model, as far as turns go. Times are on one monotonic clock."""

    memory_bytes: int = 0
    phase: Phase = Phase.UNLOADED
    # Whether to load it without a job, if there is room.
    preload: bool = True
    # After a load that failed, and for a model that was removed.
    barred_until: float = -math.inf
    started_at: float = 0.0
    ready_at: float = 0.0
    busy_at: float = 0.0
    # Doubles with each turn in a row that ended in the middle of a job. So a job that takes longer than a turn to
    # get back to where it was, as a long prompt without a store does, still ends.
    stretch: int = 1
    # Since when jobs have been waiting for it to load, and whether any is interactive.
    wanted_since: float | None = None
    urgent: bool = False

    @property
    def due_at(self) -> float:
        return math.inf if self.wanted_since is None else self.wanted_since + BACKGROUND_DELAY_S * (not self.urgent)

    @property
    def turn_s(self) -> float:
        return max(_SHORTEST_TURN_S, _LOADS_PER_TURN * (self.ready_at - self.started_at)) * self.stretch

    def is_idle(self, now: float) -> bool:
        linger_s = _LINGER_PER_LOAD * (self.ready_at - self.started_at)
        return now - self.busy_at >= min(max(linger_s, _SHORTEST_LINGER_S), _LONGEST_LINGER_S)


class Moves(NamedTuple):
    load: list[Standing]
    drain: list[Standing]


def decide(models: Sequence[Standing], capacity_bytes: int, now: float, idle_unload_s: float = math.inf) -> Moves:
    """For the models of one device. Those with jobs get room in the order in which their jobs came."""
    ready = [model for model in models if model.phase is Phase.READY]
    moves = Moves([], [model for model in ready if now - model.busy_at >= idle_unload_s])

    def size(model: Standing) -> int:
        """One that was planned for a machine of its own still runs alone."""
        return min(model.memory_bytes, capacity_bytes)

    def held(model: Standing) -> int:
        return size(model) if model.phase is not Phase.UNLOADED or model in moves.load else 0

    def free_bytes() -> int:
        return capacity_bytes - sum(map(held, models))

    absent = [m for m in models if m.phase in (Phase.UNLOADED, Phase.DRAINING) and m.barred_until <= now]
    first: Standing | None = None
    for model in sorted((model for model in absent if model.wanted_since is not None), key=lambda model: model.due_at):
        fits = model.phase is Phase.UNLOADED and size(model) <= free_bytes()
        if first is None:
            if fits:
                moves.load.append(model)
            elif model.phase is Phase.UNLOADED:
                first = model
        elif fits:
            # It may pass the first only if that one will not have to wait for the turn of any that passed.
            passed = (m for m in models if m in moves.load or m.started_at > (first.wanted_since or 0))
            if size(first) + size(model) + sum(map(held, passed)) <= capacity_bytes:
                moves.load.append(model)

    if first:
        leaving = (model for model in models if model.phase is Phase.DRAINING or model in moves.drain)
        short_bytes = size(first) - free_bytes() - sum(map(size, leaving))
        staying = [model for model in ready if model not in moves.drain]
        moves.drain.extend(_victims({model: size(model) for model in staying}, short_bytes, first.due_at, now))
    else:
        for model in absent:
            if model.preload and model.phase is Phase.UNLOADED and not held(model) and size(model) <= free_bytes():
                moves.load.append(model)
    return moves


def _victims(sizes: dict[Standing, int], short_bytes: int, due_at: float, now: float) -> list[Standing]:
    """Idle models, least recently used first, and then those that have had their turn. None unless they are enough."""
    idle = sorted((model for model in sizes if model.is_idle(now)), key=lambda model: model.busy_at)
    served = (m for m in sizes if m not in idle and now >= max(m.ready_at, due_at) + m.turn_s)
    victims = idle + sorted(served, key=lambda model: model.ready_at)
    spare_bytes = sum(sizes[model] for model in victims) - short_bytes
    if spare_bytes < 0:
        return []
    for model in victims[::-1]:
        if sizes[model] <= spare_bytes:
            victims.remove(model)
            spare_bytes -= sizes[model]
    return victims
