from pathlib import Path

import numpy as np
import pytest

from bonsaiq.api.chat.template import ChatTemplate
from bonsaiq.models.load import load_model
from bonsaiq.protocol.errors import ModelError
from tests.support import random_models
from tests.support.gguf_writer import write_gguf, write_split_gguf
from tests.support.paths import SAPLING
from tests.support.reference_model import ReferenceModel

PARTS = random_models.gguf_parts(random_models.qwen35(), "Q2_0_g128", hadamard_block=64)


@pytest.fixture
def parts(tmp_path):
    return write_split_gguf(tmp_path / "m-Q2_0.gguf", *PARTS, count=3)


def test_any_part_names_the_whole_model(tmp_path, parts):
    whole = load_model(str(write_gguf(tmp_path / "m-Q2_0.gguf", *PARTS)))
    for part in parts:
        model = load_model(str(part))
        assert [file.path for file in model.files] == parts and model.card == whole.card
    assert np.array_equal(ReferenceModel(model).logits([1, 2, 3]), ReferenceModel(whole).logits([1, 2, 3]))


def test_a_bad_part_is_named(parts, refusal):
    first, second, third = parts
    third.write_bytes(third.read_bytes()[:-64])
    assert f"part {third.name}: it is truncated" in refusal(first)
    third.write_bytes(second.read_bytes())
    assert f"part {third.name}: it holds part 2 of 3" in refusal(first)
    second.unlink()
    assert f"part {second.name}: it is missing" in refusal(first)
    assert "must end like -00001-of-00003.gguf" in refusal(first.rename(first.with_name("renamed.gguf")))


def test_a_template_file_replaces_the_models_own(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbf{{ messages }}\r\n\xc3\xa9")
    card = load_model(str(SAPLING), chat_template=Path("~/t.jinja")).card
    assert card == load_model(str(SAPLING)).card.model_copy(update={"chat_template": "{{ messages }}\né"})


def test_chatml_by_name_unless_a_file_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    template = ChatTemplate(load_model(str(SAPLING), chat_template=Path("ChatML")).card.chat_template, {})
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert template.render({"messages": messages, "add_generation_prompt": True}) == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )
    Path("chatml").write_text("{{ messages }}")
    assert load_model(str(SAPLING), chat_template=Path("chatml")).card.chat_template == "{{ messages }}"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "it is missing"),
        (b"", "it is empty"),
        (b"chatml", "it is not a chat template"),
        (b'{\n "chat_template": "{{ messages }}"}', "it is not a chat template"),
        (b"<!DOCTYPE html>{{", "it is an HTML page"),
    ],
)
def test_bad_template_files(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "t.jinja").write_bytes(content)
    with pytest.raises(ModelError, match=f"t.jinja: {cause}"):
        load_model(str(SAPLING), chat_template=tmp_path / "t.jinja")
