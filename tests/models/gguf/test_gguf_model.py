from dataclasses import replace

import gguf
import numpy as np
import pytest

from bonsaiq.models.architecture import DeltaNet
from bonsaiq.models.description import TensorType
from bonsaiq.models.gguf.file import TYPE_IDS
from bonsaiq.models.load import load_model
from bonsaiq.protocol.errors import ModelError
from tests.support import random_models
from tests.support.gguf_writer import TensorRecord, plain_tensor, write_gguf
from tests.support.paths import DATA, SAPLING
from tests.support.reference_model import ReferenceModel

LLAMA = random_models.gguf_parts(random_models.llama(1), "Q8_0")
BONSAI = random_models.gguf_parts(random_models.qwen35(), "PQ2_0", hadamard_block=64)
TIED = random_models.gguf_parts(random_models.qwen35(), "PQ2_0", hadamard_block=64, tied=True)
H = "prism.hadamard."
NAMES = BONSAI[0][H + "weight_names"]
TOKENS = LLAMA[0]["tokenizer.ggml.tokens"]


@pytest.fixture
def edited(tmp_path):
    def write(parts, keys=(), tensors=()):
        """A value of None removes the key or tensor."""
        merged = (parts[0] | dict(keys), parts[1] | dict(tensors))
        return str(write_gguf(tmp_path / "m.gguf", *({k: v for k, v in d.items() if v is not None} for d in merged)))

    return write


def opaque(shape, type_id, size_bytes):
    return TensorRecord(shape, type_id, size_bytes, lambda: np.zeros(size_bytes, np.uint8))


@pytest.mark.parametrize(
    ("file", "kind"),
    [("PQ2_0-mtp", "PQ2_0"), ("PTQ1_0", "PTQ1_0"), ("Q2_0-mtp", "Q2_0"), ("Q2_0_g128", "PQ2_0")],
)
def test_sapling(file, kind):
    model = load_model(str(DATA / f"sapling/sapling-{file}.gguf"))
    assert model.architecture == random_models.qwen35(
        width=256, ffn_width=512, head_size=64, delta_net=DeltaNet(2, 6, 64, 4), draft_head="mtp" in file
    )
    assert model.tensors["blk.0.ffn_up.weight"].type is TensorType[kind]
    assert sum(name.startswith("blk.4.") for name in model.tensors) == (15 if "mtp" in file else 0)
    hadamard = model.hadamard
    assert (hadamard.block_size, sorted(hadamard.signs), len(hadamard.rotated)) == (128, [256, 384, 512], 26)
    assert hadamard.rotated_embedding and hadamard.grouped_values
    card = model.card
    assert (card.name, card.eos_token, card.end_tokens, card.add_bos) == (f"sapling-{file}", 750, (748, 750), False)
    assert card.trained_context == 8192 and "<think>" in card.chat_template


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0"])
def test_tensors_lie_where_the_gguf_package_finds_them(tmp_path, kind):
    architecture = random_models.llama()
    path = random_models.write_random_gguf(tmp_path / "m.gguf", architecture, kind)
    model = load_model(str(path))
    assert model.architecture == architecture and model.hadamard is None
    found = {name: (t.type.name, t.offset, t.size_bytes) for name, t in model.tensors.items()}
    assert found == {t.name: (t.tensor_type.name, t.data_offset, t.n_bytes) for t in gguf.GGUFReader(path).tensors}


def test_a_tied_head_is_rotated(edited):
    model = load_model(edited(TIED))
    assert "output.weight" not in model.tensors and "output.weight" in model.hadamard.rotated


def test_identity_signs(edited):
    keys = {H + "sign_mode": "identity", H + "sign_widths": None, H + "sign_values": None, H + "gdn_v_grouped": None}
    hadamard = load_model(edited(BONSAI, keys)).hadamard
    assert {width: signs.tolist() for width, signs in hadamard.signs.items()} == {128: [1] * 128, 256: [1] * 256}
    assert not hadamard.grouped_values


def test_a_list_of_recurrent_layers_overrides_the_interval(tmp_path):
    architecture = random_models.qwen35(recurrent_layers=(False, True, False))
    path = random_models.write_random_gguf(tmp_path / "m.gguf", architecture)
    assert load_model(str(path)).architecture == architecture


def test_granites_scales(edited, refusal):
    parts = random_models.gguf_parts(random_models.granite(1))
    assert load_model(edited(parts)).architecture == random_models.granite(1)
    unstated = {"granite.attention.scale": 0.0, "granite.residual_scale": None, "granite.embedding_scale": None}
    assert load_model(edited(parts, unstated)).architecture == random_models.llama(1, name="granite", logit_scale=1 / 6)
    assert "logit_scale is 0.0" in refusal(edited(parts, {"granite.logit_scale": 0.0}))
    assert "finetuned = False is not supported" in refusal(edited(parts, {"granite.rope.scaling.finetuned": False}))


def test_kv_heads_by_layer(edited):
    narrow = random_models.gguf_parts(random_models.llama(2, kv_heads=1))[1]
    tensors = {name: tensor for name, tensor in narrow.items() if name.startswith("blk.1.")}
    model = load_model(edited(LLAMA, {"llama.block_count": 2, "llama.attention.head_count_kv": [2, 1]}, tensors))
    assert [attention.kv_heads for attention in model.architecture.attentions] == [2, 1]


def test_a_stack_of_rotated_queries_keys_and_values(edited):
    names = [f"blk.3.attn_{part}.weight" for part in "qkv"]
    data = np.vstack([BONSAI[1][name].make_bytes() for name in names])
    stack = {"blk.3.attn_qkv.weight": TensorRecord((384, 128), 142, data.nbytes, lambda: data)}
    expected = ReferenceModel(load_model(edited(BONSAI))).logits([1, 2, 3])
    keys = {H + "weight_names": [*(name for name in NAMES if name not in names), *stack]}
    model = load_model(edited(BONSAI, keys, stack | dict.fromkeys(names)))
    assert np.array_equal(ReferenceModel(model).logits([1, 2, 3]), expected)
    with pytest.raises(ModelError, match="is also part of"):
        load_model(edited(BONSAI, keys, stack))


def test_sampling_defaults_and_end_tokens(edited):
    sampling = {"general.sampling.temp": 1.0, "general.sampling.top_p": 0.95, "general.sampling.top_k": 20}
    card = load_model(edited(LLAMA, sampling | {"tokenizer.ggml.eot_token_id": 749})).card
    assert repr(card.sampling_defaults) == "{'temperature': 1.0, 'top_k': 20, 'top_p': 0.95}"
    assert card.end_tokens == (748, 749, 750)


@pytest.mark.parametrize(
    ("markers", "ends"),
    [
        (["<|end|>", "<|return|>", "<end_of_turn>"], (765, 766, 767)),
        (["<|end|>", "<|return|>", "<|channel|>"], (766,)),
    ],
)
def test_customary_end_tokens(edited, markers, ends):
    types = [*LLAMA[0]["tokenizer.ggml.token_type"][:-3], 3, 3, 3]
    keys = {"tokenizer.ggml.tokens": [*TOKENS[:-3], *markers], "tokenizer.ggml.token_type": types}
    assert load_model(edited(LLAMA, keys)).card.end_tokens == (748, 750, *ends)


def test_a_link_keeps_its_own_name(tmp_path):
    (tmp_path / "chat.GGUF").symlink_to(SAPLING)
    assert load_model(str(tmp_path / "chat.GGUF")).card.name == "chat"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({H + "version": 3}, "version is 3"),
        ({H + "version": 2}, "tied_output is false, which disagrees with version 2"),
        ({H + "tied_output": True}, "tied_output is true, which disagrees with version 1"),
        ({H + "version": 2, H + "tied_output": True}, "and no output.weight"),
        *(
            ({H + key: None}, f"{key} is missing")
            for key in ("version", "block_size", "transform", "axis", "sign_mode", "sign_values", "weight_names")
        ),
        ({H + "transform": "dct"}, "transform = 'dct' is not supported"),
        ({H + "axis": "output"}, "axis = 'output' is not supported"),
        ({H + "sign_mode": "seeded"}, "sign_mode = 'seeded' is not supported"),
        ({H + "sign_mode": "identity"}, "has sign vectors"),
        ({H + "block_size": 48}, "power of two"),
        ({H + "block_size": 8}, "at least 16"),
        ({H + "block_size": 256}, "256 does not divide the input width 128"),
        ({H + "weight_names": [*NAMES, NAMES[0]]}, "twice"),
        ({H + "weight_names": [*NAMES, "blk.9.ffn_up.weight"]}, "'blk.9.ffn_up.weight', which is absent"),
        ({H + "weight_names": [*NAMES, "blk.0.ssm_alpha.weight"]}, "'blk.0.ssm_alpha.weight', which cannot be"),
        ({H + "weight_names": [*NAMES, "token_embd.weight"]}, "'token_embd.weight', which cannot be"),
        ({H + "inverse_weight_names": ["output.weight"]}, "only token_embd.weight"),
        ({H + "sign_widths": [128, 128, 128]}, "all different"),
        ({H + "sign_widths": [128, 512, -256]}, "must be positive"),
        ({H + "sign_widths": [128]}, "384 signs, but sign_widths add up to 128"),
        ({H + "sign_widths": [128], H + "sign_values": [1] * 128}, "no sign vector for the input width 256"),
        ({H + "sign_values": [1] * 383 + [257]}, "other than 1 and -1"),
        ({H + "gdn_v_grouped": "yes"}, "must be true or false"),
        ({"prism.rotation": 1}, "'prism.rotation' is unknown"),
        ({"general.quantization_version": "TQ2_0_G128"}, "oxibonsai"),
        ({"qwen35.ssm.state_size": 48, "qwen35.ssm.inner_size": 192}, "DeltaNet head size is 48"),
        ({"qwen35.ssm.group_count": 3}, "cannot be shared evenly among 3 key heads"),
        ({"qwen35.attention.recurrent_layers": [True]}, "1 entries for 4 layers"),
        ({"qwen35.nextn_predict_layers": 4}, "nextn_predict_layers is 4"),
    ],
)
def test_refused_bonsai_settings(edited, refusal, keys, cause):
    assert cause in refusal(edited(BONSAI, keys))


def test_empty_weight_names_are_refused(edited, refusal):
    path = edited(BONSAI, {H + "weight_names": ["x" * 24]})
    with open(path, "r+b") as file:  # noqa: PTH123
        # The gguf package writes no empty list. A second key takes up the 32 bytes that the one name leaves.
        data, spare = file.read(), (12).to_bytes(8, "little") + b"general.pad." + b"\x0a\0\0\0" + bytes(8)
        listed = (1).to_bytes(8, "little") + (24).to_bytes(8, "little") + b"x" * 24
        keys = int.from_bytes(data[16:24], "little") + 1
        file.seek(0)
        file.write(data[:16] + keys.to_bytes(8, "little") + data[24:].replace(listed, bytes(8) + spare))
    assert "weight_names is empty" in refusal(path)


def test_a_rotated_embedding_is_tied_only_in_version_2(edited, refusal):
    assert "needs its own output.weight" in refusal(edited(TIED, {H + "version": 1, H + "tied_output": None}))
    assert "needs a rotated token_embd" in refusal(edited(TIED, {H + "inverse_weight_names": None}))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.architecture": "gemma\n3"}, "architecture 'gemma\\n3' is not supported"),
        ({"general.architecture": "clip"}, "vision projector"),
        ({"general.type": "adapter"}, "an adapter"),
        ({"split.count": 3}, "one of 3 parts"),
        ({"llama.block_count": None}, "llama.block_count is missing"),
        ({"llama.block_count": 2**31}, "from 1 to 1024"),
        ({"llama.block_count": 2}, "tensor blk.1.attn_norm.weight is missing"),
        ({"llama.attention.head_count": 0}, "head_count is 0"),
        ({"llama.attention.head_count": [4, 4]}, "head_count is [4, 4]"),
        ({"llama.attention.head_count_kv": [0]}, "head_count_kv is 0"),
        ({"llama.attention.head_count_kv": [2, 2]}, "head_count_kv is [2, 2]"),
        ({"llama.attention.head_count_kv": 3}, "evenly among 3 KV heads"),
        ({"llama.attention.head_count_kv": 4}, "attn_k.weight has shape [96, 64], but the settings call for [96, 128]"),
        ({"llama.attention.value_length": 64}, "value_length = 64 is not supported"),
        ({"llama.attention.key_length": 544, "llama.attention.value_length": 544}, "head size is 544"),
        ({"llama.feed_forward_length": 100}, "feed-forward width is 100"),
        ({"llama.rope.dimension_count": 64}, "RoPE turns 64 values"),
        ({"llama.rope.freq_base": float("nan")}, "freq_base is nan"),
        ({"llama.rope.scaling.type": "longrope"}, "rope.scaling.type = 'longrope' is not supported"),
        ({"llama.rope.scaling.attn_factor": 2.0}, "rope.scaling.attn_factor = 2.0 is not supported"),
        ({"llama.expert_count": 8}, "llama.expert_used_count is missing"),
        ({"tokenizer.ggml.model": "rwkv"}, "tokenizer.ggml.model = 'rwkv' is not supported"),
        ({"tokenizer.ggml.pre": "bloom"}, "pre-tokenizer 'bloom' is not supported"),
        ({"tokenizer.ggml.pre": None}, "tokenizer.ggml.pre is missing"),
        ({"tokenizer.ggml.tokens": ["a", *TOKENS[1:]]}, "holds 'a' twice"),
        ({"tokenizer.ggml.token_type": [1]}, "1 entries for 768 tokens"),
        ({"tokenizer.ggml.tokens": [*TOKENS, "zzz"], "tokenizer.ggml.token_type": None}, "has only 768 tokens"),
        ({"tokenizer.ggml.merges": ["zzz qqq"]}, "tokenizer is unusable"),
        ({"tokenizer.ggml.eos_token_id": 768}, "eos_token_id is 768"),
        ({"general.sampling.penalty_repeat": 0.0}, "penalty_repeat is 0.0"),
    ],
)
def test_refused_settings(edited, refusal, keys, cause):
    assert cause in refusal(edited(LLAMA, keys))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"token_embd.weight": None}, "token_embd.weight is missing"),
        ({"blk.0.attn_q.bias": plain_tensor(np.ones(128), "F32")}, "'blk.0.attn_q.bias' is not supported"),
        ({"rope_freqs.weight": plain_tensor(np.ones(8), "F32")}, "rope_freqs.weight has shape [8]"),
        (
            {"output.weight": opaque((768, 96), 26, 768 * 384)},
            "output.weight: the type I32 is not supported; supported",
        ),
        (
            {"output_norm.weight": plain_tensor(np.ones(96), "Q8_0")},
            "Q8_0 is not supported; supported are F32, F16, BF16",
        ),
        ({"output.weight": replace(LLAMA[1]["output.weight"], type_id=99)}, "unknown type 99"),
        ({"output.weight": opaque((768, 96), 142, 768 * 34)}, "rows of 96, but PQ2_0 has blocks of 128"),
        ({"output.weight": opaque((768, 128), 42, 768 * 40)}, "fit neither groups of 64 nor groups of 128"),
        ({"tiny": opaque((1, 128), 42, 36)}, "fit both groups of 64 and groups of 128"),
    ],
)
def test_refused_tensors(edited, refusal, tensors, cause):
    assert cause in refusal(edited(LLAMA, tensors=tensors))


def test_type_ids_and_sizes_equal_the_gguf_packages():
    known = [kind for kind in TensorType if kind.name in gguf.GGMLQuantizationType.__members__]
    assert len(known) >= 16 and len(TensorType) == len(TensorType.__members__) == len(TYPE_IDS)
    for kind in known:
        theirs = gguf.GGMLQuantizationType[kind.name]
        assert (TYPE_IDS[kind], kind.value[:2]) == (theirs, gguf.GGML_QUANT_SIZES[theirs])
