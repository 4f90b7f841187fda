"""Deletes what killed downloads leave. huggingface_hub never resumes such a file, and never deletes it.

This is also a script, which is why it imports nothing of ours.
"""

import fcntl
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# A dying process closes its files one by one, so it may still hold its locks when the script sees its pipe close.
_EXIT_S = 0.2


def delete_abandoned(repo_folder: Path) -> None:
    """A download that is still going holds the lock of its blob."""
    locks = repo_folder.parent / ".locks" / repo_folder.name
    for partial in repo_folder.glob("blobs/*.*.incomplete"):
        with suppress(OSError):
            locks.mkdir(parents=True, exist_ok=True)
            with (locks / f"{partial.name.split('.')[0]}.lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()


@contextmanager
def deleted_if_killed(repo_folder: Path) -> Iterator[None]:
    """No handler runs on SIGKILL, and none can interrupt Xet, so another process waits for this one to die."""
    command, unused = [sys.executable, "-I", __file__, str(repo_folder)], subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=unused, stderr=unused, process_group=0) as watcher:
        try:
            yield
        finally:
            watcher.kill()
            watcher.wait()


if __name__ == "__main__":
    sys.stdin.read()
    time.sleep(_EXIT_S)
    delete_abandoned(Path(sys.argv[1]))
