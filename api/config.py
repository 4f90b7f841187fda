"""The API's settings. `serve` imports them too, so this module stays quick to import."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from bonsaiq.api.http.origins import parse_host, parse_origin
from bonsaiq.settings import Flag, ServiceConfig


@dataclass(frozen=True, kw_only=True)
class ApiConfig(ServiceConfig):
    host: Annotated[str, Flag("Any address but loopback needs keys or --no-auth.")] = "127.0.0.1"
    port: Annotated[int, Flag("0 takes a free port.", min=0, max=65535)] = 8080
    config: Annotated[Path | None, Flag("A TOML file of keys, tenants and presets. Changes hold at once.")] = None
    no_auth: Annotated[bool, Flag("Serve without keys: beyond loopback, or after the last key has gone.")] = False
    allow_origin: Annotated[
        tuple[str, ...], Flag("A web origin that may use an API without keys.", metavar="ORIGIN", check=parse_origin)
    ] = ()
    allow_host: Annotated[
        tuple[str, ...], Flag("A host name that an API without keys answers to.", metavar="NAME", check=parse_host)
    ] = ()
    result_ttl_s: Annotated[int, Flag("Seconds that a reply is kept.", min=1, max=365 * 24 * 3600)] = 3600
    file_space: Annotated[
        int,
        Flag("MiB of Redis for batches' files, compressed. 0 is half its maxmemory, or else 1024.", min=0, max=1 << 20),
    ] = 0
    suffix_reuse: Annotated[
        bool,
        Flag("Unless a request says otherwise, reuse cached text that follows an edit. Replies are then approximate."),
    ] = False
    keep_alive_s: Annotated[
        int, Flag("Seconds of silence before a stream gets a keep-alive; 0 for none.", min=0, max=86400)
    ] = 15
    # For `serve`, which gives the address itself once the model has loaded. Until then the start may still fail.
    unannounced: Annotated[bool, Flag(hidden=True)] = False
