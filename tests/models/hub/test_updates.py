"""Revisions, and updates that fail or are killed."""

import json
import os
import signal
import subprocess
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from bonsaiq.models.load import load_model
from bonsaiq.protocol.errors import ModelError
from tests.models.hub.conftest import GGUF, PULL, paths
from tests.support.paths import SAPLING

NEWER = SAPLING.with_name("sapling-Q2_0-mtp.gguf").read_bytes()
SHARD = "model-00002-of-00002.safetensors"
COMMIT = "0123456789abcdef" * 2 + "01234567"


def content(spec, **options):
    return paths(spec, **options)[0].read_bytes()


def change_every_shard(files):
    for name in [name for name in files if name.endswith(".safetensors")]:
        files[name] = files[name][:-2] + b"\0\0"


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/7", COMMIT, COMMIT.upper()])
def test_a_revision_is_fetched_once_and_leaves_the_name_and_the_main_branch_alone(hub, monkeypatch, revision):
    hub.repos[f"prism/bonsai@{revision.lower()}"] = {"B-PQ2_0.gguf": NEWER}
    assert content("prism/bonsai") == GGUF and content(f"prism/bonsai@{revision}") == NEWER
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert content("prism/bonsai") == GGUF and content(f"prism/bonsai@{revision}:PQ2_0") == NEWER
    assert load_model(f"prism/bonsai@{revision}:PQ2_0").card.name == "prism/bonsai:PQ2_0"


def test_a_commit_needs_no_update_and_outlasts_one(hub, llama):
    old = paths("acme/llama")
    change_every_shard(hub.repos["acme/llama"])
    assert paths("acme/llama", update=True) != old
    hub.requests = 0
    assert paths(f"acme/llama@{old[0].parent.name}", update=True) == old and hub.requests == 0


def test_a_push_during_a_download_is_not_mixed_in(hub, llama, monkeypatch):
    files, download = hub.repos["acme/llama"], huggingface_hub.hf_hub_download
    before = dict(files)

    def download_and_push(*arguments, **options):
        path = download(*arguments, **options)
        change_every_shard(files)
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_and_push)
    assert [path.read_bytes() == before[path.name] != files[path.name] for path in paths("acme/llama")] == [True] * 2


FAULTS = {
    "a shard is refused": lambda hub, files: hub.withheld.add(SHARD),
    "a shard is cut": lambda hub, files: files.update({SHARD: files[SHARD][:-100]}),
    "the tokenizer is broken": lambda hub, files: files.update({"tokenizer.json": b"{}"}),
    "the tokenizer is gone": lambda hub, files: files.pop("tokenizer.json"),
    "the family is new": lambda hub, files: files.update({"config.json": json.dumps({"model_type": "new"}).encode()}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_update_is_an_error_and_leaves_the_cached_copy_in_use(hub, llama, fault):
    old, files = paths("acme/llama"), hub.repos["acme/llama"]
    change_every_shard(files)
    sound = dict(files)
    FAULTS[fault](hub, files)
    with pytest.raises(ModelError, match="the cached copy stays in use"):
        load_model("acme/llama", update=True)
    hub.requests = 0
    assert paths("acme/llama") == old and hub.requests == 0
    assert huggingface_hub.try_to_load_from_cache("acme/llama", SHARD) == str(old[1])

    hub.repos["acme/llama"], hub.withheld = sound, set()
    assert paths("acme/llama", update=True)[1].read_bytes() == sound[SHARD]
    assert huggingface_hub.try_to_load_from_cache("acme/llama", SHARD) == str(paths("acme/llama")[1]) != str(old[1])
    assert not huggingface_hub.scan_cache_dir().warnings


def test_pull_exits_with_an_error_when_an_update_fails(hub):
    load_model("prism/bonsai")
    hub.repos["prism/bonsai"]["B-PQ2_0.gguf"] = NEWER
    hub.withheld.add("B-PQ2_0.gguf")
    result = subprocess.run([*PULL, "prism/bonsai"], capture_output=True, text=True)
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "") and "the cached copy stays in use" in line


def test_updating_one_type_leaves_the_others_usable(hub):
    assert content("prism/bonsai:F16") == content("prism/bonsai:BF16") == content("prism/bonsai:PQ2_0") == GGUF
    hub.repos["prism/bonsai"] |= {"B-F16.gguf": NEWER, "B-BF16.gguf": NEWER[:-999], "B-PQ2_0.gguf": NEWER}
    with pytest.raises(ModelError, match="truncated"):
        load_model("prism/bonsai:BF16", update=True)
    assert content("prism/bonsai:PQ2_0", update=True) == NEWER
    hub.requests = 0
    assert content("prism/bonsai:F16") == content("prism/bonsai:BF16") == GGUF and hub.requests == 0


def test_another_program_moves_the_branch(hub, llama):
    old = paths("acme/llama")
    hub.repos["acme/llama"]["README.md"] = b"newer"
    huggingface_hub.hf_hub_download("acme/llama", "README.md")
    hub.requests = 0
    assert paths("acme/llama") == old and hub.requests == 0


def test_a_model_is_not_updated_without_its_head(hub):
    load_model("prism/bonsai", mtp="prism/bonsai")
    hub.repos["prism/bonsai"] |= {"B-PQ2_0.gguf": NEWER, "mtp-B-Q8_0.gguf": NEWER[:-999]}
    with pytest.raises(ModelError, match="truncated"):
        load_model("prism/bonsai", mtp="prism/bonsai", update=True)
    assert content("prism/bonsai", mtp="prism/bonsai") == GGUF


def partial_files():
    return list(Path(constants.HF_HUB_CACHE).rglob("*.incomplete"))


@contextmanager
def stalled_pull(hub):
    """A `pull` that is in the middle of updating a file."""
    load_model("prism/bonsai")
    hub.repos["prism/bonsai"]["B-PQ2_0.gguf"] = NEWER
    begun, released = threading.Event(), threading.Event()
    hub.interruptions["B-PQ2_0.gguf"] = lambda: (begun.set(), released.wait())
    with subprocess.Popen([*PULL, "prism/bonsai"], process_group=0) as pull:
        try:
            assert begun.wait(60) and partial_files()
            yield pull
        finally:
            pull.kill()
            released.set()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_download_leaves_nothing(hub, number):
    with stalled_pull(hub) as pull:
        os.killpg(pull.pid, number)
        pull.wait()
    deadline = time.monotonic() + 30
    while partial_files() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not partial_files() and content("prism/bonsai") == GGUF


def test_what_a_power_cut_left_is_deleted_but_a_running_download_is_not(hub):
    with stalled_pull(hub):
        [running] = partial_files()
        running.with_name("0abc.12345678.incomplete").write_bytes(b"half")
        load_model("prism/bonsai")
        assert partial_files() == [running]
