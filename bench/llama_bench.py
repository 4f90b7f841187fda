"""Any build of `llama-bench`, from llama.cpp or from ik_llama.cpp, whose flags differ."""

import json
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path


@dataclass
class LlamaBench:
    path: Path
    # The build's commit, once it has run.
    commit: str = ""

    @cached_property
    def is_ik(self) -> bool:
        """Only that fork repacks at run time."""
        return "--run-time-repack" in self._run("--help").stdout

    @property
    def name(self) -> str:
        return "ik_llama.cpp" if self.is_ik else "llama-bench"

    def prefill_rate(self, model: Path, kv_type: str, threads: int, tokens: int) -> float:
        return self._rate(model, kv_type, threads, "-p", tokens, "-n", 0)

    def decode_rate(self, model: Path, kv_type: str, threads: int, steps: int, depth: int) -> float:
        if depth and self.is_ik:
            return self._rate(model, kv_type, threads, "-p", 0, "-n", 0, "-gp", f"{depth},{steps}")
        return self._rate(model, kv_type, threads, "-p", 0, "-n", steps, *(("-d", depth) if depth else ()))

    def _rate(self, model: Path, kv_type: str, threads: int, *work: object) -> float:
        cache = ("-ctk", kv_type, "-ctv", kv_type, "-fa", 1)
        repack = ("-rtr", 1) if self.is_ik else ()
        done = self._run("-m", model, "-t", threads, "-ngl", 0, "-r", 1, "-o", "json", *cache, *repack, *work)
        if done.returncode:
            raise SystemExit(f"{self.path} ended with {done.returncode} on {model}:\n{done.stderr[-2000:]}")
        # ik_llama.cpp may print lines of its own around the report.
        (test,), _ = json.JSONDecoder().raw_decode(done.stdout, done.stdout.index("[\n"))
        self.commit = test["build_commit"]
        return float(test["avg_ts"])

    def _run(self, *words: object) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [self.path.absolute(), *map(str, words)], capture_output=True, text=True, errors="replace"
            )
        except OSError as error:
            raise SystemExit(f"cannot run {self.path}: {error.strerror}") from None
