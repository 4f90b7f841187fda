"""Text that arrives in parts, for parsers that are written as generators."""

import re
from collections.abc import Callable, Generator

# A step of a parser, which yields whenever it needs more text.
Step = Generator[None, None, None]
Receiver = Callable[[str], None]


class Stream:
    def __init__(self) -> None:
        self.buffer = ""

    def peek(self) -> Generator[None, None, str]:
        while not self.buffer:
            yield
        return self.buffer[0]

    def take(self, count: int) -> Generator[None, None, str]:
        while len(self.buffer) < count:
            yield
        taken, self.buffer = self.buffer[:count], self.buffer[count:]
        return taken

    def find(self, regex: re.Pattern[str]) -> Generator[None, None, re.Match[str]]:
        """Drops the text up to the end of the first match."""
        while not (match := regex.search(self.buffer)):
            yield
        self.buffer = self.buffer[match.end() :]
        return match

    def pass_while(self, run: re.Pattern[str], receive: Receiver) -> Generator[None, None, str]:
        """Hands on what `run`, a repeated set of characters, matches. Takes the next character, and returns it."""
        while True:
            match = run.match(self.buffer)
            length = match.end() if match else 0
            receive(self.buffer[:length])
            self.buffer = self.buffer[length:]
            if self.buffer:
                return (yield from self.take(1))
            yield

    def pass_until(self, marker: str, receive: Receiver) -> Step:
        """Hands on text as soon as it cannot be part of `marker`, and drops the marker."""
        while (found := self.buffer.find(marker)) < 0:
            starts = range(max(0, len(self.buffer) - len(marker) + 1), len(self.buffer) + 1)
            certain = next(start for start in starts if marker.startswith(self.buffer[start:]))
            receive(self.buffer[:certain])
            self.buffer = self.buffer[certain:]
            yield
        receive(self.buffer[:found])
        self.buffer = self.buffer[found + len(marker) :]

    def take_until(self, marker: str) -> Generator[None, None, str]:
        parts: list[str] = []
        yield from self.pass_until(marker, parts.append)
        return "".join(parts)
