"""Settings are frozen dataclasses. A field's type, default and `Flag` make its command-line flag and its variable."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

LogFormat = Literal["text", "json"]
REDIS_URLS = "redis://, rediss://, unix:// or redis+sentinel://HOST:PORT,HOST:PORT/SERVICE"


@dataclass(frozen=True)
class Flag:
    """The field `result_ttl_s` is `--result-ttl` and `BONSAIQ_RESULT_TTL`. A tuple's flag repeats."""

    help: str = ""
    _: KW_ONLY
    min: float | None = None
    max: float | None = None
    metavar: str | None = None
    # Gets each value, and raises ValueError with a message for the user.
    check: Callable[[Any], object] | None = None
    # For what `serve` tells its children.
    hidden: bool = False
    # Reaches a child by its variable, since every user of the machine can read a command line.
    secret: bool = False


@dataclass(frozen=True, kw_only=True)
class ServiceConfig:
    """What the API and a worker both take."""

    redis_url: Annotated[str, Flag(REDIS_URLS, metavar="URL", secret=True)]
    drain_timeout_s: Annotated[float, Flag("Seconds that replies under way get after SIGTERM.", min=0, max=86400)] = 20
    log_format: Annotated[LogFormat, Flag("json writes one object a line.")] = "text"
