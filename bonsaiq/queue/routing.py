"""Fingerprints of model versions, and the choice of one for a model's name."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgpack

from bonsaiq.protocol.card import ModelCard
from bonsaiq.protocol.encoder import Task
from bonsaiq.protocol.record import Record
from bonsaiq.protocol.summary import Summary

# The card's fields that turn a request into tokens, and the others that a reply depends on. Both lists are sorted. A
# field that is on neither can be added to the card without splitting a fleet.
_FAMILY_FIELDS = ("add_bos", "bos_token", "chat_template", "end_tokens", "eos_token", "tokenizer_json", "vocab_size")
_OTHER_FIELDS = ("name", "sampling_defaults", "trained_context")

# idle: a supervisor will load it for the next job. unavailable: it has no worker, and nobody is known to start one.
ModelState = Literal["ready", "loading", "idle", "failed", "unavailable"]
LOAD_FAILED = "The model cannot be loaded. The server's log says why."


def _digest(*parts: object) -> str:
    return hashlib.sha256(msgpack.packb(parts)).hexdigest()[:16]


class ModelVersion(Record):
    """Workers with one fingerprint give the same reply to a job, so any of them can resume it."""

    name: str
    fingerprint: str
    # Versions of one family turn a request into the same tokens, so a job that has not begun can move between them.
    family: str
    # Equal for the same model, whatever its KV type, device and numerics.
    weights: str
    # The fingerprint that the first release gave this very version. Its jobs are ours, begun or not.
    replaces: str | None
    context_limit: int
    task: Task = "generate"
    sampling_advice: str | None = None
    summary: Summary = Summary()

    @classmethod
    def of(
        cls,
        card: ModelCard,
        *,
        weights: str,
        kv_type: str,
        device: str,
        numerics: int,
        format1_weights: str | None = None,
    ) -> "ModelVersion":
        """`format1_weights` is how the first release described the same weights."""
        fields = {name: getattr(card, name) for name in _FAMILY_FIELDS + _OTHER_FIELDS}
        fields["sampling_defaults"] = sorted(card.sampling_defaults.items())
        family = [fields[name] for name in _FAMILY_FIELDS]
        if card.encoder:
            fields["encoder"] = card.encoder.model_dump(exclude_defaults=True)
            family += [fields["encoder"], weights]  # one request's vectors must all come from the same weights
        # The readable part is for people who look at queue names.
        label = re.sub(r"[^A-Za-z0-9._-]+", "-", card.name)[-48:] or "model"

        # A tower changes no reply to text, so jobs move to a version that has one, as do those of the first release.
        later: dict[str, Any] = {"images": card.images.model_dump(exclude_defaults=True)} if card.images else {}
        if card.suppressed_tokens:
            later["suppressed_tokens"] = card.suppressed_tokens

        def fingerprint(fields: dict[str, Any], weights: str) -> str:
            return f"{label}@{_digest(sorted(fields.items()), weights, kv_type, device, numerics)}"

        return cls(
            name=card.name,
            fingerprint=fingerprint(fields | later, weights),
            family=_digest(family),
            weights=_digest(weights),
            replaces=format1_weights and fingerprint(fields, format1_weights),
            context_limit=card.context_limit,
            task=card.task,
            sampling_advice=card.sampling_advice,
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
    # Its workers are of the first release, which cannot read our jobs. Those wait, and move to the first new worker.
    outdated: bool = False
    task: Task = "generate"
    sampling_advice: str | None = None
    # What a supervisor says of it.
    offer: ModelState = "unavailable"
    summary: Summary = field(default_factory=Summary)

    @property
    def state(self) -> ModelState:
        return "ready" if self.ready else "loading" if self.offer == "idle" and self.jobs else self.offer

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
        outdated = bool(ready) and "weights" not in model
        route = Route(
            name=model["name"],
            fingerprint=model["fingerprint"],
            slots=0 if outdated else sum(worker["slots"] for worker in ready),
            jobs=model["jobs"],
            context_limits=tuple(sorted({source["context_limit"] for source in ready or [model]})),
            outdated=outdated,
            task=model.get("task", "generate"),
            sampling_advice=model.get("sampling_advice"),
            offer=model.get("offer", "unavailable"),
            summary=Summary.from_stored(model.get("summary", {})),
        )
        if ready or model["latest"]:
            ranked.append(((route.name, not route.ready, route.jobs / max(route.slots, 1), route.fingerprint), route))
    routes: dict[str, Route] = {}
    for _, route in sorted(ranked, key=lambda pair: pair[0]):
        routes.setdefault(route.name, route)
    return routes
