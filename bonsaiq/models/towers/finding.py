"""Which of the files around a GGUF model is its projector. That depends on their names alone."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from bonsaiq.models.gguf.parts import whole_name

# The first is the quickest.
_PREFERRED = ("q8_0", "f16", "bf16", "f32")
# Words that do not tell one model from another.
_COMMON_WORD = re.compile(
    r"(?<![a-z0-9])(mmproj|model|mtp|ud|i1|gguf|b?fp?(16|32)|(i|p|pt|t)?q\d\w*|mxfp4\w*)(?![a-z0-9])"
)
_NO_MODEL = re.compile("mmproj|imatrix", re.I)


def find_projector(model: str, files: Collection[str], *, one_model: bool = False) -> str | None:
    """One that is named after the model, or else one without a name, if that can only be this model's.

    A projector of the same size would load, and show the model nonsense. `one_model` says that all files are its own.
    """
    ggufs = [file for file in files if file.lower().endswith(".gguf")]
    projectors = [file for file in ggufs if "mmproj" in PurePosixPath(file).name.lower()]
    models = {_subject(file) for file in ggufs if not _NO_MODEL.search(file)}
    found = [file for file in projectors if _subject(file) == _subject(model)]
    if not found and (one_model or len(models) == 1):
        found = [file for file in projectors if not _subject(file)]
    if not found and one_model and len(set(map(_subject, projectors))) == 1:
        found = projectors
    return min(found, key=lambda file: (_rank(file), file), default=None)


def _subject(file: str) -> str:
    return re.sub("[^a-z0-9]", "", _COMMON_WORD.sub("", whole_name(PurePosixPath(file).name).lower()))


def _rank(file: str) -> int:
    words = re.split("[-./]", file.lower())
    return next((rank for rank, word in enumerate(_PREFERRED) if word in words), len(_PREFERRED))
