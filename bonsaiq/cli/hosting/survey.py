"""What `serve` must know of a model before it has a worker.

A process of its own finds out, so that a download can be stopped and a vocabulary leaves no memory taken.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from bonsaiq.cli.settings import command_line
from bonsaiq.cli.supervisor import Child, Supervisor
from bonsaiq.models.description import Model
from bonsaiq.native.handle import NativeError
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.protocol.record import Record
from bonsaiq.queue.routing import ModelVersion
from bonsaiq.worker.config import WorkerConfig
from bonsaiq.worker.model.memory_plan import plan_memory
from bonsaiq.worker.version import identify

# A default context may shrink to these, if that keeps more models in memory together.
SMALLER_CONTEXTS = (16_384, 8_192)


class Size(Record):
    context: int
    # Of one worker.
    memory_bytes: int


class Survey(Record):
    version: ModelVersion
    packed_card: bytes
    # The first is what a worker takes when it is left to itself. Smaller ones follow.
    sizes: tuple[Size, ...]
    # On its device, for all its workers.
    available_bytes: int


class _Result(Record):
    survey: Survey | None = None
    error: str = ""


def write_survey(config: WorkerConfig, describe: Callable[[WorkerConfig], Model], path: Path) -> None:
    try:
        result = _Result(survey=_survey(config, describe))
    except (BonsaiqError, NativeError) as error:
        result = _Result(error=str(error).encode(errors="backslashreplace").decode())
    path.write_bytes(result.pack())


def _survey(config: WorkerConfig, describe: Callable[[WorkerConfig], Model]) -> Survey:
    if config.cache_store:
        from bonsaiq.worker.cache.store.opening import check_location  # slow to import

        check_location(config.cache_store)
    model = describe(config)
    plans = [plan_memory(model, **config.plan_options)]
    plans[0].require_fit()
    if config.ctx_size is None:
        smaller = (context for context in SMALLER_CONTEXTS if context < plans[0].ctx_size)
        plans += [plan_memory(model, **replace(config, ctx_size=context).plan_options) for context in smaller]
    card, version = identify(config, model, plans[0].ctx_size)
    return Survey(
        version=version,
        packed_card=card.pack(),
        sizes=tuple(Size(context=plan.ctx_size, memory_bytes=plan.total_bytes) for plan in plans),
        available_bytes=plans[0].available_bytes * config.one_of,
    )


class Surveyor:
    """The process that surveys one model."""

    def __init__(self, supervisor: Supervisor, config: WorkerConfig) -> None:
        self._path = supervisor.folder / f"survey-{id(self)}"
        words, variables = command_line("worker", config)
        self._child = Child("reader of the model", [*words, f"--survey={self._path}"], variables, restarts=False)
        supervisor.start(self._child)

    def result(self) -> Survey | None:
        """None while it runs. Raises BonsaiqError."""
        if self._child.alive:
            return None
        if self._child.process.returncode:
            raise BonsaiqError(f"the {self._child.name} {self._child.ending}")
        result = _Result.unpack(self._path.read_bytes())
        if result.survey is None:
            raise BonsaiqError(result.error)
        return result.survey

    def close(self) -> None:
        self._child.process.kill()
        self._path.unlink(missing_ok=True)
