"""A fault in a grammar, with its place."""

from bonsaiq.protocol.errors import InvalidRequest

_EXCERPT_REACH = 60  # characters shown on each side of the fault


class GrammarError(InvalidRequest):
    """The message is one line with place, cause and hint. `excerpt` is the faulty line over a caret."""

    def __init__(self, text: str, offset: int, cause: str, hint: str = "") -> None:
        before = text[:offset].replace("\r\n", "\n").replace("\r", "\n")
        head = before.rpartition("\n")[2]
        tail = text[offset : offset + _EXCERPT_REACH].replace("\r", "\n").partition("\n")[0]
        self.line = before.count("\n") + 1
        self.column = len(head) + 1
        self.cause = _printable(cause)
        self.hint = _printable(hint)

        if len(head) > _EXCERPT_REACH:
            head = "..." + head[-_EXCERPT_REACH:]
        head, tail = (_printable(part.replace("\t", " ")) for part in (head, tail))
        self.excerpt = f"{head}{tail}\n{' ' * len(head)}^"

        message = f"grammar error at line {self.line}, column {self.column}: {self.cause}"
        super().__init__(f"{message} ({self.hint})" if hint else message)


def quoted(text: str) -> str:
    """A piece of the user's text, short enough for a message."""
    return f"`{text}`" if len(text) <= _EXCERPT_REACH else f"`{text[:_EXCERPT_REACH]}...`"


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
