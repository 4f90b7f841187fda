"""bonsaiq key: makes, lists and revokes API keys."""

import json
import os
import re
import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

import typer

from bonsaiq.api.access.config_file import (
    ConfigError,
    ConfigFile,
    Key,
    check_label,
    check_tenant_name,
    hash_key,
    key_id,
    load_config,
    parse_config,
    read_config_text,
)
from bonsaiq.cli.tables import print_table
from bonsaiq.protocol.errors import BonsaiqError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_SHORTEST_ID = 4

app = typer.Typer(add_completion=False)


@app.command()
def key(
    tenant: Annotated[str, typer.Argument(metavar="TENANT|list|revoke", help="The tenant that gets a new key.")],
    wanted: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="For revoke: an ID from `key list`, or the key itself.")
    ] = None,
    config: Annotated[Path | None, typer.Option(help="The file that holds the keys. A new key creates it.")] = None,
    front_end: Annotated[bool, typer.Option("--front-end", help="Its users are tenants of their own.")] = False,
    admin: Annotated[bool, typer.Option("--admin", help="It may read /metrics and every tenant's share.")] = False,
    label: Annotated[str, typer.Option(help="A note for `key list`, such as who holds the key.")] = "",
    expires: Annotated[
        str | None, typer.Option(metavar="WHEN", help="A span such as 12h or 90d, or a date or time in UTC.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", envvar="BONSAIQ_JSON", help="For list: print JSON.")] = False,
) -> None:
    """Make an API key, list the keys, or revoke one. A running API follows its --config file at once.

    A new key is shown once, and only its hash is kept.

    Without --config, the entry for the file is printed, and the key goes to standard error.
    """
    if (tenant == "revoke") != (wanted is not None):
        raise BonsaiqError("give `key TENANT`, `key list` or `key revoke ID`")
    if tenant not in ("list", "revoke"):
        _make(tenant, config, front_end=front_end, admin=admin, label=label, expires=expires)
    elif config is None:
        raise BonsaiqError(f"`key {tenant}` needs --config, the file that holds the keys")
    elif wanted is None:
        _list(load_config(config), as_json)
    else:
        _revoke(config, wanted.strip())


def _make(tenant: str, path: Path | None, *, front_end: bool, admin: bool, label: str, expires: str | None) -> None:
    try:
        check_tenant_name(tenant)
    except ValueError as error:
        raise BonsaiqError(str(error)) from None
    try:
        check_label(label)
    except ValueError as error:
        raise BonsaiqError(f"--label: {error}") from None
    secret = "bq-" + secrets.token_urlsafe(32)
    digest = hash_key(secret)
    entry = f'\n[[keys]]\nsha256 = "{digest}"\ntenant = "{tenant}"\n'
    entry += "front_end = true\n" * front_end + "admin = true\n" * admin
    if label:
        entry += f"label = {json.dumps(label, ensure_ascii=False)}\n"
    if expires is not None:
        entry += f"expires = {_expiry(expires):%Y-%m-%dT%H:%M:%SZ}\n"

    if path is None:
        typer.echo(entry, nl=False)
        typer.echo(f"Put that entry in the --config file. The key is: {secret}", err=True)
    else:
        _append(path, entry)
        typer.echo(secret)
        typer.echo(f"Added its hash to {path}. Its ID is {key_id(digest)}.", err=True)


def _expiry(text: str) -> datetime:
    now = datetime.now(UTC)
    try:
        if span := re.fullmatch(r"([0-9]+)([smhdw])", text):
            return now + timedelta(seconds=int(span[1]) * _SECONDS[span[2]])
        moment = datetime.fromisoformat(text)
        moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise BonsaiqError("--expires should look like 12h, 90d, 2030-01-31 or 2030-01-31T12:00Z") from None
    if moment <= now:
        raise BonsaiqError(f"--expires: {text} has passed")
    return moment


def _list(config: ConfigFile, as_json: bool) -> None:
    keys = list(config.key_by_digest.values())
    if as_json:
        typer.echo(json.dumps([{"id": key.id} | key.model_dump(mode="json", exclude={"sha256"}) for key in keys]))
        return
    print_table(
        keys,
        "There are no keys.",
        ID=lambda key: key.id,
        Tenant=lambda key: key.tenant,
        Flags=lambda key: ", ".join(["admin"] * key.admin + ["front end"] * key.front_end),
        Expires=_describe_expiry,
        Label=lambda key: key.label,
    )


def _describe_expiry(key: Key) -> str:
    return f"{key.expires:%Y-%m-%d %H:%M %Z}{' (expired)' * key.has_expired()}" if key.expires else "never"


def _revoke(path: Path, wanted: str) -> None:
    config = load_config(path)
    digest = hash_key(wanted)
    is_id = len(wanted) >= _SHORTEST_ID
    matches = [key for key in config.keys if key.sha256 == digest or (is_id and key.sha256.startswith(wanted.lower()))]
    # What was given is not repeated, since it may be a key.
    if not matches:
        raise BonsaiqError(f"{path} has no such key; `bonsaiq key list` shows the IDs")
    if len(matches) > 1:
        raise BonsaiqError(f"{len(matches)} keys begin so; give the whole ID")
    [key] = matches
    if key.sha256 in config.revoked_digests:
        typer.echo(f"The key {key.id} of {key.tenant} was already revoked.")
        return
    _append(path, f'\n[[revoked]]\nsha256 = "{key.sha256}"\n')
    typer.echo(f"Revoked the key {key.id} of {key.tenant}. An API that reads {path} cancels its jobs.")
    if len(config.key_by_digest) == 1:
        typer.echo("That was the last key. Without --no-auth, every request is refused until there is a new one.")


def _append(path: Path, entry: str) -> None:
    """The file keeps its comments, its owner and its mode."""
    text = read_config_text(path) if path.exists() else ""
    parse_config(text + entry, path)
    try:
        with open(path, "a", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(entry)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
