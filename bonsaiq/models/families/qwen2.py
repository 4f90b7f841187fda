"""Qwen2 and Qwen2.5."""

from bonsaiq.models.families.base import Family


class Qwen2(Family):
    name, model_types = "qwen2", ("qwen2",)
    bias = True
