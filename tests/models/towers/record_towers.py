"""Make tests/data/towers: what transformers computes for images, and the tiny random models that it does so for.

Run this from the repository's root, with a Python that has torch, transformers, pillow and gguf. The present files came
from transformers 5.27.1, and the converter of llama-cpp-python 0.3.38. After `smolvlm`, run record_llama_cpp.py.

usage: PYTHONPATH=LLAMA_CPP_SOURCE/gguf-py python -m tests.models.towers.record_towers LLAMA_CPP_SOURCE [NAME...]
"""

import io
import json
import runpy
import shutil
import sys
import zlib
from pathlib import Path

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image, ImageOps

from tests.support import pictures, projector_shape

OUT = Path(__file__).resolve().parents[2] / "data/towers"
SCRATCH = OUT.parents[2] / "build/towers"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
REPLY_TOKENS, ALTERNATIVES = 12, 200
SPECIAL = ["<|endoftext|>", "<|im_end|>", "<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_config(name):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
    text = {"vocab_size": 288, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "head_dim": 32}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 2048, "eos_token_id": 258}
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "patch_size": 4}
    vision |= {"out_hidden_size": 32, "num_position_embeddings": 25}
    ids = {"vision_start_token_id": 260, "vision_end_token_id": 261, "image_token_id": 262, "video_token_id": 263}
    if name == "qwen3vl":
        text["rope_parameters"] = rope | {"mrope_section": [6, 5, 5]}
        vision["deepstack_visual_indexes"] = [0, 1]
        return transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **ids)
    text["rope_parameters"] = rope | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}
    text |= {"layer_types": ["full_attention", "linear_attention"] * 2, "num_hidden_layers": 4}
    text |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 1}
    return transformers.Qwen3_5Config(text_config=text | {"linear_num_value_heads": 2}, vision_config=vision, **ids)


def qwen_processor(patch_size, least_tokens, most_tokens):
    area = (2 * patch_size) ** 2
    size = {"shortest_edge": least_tokens * area, "longest_edge": most_tokens * area}
    halves = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    return transformers.Qwen2VLImageProcessorPil(size=size, patch_size=patch_size, **halves)


def tiny_tokenizer():
    vocab = {text: token for token, text in enumerate([*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("a", "b")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL[1], chat_template=TEMPLATE
    )


def as_chat(content):
    parts = [{"type": "text", "text": item} if isinstance(item, str) else {"type": "image"} for item in content]
    images = [ImageOps.exif_transpose(Image.open(io.BytesIO(item))) for item in content if isinstance(item, bytes)]
    return [{"role": "user", "content": parts}], images


def greedy_reply(model, inputs, end=None):
    """The prompt, the reply, and each of its steps' likeliest tokens with their log-probabilities."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": end}
    result, prompt = model.generate(**inputs, max_new_tokens=REPLY_TOKENS, **options), inputs["input_ids"][0]
    top = torch.cat(result.logits).log_softmax(-1).topk(ALTERNATIVES)
    return {"prompt": prompt, "reply": result.sequences[0, len(prompt) :], "top": top.indices, "logprobs": top.values}


def save(name, arrays):
    np.savez_compressed(OUT / f"{name}.npz", **{key: np.asarray(value) for key, value in arrays.items()})


def record_tiny(name, source):
    torch.manual_seed(0)
    folder, auto = OUT / name, transformers.AutoModelForImageTextToText
    shutil.rmtree(folder, ignore_errors=True)
    model = auto.from_config(tiny_config(name))
    for key, parameter in model.named_parameters():  # Its own first weights are too small and even to show mistakes.
        noise, is_table = torch.randn(parameter.shape), key.endswith(("embed_tokens.weight", "pos_embed.weight"))
        spread = 0.3 if parameter.ndim == 1 else 1 if is_table else parameter[0].numel() ** -0.5
        parameter.copy_(parameter + 0.2 * noise if "norm" in key else noise - 2 if "A_log" in key else spread * noise)
    model.bfloat16().save_pretrained(folder)
    tokenizer, processor = tiny_tokenizer(), qwen_processor(4, 12, 1024)
    tokenizer.save_pretrained(folder)
    processor.save_pretrained(folder)

    messages, images = as_chat(pictures.two_pictures())
    inputs = processor(images=images, return_tensors="pt")
    first, *rest = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True).split(
        SPECIAL[-1]
    )
    counts = (int(grid.prod()) // 4 for grid in inputs["image_grid_thw"])
    text = first + "".join(SPECIAL[-1] * count + following for count, following in zip(counts, rest, strict=True))
    tokens = tokenizer(text, return_tensors="pt")["input_ids"]
    inputs |= {"input_ids": tokens, "mm_token_type_ids": (tokens == model.config.image_token_id).int()}
    save(name, greedy_reply(auto.from_pretrained(folder, dtype=torch.float32), inputs))

    for prefix, flags in (("", ["--no-mtp"] * (name == "qwen35")), ("mmproj-", ["--mmproj"])):
        sys.argv = ["convert", str(folder), "--outtype", "f16", "--outfile", str(OUT / f"{prefix}{name}.gguf"), *flags]
        runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


def record_smolvlm():
    """It leaves the rows that enter the language model for record_llama_cpp.py."""
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    rows = []
    model.model.text_model.layers[0].register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0][0]))
    SCRATCH.mkdir(parents=True, exist_ok=True)
    for name, content in pictures.smolvlm_questions().items():
        messages, images = as_chat(content)
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        recorded = greedy_reply(model, processor(text=text, images=images, return_tensors="pt"), 49279)
        print(name, processor.decode(recorded["reply"]))
        save(f"smolvlm-{name}", recorded)
        np.save(SCRATCH / f"smolvlm-{name}.npy", torch.cat(rows))
        rows.clear()


def record_sizes():
    """For each size: checksums of SmolVLM's prompt and tiles, and Qwen's grid and the checksum of its patches."""
    smolvlm, qwen, recorded = transformers.AutoProcessor.from_pretrained(SMOLVLM), qwen_processor(16, 64, 1024), {}

    def checksum(values):
        return zlib.crc32(np.rint((np.asarray(values) + 1) * 127.5).astype(np.uint8).tobytes())

    for size in pictures.SIZES:
        messages, images = as_chat([pictures.saved(pictures.noise(*size)), "?"])
        tiled = smolvlm(text=smolvlm.apply_chat_template(messages, add_generation_prompt=True), images=images)
        whole = qwen(images=images, return_tensors="np")
        recorded["{}x{}".format(*size)] = {
            "smolvlm_prompt": zlib.crc32(np.array(tiled["input_ids"][0], "<i4").tobytes()),
            "smolvlm_tiles": checksum(np.asarray(tiled["pixel_values"][0]).transpose(0, 2, 3, 1)),
            "qwen_grid": (whole["image_grid_thw"][0, 1:] // 2).tolist(),
            "qwen_patches": checksum(whole["pixel_values"].reshape(-1, 3, 2, 256)[:, :, 0]),
        }
    lines = ",\n".join(f"{json.dumps(size)}: {json.dumps(facts)}" for size, facts in recorded.items())
    (OUT / "sizes.json").write_text(f"{{\n{lines}\n}}\n")


def record_projector():
    """Every 40th value of the rows that the tower of Bonsai's shape gives for one picture."""
    weights = {}
    for name, shape, kind in projector_shape.projector_tensors():
        values = gguf.dequantize(projector_shape.random_bytes(name, shape, kind), gguf.GGMLQuantizationType[kind])
        for stored, own in (
            *[("v.blk", "blocks"), (".ln", ".norm"), ("attn_qkv", "attn.qkv"), ("attn_out", "attn.proj")],
            *[("ffn_up", "mlp.linear_fc1"), ("ffn_down", "mlp.linear_fc2"), ("v.post_ln", "merger.norm")],
            *[("mm.0", "merger.linear_fc1"), ("mm.2", "merger.linear_fc2"), ("v.position_embd", "pos_embed")],
            ("v.patch_embd", "patch_embed.proj"),
        ):
            name = name.replace(stored, own)
        weights[name] = torch.tensor(values.reshape(shape))
    kernel = "patch_embed.proj.weight"
    weights[kernel] = torch.stack([weights[kernel], weights.pop(f"{kernel}.1")], dim=2)
    model = transformers.Qwen3_5VisionModel(
        transformers.Qwen3_5VisionConfig(out_hidden_size=projector_shape.MODEL_WIDTH)
    )
    model.load_state_dict(weights)
    inputs = qwen_processor(16, 1, 1024)(images=[pictures.noise(224, 128)], return_tensors="pt")
    save("projector", {"rows": model(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output[:, ::40]})


@torch.no_grad()
def main():
    source = Path(sys.argv[1])
    sys.path[:0] = [str(source)]
    from conversion.base import TextModel

    # The converter knows only published vocabularies, by their hash.
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    OUT.mkdir(exist_ok=True)
    others = {"sizes": record_sizes, "projector": record_projector, "smolvlm": record_smolvlm}
    for name in sys.argv[2:] or ["qwen35", "qwen3vl", *others]:
        others[name]() if name in others else record_tiny(name, source)


if __name__ == "__main__":
    main()
