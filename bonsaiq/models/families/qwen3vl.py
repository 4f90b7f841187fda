"""Qwen3-VL's language model. On text, its M-RoPE is plain RoPE."""

from bonsaiq.models.families.base import Family


class Qwen3Vl(Family):
    name, model_types = "qwen3vl", ("qwen3_vl", "qwen3_vl_text")
    qk_norm = True
