"""Options that the long-running commands share."""

import math
from typing import Annotated

import typer


def refuse_nan(value: float) -> float:
    if math.isnan(value):  # it passes every range check
        raise typer.BadParameter("nan is not a number")
    return value


REDIS_URL_HELP = "redis://, rediss://, unix:// or redis+sentinel://HOST:PORT,HOST:PORT/SERVICE"
RedisUrl = Annotated[str, typer.Option(envvar="BONSAIQ_REDIS_URL", metavar="URL", help=REDIS_URL_HELP)]

DEFAULT_DRAIN_TIMEOUT_S = 20.0
DrainTimeout = Annotated[
    float,
    typer.Option(
        envvar="BONSAIQ_DRAIN_TIMEOUT",
        min=0,
        max=86400,
        callback=refuse_nan,
        help="Seconds that replies under way get after SIGTERM.",
    ),
]
