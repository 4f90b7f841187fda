"""Divides a machine among models: the context that each gets, and whether its workers spread over NUMA nodes."""

from collections.abc import Sequence
from itertools import accumulate, combinations
from typing import NamedTuple

from bonsaiq.cli.hosting.survey import SMALLER_CONTEXTS, Size
from bonsaiq.worker.model.numa import Node

# A worker whose memory is bound to a node is killed when that is full, and the kernel needs some of each.
_NODE_SHARE = 0.9


class Want(NamedTuple):
    # Largest first.
    sizes: Sequence[Size]
    # None leaves it to the layout.
    workers: int | None = None
    threads: int | None = None


class Place(NamedTuple):
    """Of one worker. Without a node it may run anywhere."""

    node: int | None = None
    threads: int | None = None


class Share(NamedTuple):
    size: Size
    places: tuple[Place, ...]

    @property
    def memory_bytes(self) -> int:
        return self.size.memory_bytes * len(self.places)


def lay_out(wants: Sequence[Want], capacity_bytes: int, nodes: Sequence[Node] = (), cores: int = 1) -> list[Share]:
    """`cores` is how many the process may keep busy, which a container's quota can make fewer than the nodes have."""
    return _spread(wants, capacity_bytes, nodes, cores) or _together(wants, capacity_bytes)


def _together(wants: Sequence[Want], capacity_bytes: int) -> list[Share]:
    """The largest contexts that leave each model as many others beside it as the smallest do."""

    def shares(most: float) -> list[Share]:
        sizes = (next((size for size in want.sizes if size.context <= most), want.sizes[-1]) for want in wants)
        return [Share(size, (Place(),) * (want.workers or 1)) for size, want in zip(sizes, wants, strict=True)]

    choices = [shares(most) for most in (float("inf"), *SMALLER_CONTEXTS)]
    best = _company(choices[-1], capacity_bytes)
    return next(choice for choice in choices if _company(choice, capacity_bytes) == best)


def _company(shares: Sequence[Share], capacity_bytes: int) -> list[int]:
    """For each model, how many of the others fit beside it."""
    sizes = [share.memory_bytes for share in shares]
    return [
        sum(size + others <= capacity_bytes for others in accumulate(sorted(sizes[:index] + sizes[index + 1 :])))
        for index, size in enumerate(sizes)
    ]


def _spread(wants: Sequence[Want], capacity_bytes: int, nodes: Sequence[Node], cores: int) -> list[Share] | None:
    """Each node gets a copy of every model's weights. None unless that costs no context and loses no core."""
    # Some firmware gives every node all the CPUs.
    if len(nodes) < 2 or any(one.cpus & other.cpus for one, other in combinations(nodes, 2)):
        return None
    fewest, most = min(node.cores for node in nodes), max(node.cores for node in nodes)
    # The queue gives a slow worker jobs as readily as a fast one.
    if cores <= most or 2 * fewest < most:
        return None
    shares, node_bytes = [], 0
    for want in wants:
        each, rest = divmod(want.workers or len(nodes), len(nodes))
        if rest or (want.threads or 1) * each > fewest:
            return None
        threads = {node: want.threads or max(1, min(node.cores, cores // len(nodes)) // each) for node in nodes}
        shares.append(Share(want.sizes[0], tuple(Place(node.number, threads[node]) for node in nodes) * each))
        node_bytes += want.sizes[0].memory_bytes * each
    room_bytes = min(_NODE_SHARE * min(node.memory_bytes for node in nodes), capacity_bytes / len(nodes))
    return shares if node_bytes <= room_bytes else None
