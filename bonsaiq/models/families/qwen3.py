"""Qwen3, its embedding models and rerankers, and first-generation Bonsai."""

from bonsaiq.models.families.base import Family


class Qwen3(Family):
    name, model_types = "qwen3", ("qwen3",)
    classes = (*Family.classes, "Model", "ForSequenceClassification")
    may_encode = qk_norm = True
