"""The programs that tests/deploy.mk unpacks, and ways to run them."""

import os
import shutil
import subprocess

import httpx

from tests.support.paths import ROOT

TOOLS = ROOT / "build/tools"
KUBERNETES = TOOLS / "kubernetes/bin"
NODE = TOOLS / "node/bin"
PROMETHEUS = TOOLS / "prometheus/usr/bin"
NEWEST_PYTHON = TOOLS / "python/bin/python3"


def run(*words, **keywords):
    """Returns the standard output. A failure shows all that the program said."""
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **keywords)
    assert done.returncode == 0, f"{' '.join(map(str, words))}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def copy_checkout(target):
    """What a clone would hold if the working tree were committed."""
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if name and os.path.lexists(ROOT / name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name, follow_symlinks=False)
    return target


def status_of(url, **keywords):
    """None while nothing answers."""
    try:
        return httpx.get(url, trust_env=False, **keywords).status_code
    except httpx.TransportError:
        return None
