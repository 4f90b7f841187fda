"""The queue as a supervisor sees it: the models that it can load, and the work that waits for them.

Calls raise redis.RedisError in an outage, and are all safe to repeat.
"""

import socket
from collections.abc import Sequence
from typing import Literal, NamedTuple

import redis

from bonsaiq.protocol.encoder import Task
from bonsaiq.queue.keys import card_key
from bonsaiq.queue.routing import ModelVersion
from bonsaiq.queue.scripts import run_script

# An offer that is not renewed lapses, so that a dead supervisor's models stop looking as if they would load.
OFFER_TTL_S = 30

OfferState = Literal["idle", "loading", "failed"]


class Demand(NamedTuple):
    """Whether queued jobs could start on a worker of the model."""

    interactive: bool
    # Background jobs, and those of an earlier version.
    other: bool
    # Jobs that have ended. It shows work that came and went between two looks.
    ended: int


class LocalWorker(NamedTuple):
    fingerprint: str
    task: Task
    holds_jobs: bool


def offer(connection: redis.Redis, version: ModelVersion, packed_card: bytes, state: OfferState) -> None:
    arguments = {"model": version.model_dump(), "state": state, "ttl_s": OFFER_TTL_S}
    if not run_script(connection, "offer", **arguments):
        run_script(connection, "offer", **arguments, card=packed_card)


def turn_away(connection: redis.Redis, fingerprint: str, message: str, *, withdraw: bool = False) -> None:
    while run_script(connection, "turn_away", fingerprint=fingerprint, message=message, withdraw=withdraw):
        pass


def demand(connection: redis.Redis, versions: Sequence[ModelVersion]) -> tuple[list[Demand], dict[int, LocalWorker]]:
    """That of each version, and this machine's listed workers by pid."""
    reply, host = (
        run_script(connection, "demand", models=[each.model_dump() for each in versions]),
        socket.gethostname(),
    )
    local = (worker for worker in reply["workers"] if worker["host"] == host)
    workers = {w["pid"]: LocalWorker(w["model"], w.get("task", "generate"), w["holds_jobs"]) for w in local}
    return [Demand(**model) for model in reply["models"]], workers


def published(connection: redis.Redis, fingerprint: str) -> tuple[ModelVersion, bytes] | None:
    """A version and its packed card, as a worker has listed them."""
    model = next((m for m in run_script(connection, "fleet")["models"] if m["fingerprint"] == fingerprint), None)
    card = connection.get(card_key(fingerprint))
    return (ModelVersion.from_stored({"replaces": None} | model), card) if model and isinstance(card, bytes) else None
