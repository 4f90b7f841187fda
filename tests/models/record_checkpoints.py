"""Make tests/data/checkpoints: tiny random models that transformers saved, and what other engines compute for them.

Each folder also gets the GGUF file that llama.cpp's converter makes of it. Run this with a Python that has torch,
transformers and sentencepiece; the present files came from transformers 5.27.1 and llama-cpp-python 0.3.38, except
Granite's llama.cpp logits, which are from 0.3.16.

usage: record_checkpoints.py LLAMA_CPP_SOURCE PYTHON_WITH_LLAMA_CPP [NAME...]
"""

import json
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

ROOT = Path(__file__).resolve().parents[2]
OUT = ROOT / "tests/data/checkpoints"
VOCAB, BOS, EOS = 288, 257, 258
TOKENS = np.random.default_rng(0).integers(0, 256, 96)
POSITIONS = np.array([0, 1, 2, 5, 17, 40, 63, 64, 80, 95])

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


def rope(kind, base, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": base, **settings}}


def configs():
    short = {"original_max_position_embeddings": 64}
    hybrid = {
        "layer_types": ["linear_attention", "full_attention"],
        "full_attention_interval": 2,
        "mtp_num_hidden_layers": 1,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        **rope("default", 1e4, partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True),
    }
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
    vision |= {"out_hidden_size": 32, "num_position_embeddings": 4}
    # llama.cpp takes a Qwen2 or Granite model's width to be that of its heads together.
    wide = SIZES | {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    scales = {
        "embedding_multiplier": 1.5,
        "attention_multiplier": 0.0625,
        "residual_multiplier": 0.6,
        "logits_scaling": 6.0,
    }
    dense = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 2}
    dense |= {"shared_intermediate_size": 64, "position_embedding_type": "rope"}
    return {
        "granite3": transformers.GraniteConfig(**wide, **scales, **rope("default", 1e4), tie_word_embeddings=True),
        "granite4": transformers.GraniteMoeHybridConfig(
            **wide, **scales, **dense, **rope("default", 1e4), tie_word_embeddings=True
        ),
        "llama2": transformers.LlamaConfig(**SIZES | {"num_key_value_heads": 4}, **rope("linear", 1e4, factor=2.0)),
        "llama3": transformers.LlamaConfig(
            **SIZES,
            **rope("llama3", 500.0, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **short),
            tie_word_embeddings=True,
        ),
        "qwen2": transformers.Qwen2Config(**wide, **rope("default", 1e6)),
        "qwen3": transformers.Qwen3Config(**SIZES, **rope("yarn", 1e3, factor=4.0, **short), tie_word_embeddings=True),
        "qwen35": transformers.Qwen3_5Config(text_config=SIZES | hybrid, vision_config=vision),
    }


def random_like(name, parameter):
    """transformers starts with weights so small, and norms so even, that most mistakes would not show."""
    noise = torch.randn(parameter.shape)
    if "norm" in name:
        return parameter.detach() + 0.2 * noise
    if name.endswith("A_log"):
        return noise - 2
    return noise * (0.5 if parameter.ndim == 1 or "embed" in name else parameter.shape[-1] ** -0.5)


def add_mtp_head(folder, model):
    """transformers neither saves nor runs one, but llama.cpp's converter knows its names."""
    text = model.model.language_model
    like = {f"mtp.layers.0.{name}": parameter for name, parameter in text.layers[-1].named_parameters()}
    like |= {f"mtp.{name}.weight": text.norm.weight for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    like["mtp.fc.weight"] = torch.empty(32, 64)
    head = {name: random_like(name, parameter).bfloat16() for name, parameter in like.items()}
    save_file(head, folder / "model-mtp.safetensors")
    path = folder / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"] |= dict.fromkeys(head, "model-mtp.safetensors")
    path.write_text(json.dumps(index))


def save_tokenizer(folder):
    vocab = {text: token for token, text in enumerate([*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("a", "b")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_end|>"])
    specials = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **specials).save_pretrained(folder)


def convert(source, folder, out, *flags):
    sys.argv = ["convert", str(folder), "--outtype", "f16", "--outfile", str(out), *flags]
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


def llama_cpp_logits(python, gguf):
    with tempfile.TemporaryDirectory() as scratch:
        tokens, logits = Path(scratch) / "tokens.npy", Path(scratch) / "logits.npy"
        np.save(tokens, TOKENS)
        subprocess.run([python, ROOT / "bench/accuracy_peer.py", gguf, "f16", "1", tokens, logits], check=True)
        return np.load(logits)


@torch.no_grad()
def main():
    source, peer_python = Path(sys.argv[1]), sys.argv[2]
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    from conversion.base import TextModel

    # The converter knows only published vocabularies, by their hash.
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    for name in sys.argv[3:] or configs():
        torch.manual_seed(0)
        folder, config = OUT / name, configs()[name]
        shutil.rmtree(folder, ignore_errors=True)
        auto = transformers.AutoModelForImageTextToText if name == "qwen35" else transformers.AutoModelForCausalLM
        model = auto.from_config(config)
        for key, parameter in model.named_parameters():
            parameter.copy_(random_like(key, parameter))
        model.bfloat16().save_pretrained(folder, max_shard_size="70KB")
        save_tokenizer(folder)
        logits = auto.from_pretrained(folder, dtype=torch.float32)(torch.tensor(TOKENS)[None]).logits[0].numpy()
        if name == "qwen35":
            add_mtp_head(folder, model)
            convert(source, folder, OUT / "mtp-qwen35.gguf", "--mtp")
        if name == "granite4":  # As the published configs have it. The converter knows no other word.
            path = folder / "config.json"
            path.write_text(path.read_text().replace("full_attention", "attention"))
        convert(source, folder, OUT / f"{name}.gguf", *["--fuse-qkv"] * (name == "qwen2"))
        theirs = llama_cpp_logits(peer_python, OUT / f"{name}.gguf")
        recorded = {"transformers": logits[POSITIONS], "llama_cpp": theirs[POSITIONS]}
        np.savez(OUT / f"{name}.npz", tokens=TOKENS, positions=POSITIONS, **recorded)


if __name__ == "__main__":
    main()
