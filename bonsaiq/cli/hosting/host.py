"""Keeps the workers of a `serve` in step with its settings and its queues."""

import contextlib
import logging
import math
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import redis

from bonsaiq.cli.hosting.entries import Entry
from bonsaiq.cli.hosting.hosted import Hosted
from bonsaiq.cli.hosting.roster import Roster
from bonsaiq.cli.hosting.turns import Phase, decide
from bonsaiq.cli.supervisor import Child, Supervisor
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.queue import offers
from bonsaiq.worker.cache.store.location import parse_size
from bonsaiq.worker.model.machine import usable_memory_bytes
from bonsaiq.worker.model.numa import usable_nodes

log = logging.getLogger(__name__)

_QUICK_LOOK_S, _SLOW_LOOK_S, _OFFER_EVERY_S = 0.1, 1.0, 1.0
# For the API, Redis and the supervisor; and for each model's tokenizer in the API. One worker's plan has that to spare.
_SERVICE_BYTES, _SERVICE_BYTES_PER_MODEL = 256 << 20, 64 << 20


class HostLimits(NamedTuple):
    memory: str | None
    # 0 is never.
    idle_unload_s: float


class Host:
    def __init__(self, supervisor: Supervisor, redis_url: str, client: redis.Redis, limits: HostLimits) -> None:
        self._supervisor, self._redis_url, self._client = supervisor, redis_url, client
        self._memory_bytes = _within(limits.memory, usable_memory_bytes())
        self._idle_unload_s = limits.idle_unload_s or math.inf
        self._models: list[Hosted] = []
        # Removed or replaced, until their workers have ended their replies.
        self._leaving: list[Hosted] = []
        self._roster: Roster | None = None
        self._capacities: dict[str, int] = {}
        self._offered_at = -math.inf

    @property
    def workers(self) -> list[Child]:
        return [worker for model in (*self._models, *self._leaving) for worker in model.workers]

    @property
    def has_started(self) -> bool:
        """Whether every model is listed, and those that were begun at once have loaded."""
        is_loading = any(m.standing.preload and m.standing.phase is Phase.LOADING for m in self._models)
        return bool(self._models) and not is_loading and self._offered_at > -math.inf

    @property
    def tasks(self) -> dict[str, str]:
        return {model.name: model.task for model in self._models}

    def change(self, entries: Sequence[Entry]) -> None:
        """Takes effect as a whole, once every new model has been read."""
        if self._roster:
            self._roster.close()
            self._roster = None
        if [model.entry for model in self._models] == list(entries):
            return
        memory_bytes = self._memory_bytes
        if len(entries) > 1:
            memory_bytes = max(1 << 20, memory_bytes - _SERVICE_BYTES - len(entries) * _SERVICE_BYTES_PER_MODEL)
        kept = {model.entry: model for model in self._models}
        models = [kept.pop(each) if each in kept else self._new_model(each, memory_bytes) for each in entries]
        is_alone = len(models) == 1 and (entries[0].workers or len(usable_nodes())) <= 1
        if is_alone and not self._models and self._idle_unload_s == math.inf:
            self._models = models
            # Its plan is unknown, and may fill the machine. So a model that replaces it waits until it has left.
            models[0].standing.memory_bytes = sys.maxsize
            models[0].load()
        else:
            self._roster = Roster(self._supervisor, models, memory_bytes)

    def _new_model(self, entry: Entry, memory_bytes: int) -> Hosted:
        config = replace(entry.config, redis_url=self._redis_url, one_of=entry.workers or 1)
        if config.device == "cpu":
            config = replace(config, memory_limit=str(_within(config.memory_limit, memory_bytes)))
        return Hosted(self._supervisor, self._client, entry, config)

    def tend(self) -> float:
        """Returns how soon to call it again. Raises BonsaiqError for a model of the first entries that is unusable."""
        if self._roster:
            self._advance(self._roster)
        with contextlib.suppress(redis.RedisError):  # workers and the API report an outage
            self._look()
            moved = self._move()
            if moved or time.monotonic() - self._offered_at >= _OFFER_EVERY_S:
                self._offer()
        is_settled = all(model.standing.phase is Phase.READY for model in self._models)
        is_calm = is_settled and not (self._roster or self._leaving) and self._idle_unload_s > 10 * _SLOW_LOOK_S
        return _SLOW_LOOK_S if is_calm else _QUICK_LOOK_S

    def stop(self, *, drains: bool) -> None:
        if self._roster:
            self._roster.close()
        for model in self._models:
            if drains or not any(worker.has_started(worker.process.pid) for worker in model.workers):
                model.drain(will_return=False)

    def _advance(self, roster: Roster) -> None:
        try:
            if not roster.advance():
                return
        except BonsaiqError as error:
            if not self._models:
                raise
            log.error("The models stay as they are. %s", error)
        else:
            for model in self._models:
                if model not in roster.models:
                    log.info("%s is no longer served with its old settings", model.name)
                    model.drain(will_return=False)
                    model.standing.barred_until = math.inf
                    self._leaving.append(model)
            self._models = roster.models
            self._capacities |= roster.divide(self._leaving)
            self._offered_at = -math.inf
        roster.close()
        self._roster = None

    def _look(self) -> None:
        versions = {model: version for model in self._models if (version := model.version)}
        demands, listed = offers.demand(self._client, list(versions.values()))
        demand_of = dict(zip(versions, demands, strict=True))
        for model in (*self._models, *self._leaving):
            model.look(demand_of.get(model), listed)

    def _move(self) -> bool:
        now, moved = time.monotonic(), False
        for device in {model.config.device for model in self._models}:
            models = {m.standing: m for m in (*self._models, *self._leaving) if m.config.device == device}
            moves = decide(list(models), self._capacities.get(device, 0), now, self._idle_unload_s)
            for standing in moves.drain:
                cause = "it is idle" if now - standing.busy_at >= self._idle_unload_s else "another model needs room"
                log.info("Unloading %s, since %s", models[standing].name, cause)
                models[standing].drain(will_return=True)
            for standing in moves.load:
                log.info("Loading %s", models[standing].name)
                models[standing].load()
            moved = moved or bool(moves.load or moves.drain)
        return moved

    def _offer(self) -> None:
        names = {model.name for model in self._models}
        for model in self._leaving:
            if model.name not in names:
                model.withdraw()  # again and again, since its worker publishes the name until it starts to drain
        self._leaving = [model for model in self._leaving if model.workers]
        for model in self._models:
            model.offer()
        self._offered_at = time.monotonic()


def _within(limit: str | None, most_bytes: int) -> int:
    return min(parse_size(limit), most_bytes) if limit else most_bytes
