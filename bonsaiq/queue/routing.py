"""Fingerprints of model versions, and the choice of one for a model's name."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgpack

from bonsaiq.protocol.card import ModelCard
from bonsaiq.protocol.record import Record

_FAMILY_FIELDS = {"tokenizer_json", "vocab_size", "chat_template", "bos_token", "eos_token", "add_bos", "end_tokens"}


def _digest(*parts: object) -> str:
    return hashlib.sha256(msgpack.packb(parts)).hexdigest()[:16]


class ModelVersion(Record):
    """Workers with one fingerprint give the same reply to a job, so any of them can resume it."""

    name: str
    fingerprint: str
    # Versions of one family turn a request into the same tokens, so a job that has not begun can move between them.
    family: str
    context_limit: int

    @classmethod
    def of(cls, card: ModelCard, *, weights: str, kv_type: str, device: str, numerics: int) -> "ModelVersion":
        fields = card.model_dump(exclude={"context_limit"})
        fields["sampling_defaults"] = sorted(card.sampling_defaults.items())
        # The readable part is for people who look at queue names.
        label = re.sub(r"[^A-Za-z0-9._-]+", "-", card.name)[-48:] or "model"
        return cls(
            name=card.name,
            fingerprint=f"{label}@{_digest(sorted(fields.items()), weights, kv_type, device, numerics)}",
            family=_digest([fields[name] for name in sorted(_FAMILY_FIELDS)]),
            context_limit=card.context_limit,
        )


@dataclass(frozen=True)
class Route:
    """Where requests for a model's name go now."""

    name: str
    fingerprint: str
    # Of the workers that take jobs. With none, jobs wait for a fleet that is scaled to zero.
    slots: int
    # Queued, running and parked.
    jobs: int
    # Each distinct context limit among the workers, ascending.
    context_limits: tuple[int, ...]

    @property
    def ready(self) -> bool:
        return self.slots > 0

    @property
    def context_limit(self) -> int:
        return self.context_limits[-1]

    def room_after(self, prompt_tokens: int) -> int:
        """The token limit for a request that sets none. It fills the smallest context that is at least half free, so
        that such jobs do not all wait for the largest worker."""
        roomy = (limit for limit in self.context_limits if limit >= 2 * prompt_tokens)
        return next(roomy, self.context_limit) - prompt_tokens


def choose_routes(models: Sequence[dict[str, Any]], workers: Sequence[dict[str, Any]]) -> dict[str, Route]:
    """For each name its least-loaded ready version, else the last one that was ready."""
    ranked = []
    for model in models:
        ready = [worker for worker in workers if worker["model"] == model["fingerprint"] and not worker["draining"]]
        route = Route(
            name=model["name"],
            fingerprint=model["fingerprint"],
            slots=sum(worker["slots"] for worker in ready),
            jobs=model["jobs"],
            context_limits=tuple(sorted({source["context_limit"] for source in ready or [model]})),
        )
        rank = route.jobs / route.slots if ready else not model["latest"]
        ranked.append(((route.name, not ready, rank, route.fingerprint), route))
    routes: dict[str, Route] = {}
    for _, route in sorted(ranked, key=lambda pair: pair[0]):
        routes.setdefault(route.name, route)
    return routes
