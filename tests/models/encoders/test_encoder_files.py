"""What is read from an encoder's files, and what is refused."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy

from bonsaiq.models.identity import model_digest
from bonsaiq.models.load import load_model
from bonsaiq.protocol.errors import ModelError
from tests.support.encoders import NOMIC_SETTINGS, PROMPTS, TEXTS, save_json, write_encoder
from tests.support.encoding import LocalEncoder
from tests.support.fake_worker import version_of
from tests.support.paths import DATA


def edit(path, **changes):
    save_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


def rewrite_weights(path, change):
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(path)), path)


def module(kind, path):
    return {"type": f"sentence_transformers.models.{kind}", "path": path}


@pytest.mark.parametrize(
    "name", ["bert", "nomic-bert", "xlm-roberta", "xlm-roberta-reranker", "qwen3-embedding", "qwen3-reranker"]
)
def test_a_gguf_file_tokenises_and_frames_as_its_checkpoint_does(tmp_path, name):
    checkpoint = load_model(str(write_encoder(tmp_path, name)))
    # Under a name that tells nothing.
    (tmp_path / "model.gguf").symlink_to(DATA / f"encoders/{name}.gguf")
    gguf = load_model(str(tmp_path / "model.gguf"))
    assert gguf.card.encoder.model_copy(update={"prompts": {}}) == checkpoint.card.encoder
    assert gguf.card.context_limit == checkpoint.card.context_limit
    for text in TEXTS:
        assert gguf.tokenizer.encode(text, parse_special=True) == checkpoint.tokenizer.encode(text, parse_special=True)


def test_a_reranker_that_lost_its_pooler_is_refused():
    with pytest.raises(ModelError, match=r"without its pooler.*use the checkpoint"):
        load_model(str(DATA / "encoders/bert-reranker.gguf"))


def test_the_modules_settings_reach_the_card_and_the_fingerprint(tmp_path):
    folder = write_encoder(tmp_path, "bert-modules")
    model = load_model(str(folder))
    encoder = model.card.encoder
    assert (model.card.task, model.card.context_limit, encoder.dimensions) == ("embed", 48, 40)
    assert (encoder.prompts, encoder.default_prompt) == (PROMPTS, PROMPTS["query"])

    edit(folder / "1_Pooling/config.json", include_prompt=True)
    assert version_of(load_model(str(folder)).card).fingerprint != version_of(model.card).fingerprint
    digest = model_digest(model)
    rewrite_weights(folder / "3_Dense/model.safetensors", lambda old: {name: -value for name, value in old.items()})
    assert model_digest(load_model(str(folder))) != digest


@pytest.mark.parametrize(("saved", "dimensions"), [(16, 16), (1000, 40), (None, 40)])
def test_a_model_that_was_saved_with_shorter_vectors_gives_those(tmp_path, saved, dimensions):
    folder = write_encoder(tmp_path, "bert-modules")
    with LocalEncoder(folder) as model:
        whole = model.run(input=TEXTS[0])
    edit(folder / "config_sentence_transformers.json", truncate_dim=saved)
    with LocalEncoder(folder) as model:
        assert model.run(input=TEXTS[0]).tolist() == whole[:, :dimensions].tolist()


def test_the_length_limit_is_found_under_its_early_name(tmp_path):
    folder = write_encoder(tmp_path, "xlm-roberta")
    (folder / "sentence_bert_config.json").unlink()
    save_json(folder / "sentence_xlm-roberta_config.json", {"max_seq_length": 20})
    assert load_model(str(folder)).card.context_limit == 20


def test_a_job_never_moves_to_an_encoder_with_other_weights(tmp_path):
    card = load_model(str(write_encoder(tmp_path, "bert"))).card
    assert version_of(card, weights="1").family != version_of(card, weights="2").family


def test_old_names_and_heads_for_other_tasks_are_understood(tmp_path):
    folder = write_encoder(tmp_path, "bert")
    expected = {name: tensor.read().tobytes() for name, tensor in load_model(str(folder)).tensors.items()}

    def as_first_published(weights):
        names = {name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for name in weights}
        spare = {"bert.embeddings.position_ids": np.arange(64)[None], "cls.predictions.bias": np.ones(9, np.float32)}
        return {f"bert.{names[name]}": value for name, value in weights.items()} | spare

    rewrite_weights(folder / "model.safetensors", as_first_published)
    edit(folder / "config.json", architectures=["BertForMaskedLM"])
    assert {name: tensor.read().tobytes() for name, tensor in load_model(str(folder)).tensors.items()} == expected


def test_nomics_own_settings_and_those_of_transformers_mean_the_same(tmp_path):
    folder = write_encoder(tmp_path, "nomic-bert")
    both, config = load_model(str(folder)), json.loads((folder / "config.json").read_text())
    edit(folder / "sentence_bert_config.json", max_seq_length=8192)
    usual = {key: value for key, value in config.items() if key not in NOMIC_SETTINGS}
    for settings in (NOMIC_SETTINGS | {"vocab_size": config["vocab_size"]}, usual | {"model_type": "nomic_bert"}):
        save_json(folder / "config.json", settings)
        model = load_model(str(folder))
        assert (model.architecture, model.card.context_limit) == (both.architecture, 2048)


def test_a_qwen3_checkpoint_chats_unless_its_name_or_its_modules_say_otherwise(tmp_path):
    folder = write_encoder(tmp_path, "qwen3-reranker").rename(tmp_path / "tuned")
    assert load_model(str(folder)).card.task == "generate"
    save_json(folder / "modules.json", [module("Transformer", ""), module("LogitScore", "1_LogitScore")])
    edit(folder / "1_LogitScore/config.json", true_token_id=7, false_token_id=3)
    model = load_model(str(folder))
    rows = safetensors.numpy.load_file(folder / "model.safetensors")["model.embed_tokens.weight"][[7, 3]]
    assert (model.card.task, model.tensors["projection.0.weight"].read().tobytes()) == ("rerank", rows.tobytes())


@pytest.mark.parametrize(
    ("name", "file", "changes", "message"),
    [
        ("bert", "config.json", {"position_embedding_type": "relative_key"}, "relative_key' is not supported"),
        ("bert", "config.json", {"hidden_act": "relu"}, "hidden_act = 'relu' is not supported"),
        ("bert", "config.json", {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        ("bert", "config.json", {"num_attention_heads": 3}, "among 3 heads"),
        ("bert", "1_Pooling/config.json", {"pooling_mode": ["mean", {}]}, "1_Pooling/config.json: pooling_mode ="),
        ("bert", "sentence_bert_config.json", {"max_seq_length": "256"}, "max_seq_length is '256'"),
        ("bert", "sentence_bert_config.json", {"max_seq_length": 2}, "leaves no room for a text"),
        ("bert", "config_sentence_transformers.json", {"default_prompt_name": "x"}, "'x' is not among its prompts"),
        ("bert", "config_sentence_transformers.json", {"prompts": {"query": 1}}, "prompts.query is 1"),
        ("bert-modules", "2_Dense/config.json", {"activation_function": "torch.nn.ReLU"}, "'ReLU' is not supported"),
        ("bert-modules", "2_Dense/config.json", {"in_features": 64}, "in_features is 64, but 384 values come before"),
        ("bert-modules", "3_Dense/config.json", {"bias": True}, "3_Dense/model.safetensors: tensor linear.bias is"),
        ("bert-reranker", "config.json", {"id2label": {"0": "a", "1": "b", "2": "c"}}, "into 3 classes"),
        ("nomic-bert", "config.json", {"prenorm": True}, "prenorm = True is not supported"),
        ("qwen3-embedding", "config.json", {"is_causal": False}, "is_causal = False is not supported"),
        ("qwen3-reranker", "config.json", {"tie_word_embeddings": False}, "lm_head.weight is missing"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(tmp_path, name, file, changes, message):
    folder = write_encoder(tmp_path, name)
    edit(folder / file, **changes)
    with pytest.raises(ModelError, match=re.escape(message)):
        load_model(str(folder))


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ({}, "should be a list"),
        ([{"path": ""}], "needs a `type` and a `path`"),
        ([module("Transformer", ""), module("Pooling", "../elsewhere")], "a folder beside this file"),
        ([module("Transformer", ""), module("SpladePooling", "1_Pooling")], "'Transformer SpladePooling' are not"),
        ([module("Transformer", ""), module("Pooling", "gone")], "gone/config.json: it is missing"),
    ],
)
def test_a_wrong_list_of_modules_is_named(tmp_path, modules, message):
    folder = write_encoder(tmp_path, "bert")
    save_json(folder / "modules.json", modules)
    with pytest.raises(ModelError, match=re.escape(message)):
        load_model(str(folder))


def test_files_as_windows_saves_them(tmp_path):
    folder = write_encoder(tmp_path, "bert-modules")
    expected = load_model(str(folder)).card
    for path in folder.rglob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert load_model(str(folder)).card == expected
