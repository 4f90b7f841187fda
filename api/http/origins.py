"""Which web pages may use an API that has no keys.

A browser lets any page send requests to loopback. It names the page in `Origin`. A page can also point its own domain
at loopback and so pass for the API's own origin; then `Host` gives it away.
"""

import ipaddress
import socket
from collections.abc import Iterable, Mapping
from urllib.parse import urlsplit

ANY = "*"
_DEFAULT_PORTS = {"http": 80, "https": 443}
# How containers reach the machine that they run on. Nobody can register a name under .internal.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")


def parse_origin(text: str) -> str:
    """In the form in which browsers send it."""
    if text in (ANY, "null"):
        return text
    parts = urlsplit(text.lower())
    if not (parts.scheme and parts.hostname) or parts.path.strip("/") or parts.query or set("@*") & set(parts.netloc):
        raise ValueError("an origin looks like https://chat.example.org:8443, without a path; * is any")
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname.encode("idna").decode()
    port = "" if parts.port in (None, _DEFAULT_PORTS.get(parts.scheme)) else f":{parts.port}"
    return f"{parts.scheme}://{host}{port}"


def parse_host(text: str) -> str:
    """Without its port."""
    name = urlsplit(f"//{text}").hostname
    if not name or set("/@") & set(text) or (ANY in text and text != ANY):
        raise ValueError("a host name looks like llm.example.org, without a scheme or a path; * is any")
    return name.removesuffix(".").encode("idna").decode()


class OriginPolicy:
    def __init__(self, origins: Iterable[str], hosts: Iterable[str], *, listens_on: str, is_loopback: bool) -> None:
        self._origins = set(map(parse_origin, origins))
        listed = set(map(parse_host, hosts))
        # A server beyond loopback goes by names that only its operator knows.
        self._checks_host = (is_loopback or bool(listed)) and ANY not in listed
        self._hosts = {*listed, *_CONTAINER_HOSTS, listens_on.lower(), socket.gethostname().lower()}

    def refusal(self, headers: Mapping[str, str]) -> str | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if host and self._checks_host and not self._is_own_host(host):
            return (
                f"the host name {host!r:.100} is not this server's. Without API keys, name it with --allow-host; "
                "a web page at another address also needs --allow-origin"
            )
        if origin is not None and not self._is_allowed_origin(origin, host):
            return f"web pages at {origin!r:.100} may not use an API without keys, unless --allow-origin names them"
        return None

    def _is_own_host(self, host: str) -> bool:
        try:
            name = parse_host(host)
        except ValueError:
            return False
        # Nobody can point an address somewhere else.
        return name in self._hosts or _is_loopback(name) or _address(name) is not None

    def _is_allowed_origin(self, origin: str, host: str) -> bool:
        if ANY in self._origins:
            return True
        try:
            scheme = urlsplit(origin).scheme
            if scheme and scheme not in _DEFAULT_PORTS:
                return True  # a desktop app or a browser's extension, which the user installed
            origin = parse_origin(origin)
            name = urlsplit(origin).hostname
            if origin in self._origins or (name and _is_loopback(name)):
                return True
            return bool(name) and origin == parse_origin(f"{scheme}://{host}")
        except ValueError:
            return False


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name.rpartition(".")[2] == "localhost"
