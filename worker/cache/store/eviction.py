"""Keeps a store within its size and age. All that it needs is in the listing, so workers share no index and no lock.

An entry's worth is the time that it saves per byte, summed over its uses, each halving with age. A page is also worth
all that rests on it, so a sequence loses its end first and a shared start stays longest.
"""

import errno
import math
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from bonsaiq.worker.cache.store.addresses import PATH
from bonsaiq.worker.cache.store.health import Health
from bonsaiq.worker.cache.store.objects import ABANDONED_S, Listed, Objects

HALF_LIFE_S = 86_400.0
# What is this young goes last: a job may still be adding to it, or its successor looking for it.
FRESH_S = 600.0
# A file's last block and its two folders.
OVERHEAD_BYTES = 12 * 1024
# A sweep holds every name in memory.
MOST_OBJECTS = 200_000
# A worker sweeps once it has written this part of the size, and frees twice as much, to leave others room too.
_SWEEP_SHARE = 1 / 16


@dataclass(slots=True)
class _Node:
    """What goes together: a page, or else a state's parts and the uses that end there."""

    rests_on: tuple[str, bool]
    paths: list[str] = field(default_factory=list)
    size: int = 0
    used_at: float = 0
    worth: float = 0
    parts: int = 0
    parts_wanted: int = 0
    dependants: int = 0


class Verdict(NamedTuple):
    doomed: list[str]
    doomed_bytes: int
    kept_bytes: int


def judge(listing: Iterable[Listed], now: float, ttl_s: float, size: float, growth: float = math.inf) -> Verdict:
    """What must go, for the store to hold at most `size` bytes, and at most `growth` more than it does."""
    nodes = _leaves_first(_nodes(listing, now))
    total = kept = sum(node.size for node in nodes)
    size, count = min(size, total + growth), sum(len(node.paths) for node in nodes)

    def is_void(node: _Node) -> bool:
        return now - node.used_at > (min(ABANDONED_S, ttl_s) if node.parts < node.parts_wanted else ttl_s)

    doomed: list[str] = []
    # The sort is stable, so among equals a page still follows what rests on it.
    for node in sorted(nodes, key=lambda node: (not is_void(node), now - node.used_at < FRESH_S, node.worth)):
        if not is_void(node) and kept <= size and count - len(doomed) <= MOST_OBJECTS:
            break
        doomed += node.paths
        kept -= node.size
    return Verdict(doomed, total - kept, kept)


def _nodes(listing: Iterable[Listed], now: float) -> dict[tuple[str, bool], _Node]:
    """By name, and whether it is the page. Files that are not ours are left alone."""
    nodes: dict[tuple[str, bool], _Node] = {}
    for path, size, written_at in listing:
        if match := PATH.fullmatch(path):
            is_page = bool(match["page"])
            node = nodes.setdefault((match["name"], is_page), _Node((match["parent" if is_page else "name"], True)))
            node.paths.append(path)
            node.size += size + OVERHEAD_BYTES
            node.used_at = max(node.used_at, written_at)
            if match["parts"]:
                node.parts, node.parts_wanted = node.parts + 1, int(match["parts"])
            elif match["value"]:
                node.worth += 2 ** (int(match["value"]) - max(0, now - written_at) / HALF_LIFE_S)
    return nodes


def _leaves_first(nodes: dict[tuple[str, bool], _Node]) -> list[_Node]:
    """Passes each node's worth and last use down to the page that it rests on."""
    for node in nodes.values():
        if below := nodes.get(node.rests_on):
            below.dependants += 1
    ordered = [node for node in nodes.values() if not node.dependants]
    for node in ordered:  # it grows meanwhile
        if below := nodes.get(node.rests_on):
            below.worth += node.worth
            below.used_at = max(below.used_at, node.used_at)
            below.dependants -= 1
            if not below.dependants:
                ordered.append(below)
    return ordered


class Quota:
    """One worker's view of how full the store is: its last sweep, and its own writes since."""

    def __init__(self, objects: Objects, health: Health, size: int, ttl_s: float) -> None:
        self.size, self.ttl_s = size, ttl_s
        self.used_bytes = 0
        self.swept_at = -math.inf
        self._objects, self._health = objects, health
        self._until_sweep_bytes = 0.0
        self._lock = threading.RLock()

    def claim(self, size: int) -> None:
        """Makes room for one more object, or raises."""
        size += OVERHEAD_BYTES
        with self._lock:
            if size > min(self._until_sweep_bytes, self.size - self.used_bytes, self._objects.spare_bytes()):
                self.sweep(size)
                if size > self._objects.spare_bytes():
                    raise OSError(errno.ENOSPC, "No space left beyond what it keeps free for other programs")
            self.used_bytes += size
            self._until_sweep_bytes -= size

    def sweep(self, needed: int = 0) -> None:
        with self._lock:
            self._objects.remove_litter()
            spare = self._objects.spare_bytes()
            margin = needed + 2 * _SWEEP_SHARE * min(self.size, max(0, self.used_bytes + spare))
            verdict = judge(self._objects.everything(), time.time(), self.ttl_s, self.size - margin, spare - margin)
            self._objects.delete(verdict.doomed)
            self._health.add("evicted_bytes", verdict.doomed_bytes)
            self.used_bytes, self.swept_at = verdict.kept_bytes, time.monotonic()
            self._until_sweep_bytes = needed + _SWEEP_SHARE * self.size
