"""The models that `serve` is asked for: each --model, and each [models.NAME] table of --config."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from bonsaiq.cli.settings import flag_name, from_table
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.settings import Flag
from bonsaiq.worker.config import WorkerConfig

MAX_MODELS = 64
WorkersFlag = Annotated[
    int | None, Flag("Workers of each model. Default: one, or one on each NUMA node where they fit.", min=1, max=256)
]
# These fit one model only, so they are no defaults for the others.
_OWN_FIELDS = ("name", "mtp", "chat_template", "mmproj")


@dataclass(frozen=True)
class Entry:
    config: WorkerConfig
    workers: WorkersFlag


def read_entries(flags: Entry, models: Sequence[str], config_path: Path | None) -> list[Entry]:
    """`flags` has the command line's settings. Raises BonsaiqError."""
    own = [name for name in _OWN_FIELDS if getattr(flags.config, name, None) is not None]
    if own and len(models) != 1:
        raise BonsaiqError(
            f"{flag_name(own[0])} is for a single --model; give each model a [models.NAME] table in --config instead"
        )
    entries = [replace(flags, config=replace(flags.config, model=model)) for model in models]
    if config_path:
        from bonsaiq.api.access.config_file import load_config  # slow to import

        unset: dict[str, Any] = dict.fromkeys(own)
        defaults = replace(flags, config=replace(flags.config, **unset))
        for name, table in load_config(config_path).models.items():
            try:
                entries.append(_from_table(defaults, name, table))
            except ValueError as error:
                raise BonsaiqError(f"{config_path}: [models.{name!r:.200}]: {error}") from None
    if not entries:
        raise BonsaiqError("no model is named; give --model, or a [models.NAME] table in --config")
    if len(entries) > MAX_MODELS:
        raise BonsaiqError(f"{len(entries)} models are named, and one `serve` takes at most {MAX_MODELS}")
    return entries


def _from_table(defaults: Entry, name: str, table: Mapping[str, Any]) -> Entry:
    if any(isinstance(value, dict) for value in table.values()):
        raise ValueError('a name with a dot needs quotes, as in [models."qwen2.5"]')
    if "model" not in table:
        raise ValueError("it needs a `model`, with what --model takes")
    # All of a `serve`'s workers use one Redis.
    types = {field.name: field.type for field in dataclasses.fields(WorkerConfig) if field.name != "redis_url"}
    values = from_table(types | {"workers": WorkersFlag}, {"name": name, **table})
    workers = values.pop("workers", defaults.workers)
    return Entry(replace(defaults.config, **values), workers)
