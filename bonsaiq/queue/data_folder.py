"""The folder in which the embedded Redis keeps jobs and replies: private to the user, and used by one server."""

import fcntl
import os
import sys
import time
from pathlib import Path

from bonsaiq.protocol.errors import BonsaiqError

_LAYOUT = "queue-v1"
# The server of a `serve` that was killed a moment ago may still be dying.
_LOCK_WAIT_S = 3.0


def default_data_dir() -> Path:
    if (base := Path(os.environ.get("XDG_DATA_HOME", ""))).is_absolute():
        return base / "bonsaiq"
    return Path("~/Library/Application Support/bonsaiq" if sys.platform == "darwin" else "~/.local/share/bonsaiq")


class DataFolder:
    """It is held until every process that has `lock` open has ended."""

    def __init__(self, data_dir: Path, port: int) -> None:
        try:
            root = data_dir.expanduser().absolute()
            self.path = root / _LAYOUT / str(port)
            for folder in (root, self.path.parent, self.path):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            for folder in (self.path.parent, self.path):
                if folder.stat().st_uid != os.geteuid():
                    raise _unusable(data_dir, f"{folder} belongs to another user")
                folder.chmod(0o700)
            self.lock = os.open(self.path / "lock", os.O_WRONLY | os.O_CREAT, 0o600)
            self._take_lock(data_dir)
        except FileExistsError as error:
            raise _unusable(data_dir, f"{error.filename} is not a folder") from None
        except OSError as error:
            raise _unusable(data_dir, str(error.strerror)) from None
        except RuntimeError:
            raise _unusable(data_dir, "there is no such home folder") from None

    def _take_lock(self, data_dir: Path) -> None:
        give_up_at = time.monotonic() + _LOCK_WAIT_S
        while True:
            try:
                return fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > give_up_at:
                    raise _unusable(data_dir, f"another `serve`, or its Redis, is using {self.path}") from None
                time.sleep(0.05)


def _unusable(data_dir: Path, cause: str) -> BonsaiqError:
    return BonsaiqError(f"cannot keep jobs in {data_dir}: {cause}; choose another --data-dir")
