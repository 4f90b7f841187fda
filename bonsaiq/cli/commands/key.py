"""bonsaiq key: makes, lists and revokes API keys."""

import json
import os
import re
import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from bonsaiq.api.access.config_file import (
    ConfigError,
    check_label,
    hash_key,
    key_id,
    load_config,
    parse_config,
    read_config_text,
)
from bonsaiq.cli.client import DEFAULT_URL, ApiKey, Url, call_api
from bonsaiq.cli.tables import print_table
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.queue.tenant_names import check_tenant_name

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_SHORTEST_ID = 4
_TOML_TIME = "%Y-%m-%dT%H:%M:%SZ"

Row = dict[str, Any]

app = typer.Typer(add_completion=False)


@app.command()
def key(
    tenant: Annotated[str, typer.Argument(metavar="TENANT|list|revoke", help="The tenant that gets a new key.")],
    wanted: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="For revoke: an ID from `key list`, or the key itself.")
    ] = None,
    config: Annotated[Path | None, typer.Option(help="The file that holds the keys. A new key creates it.")] = None,
    front_end: Annotated[bool, typer.Option("--front-end", help="Its users are tenants of their own.")] = False,
    admin: Annotated[bool, typer.Option("--admin", help="It may see every tenant's usage, and cancel jobs.")] = False,
    label: Annotated[str, typer.Option(help="A note for `key list`, such as who holds the key.")] = "",
    expires: Annotated[
        str | None, typer.Option(metavar="WHEN", help="A span such as 12h or 90d, or a date or time in UTC.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", envvar="BONSAIQ_JSON", help="For list: print JSON.")] = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Make an API key, list the keys, or revoke one. A running API follows its --config file at once.

    A new key is shown once, and only its hash is kept.

    Without --config, the entry for the file is printed, and the key goes to standard error.

    Only a running API knows a key's last use: `key list` asks it if there is an admin's --api-key.
    """
    if (tenant == "revoke") != (wanted is not None):
        raise BonsaiqError("give `key TENANT`, `key list` or `key revoke ID`")
    if tenant not in ("list", "revoke"):
        _make(tenant, config, front_end=front_end, admin=admin, label=label, expires=expires)
    elif wanted is None:
        _list(_keys(config, url, api_key), as_json)
    elif config is None:
        raise BonsaiqError("`key revoke` needs --config, the file that holds the keys")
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
    entry += f"created = {datetime.now(UTC):{_TOML_TIME}}\n"
    entry += "front_end = true\n" * front_end + "admin = true\n" * admin
    if label:
        entry += f"label = {json.dumps(label, ensure_ascii=False)}\n"
    if expires is not None:
        entry += f"expires = {_expiry(expires):{_TOML_TIME}}\n"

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


def _keys(path: Path | None, url: str, api_key: str | None) -> list[Row]:
    """A row has `last_used` only if an API has said."""
    if path is None:
        if not api_key:
            raise BonsaiqError("`key list` needs --config, the file that holds the keys, or an admin's --api-key")
        return list(call_api("GET", "/v1/admin/keys", url, api_key)["data"])
    keys = [key.describe() for key in load_config(path).key_by_digest.values()]
    try:
        served = {key["id"]: key for key in _keys(None, url, api_key)} if api_key else {}
    except BonsaiqError as error:
        typer.echo(f"The last uses are left out: {error}", err=True)
        return keys
    return [served.get(key["id"], {}) | key for key in keys]


def _list(keys: list[Row], as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(keys))
        return
    print_table(
        keys,
        "There are no keys.",
        ID=lambda key: key["id"],
        Tenant=lambda key: key["tenant"],
        Flags=lambda key: ", ".join(["admin"] * key["admin"] + ["front end"] * key["front_end"]),
        Created=lambda key: _minute(key["created"]) or "?",
        Expires=_describe_expiry,
        Last_use=lambda key: (_minute(key["last_used"]) or "none") if "last_used" in key else "?",
        Label=lambda key: key["label"],
    )
    if keys and not any("last_used" in key for key in keys):
        typer.echo("With an admin's --api-key, the running API adds each key's last use.", err=True)


def _minute(moment: str | None) -> str:
    return f"{datetime.fromisoformat(moment):%Y-%m-%d %H:%M %Z}" if moment else ""


def _describe_expiry(key: Row) -> str:
    has_expired = bool(key["expires"]) and datetime.fromisoformat(key["expires"]) <= datetime.now(UTC)
    return (_minute(key["expires"]) or "never") + " (expired)" * has_expired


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
