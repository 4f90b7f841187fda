"""Limits that end a reply between two lines, as editors ask of a code completion."""

from bonsaiq.protocol.generation import Generation


class LineLimits:
    """The result does not depend on how the text is split: a line's first blanks wait until there are enough."""

    def __init__(self, generation: Generation) -> None:
        self._min_indent = generation.min_indent
        # None once the line is known to stay. The first one always does, since the prompt holds its indentation.
        self._indent: str | None = None
        self.reached = False

    def push(self, text: str, *, is_late: bool) -> str:
        """The text that is now certain to be part of the reply. If it `is_late`, the line under way is the last."""
        if not (self._min_indent or is_late):
            return text
        kept = ""
        for letter in text:
            if self._indent is None:
                kept += letter
            elif letter in " \t":
                self._indent += letter
                if len(self._indent) == self._min_indent:
                    kept, self._indent = kept + self._indent, None
            else:
                self.reached = True
                break
            if letter == "\n":
                if is_late:
                    self.reached = True
                    break
                self._indent = "" if self._min_indent else None
        return kept

    def flush(self) -> str:
        """The held blanks, when the reply ends for another reason."""
        return "" if self.reached else self._indent or ""
