"""The files of deploy/ that no test starts: Grafana's service, systemd's units and the generated ones."""

import fnmatch
import importlib
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import typer
import yaml

from tests.deploy.tools import run
from tests.support.paths import ROOT

DEPLOY = ROOT / "deploy"


def options_of(words, environment, monkeypatch):
    """Parses a command line of bonsaiq as bonsaiq does, without running it."""
    name, *arguments = words
    command = typer.main.get_command(importlib.import_module(f"bonsaiq.cli.commands.{name}").app)
    with monkeypatch.context() as patch:
        for variable, value in environment.items():
            patch.setenv(variable, value or "")
        return command.make_context(name, arguments).params


def variables_in(path):
    return dict(re.findall(r"^(\w+)=(.*)$", path.read_text(), re.MULTILINE))


def test_generated_files_are_current():
    for path, text in runpy.run_path(str(DEPLOY / "generate.py"))["files"]().items():
        assert path.read_text() == text, "run deploy/generate.py"


def test_secrets_are_private_and_never_overwritten(checkout):
    before = (checkout.secrets / "redis.env").read_text()
    again = subprocess.run([checkout.folder / "deploy/secrets/make"], capture_output=True, text=True)
    assert (again.returncode, again.stdout, (checkout.secrets / "redis.env").read_text()) == (1, "", before)
    assert checkout.secrets.stat().st_mode & 0o077 == 0
    run("git", "check-ignore", "deploy/secrets/private/redis.env", cwd=ROOT)


def test_compose_names_files_that_exist_and_publishes_on_loopback_alone(checkout):
    folder = checkout.folder / "deploy"
    compose = yaml.safe_load((folder / "compose.yaml").read_text())
    assert all((folder / secret["file"]).is_file() for secret in compose["secrets"].values())
    for service in compose["services"].values():
        for source in (volume.split(":")[0] for volume in service.get("volumes", ())):
            assert source in compose["volumes"] or (folder / source).exists()
        assert set(service.get("secrets", ())) <= set(compose["secrets"])
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))


def test_systemd_accepts_the_units(tmp_path, monkeypatch):
    units = sorted(DEPLOY.glob("systemd/*.service"))
    assert len(units) == 2
    for unit in units:
        text = unit.read_text()
        _, *words = shlex.split(re.search(r"^ExecStart=(.*)$", text, re.MULTILINE)[1])
        options_of(words, variables_in(DEPLOY / "systemd/environment"), monkeypatch)
        (tmp_path / unit.name).write_text(text.replace("/opt/bonsaiq/bin", str(Path(sys.executable).parent)))
        verdict = subprocess.run(["systemd-analyze", "verify", tmp_path / unit.name], capture_output=True, text=True)
        assert (verdict.returncode, verdict.stderr) == (0, "")


def test_a_gpu_worker_can_reach_its_card_and_driver():
    unit = variables_in(DEPLOY / "systemd/bonsaiq-worker.service")
    assert ("PrivateDevices" in unit, unit["DevicePolicy"]) == (False, "closed")
    allowed, access = unit["DeviceAllow"].split()
    groups = ["char-nvidia", "char-nvidiactl", "char-nvidia-frontend", "char-nvidia-uvm"]
    assert (fnmatch.filter([*groups, "char-mem"], allowed), access) == (groups, "rw")
    assert "\nENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64\n" in (DEPLOY / "Dockerfile.gpu").read_text()
