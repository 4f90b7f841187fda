"""What a workload hands back, and how it is judged."""

import statistics

from pydantic import BaseModel

EIGHTH = "An eighth of the 27B"


class Comparison(BaseModel):
    """Tokens a second, with one sample for each round."""

    model: str
    measure: str
    instruction_set: str
    peer: str
    our_samples: list[float]
    peer_samples: list[float]
    limit_samples: list[float]
    target: float | None
    # Decode cannot outrun the memory, so at this share of the limit it has met any target.
    enough_share: float = 0.85

    @property
    def peer_project(self) -> str:
        """A program peer goes by its name, and llama.cpp's library by the type that it reads."""
        return self.peer if "llama" in self.peer else "llama.cpp"

    @property
    def ours(self) -> float:
        return statistics.median(self.our_samples)

    @property
    def theirs(self) -> float:
        return statistics.median(self.peer_samples)

    @property
    def limit(self) -> float:
        return statistics.median(self.limit_samples)

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    @property
    def share(self) -> float:
        return self.ours / self.limit

    @property
    def verdict(self) -> str:
        if self.target is None:
            return ""
        if self.ratio >= self.target:
            return "met"
        return "met by share" if self.measure == "decode" and self.share >= self.enough_share else "missed"


class Check(BaseModel):
    what: str
    figure: str
    target: str = ""
    met: bool | None = None

    @property
    def verdict(self) -> str:
        return {None: "", True: "met", False: "missed"}[self.met]


class Result(BaseModel):
    comparisons: list[Comparison] = []
    # Tokens a second by measure, for the README.
    whole_27b: dict[str, float] = {}
    checks: list[Check] = []
    # Hardware, versions and settings, by name.
    facts: dict[str, str] = {}
    # CPUs that other processes kept busy meanwhile.
    other_load: float = 0
    # Probed in the same rounds, by instruction set.
    read_bytes_per_s: list[float] = []
    multiply_adds_per_s: dict[str, list[float]] = {}
