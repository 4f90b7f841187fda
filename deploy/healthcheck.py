"""The image's health check: asks the container's command whether it is ready, wherever that was told to listen."""

import argparse
import http.client
import os
import sys
from pathlib import Path

# For each command that listens: the prefix of its --host and --port, its default port, and what to ask.
PROBES = {"serve": ("", 8080, "/health"), "api": ("", 8080, "/readyz"), "worker": ("metrics_", 0, "/readyz")}
LOOPBACKS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def fault(words: list[str]) -> str | None:
    """`words` are the command line of process 1. With no known port to ask at, a container that runs is healthy."""
    after = words[words.index("bonsaiq") + 1 :] if "bonsaiq" in words else []
    if not after or after[0] not in PROBES:
        return None
    prefix, default_port, path = PROBES[after[0]]
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name, default in (("host", "127.0.0.1"), ("port", default_port)):
        variable = os.environ.get(f"BONSAIQ_{prefix}{name}".upper())
        parser.add_argument(f"--{prefix}{name}".replace("_", "-"), dest=name, default=variable or default)
    given, _ = parser.parse_known_args(after)
    if not int(given.port):
        return None
    connection = http.client.HTTPConnection(LOOPBACKS.get(given.host, given.host), int(given.port), timeout=8)
    try:
        connection.request("GET", path)
        answer = connection.getresponse()
        return None if answer.status == 200 else f"{path}: {answer.status} {answer.read().decode()}"
    except (OSError, http.client.HTTPException) as error:
        return f"{path} on port {given.port}: {error}"


if __name__ == "__main__":
    sys.exit(fault(os.fsdecode(Path("/proc/1/cmdline").read_bytes()).split("\0")))
