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
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
from checkpoint_configs import configs
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

ROOT = Path(__file__).resolve().parents[2]
OUT = ROOT / "tests/data/checkpoints"
TOKENS = np.random.default_rng(0).integers(0, 256, 96)
POSITIONS = np.array([0, 1, 2, 5, 17, 40, 63, 64, 80, 95])
# The last chosen expert leads the next by this share of the scores' spread, so that rounding cannot swap them.
ROUTING_MARGIN = 0.008
SHARDED = ("granite3", "granite4", "llama2", "llama3", "qwen2", "qwen3", "qwen35", "qwen3moe")
CONVERTER_FLAGS = {
    "qwen2": ["--fuse-qkv"],
    "qwen35moe": ["--fuse-gate-up-exps", "--no-mtp"],
    "qwen3next": ["--no-mtp"],
    # llama.cpp looks for the published vocabulary in a model of that name.
    **{name: ["--model-name", "Tiny"] for name in ("phi3", "phi3_window")},
}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_like(name, parameter):
    """transformers starts with weights so small, and norms so even, that most mistakes would not show."""
    noise = torch.randn(parameter.shape)
    if "norm" in name or name.endswith(("scale", "layer_scalar")):
        return parameter.detach() + 0.2 * noise
    if name.endswith("expert_bias"):
        return 0.1 * noise
    if name.endswith("gate_up_proj_bias"):  # so that gpt-oss's clamps are reached
        return 4 * noise
    if name.endswith("A_log"):
        return noise - 2
    return noise * (0.5 if parameter.ndim == 1 or "embed" in name else parameter.shape[-1] ** -0.5)


def run(model):
    """The logits, the experts that each layer with experts chose for each token, and the least margin of a choice."""
    chosen, margins, topk = [], [np.inf], torch.topk

    def spy(scores, k, dim=-1, **_):
        best = topk(scores, k + 1, dim=dim)
        chosen.append(best.indices[..., :k].reshape(-1, k).sort().values.tolist())
        margins.append(((best.values[..., k - 1] - best.values[..., k]) / scores.std()).min().item())
        return topk(scores, k, dim=dim)

    with mock.patch.object(torch, "topk", spy), mock.patch.object(torch.Tensor, "topk", spy):
        logits = model(torch.tensor(TOKENS)[None]).logits[0].numpy()
    return logits, np.array(chosen, np.int8), min(margins)


def random_model(name, auto, config):
    """In float32, with values that bfloat16 holds."""
    for seed in range(10_000):
        torch.manual_seed(seed)
        model = auto.from_config(config, dtype=torch.float32).eval()
        stored_buffers = [item for item in model.named_buffers() if item[0].endswith(("layer_scalar", "expert_bias"))]
        for key, values in [*model.named_parameters(), *stored_buffers]:
            values.copy_(random_like(key, values).bfloat16())
            if name.endswith("mxfp4") and key.endswith("_proj"):
                values.copy_(from_mxfp4(*to_mxfp4(values)))
        if run(model)[2] > ROUTING_MARGIN:
            return model
    sys.exit(f"no seed gives {name} clear choices of experts")


def to_mxfp4(matrices):
    """Codes and exponents, from gpt-oss's (experts, in, out)."""
    blocks = matrices.float().transpose(1, 2).unflatten(2, (-1, 32))
    exponents = (blocks.abs().amax(-1) / 6).log2().ceil()
    return (blocks[..., None] / exponents.exp2()[..., None, None] - FP4).abs().argmin(-1), exponents


def from_mxfp4(codes, exponents):
    return (FP4[codes] * exponents.exp2()[..., None]).flatten(2).transpose(1, 2)


def store_as_mxfp4(folder):
    """transformers needs a GPU to write this form. It must decode to the very same weights."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        codes, exponents = to_mxfp4(matrices := tensors.pop(name))
        tensors[name + "_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte().contiguous()
        tensors[name + "_scales"] = (exponents + 127).byte().contiguous()
        assert torch.equal(convert_moe_packed_tensors(tensors[name + "_blocks"], tensors[name + "_scales"]), matrices)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))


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
    from conversion import get_model_class
    from conversion.base import TextModel

    # The converter knows only published vocabularies, by their hash and their family's form.
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    for architecture in ("Gemma4ForCausalLM", "Phi3ForCausalLM"):
        get_model_class(architecture).set_vocab = TextModel._set_vocab_gpt2
    for name in sys.argv[3:] or configs():
        folder, config = OUT / name, configs()[name]
        shutil.rmtree(folder, ignore_errors=True)
        sees = hasattr(config, "vision_config")
        auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        model = random_model(name, auto, config)
        model.bfloat16().save_pretrained(folder, max_shard_size="70KB" if name in SHARDED else "1MB")
        save_tokenizer(folder)
        logits, experts, _ = run(auto.from_pretrained(folder, dtype=torch.float32))
        if name.endswith("mxfp4"):
            store_as_mxfp4(folder)
        if name == "qwen35":
            add_mtp_head(folder, model)
            convert(source, folder, OUT / "mtp-qwen35.gguf", "--mtp")
        if name == "granite4":  # As the published configs have it. The converter knows no other word.
            path = folder / "config.json"
            path.write_text(path.read_text().replace("full_attention", "attention"))
        convert(source, folder, OUT / f"{name}.gguf", *CONVERTER_FLAGS.get(name, []))
        theirs = llama_cpp_logits(peer_python, OUT / f"{name}.gguf")
        recorded = {"transformers": logits[POSITIONS], "llama_cpp": theirs[POSITIONS], "experts": experts}
        np.savez(OUT / f"{name}.npz", tokens=TOKENS, positions=POSITIONS, **recorded)


if __name__ == "__main__":
    main()
