"""From what the user typed to a checked model."""

from pathlib import Path

from bonsaiq.models.description import Model
from bonsaiq.models.files import reading
from bonsaiq.models.folder_model import load_folder
from bonsaiq.models.gguf_model import load_gguf


def load_model(spec: str) -> Model:
    """`spec` is a .gguf file, a Hugging Face folder, owner/repo or owner/repo:QUANT. Only headers are read."""
    with reading(spec):
        path = Path(spec).expanduser()
        if not path.exists():
            import huggingface_hub

            return load_folder(
                Path(huggingface_hub.hf_hub_download(spec, "config.json", local_files_only=True)).parent, spec
            )
        path = path.absolute()
        return load_folder(path, path.resolve().name) if path.is_dir() else load_gguf(path, path.stem)
