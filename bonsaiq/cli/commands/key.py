"""bonsaiq key"""

import os
import secrets
from pathlib import Path
from typing import Annotated

import typer

from bonsaiq.api.access.config_file import ConfigError, check_tenant_name, hash_key, parse_config, read_config_text
from bonsaiq.protocol.errors import BonsaiqError

app = typer.Typer(add_completion=False)


@app.command()
def key(
    tenant: Annotated[str, typer.Argument(help="The tenant that the key belongs to.")],
    config: Annotated[
        Path | None, typer.Option(envvar="BONSAIQ_CONFIG", help="Add the key's hash to this file, or create it.")
    ] = None,
    front_end: Annotated[
        bool, typer.Option("--front-end", envvar="BONSAIQ_FRONT_END", help="Its users are tenants of their own.")
    ] = False,
    admin: Annotated[
        bool, typer.Option("--admin", envvar="BONSAIQ_ADMIN", help="It may read /metrics and every tenant's share.")
    ] = False,
) -> None:
    """Make an API key. It is shown once, and only its hash is kept.

    With --config the key is printed. Without, the entry for the file is printed, and the key goes to standard error.
    """
    try:
        check_tenant_name(tenant)
    except ValueError as error:
        raise BonsaiqError(str(error)) from None
    secret = "bq-" + secrets.token_urlsafe(32)
    entry = f'\n[[keys]]\nsha256 = "{hash_key(secret)}"\ntenant = "{tenant}"\n'
    entry += "front_end = true\n" * front_end + "admin = true\n" * admin

    if config is None:
        typer.echo(entry, nl=False)
        typer.echo(f"Put that entry in the --config file. The key is: {secret}", err=True)
    else:
        _append(config, entry)
        typer.echo(secret)
        typer.echo(f"Added its hash to {config}. A running API takes it up on SIGHUP.", err=True)


def _append(path: Path, entry: str) -> None:
    parse_config((read_config_text(path) if path.exists() else "") + entry, path)
    try:
        with open(path, "a", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(entry)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
