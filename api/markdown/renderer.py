"""Renders in its own process. Lexers are regexes that may backtrack, and in a thread they would hold up streams."""

import asyncio
import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from bonsaiq.api.http.errors import ApiError


class Renderer:
    """The process starts on first use, and again if it has died."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = ThreadPoolExecutor(1, "markdown")
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def render(self, account: str, text: str, language: str | None) -> bytes:
        """`tree.render`, as JSON. Accounts take turns."""
        async with self._turns.setdefault(account, asyncio.Lock()):
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._ask, text, language)

    def _ask(self, text: str, language: str | None) -> bytes:
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # A traceback could quote the text.
                start_new_session=True,
            )
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps([text, language]).encode() + b"\n")
            self._process.stdin.flush()
        answer = self._process.stdout.readline()
        if not answer.endswith(b"\n"):
            raise ApiError(503, f"the Markdown renderer ended with status {self._process.wait()}")
        return answer
