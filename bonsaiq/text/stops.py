"""Stop strings over text that arrives in parts."""

from bisect import bisect_left
from collections.abc import Iterable


class StopStrings:
    """Cuts text before the stop string that is completed first; of several that end together, the longest.

    That rule does not depend on how the text is split. Text that may yet become a stop string is held back.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted({stop for stop in stops if stop})
        self._held = ""
        # The stop string that ended the text. Nothing is released after it.
        self.matched: str | None = None

    def push(self, text: str) -> str:
        """The text that is now certain to be part of the reply."""
        if not self._stops:
            return text
        if self.matched is not None:
            return ""
        text, self._held = self._held + text, ""
        hits = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if hits:
            end, start = min(hits)
            self.matched = text[start:end]
            return text[:start]
        safe = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The held text, when the reply ends for another reason."""
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
