"""Log-probabilities that wait for the end of a reply."""

from array import array
from collections.abc import Iterable, Sequence
from typing import overload

from bonsaiq.protocol.events import Logprobs


class LogprobList(Sequence[Logprobs]):
    """12 bytes for each alternative, where a list of records takes ten times that."""

    def __init__(self, entries: Iterable[Logprobs] = ()) -> None:
        self._chosen = array("d")
        self._tokens = array("i")
        self._values = array("d")
        # Where each entry's alternatives start, and where the last one's end.
        self._bounds = array("q", [0])
        self.extend(entries)

    def append(self, entry: Logprobs) -> None:
        self._chosen.append(entry.chosen)
        self._tokens.extend([token for token, _ in entry.top])
        self._values.extend([value for _, value in entry.top])
        self._bounds.append(len(self._tokens))

    def extend(self, entries: Iterable[Logprobs]) -> None:
        for entry in entries:
            self.append(entry)

    def __len__(self) -> int:
        return len(self._chosen)

    @overload
    def __getitem__(self, index: int) -> Logprobs: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Logprobs]: ...
    def __getitem__(self, index: int | slice) -> Logprobs | Sequence[Logprobs]:
        place = range(len(self))[index]
        if isinstance(place, range):
            return LogprobList(self[each] for each in place)
        span = slice(self._bounds[place], self._bounds[place + 1])
        top = tuple(zip(self._tokens[span], self._values[span], strict=True))
        return Logprobs.model_construct(chosen=self._chosen[place], top=top)
