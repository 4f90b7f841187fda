"""One repository in the Hugging Face cache, and what we note there beside huggingface_hub's own files.

bonsaiq-1/files/COMMIT lists every file that the Hub has at that commit, as JSON.
bonsaiq-1/history/REVISION has a line for each commit that the branch or tag has meant here, oldest first.
"""

import json
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants

from bonsaiq.models.files import read_note, write_note
from bonsaiq.models.hub.names import COMMIT


class CachedRepo:
    def __init__(self, repo: str) -> None:
        self.folder = Path(constants.HF_HUB_CACHE, "models--" + repo.replace("/", "--"))
        self._notes = self.folder / "bonsaiq-1"

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def commits(self, revision: str) -> list[str]:
        """Newest first. Whoever updates one file of a repository moves its ref, and leaves the others behind."""
        if COMMIT.fullmatch(revision):
            return [revision]
        lines = [*read_note(self._history(revision)).split(), read_note(self.folder / "refs" / revision).strip()]
        return list(dict.fromkeys(filter(COMMIT.fullmatch, reversed(lines))))

    def switch(self, revision: str, commit: str) -> None:
        """Make `revision` mean `commit`, in one step."""
        if (commits := self.commits(revision))[:1] != [commit]:
            write_note(self._history(revision), "\n".join([*reversed(commits), commit]))
            write_note(self.folder / "refs" / revision, commit)

    def present_files(self, commit: str) -> set[str]:
        snapshot = self.snapshot(commit)
        return {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}

    def listed_files(self, commit: str) -> set[str]:
        """Empty if another program filled this snapshot."""
        with suppress(ValueError, TypeError):
            return set(map(str, json.loads(read_note(self._notes / "files" / commit))))
        return set()

    def note_files(self, commit: str, files: set[str]) -> None:
        with suppress(OSError):  # A cache that cannot be written can still be read.
            write_note(self._notes / "files" / commit, json.dumps(sorted(files)))

    def _history(self, revision: str) -> Path:
        return self._notes / "history" / quote(revision, safe="")
