"""Turns entries into hosted models: surveys them, and gives each its share of the machine."""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from bonsaiq.cli.hosting.hosted import Hosted
from bonsaiq.cli.hosting.layout import Share, Want, lay_out
from bonsaiq.cli.hosting.survey import Size, Survey, Surveyor
from bonsaiq.cli.supervisor import Supervisor
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.worker.model.machine import usable_cores
from bonsaiq.worker.model.numa import usable_nodes

log = logging.getLogger(__name__)

_MOST_SURVEYS = 4


class Roster:
    """The models that `serve` will have, once all are surveyed."""

    def __init__(self, supervisor: Supervisor, models: Sequence[Hosted], memory_bytes: int) -> None:
        self.models = list(models)
        self._supervisor = supervisor
        self._memory_bytes = memory_bytes
        self._surveyors: dict[Hosted, Surveyor] = {}

    def advance(self) -> bool:
        """True once it is whole. Raises BonsaiqError."""
        for model, surveyor in list(self._surveyors.items()):
            try:
                model.survey = surveyor.result()
            except BonsaiqError as error:
                is_named = len(self.models) == 1 or model.name in str(error)
                raise BonsaiqError(str(error) if is_named else f"{model.name}: {error}") from None
            if model.survey:
                self._surveyors.pop(model).close()
        unknown = [model for model in self.models if not model.survey]
        for model in unknown[:_MOST_SURVEYS]:
            if model not in self._surveyors:
                self._surveyors[model] = Surveyor(self._supervisor, model.config)
        if not unknown:
            [(name, count)] = Counter(model.name for model in self.models).most_common(1)
            if count > 1:
                raise BonsaiqError(f"{count} models are called {name}; name them by [models.NAME] tables in --config")
        return not unknown

    def close(self) -> None:
        for surveyor in self._surveyors.values():
            surveyor.close()

    def divide(self, others: Sequence[Hosted]) -> dict[str, int]:
        """Gives the models their workers' settings, and returns each device's memory. `others` are on their way out."""
        capacities = {}
        for device in {model.config.device for model in self.models}:
            surveyed = {model: model.survey for model in self.models if model.survey and model.config.device == device}
            on_gpu = max(survey.available_bytes for survey in surveyed.values())
            capacity = capacities[str(device)] = self._memory_bytes if device == "cpu" else on_gpu
            wants = [Want(_choices(m, survey), m.entry.workers, m.config.threads) for m, survey in surveyed.items()]
            shares = lay_out(wants, capacity, usable_nodes() if device == "cpu" else (), usable_cores())
            spare_bytes = capacity - sum(share.memory_bytes for share in shares)
            for model, share in zip(surveyed, shares, strict=True):
                if share != model.share:
                    self._assign(model, share, max(0, spare_bytes) // len(shares), others)
            if spare_bytes < 0 and len(shares) > 1:
                log.info("The models do not all fit in %.1f GB, so each is loaded when it is wanted", capacity / 1e9)
        return capacities

    def _assign(self, model: Hosted, share: Share, spare_bytes: int, others: Sequence[Hosted]) -> None:
        assert model.survey
        config, count = replace(model.config, one_of=len(share.places)), len(share.places)
        if share.size != model.survey.sizes[0]:
            config = replace(config, ctx_size=share.size.context)
        if len(self.models) > 1:
            # The worker's own plan then comes out no larger, whatever has become of its files. A byte is for rounding.
            limit_bytes = min(share.memory_bytes + spare_bytes, model.survey.available_bytes) + count
            config = replace(config, memory_limit=str(limit_bytes))
        neighbours = (other for other in (*self.models, *others) if other is not model and other.share)
        taken = {each.metrics_port for other in neighbours for each in other.configs}
        ports = (port for port in itertools.count(config.metrics_port or 0) if port not in taken)
        configs = [
            replace(
                config,
                numa_node=place.node,
                threads=place.threads or config.threads,
                metrics_port=config.metrics_port and next(ports),
            )
            for place in share.places
        ]
        if model.workers and [each.numa_node for each in configs] != [each.numa_node for each in model.configs]:
            model.drain(will_return=True)
            model.standing.preload = True
        model.share, model.configs = share, configs
        model.standing.memory_bytes = share.memory_bytes
        nodes = sorted({place.node for place in share.places if place.node is not None})
        where = f" on each of the NUMA nodes {', '.join(map(str, nodes))}" if nodes else ""
        memory_gb = share.memory_bytes / (len(nodes) or 1) / 1e9
        log.info("%s gets contexts of %d tokens, and %.1f GB%s", model.name, share.size.context, memory_gb, where)


def _choices(model: Hosted, survey: Survey) -> Sequence[Size]:
    """A model that was listed keeps its context, since jobs may count on it."""
    if model.share:
        return [model.share.size]
    return survey.sizes[:1] if model.workers else survey.sizes
