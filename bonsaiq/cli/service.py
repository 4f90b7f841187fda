"""What the long-running commands share: their Redis option and their log."""

import logging
from typing import Annotated

import typer

REDIS_URL_HELP = "redis://, rediss://, unix:// or redis+sentinel://HOST:PORT,HOST:PORT/SERVICE"
RedisUrl = Annotated[str, typer.Option(envvar="BONSAIQ_REDIS_URL", metavar="URL", help=REDIS_URL_HELP)]


def set_up_logging() -> None:
    """Our own messages from INFO up, and libraries' from WARNING up, on standard error."""
    logging.basicConfig(format="%(asctime)s %(levelname)s [%(process)d] %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("bonsaiq").setLevel(logging.INFO)
