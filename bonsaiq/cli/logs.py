"""The log of a long-running command, on standard error: lines for people, or one JSON object a line."""

import json
import logging
import os
import sys
import traceback
from datetime import UTC, datetime

from bonsaiq.settings import LogFormat

# What a call may give in `extra`.
_FIELDS = ("job", "tenant")
_COLOURS = {logging.WARNING: 33, logging.ERROR: 31, logging.CRITICAL: 31}
# Further lines are indented, so that no text can pass for a record of its own or steer a terminal.
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))} | {ord("\n"): "\n    "}


def set_up_logging(log_format: LogFormat) -> None:
    """Our own messages from INFO up, and libraries' from WARNING up."""
    handler = logging.StreamHandler()
    coloured = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    handler.setFormatter(_Json() if log_format == "json" else _Text(coloured))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("bonsaiq").setLevel(logging.INFO)


def _failure(record: logging.LogRecord) -> str | None:
    """An exception's type and where it arose. Its own text is left out, since that may quote a prompt."""
    error = record.exc_info[1] if record.exc_info else None
    if error is None:
        return None
    return "".join([*traceback.format_tb(error.__traceback__), type(error).__qualname__])


class _Text(logging.Formatter):
    def __init__(self, coloured: bool) -> None:
        super().__init__()
        self._coloured = coloured

    def format(self, record: logging.LogRecord) -> str:
        level = record.levelname
        if self._coloured and record.levelno in _COLOURS:
            level = f"\x1b[{_COLOURS[record.levelno]}m{level}\x1b[0m"
        message = "\n".join(filter(None, (record.getMessage(), _failure(record)))).translate(_ESCAPES)
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {level} [{record.process}] {message}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **{name: getattr(record, name, None) for name in _FIELDS},
            "exception": _failure(record),
        }
        return json.dumps({name: value for name, value in entry.items() if value is not None})
