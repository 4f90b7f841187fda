"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5 with experts, but DeltaNet's inputs are stored by key head."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from bonsaiq.models.architecture import Architecture, DeltaNet, DenseFfn
from bonsaiq.models.families.base import Ffn, with_mixers
from bonsaiq.models.families.qwen3moe import has_no_experts
from bonsaiq.models.families.qwen35moe import Qwen35Moe, experts_with_shared
from bonsaiq.models.fields import Fields
from bonsaiq.models.rearranged import from_groups
from bonsaiq.models.tensors import Stored, add_part, take_tensor


class Qwen3Next(Qwen35Moe):
    name, model_types = "qwen3next", ("qwen3_next",)

    def from_gguf(self, keys: Fields, vocab_size: int) -> Architecture:
        a = super().from_gguf(keys, vocab_size)
        mixers = (layer.mixer for layer in a.layers)
        return with_mixers(a, (replace(m, grouped_heads=True) if isinstance(m, DeltaNet) else m for m in mixers))

    def config_ffn(self, config: Fields, layer: int) -> Ffn:
        if has_no_experts(config, layer):
            return DenseFfn(config.integer("intermediate_size"))
        return experts_with_shared(config, normalised=config.flag("norm_topk_prob", True))

    def gguf_tensors(self, a: Architecture, stored: Stored) -> tuple[Architecture, Stored]:
        a, stored = super().gguf_tensors(a, stored)
        # The converter has sorted the first of these, except in early files.
        return a, _sorted(a, stored, "blk.{}.ssm_in.weight", "blk.{}.ssm_ba.weight", self.gguf_name)

    def checkpoint_tensors(self, a: Architecture, stored: Stored) -> Stored:
        qkvz, ba = (f"model.layers.{{}}.linear_attn.in_proj_{parts}.weight" for parts in ("qkvz", "ba"))
        return _sorted(a, super().checkpoint_tensors(a, stored), qkvz, ba, partial(self.checkpoint_name, a))


def _sorted(a: Architecture, stored: Stored, qkvz: str, ba: str, stored_name: Callable[[str], str]) -> Stored:
    """For each key head, `qkvz` has its q, its k, its values and their gates, and `ba` their betas and alphas."""
    stored = dict(stored)
    for number, layer in enumerate(a.layers):
        if not isinstance(d := layer.mixer, DeltaNet):
            continue
        size, heads = d.head_size, d.value_heads // d.key_heads
        layouts = {
            qkvz: {"attn_qkv": [size, size, heads * size], "attn_gate": [heads * size]},
            ba: {"ssm_beta": [heads], "ssm_alpha": [heads]},
        }
        for name, roles in layouts.items():
            if name.format(number) not in stored:
                continue
            source = take_tensor(stored, name.format(number), (a.width, d.key_heads * sum(map(sum, roles.values()))))
            end = 0
            for role, lengths in roles.items():
                runs = [slice(end, end := end + length) for length in lengths]
                part = from_groups(source, (a.width, d.key_heads * sum(lengths)), d.key_heads, *runs)
                stored = add_part(stored, {stored_name(f"blk.{number}.{role}.weight"): part})
    return stored
