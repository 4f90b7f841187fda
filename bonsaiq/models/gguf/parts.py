"""A GGUF model in several files, as llama-gguf-split writes it. The first part has the metadata."""

import re
from dataclasses import replace
from pathlib import Path

from bonsaiq.models.description import StoredTensor
from bonsaiq.models.files import ModelFile, reading
from bonsaiq.models.gguf.file import GgufFile, Opener, read_gguf
from bonsaiq.models.tensors import add_part
from bonsaiq.protocol.errors import ModelError

_PART = re.compile(r"(.*)-(\d{5})-of-(?!00000)(\d{5})(\.gguf)", re.I | re.S)


def part_names(name: str) -> list[str]:
    """Every part's name, from that of any one. A whole file is its own only part."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in range(1, int(match[3]) + 1)]


def whole_name(name: str) -> str:
    """The name that the parts would have as one file."""
    return match[1] + match[4] if (match := _PART.fullmatch(name)) else name


def read_parts(path: Path, open_file: Opener = ModelFile) -> GgufFile:
    """All the parts as one file."""
    paths = tuple(path.with_name(name) for name in part_names(path.name))
    if paths == (path,):
        file = read_gguf(path, open_file)
        if (count := file.metadata.integer("split.count", 1, low=0)) > 1:
            raise ModelError(f"it is one of {count} parts, whose names must end like -00001-of-{count:05}.gguf")
        return file

    files: list[GgufFile] = []
    tensors: dict[str, StoredTensor] = {}
    for number, part in enumerate(paths, 1):
        with reading(f"part {part.name}"):
            files.append(read_gguf(part, open_file))
            split = files[-1].metadata.under("split.")
            found = split.integer("no", low=0) + 1, split.integer("count")
            if found != (number, len(paths)):
                raise ModelError(f"it holds part {found[0]} of {found[1]}; download it again")
            tensors = add_part(tensors, files[-1].tensors)
    return replace(files[0], tensors=tensors, parts=tuple(file.parts[0] for file in files))
