"""SmolVLM's language model, which is a Llama."""

from typing import ClassVar

from bonsaiq.models.families.llama import Llama


class Idefics3(Llama):
    model_types = ("idefics3", "smolvlm")
    checkpoint_renames: ClassVar = {"model.text_model.": "model."}
