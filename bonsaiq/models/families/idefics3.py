"""SmolVLM's language model, which is a Llama."""

from typing import ClassVar

from bonsaiq.models.families.llama import Llama


class Idefics3(Llama):
    model_types = ("idefics3", "smolvlm")
    checkpoint_names: ClassVar = {
        role: name.replace("model.", "model.text_model.") for role, name in Llama.checkpoint_names.items()
    }
