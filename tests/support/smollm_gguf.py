"""Write a checkpoint of SmolLM2 or Granite as a GGUF file, which both bonsaiq and llama.cpp read."""

import argparse
import json
from pathlib import Path

from bonsaiq.models.families.base import FAMILIES
from bonsaiq.models.load import load_model
from bonsaiq.models.roles import tensor_shapes
from tests.support import gguf_writer as writer
from tests.support.reference_model import dequantise

# Name: general.file_type.
TYPES = {"F32": 0, "F16": 1, "Q8_0": 7, "BF16": 32}


def write_smollm_gguf(spec, path, kind="F16"):
    """`spec` is a repository or a folder. `kind` is the type of every matrix."""
    return writer.write_gguf(path, *smollm_parts(load_model(spec), kind))


def smollm_parts(model, kind):
    """Metadata and tensors for `write_gguf`."""
    a, card, tensors = model.architecture, model.card, {}
    shapes = tensor_shapes(a)
    for name, tensor in model.tensors.items():
        values = dequantise(tensor).reshape(shapes[name][::-1])
        if FAMILIES[a.family].gguf_rope_adjacent and name.endswith(("attn_q.weight", "attn_k.weight")):
            values = values.reshape(-1, 2, a.attentions[0].head_size // 2, a.width).swapaxes(1, 2).reshape(values.shape)
        tensors[name] = writer.plain_tensor(values, kind if values.ndim > 1 and "ffn_gate_inp" not in name else "F32")
    metadata = {
        **writer.architecture_metadata(a, card.trained_context),
        "general.name": Path(card.name).name,
        "general.file_type": TYPES[kind],
        **writer.vocabulary_metadata(json.loads(card.tokenizer_json), card.vocab_size, "smollm"),
        "tokenizer.ggml.bos_token_id": card.bos_token,
        "tokenizer.ggml.eos_token_id": card.eos_token,
        "tokenizer.ggml.add_bos_token": card.add_bos,
        "tokenizer.chat_template": card.chat_template,
    }
    return metadata, tensors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("out", type=Path)
    parser.add_argument("--type", choices=TYPES, default="F16")
    args = parser.parse_args()
    write_smollm_gguf(args.model, args.out, args.type)


if __name__ == "__main__":
    main()
