"""Each way to install bonsaiq gives a `bonsaiq serve` that answers, in a new environment outside the checkout."""

import json
import os
import sys
import tarfile
import zipfile
from pathlib import Path

import httpx
import pytest

from tests.deploy.tools import NEWEST_PYTHON, copy_checkout, run
from tests.support.paths import ROOT, SAPLING
from tests.support.redis_server import free_port
from tests.support.service import Serve, Worker

pytestmark = pytest.mark.timeout(900)

UV = Path(sys.executable).with_name("uv")
PYTHONS = {"oldest": Path("/usr/bin/python3.11"), "newest": NEWEST_PYTHON}
REQUEST = {
    "messages": [{"role": "user", "content": "Is a bonsai a real tree?"}],
    "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "boolean"}}},
    "chat_template_kwargs": {"enable_thinking": False},
    "max_tokens": 16,
    "logprobs": True,
    "seed": 1,
}

each_python = pytest.mark.parametrize("python", PYTHONS.values(), ids=PYTHONS)


@pytest.fixture(autouse=True)
def outside_the_checkout(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    for name in ("PYTHONPATH", "VIRTUAL_ENV", "PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def clone(tmp_path):
    """It is named as `git clone` names it, which is also the name of the package."""
    folder = copy_checkout(tmp_path / "home/bonsaiq")
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "--all"], ["commit", "--no-gpg-sign", "--message", "Everything"]):
        run(*git, *words)
    return folder


def build(kind, clone, python):
    run(UV, "build", f"--{kind}", "--python", python, "--out-dir", "dist", clone)
    (package,) = Path.cwd().glob("dist/bonsaiq-*")
    return package


def install(python, requirement):
    folder = Path.cwd() / "environment"
    run(UV, "venv", "--python", python, folder)
    from_source = [] if str(requirement).endswith(".whl") else ["--no-binary=bonsaiq"]
    # Without constraints.txt, as a user installs it. No dependency may need a compiler.
    run(UV, "pip", "install", "--python", folder, "--only-binary=:all:", *from_source, requirement)
    return folder / "bin"


def installed_serve(programs, folder):
    """No Redis is on its PATH, so the bundled server must start."""
    command = ["env", "--chdir", str(folder), f"PATH={programs}", str(programs / "bonsaiq")]
    return Serve("--threads", 1, command=command, timeout_s=300)


def ask(http, **fields):
    response = http.post("/v1/chat/completions", json=REQUEST | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def assert_serves(programs, folder=None):
    with installed_serve(programs, folder or Path.cwd()) as serve:
        assert json.loads(ask(serve.http)["message"]["content"]) in (True, False)
        assert serve.http.get("/").text == (ROOT / "api/web/index.html").read_text()


@each_python
def test_a_wheel(clone, python):
    wheel = build("wheel", clone, python)
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name and name[-1] != "/"}
    sources = run("git", "ls-files", "bonsaiq", "api", "worker", ":(glob)native/*.py", cwd=clone).split()
    wanted = {f"bonsaiq/{name.removeprefix('bonsaiq/')}" for name in sources if not (clone / name).is_symlink()}
    assert {"bonsaiq/queue/lua/scripts/step.lua", "bonsaiq/api/web/index.html"} < wanted
    assert wanted - names == set()
    (extension,) = names - wanted
    assert extension.startswith("bonsaiq/native/_native.")
    assert_serves(install(python, wheel))


@each_python
def test_an_sdist(clone, python):
    sdist = build("sdist", clone, python)
    with tarfile.open(sdist) as archive:
        members = archive.getmembers()
    assert not [member.name for member in members if member.issym() or "/bonsaiq/api/" in member.name]
    assert_serves(install(python, sdist))


@each_python
def test_a_git_url(clone, python):
    assert_serves(install(python, f"git+file://{clone}"))


def test_make_build_in_a_clone(clone):
    run(
        "make",
        "build",
        f"PYTHON={NEWEST_PYTHON}",
        cwd=clone,
        env=os.environ | {"MAKEFLAGS": "", "PIP_ONLY_BINARY": ":all:"},
    )
    programs = clone / ".venv/bin"
    # From the parent folder, the clone itself looks like the package.
    for folder in (clone, clone.parent):
        script = "import bonsaiq.api.app as a, bonsaiq.native.engine as e; print(a.__file__, e.__file__, sep='\\n')"
        found = [Path(line).resolve() for line in run(programs / "python", "-c", script, cwd=folder).splitlines()]
        assert found == [clone / "api/app.py", clone / "native/engine.py"]
    assert_serves(programs, clone.parent)


def test_the_wheel_gives_the_same_bits_on_a_cpu_without_avx(clone):
    python = PYTHONS["oldest"]
    programs = install(python, build("wheel", clone, python))
    emulated = ["qemu-x86_64", "-cpu", "Nehalem", str(programs / "python"), "-P", "-m", "bonsaiq.cli"]
    port = free_port()
    with installed_serve(programs, Path.cwd()) as serve:
        options = ["--name", "old", "--lease", 120, "--metrics-port", port]
        with Worker(serve.redis_url, *options, command=emulated) as worker:
            worker.wait_until(lambda: '"old"' in serve.http.get("/v1/models").text, "the worker", timeout_s=600)
            assert 'instruction_set="scalar"' in httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
            assert ask(serve.http, model="old") == ask(serve.http, model=SAPLING.stem)
