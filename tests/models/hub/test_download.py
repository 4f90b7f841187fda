import json
import os
import pty
import subprocess
import termios
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from bonsaiq.models.hub.names import HubName
from bonsaiq.models.load import load_model
from tests.models.hub.conftest import GGUF, PULL, paths
from tests.support import random_models
from tests.support.gguf_writer import write_split_gguf
from tests.support.paths import SAPLING


@pytest.mark.parametrize(
    ("suffix", "file"),
    [
        ("", "B-PQ2_0.gguf"),
        (":ptq1_0", "B-PTQ1_0.gguf"),
        (":PTQ1_0-MTP", "B-PTQ1_0-MTP.gguf"),
        (":Q4_K_M", "B-Q4_K_M.gguf"),
        (":F16", "B-F16.gguf"),
        (":Q2_0", "dev/B-Q2_0_g64.gguf"),
        (":B-BF16.gguf", "B-BF16.gguf"),
    ],
)
def test_one_gguf_file_is_fetched_once(hub, suffix, file):
    model = load_model("prism/bonsai" + suffix)
    assert hub.downloads == [file] and model.card.name == "prism/bonsai" + suffix
    hub.requests = 0
    assert paths("prism/bonsai" + suffix) == [model.files[0].path]
    assert hub.requests == 0


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("prism/bonsai:Q8_0", "no file matches Q8_0; the repository has 'B-BF16.gguf'"),
        ("prism/bonsai:IQ3_M", "the type IQ3_M is not supported; fetch the model as Q3_K_M instead"),
        ("prism/bonsai:F32", "lacks the part 'B-F32-00002-of-00002.gguf'"),
        ("prism/bonsai:B", "several files match B"),
        ("prism/bonsai@v9", "no such commit, branch or tag"),
        ("prism/bonsai@../../x", "is named owner/repo[@REVISION][:QUANT]"),
        ("prism/bonsai:F16@main", "is named owner/repo[@REVISION][:QUANT]"),
        ("prism/absent", "no such file, folder or repository"),
        ("prism/bad..name", "prism/bad..name"),
    ],
)
def test_refusals_download_nothing(hub, refusal, spec, cause):
    assert cause in refusal(spec)
    assert hub.downloads == []


def test_every_part_of_a_split_model_is_fetched(hub, tmp_path):
    parts = write_split_gguf(tmp_path / "m-Q8_0.gguf", *random_models.gguf_parts(random_models.llama(1), "Q8_0"), 2)
    hub.repos["acme/split"] = {f"Q8_0/{part.name}": part.read_bytes() for part in parts}
    files = paths("acme/split:Q8_0")
    assert hub.downloads == list(hub.repos["acme/split"])
    files[1].unlink()
    assert paths("acme/split:Q8_0") == files


@pytest.mark.parametrize("split_folder", ["", "Q8_0/"])
@pytest.mark.parametrize("cached_by", [None, "us", "another program"])
@pytest.mark.parametrize("suffix", ["", ":Q8_0"])
def test_a_whole_file_comes_before_a_split_one_whatever_is_cached(hub, tmp_path, split_folder, cached_by, suffix):
    parts = write_split_gguf(tmp_path / "m-Q8_0.gguf", *random_models.gguf_parts(random_models.llama(1), "Q8_0"), 2)
    split = {split_folder + part.name: part.read_bytes() for part in parts}
    hub.repos["acme/both"] = split | {"m-Q8_0.gguf": GGUF}
    for part in split:
        if cached_by == "us":
            assert len(paths(f"acme/both:{part}")) == 2
        elif cached_by:
            huggingface_hub.hf_hub_download("acme/both", part)
    assert [path.name for path in paths("acme/both" + suffix)] == ["m-Q8_0.gguf"]


def test_of_several_splits_the_complete_one_with_the_fewest_parts():
    forms = {count: [f"m-Q8_0-{part + 1:05}-of-{count:05}.gguf" for part in range(count)] for count in (2, 3, 4)}
    files = [*forms[4], *forms[3], forms[2][0]]
    assert list(HubName.parse("acme/m:q8_0", mtp=False).needs(files, Path())) == forms[3]


def test_files_of_one_name_in_two_folders_are_not_guessed_between(hub, refusal):
    hub.repos["acme/two"] = dict.fromkeys(["base/m-Q8_0.gguf", "chat/m-Q8_0.gguf"], GGUF)
    assert paths("acme/two:chat/m-Q8_0.gguf")[0].parent.name == "chat"
    assert "several files match Q8_0" in refusal("acme/two:Q8_0")


def test_a_cached_type_does_not_stand_in_for_the_preferred_one(hub, refusal, monkeypatch):
    load_model("prism/bonsai:F16")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "HF_HUB_OFFLINE" in refusal("prism/bonsai")
    assert paths("prism/bonsai")[0].name == "B-PQ2_0.gguf"


def test_a_cache_that_another_program_filled(hub, llama, monkeypatch):
    for file in llama:
        huggingface_hub.hf_hub_download("acme/llama", file)
    gguf = Path(huggingface_hub.hf_hub_download("prism/bonsai", "B-F16.gguf"))
    hub.requests = 0
    load_model("acme/llama")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert paths("prism/bonsai:F16") == [gguf]
    assert hub.requests == 0
    assert paths("prism/bonsai:F16") == paths("prism/bonsai:F16") == [gguf]
    assert hub.requests == 1


def test_an_mtp_head_is_a_side_file_or_else_a_whole_model(hub):
    hub.repos["acme/grafted"] = {"B-PQ2_0-MTP.gguf": GGUF}
    for mtp, file in {"prism/bonsai:Q8_0": "mtp-B-Q8_0.gguf", "acme/grafted": "B-PQ2_0-MTP.gguf"}.items():
        assert load_model("prism/bonsai:PQ2_0", mtp).tensors["blk.4.nextn.eh_proj.weight"].path.name == file


def test_a_cached_model_is_not_taken_for_its_repositorys_head(hub):
    hub.repos["prism/bonsai"]["B-PQ2_0.gguf"] = SAPLING.with_name("sapling-PTQ1_0.gguf").read_bytes()
    model = load_model("prism/bonsai", mtp="prism/bonsai")
    assert model.tensors["blk.4.nextn.eh_proj.weight"].path.name == "mtp-B-Q8_0.gguf"


def test_a_folder_brings_only_what_is_read(hub, llama):
    model = load_model("acme/llama")
    assert sorted(hub.downloads) == llama
    hub.requests = 0
    assert load_model("acme/llama").card == model.card and hub.requests == 0


def test_an_interrupted_download_is_completed(hub, llama):
    shard = paths("acme/llama")[1]
    shard.resolve().unlink()
    shard.unlink()
    hub.downloads.clear()
    load_model("acme/llama")
    assert hub.downloads == [shard.name]


def test_an_unsupported_config_is_refused_before_the_weights(hub, llama, refusal):
    files = hub.repos["acme/llama"]
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | {"model_type": "gemma"}).encode()
    assert "'gemma' is not supported" in refusal("acme/llama")
    assert hub.downloads == ["config.json"]


def test_only_an_update_sees_a_new_version(hub, llama):
    load_model("acme/llama")
    hub.repos["acme/llama"]["chat_template.jinja"] = b"new"
    assert load_model("acme/llama").card.chat_template != "new"
    hub.downloads.clear()
    assert load_model("acme/llama", update=True).card.chat_template == "new"
    assert hub.downloads == ["chat_template.jinja"]
    assert load_model("acme/llama").card.chat_template == "new"


def test_the_token_opens_a_gated_repository(hub, refusal, monkeypatch):
    hub.gated["prism/bonsai"] = "test-token"
    assert "gated" in refusal("prism/bonsai")
    monkeypatch.setenv("HF_TOKEN", "test-token")
    assert load_model("prism/bonsai").architecture.family == "qwen35"


def test_offline_mode(hub, refusal, monkeypatch):
    files = paths("prism/bonsai:PQ2_0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests = 0
    assert paths("prism/bonsai:PQ2_0", update=True) == files
    assert "HF_HUB_OFFLINE" in refusal("prism/bonsai:F16")
    assert hub.requests == 0


def test_a_hub_that_is_down(hub, refusal, caplog):
    files = paths("prism/bonsai:PQ2_0")
    hub.__exit__()
    assert "the download failed" in refusal("prism/bonsai:F16")
    assert paths("prism/bonsai:PQ2_0", update=True) == files
    assert "keeping the cached copy" in caplog.text


def test_pull_draws_a_progress_bar_and_prints_the_file(hub):
    terminal, child_end = pty.openpty()
    termios.tcsetwinsize(child_end, (24, 120))
    with subprocess.Popen([*PULL, "prism/bonsai:PTQ1_0"], stdout=subprocess.PIPE, stderr=child_end, text=True) as pull:
        os.close(child_end)
        drawn = b""
        with suppress(OSError):
            while chunk := os.read(terminal, 4096):
                drawn += chunk
        os.close(terminal)
        assert Path(pull.stdout.read().strip()).read_bytes() == GGUF
    assert pull.returncode == 0 and b"B-PTQ1_0.gguf" in drawn and b"100%" in drawn


def test_pull_refuses_a_cut_file_in_one_line(hub):
    hub.repos["prism/bonsai"]["B-PQ2_0.gguf"] = GGUF[:100_000]
    result = subprocess.run([*PULL, "prism/bonsai"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert line.startswith("bonsaiq: prism/bonsai: it is truncated")
