"""From what the user typed to a checked model."""

import os
import re
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from bonsaiq.models.architecture import MAX_CONTEXT
from bonsaiq.models.description import Model
from bonsaiq.models.files import changed, read_text, reading
from bonsaiq.models.gguf.model import load_gguf
from bonsaiq.models.gguf.mtp import with_side_head
from bonsaiq.models.gguf.parts import whole_name
from bonsaiq.models.hub.names import HubName
from bonsaiq.models.safetensors.folder import load_folder
from bonsaiq.models.towers.attach import Choose, may_have_tower, with_own_tower, with_projector
from bonsaiq.models.towers.finding import find_projector
from bonsaiq.protocol.errors import ModelError
from bonsaiq.protocol.images import DEFAULT_IMAGE_TOKENS

_HUB_FORM = "owner/repo[@REVISION][:QUANT]"
CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def load_model(
    spec: str,
    mtp: str | None = None,
    chat_template: Path | None = None,
    *,
    mmproj: str | None = None,
    image_max_tokens: int = DEFAULT_IMAGE_TOKENS,
    ctx_size: int | None = None,
    update: bool = False,
) -> Model:
    """`spec` is a .gguf file, a Hugging Face folder, or a model on the Hub. Only headers are read.

    `mtp` names a GGUF file with an MTP head in the same way. `mmproj` is a projector's file, or "none"; by default the
    model's own is found. A cached model is used without the network, unless `update`. `ctx_size` promises that no
    sequence will be longer, which chooses Phi's RoPE. Raises ModelError.
    """
    if not spec.strip():
        raise ModelError(f"no model is named; give a .gguf file, a folder, or {_HUB_FORM}")
    template = _read_template(chat_template) if chat_template else None
    with ExitStack() as downloads:
        with reading(spec):
            path, name = _locate(spec, update, downloads, mtp=False)
            model = _read_model(path, name, ctx_size or MAX_CONTEXT)
        if mmproj is None:
            model = _with_found_tower(model, spec, path, image_max_tokens)
        elif mmproj.strip().lower() != "none":
            with reading(mmproj):
                model = with_projector(model, path, _absolute(mmproj), image_max_tokens)
        if mtp:
            with reading(mtp):
                model = with_side_head(model, _locate(mtp, update, downloads, mtp=True)[0])
    return replace(model, card=model.card.model_copy(update={"chat_template": template})) if template else model


def _read_model(path: Path, name: str, ctx_size: int) -> Model:
    """Files are opened one after another, so a swap in between would give parts of two versions."""
    folder, read = (path, load_folder) if path.is_dir() else (path.parent, load_gguf)
    before = folder.stat()
    model = read(path, name, ctx_size=ctx_size)
    opened = [(folder, before), *((file.path, file.status) for file in model.files)]
    if not all(os.path.samestat(place.stat(), status) for place, status in opened):
        raise changed()
    return model


def _with_found_tower(model: Model, spec: str, path: Path, max_tokens: int) -> Model:
    if not may_have_tower(model):
        return model
    hub_name = None if _absolute(spec).exists() else HubName.parse(spec, mtp=False)

    def beside(choose: Choose) -> Path | None:
        if hub_name:
            from bonsaiq.models.hub import download

            return download.beside(hub_name, path, choose)
        folder = path if path.is_dir() else path.parent
        # A folder that cannot be listed shows none.
        return folder / name if (name := choose([file.name for file in folder.glob("*")])) else None

    try:
        with reading(spec):
            if path.is_dir():
                return with_own_tower(model, path, beside, max_tokens)
            projector = beside(partial(find_projector, path.name, one_model=hub_name is not None))
        with reading(str(projector)):
            return with_projector(model, path, projector, max_tokens) if projector else model
    except ModelError as error:
        raise ModelError(f"{error} (--mmproj none serves the model without images)") from None


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def _read_template(path: Path) -> str:
    if str(path).lower() == "chatml" and not path.is_file():
        return CHATML
    with reading(str(path)):
        template = read_text(_absolute(str(path)))
        if "{{" not in template or re.match(r'\s*\{\s*"', template):  # A name, or JSON.
            raise ModelError("it is not a chat template; give chatml, or a file of Jinja such as chat_template.jinja")
    return template


def _locate(spec: str, update: bool, downloads: ExitStack, *, mtp: bool) -> tuple[Path, str]:
    """Where it lies, and what clients will call it. A download takes effect when `downloads` ends without an error."""
    path = _absolute(spec)
    if path.exists():
        return path, path.name if path.is_dir() else Path(whole_name(path.name)).stem

    if (name := HubName.parse(spec, mtp=mtp)) is None:
        raise ModelError(f"no such file or folder; a model on Hugging Face is named {_HUB_FORM}")

    from bonsaiq.models.hub.download import located  # Slow to import, and a local model does not need it.

    return downloads.enter_context(located(name, update)), name.for_clients
