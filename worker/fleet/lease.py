"""The thread that renews a worker's lease while the worker moves, and reaps the leases of others."""

import logging
import os
import threading
from collections.abc import Callable

import redis

from bonsaiq.queue.contact import Contact
from bonsaiq.queue.member import Member

log = logging.getLogger(__name__)

# A worker that stays stuck exits, so that whatever supervises it starts a sound one.
_LEASES_UNTIL_EXIT = 4
_LEAST_S_UNTIL_EXIT = 60


def beat_s(lease_s: float) -> float:
    return min(1.0, lease_s / 5)


class LeaseKeeper(threading.Thread):
    def __init__(self, member: Member, progress: Callable[[], object]) -> None:
        """`progress` gives a value that keeps changing unless the worker is stuck."""
        super().__init__(name="lease", daemon=True)
        self._member = member
        self._progress = progress
        # Whether the worker has been stuck for a whole lease.
        self.lapsed = False
        self._stopping = threading.Event()

    def stop(self) -> None:
        """Once this returns, `progress` is never called again."""
        self._stopping.set()
        self.join()

    def run(self) -> None:
        lease_s = self._member.info.lease_s
        contact = Contact()
        last_progress: object = None
        # Summed from beats and not read from a clock, so that time spent suspended does not count.
        stuck_s = 0.0
        while not self._stopping.wait(beat_s(lease_s)):
            progress = self._progress()
            stuck_s = stuck_s + beat_s(lease_s) if progress == last_progress else 0.0
            last_progress = progress
            self.lapsed = stuck_s >= lease_s
            if stuck_s > max(_LEASES_UNTIL_EXIT * lease_s, _LEAST_S_UNTIL_EXIT):
                log.critical("Exiting: the engine has made no progress for %.0f s", stuck_s)
                os._exit(1)
            try:
                if not stuck_s:
                    self._member.renew()
                for name in self._member.sweep(contact.connected_s):
                    log.warning("Worker %s lost its lease; its jobs are back in their queues", name)
                contact.made()
            except redis.RedisError:
                contact.lost()  # the step loop reports it
