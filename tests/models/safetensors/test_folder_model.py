import json
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy

from bonsaiq.models.description import TensorType
from bonsaiq.models.families.base import FAMILIES
from bonsaiq.models.load import load_model
from tests.support import random_models
from tests.support.paths import DATA, SMOLLM
from tests.support.reference_model import ReferenceModel, dequantise


@pytest.fixture
def folder(tmp_path):
    return random_models.write_random_folder(tmp_path / "tiny", random_models.llama(1), "F16")


def edit(path, changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def edit_tensors(folder, changes):
    """Through the safetensors library. A value of None removes the tensor."""
    path = folder / "model.safetensors"
    tensors = safetensors.numpy.load(path.read_bytes()) | changes
    safetensors.numpy.save_file({name: values for name, values in tensors.items() if values is not None}, path)
    return tensors


def test_smollm():
    model = load_model(SMOLLM)
    assert model.architecture == random_models.llama(
        30, width=576, ffn_width=1536, vocab_size=49152, heads=9, kv_heads=3, head_size=64, rope_base=1e5,
        rope_adjacent=False,
    )  # fmt: skip
    assert "output.weight" not in model.tensors and model.tensors["token_embd.weight"].type is TensorType.BF16
    card = model.card
    assert (card.name, card.bos_token, card.eos_token, card.end_tokens, card.add_bos) == (SMOLLM, 1, 2, (0, 2), False)
    assert card.trained_context == 8192 and "<|im_start|>" in card.chat_template
    prompt = model.tokenizer.encode("The capital of France is", parse_special=False)
    assert model.tokenizer.decode([ReferenceModel(model).logits(prompt)[-1].argmax()]) == " Paris"


def test_tensors_equal_what_the_safetensors_library_wrote(folder):
    written = edit_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, np.float32)})
    model = load_model(f"{folder}/")
    assert model.card.name == "tiny" and len(model.tensors) == len(written) - 1
    for name, tensor in model.tensors.items():
        values = written[FAMILIES["llama"].checkpoint_name(model.architecture, name)]
        assert np.array_equal(dequantise(tensor), np.atleast_2d(values))


@pytest.mark.parametrize("dropped", [{}, {"lm_head.weight": None}, {"model.embed_tokens.weight": None}])
def test_a_tied_head_may_be_stored_under_either_name_or_both(folder, dropped):
    edit(folder / "config.json", {"tie_word_embeddings": True})
    edit_tensors(folder, {"lm_head.weight": edit_tensors(folder, {})["model.embed_tokens.weight"]} | dropped)
    assert "output.weight" not in load_model(str(folder)).tensors


def test_a_stored_head_of_its_own_overrules_the_config(folder):
    edit(folder / "config.json", {"tie_word_embeddings": True})
    head = edit_tensors(folder, {})["lm_head.weight"]
    assert np.array_equal(dequantise(load_model(str(folder)).tensors["output.weight"]), head)


def test_the_card_comes_from_the_folders_files(folder):
    sampling = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1, "top_p": None}
    edit(folder / "generation_config.json", {"eos_token_id": [749, 756], **sampling})
    templates = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    settings = {"bos_token": {"content": "<|im_start|>"}, "add_bos_token": True, "chat_template": templates}
    edit(folder / "tokenizer_config.json", settings)
    card = load_model(str(folder)).card
    assert card.sampling_defaults == {"temperature": 0.6, "top_k": 20, "repeat_penalty": 1.1}
    assert (card.bos_token, card.add_bos, card.eos_token, card.end_tokens) == (749, True, 750, (748, 749, 750, 756))
    assert card.chat_template == "plain"

    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    edit(folder / "generation_config.json", {"do_sample": False})
    card = load_model(str(folder)).card
    assert (card.chat_template, card.sampling_defaults["temperature"]) == ("one\ntwo", 0)


def test_a_template_that_only_the_processor_has(folder):
    (folder / "chat_template.json").write_text('{"chat_template": "the processor\'s"}')
    edit(folder / "tokenizer_config.json", {"chat_template": "own"})
    assert load_model(str(folder)).card.chat_template == "own"
    edit(folder / "tokenizer_config.json", {"chat_template": ""})
    assert load_model(str(folder)).card.chat_template == "the processor's"


def test_a_bos_that_only_the_tokenizer_asks_for(folder):
    assert not load_model(str(folder)).card.add_bos
    bos, text = "<|endoftext|>", {"Sequence": {"id": "A", "type_id": 0}}
    processor = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": bos, "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {bos: {"id": bos, "ids": [748], "tokens": [bos]}},
    }
    edit(folder / "tokenizer.json", {"post_processor": processor})
    model = load_model(str(folder))
    assert model.card.add_bos and model.tokenizer.encode("a", parse_special=True) == [64]


def test_rope_parameters_of_transformers_5(folder):
    edit(folder / "config.json", {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}})
    assert load_model(str(folder)).architecture.attentions[0].rope.base == 5e5


def test_files_saved_on_windows_give_the_same_model(folder):
    before = load_model(str(folder))
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    after = load_model(str(folder))
    assert (after.architecture, after.card) == (before.architecture, before.card)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gemma"}, "architecture 'gemma' is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "rope_scaling.low_freq_factor is missing"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling of type 'dynamic' is not"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4, "mscale": 2}}, "rope_parameters.mscale = 2 is not"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5 is not"),
        ({"use_sliding_window": True}, "use_sliding_window = True is not"),
        ({"layer_types": ["sliding_attention"]}, "layers of type 'sliding_attention' are not"),
        ({"rope_scaling": 2}, "must be an object"),
        ({"attention_bias": True}, "attention_bias = True is not"),
        ({"mlp_bias": True}, "mlp_bias = True is not"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not"),
        ({"sliding_window": 512}, "sliding_window = 512 is not"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config = {'quant_method': 'awq'} is not"),
        ({"hidden_size": "96"}, "config.json: hidden_size is '96', but must be a whole number"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"rope_theta": 10**400}, "rope_theta is 1000"),
        ({"head_dim": 80}, "head size is 80"),
        ({"intermediate_size": 128}, "model.layers.0.mlp.gate_proj.weight has shape [96, 160]"),
        ({"eos_token_id": [750, 9999]}, "eos_token_id is 9999"),
    ],
)
def test_refused_settings(folder, refusal, changes, cause):
    edit(folder / "config.json", changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layer_types": ["mamba", "attention"]}, "layers of type 'mamba' are not supported"),
        ({"layer_types": None}, "layer_types is missing"),
        ({"num_local_experts": 32}, "num_experts_per_tok is 0"),
        ({"position_embedding_type": "nope"}, "position_embedding_type = 'nope' is not supported"),
        ({"position_embedding_type": None}, "position_embedding_type is missing"),
        ({"logits_scaling": 0}, "logits_scaling is 0"),
        ({"shared_intermediate_size": 32}, "shared_mlp.input_linear.weight has shape [64, 128]"),
    ],
)
def test_refused_granite_settings(tmp_path, refusal, changes, cause):
    folder = shutil.copytree(DATA / "checkpoints/granite4", tmp_path / "granite")
    edit(folder / "config.json", changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lm_head.weight": None}, "lm_head.weight is missing"),
        ({"model.norm.weight": None}, "model.norm.weight is missing"),
        ({"model.norm.weight": np.ones(96, np.int8)}, "has type 'I8'"),
        ({"model.layers.0.self_attn.q_proj.bias": np.ones(128, np.float32)}, "q_proj.bias' is not supported"),
    ],
)
def test_refused_tensors(folder, refusal, changes, cause):
    edit_tensors(folder, changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", b'{"model_type": "llama",}', "broken JSON: trailing comma at line 1"),
        ("config.json", b"[" * 100_000, "broken JSON"),
        ("config.json", b"[]", "its JSON is not an object"),
        ("config.json", "{}".encode("utf-16"), "it is not UTF-8"),
        ("tokenizer.json", None, "it is missing"),
        ("tokenizer.json", b"{}", "the tokenizer is unusable"),
        ("tokenizer.json", b"<html>", "it is an HTML page"),
        ("tokenizer_config.json", b'{"eos_token": "<eos>"}', "eos_token '<eos>' is not a token"),
        ("tokenizer_config.json", b'{"chat_template": "\\ud800"}', "broken JSON"),
        ("generation_config.json", b'{"temperature": "hot"}', "temperature is 'hot'"),
        ("model.safetensors", None, "it is missing"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "it is a Git LFS pointer"),
        ("model.safetensors", b"\xff" * 64, "it is not a safetensors file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_files_are_named(folder, refusal, file, content, cause):
    (folder / file).unlink(missing_ok=True)
    if content:
        (folder / file).write_bytes(content)
    assert f"{file}: {cause}" in refusal(folder)


def test_shards(tmp_path, refusal):
    folder = random_models.write_random_folder(tmp_path, random_models.llama(1), shards=2)
    first, second = (file.path for file in load_model(str(folder)).files)
    assert "give the folder that holds it" in refusal(first)
    os.truncate(second, second.stat().st_size - 1)
    assert f"{second.name}: it is truncated" in refusal(folder)
    second.unlink()
    assert f"{second.name}: it is missing" in refusal(folder)
    edit(folder / "model.safetensors.index.json", {"weight_map": {"lm_head.weight": "../other.safetensors"}})
    assert "files in the same folder" in refusal(folder)
