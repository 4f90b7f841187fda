"""What the long-running commands share: some options, and their log."""

import logging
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


def set_up_logging() -> None:
    """Our own messages from INFO up, and libraries' from WARNING up, on standard error."""
    logging.basicConfig(format="%(asctime)s %(levelname)s [%(process)d] %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("bonsaiq").setLevel(logging.INFO)
