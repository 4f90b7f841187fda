"""What has gone wrong with a store, and what it has done. Any thread may report."""

import logging
import math
import re
import threading
import time
from collections import Counter
from typing import Literal, get_args

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError

log = logging.getLogger(__name__)

Use = Literal["read", "write", "sweep"]
Fault = Literal["damaged", "missing", "slow", "full", "refused", "unavailable"]
FAULTS: tuple[Fault, ...] = get_args(Fault)
Total = Literal["read_bytes", "written_bytes", "evicted_bytes", "saved_s", "write_s"]
STORE_ERRORS = (BaseError, OSError)

# After a fault the store is left alone for this long, so that not every job waits for it.
REST_S = 15.0
_QUIET_S = 60.0


def cause_of(error: BaseException) -> str:
    """One line. obstore adds a dump of its own structures, and S3 answers in XML."""
    text = str(error).partition("\n\nDebug source")[0]
    if code := re.search(r"<Code>(\w+)</Code>", text):
        return code[1]
    return " ".join(text.split())[:400]


def fault_of(error: BaseException) -> Fault:
    text = str(error)
    if re.search("No space left|quota exceeded|Insufficient Storage", text):
        return "full"
    refused = re.search("Permission denied|Read-only file|not permitted|403 Forbidden|401 Unauthorized", text)
    return "refused" if refused or isinstance(error, PermissionDeniedError | UnauthenticatedError) else "unavailable"


class Health:
    def __init__(self) -> None:
        self.faults: Counter[Fault] = Counter()
        self.totals: dict[Total, float] = dict.fromkeys(get_args(Total), 0)
        self.failing: dict[Use, Fault] = {}
        self._rests_until: dict[Use, float] = {}
        self._quiet_until = -math.inf
        self._lock = threading.Lock()

    def add(self, total: Total, amount: float) -> None:
        with self._lock:
            self.totals[total] += amount

    def rests(self, use: Use) -> bool:
        return time.monotonic() < self._rests_until.get(use, -math.inf)

    def fail(self, use: Use, fault: Fault, cause: str) -> None:
        """An outage gets one line, however many calls it spoils."""
        with self._lock:
            self.faults[fault] += 1
            if fault not in self.failing.values():
                log.warning("The prompt store is %s: %s", "refusing" if fault == "refused" else fault, cause)
            self.failing[use] = fault
            self._rests_until[use] = time.monotonic() + REST_S

    def succeed(self, use: Use) -> None:
        with self._lock:
            # A call that was under way when another failed proves nothing.
            if use in self.failing and not self.rests(use):
                del self.failing[use]
                if not self.failing:
                    log.info("The prompt store works again")

    def lose(self, fault: Fault, path: str) -> None:
        """One entry is of no use, and the store itself is well."""
        with self._lock:
            self.faults[fault] += 1
            if time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _QUIET_S
                log.warning("The prompt store's %s is %s, and is computed again", path, fault)
