"""Which file a bare name means, and refusing one from its header alone."""

from pathlib import Path

import pytest

from bonsaiq.models.hub import remote_file
from bonsaiq.models.hub.names import HubName
from bonsaiq.models.load import load_model
from tests.support import random_models
from tests.support.gguf_writer import TensorRecord, write_gguf, write_split_gguf

TERNARY = ("PQ2_0", "PTQ1_0", "Q2_0")


@pytest.mark.parametrize(
    ("endings", "quant", "chosen"),
    [
        ([*TERNARY, "F16", "mmproj-Q8_0", "mmproj-BF16"], "", "PQ2_0"),
        ([*TERNARY, *(f"{kind}-mtp" for kind in TERNARY), "mmproj-Q8_0"], "", "PQ2_0-mtp"),
        ([*TERNARY, *(f"{kind}-mtp" for kind in TERNARY)], ":PTQ1_0", "PTQ1_0"),
        (["PTQ1_0-mtp", "Q2_0-mtp", "Q2_0", "mmproj-Q8_0"], "", "PTQ1_0-mtp"),
        (["PTQ1_0-mtp", "PQ2_0-mtp"], ":ptq1_0", "PTQ1_0-mtp"),
        (["MXFP4", "F16"], "", "MXFP4"),
        (["Q2_K", "Q2_K_L", "Q3_K_M"], ":Q2_K", "Q2_K"),
    ],
)
def test_the_file_that_a_name_means(endings, quant, chosen):
    files = [f"Ternary-Bonsai-2.5-27B-{ending}.gguf" for ending in endings]
    needed = HubName.parse("prism-ml/Ternary-Bonsai-2.5-27B-GGUF" + quant, mtp=False).needs(files, Path())
    assert list(needed) == [f"Ternary-Bonsai-2.5-27B-{chosen}.gguf"]


def parts():
    return random_models.gguf_parts(random_models.llama(1, width=256), "Q8_0")


def iq2_xxs():
    return TensorRecord((768, 256), 16, 768 * 66, lambda: parts()[1]["output.weight"].make_bytes().ravel()[: 768 * 66])


@pytest.fixture(autouse=True)
def short_first_request(monkeypatch):
    monkeypatch.setattr(remote_file, "_FIRST_BYTES", 1000)


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "mamba2"}, {}, "the architecture 'mamba2' is not supported"),
        ({"tokenizer.ggml.pre": "bloom"}, {}, "the pre-tokenizer 'bloom' is not supported"),
        ({}, {"output.weight": iq2_xxs()}, "the type IQ2_XXS is not supported; fetch the model as Q2_K instead"),
    ],
)
def test_a_header_is_refused_before_the_weights_are_fetched(hub, refusal, tmp_path, has_ranges, keys, tensors, cause):
    content = write_gguf(tmp_path / "m.gguf", parts()[0] | keys, parts()[1] | tensors).read_bytes()
    hub.repos["acme/m"], hub.has_ranges = {"m-UD-Q3_K_XL.gguf": content}, has_ranges
    assert cause in refusal("acme/m")
    assert hub.downloads == [] and 0 < hub.beginnings["m-UD-Q3_K_XL.gguf"] < len(content) / 10


def test_the_header_of_a_later_part_counts_too(hub, refusal, tmp_path):
    metadata, tensors = parts()
    del tensors["output.weight"]
    files = write_split_gguf(tmp_path / "m.gguf", metadata, {**tensors, "output.weight": iq2_xxs()}, len(tensors) + 1)
    hub.repos["acme/m"] = {file.name: file.read_bytes() for file in files}
    assert "the type IQ2_XXS is not supported" in refusal("acme/m")
    assert hub.downloads == []


def test_a_good_header_is_followed_by_one_download(hub, tmp_path):
    hub.repos["acme/m"] = {"m.gguf": write_gguf(tmp_path / "m.gguf", *parts()).read_bytes()}
    assert load_model("acme/m").files[0].size_bytes == len(hub.repos["acme/m"]["m.gguf"])
    assert hub.downloads == ["m.gguf"]
