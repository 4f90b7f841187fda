"""Where llama.cpp lies. `make bench-peers` installs it as a library that is compiled here, and as programs."""

import argparse
import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Self

BUILD = Path(__file__).resolve().parents[1] / "build"


def add_peer_options(parser: argparse.ArgumentParser) -> None:
    peers = BUILD / "peers"
    parser.add_argument(
        "--peer-python", type=Path, default=peers / "venv/bin/python", help="a Python that has llama-cpp-python"
    )
    parser.add_argument(
        "--avx2-python", type=Path, default=peers / "avx2/bin/python", help="the same, compiled for AVX2 alone"
    )
    parser.add_argument(
        "--llama-bin", type=Path, default=peers / "llama/bin", help="the folder of llama-server and llama-quantize"
    )


@dataclass(frozen=True)
class Peers:
    """A missing peer ends the benchmark when it is first asked for."""

    python_path: Path
    avx2_python_path: Path
    llama_bin: Path

    @classmethod
    def of(cls, options: argparse.Namespace) -> Self:
        return cls(options.peer_python, options.avx2_python, options.llama_bin)

    def python(self) -> Path:
        return _present(self.python_path, "--peer-python")

    def avx2_python(self) -> Path:
        return _present(self.avx2_python_path, "--avx2-python")

    def program(self, name: str) -> Path:
        return _present(self.llama_bin / name, "--llama-bin")

    def library_version(self) -> str:
        ask = "from importlib.metadata import version; print(version('llama-cpp-python'))"
        return f"llama-cpp-python {subprocess.check_output([self.python(), '-c', ask], text=True).strip()}"

    def server_version(self) -> str:
        """With the CPU features that it was built for, which it logs before it looks for a model."""
        command = [self.program("llama-server"), "--host", "127.0.0.1", "--port", "0", "--model", os.devnull]
        said = subprocess.run(command, capture_output=True, text=True, errors="replace").stderr
        features = ", ".join(re.findall(r"\b((?:S?SSE|AVX|AMX|NEON|SVE|DOTPROD)\w*) = 1", said))
        # conda-forge's programs call themselves version 1, so only the package's record knows.
        records = [json.loads(path.read_text()) for path in self.llama_bin.parent.glob("conda-meta/llama.cpp-*.json")]
        name = "conda-forge's llama.cpp {version} ({build})".format_map(records[0]) if records else "llama-server"
        return f"{name}, compiled for {features or 'unknown CPU features'}"


def _present(path: Path, option: str) -> Path:
    if not path.exists():
        raise SystemExit(f"{path} is missing: run `make bench-peers`, or give {option}")
    return path
