"""Qwen3, and first-generation Bonsai."""

from bonsaiq.models.families.base import Family


class Qwen3(Family):
    name, model_types = "qwen3", ("qwen3",)
    qk_norm = True
