import sys

import pytest
from huggingface_hub import constants, hf_api

from bonsaiq.models.load import load_model
from tests.support import random_models
from tests.support.mock_hub import MockHub
from tests.support.paths import SAPLING

PULL = [sys.executable, "-m", "bonsaiq.cli", "pull"]
GGUF = SAPLING.read_bytes()
BONSAI_FILES = [
    "README.md",
    "B-F16.gguf",
    "B-BF16.gguf",
    "B-PQ2_0.gguf",
    "B-PTQ1_0.gguf",
    "B-PTQ1_0-MTP.gguf",
    "dev/B-Q2_0_g64.gguf",
    "B-Q4_K_M.gguf",
    "B-IQ3_M.gguf",
    "B-mmproj-Q8_0.gguf",
    "mtp-B-Q8_0.gguf",
    "B-F32-00001-of-00002.gguf",
]


def paths(spec, **options):
    return [file.path for file in load_model(spec, **options).files]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """This process and its children see only the mock, and an empty cache."""
    with MockHub() as hub:
        hub.repos["prism/bonsai"] = dict.fromkeys(BONSAI_FILES, GGUF)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        for name in ("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH"):
            monkeypatch.setenv(name, str(tmp_path / name))
            monkeypatch.setattr(constants, name, str(tmp_path / name))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        yield hub


@pytest.fixture
def llama(hub, tmp_path):
    folder = random_models.write_random_folder(tmp_path / "source", random_models.llama(1), shards=2)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    spare = ["README.md", "pytorch_model.bin", "onnx/config.json", "consolidated.safetensors", "llama-Q8_0.gguf"]
    hub.repos["acme/llama"] = files | dict.fromkeys(spare, b"spare")
    return sorted(files)
