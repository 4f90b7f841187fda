"""How one engine's pages and states are cut into a store's objects."""

from typing import NamedTuple

from bonsaiq.native.engine import Engine
from bonsaiq.worker.cache.store.addresses import PAGE

# A state is cut between layers into parts of about this size, which are read side by side and in little memory.
_PART_BYTES = 4 * 2**20


class StatePart(NamedTuple):
    name: str
    layers: range
    size: int


class Layout:
    def __init__(self, engine: Engine) -> None:
        self.layers = engine.all_layers
        self.page_bytes, self.state_bytes, *_ = engine.part_sizes(self.layers)
        runs: list[range] = []
        for layer in self.layers if self.state_bytes else ():
            grown = range(runs[-1].start if runs else 0, layer + 1)
            adds = engine.part_sizes(range(layer, layer + 1)).state_bytes
            if runs and (adds in (0, size := engine.part_sizes(grown).state_bytes) or size <= _PART_BYTES):
                runs[-1] = grown
            else:
                runs.append(range(layer, layer + 1))
        self.state_parts = [
            StatePart(f"state-{number}-{len(runs)}", layers, engine.part_sizes(layers).state_bytes)
            for number, layers in enumerate(runs, 1)
        ]
        # An entry is whole once this part of it is there.
        self.last_part = self.state_parts[-1].name if runs else PAGE

    def size(self, pages: int) -> int:
        return pages * self.page_bytes + self.state_bytes
