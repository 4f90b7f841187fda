"""Runs the steps of deploy/Dockerfile on this machine, with its folders moved into a scratch folder."""

import json
import os
import re
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from tests.deploy.tools import run
from tests.support.paths import ROOT

# The folders that the Dockerfile makes. All else is the base image, for which this machine's Debian stands in.
_OWN_FOLDERS = re.compile(r"(?<![\w/])(?=/(opt/bonsaiq|source|models)\b)")


@dataclass
class Image:
    root: Path
    environment: dict = field(default_factory=lambda: {"PATH": "/usr/bin:/bin"})
    entrypoint: list = field(default_factory=list)
    user: str = "0:0"
    workdir: str = "/"

    def moved(self, text):
        return _OWN_FOLDERS.sub(str(self.root), text)


def build_image(context, root):
    """The stages share `root`, since a virtual environment cannot move. What the last does not copy is deleted."""
    ignore_file = (ROOT / "deploy/Dockerfile.dockerignore").read_text().split()
    text = (ROOT / "deploy/Dockerfile").read_text()
    for instruction, rest in re.findall(r"^([A-Z]+) (.*)$", text, re.MULTILINE):
        words = shlex.split(rest)
        match instruction:
            case "FROM":
                assert words[0] == "debian:12-slim"
                image, earlier = Image(root), root.with_name("earlier")
                if root.exists():
                    root.rename(earlier)
                root.mkdir()
            case "RUN" if "apt-get" in words:
                run("dpkg", "--status", *re.search(r"--no-install-recommends ([^&]+)", rest)[1].split())
            case "RUN":
                folder = image.moved(image.workdir)
                run("/bin/sh", "-c", image.moved(rest), cwd=folder, env=os.environ | image.environment)
            case "COPY" if words[0].startswith("--from="):
                _copy(earlier / words[1].lstrip("/"), Path(image.moved(words[2])))
            case "COPY":
                for source in words[:-1]:
                    assert f"!{source}" in ignore_file
                    _copy(context / source, Path(image.moved(image.workdir), words[-1]))
            case "WORKDIR":
                image.workdir = rest
                Path(image.moved(rest)).mkdir(exist_ok=True)
            case "ENV":
                image.environment |= dict(word.split("=", 1) for word in words)
            case "USER":
                image.user = rest
            case "ENTRYPOINT":
                image.entrypoint = json.loads(rest)
            case _:
                assert instruction in ("CMD", "EXPOSE"), f"{instruction} is not imitated"
    shutil.rmtree(earlier)
    return image


def _copy(source, target):
    if source.is_dir():
        shutil.copytree(source, target, symlinks=True, copy_function=os.link)
    else:
        shutil.copy(source, target)
