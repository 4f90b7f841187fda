"""From what the user typed to a checked model."""

import os
from pathlib import Path

from bonsaiq.models.description import Model
from bonsaiq.models.files import reading
from bonsaiq.models.folder_model import load_folder
from bonsaiq.models.gguf_model import load_gguf
from bonsaiq.protocol.errors import ModelError


def load_model(spec: str, *, update: bool = False) -> Model:
    """`spec` is a .gguf file, a Hugging Face folder, owner/repo or owner/repo:QUANT. Only headers are read.

    A cached model is used without the network, unless `update`. Raises ModelError.
    """
    if not spec.strip():
        raise ModelError("no model is named; give a .gguf file, a folder, owner/repo or owner/repo:QUANT")
    with reading(spec if spec.isprintable() else repr(spec)):
        path = Path(os.path.abspath(os.path.expanduser(spec)))  # noqa: PTH100, PTH111
        if path.exists():
            name = path.name if path.is_dir() else path.stem
        else:
            path, name = _from_hub(spec, update), spec
        return load_folder(path, name) if path.is_dir() else load_gguf(path, name)


def _from_hub(spec: str, update: bool) -> Path:
    from bonsaiq.models import hub  # Slow to import, and a local model does not need it.

    if (name := hub.HubName.parse(spec)) is None:
        raise ModelError("no such file or folder; a model on Hugging Face is named owner/repo or owner/repo:QUANT")
    return hub.locate(name, update)
