"""Where the tensors of a safetensors file lie. The safetensors library reads their bytes, but gives no offsets."""

import math

from bonsaiq.models.description import StoredTensor
from bonsaiq.models.fields import shown
from bonsaiq.models.files import MAX_HEADER_BYTES, ModelFile, cut_short, json_object
from bonsaiq.protocol.errors import ModelError

# BERT stores the numbers of its positions, which nothing reads, as I64. U8 holds MXFP4.
_ELEMENT_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "I64": 8, "U8": 1}


def read_safetensors(file: ModelFile) -> dict[str, StoredTensor]:
    header_bytes = int.from_bytes(file.read(0, min(8, file.size_bytes)).data, "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise ModelError("it is not a safetensors file, or its header is damaged")
    data_offset = 8 + header_bytes
    if data_offset > file.size_bytes:
        raise cut_short(file.size_bytes, data_offset)
    header = json_object(file.read(8, header_bytes).tobytes())
    header.pop("__metadata__", None)

    tensors, needed_bytes = {}, 0
    for name, entry in header.items():
        dtype, shape, start, end = _entry(name, entry)
        tensors[name] = StoredTensor(dtype, shape[::-1], file, data_offset + start)
        needed_bytes = max(needed_bytes, data_offset + end)
    if needed_bytes > file.size_bytes:
        raise cut_short(file.size_bytes, needed_bytes)
    return tensors


def _entry(name: str, entry: object) -> tuple[str, tuple[int, ...], int, int]:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]} if len(shape) <= 8 and all(
            type(number) is int and 0 <= number < 2**63 for number in (*shape, start, end)
        ):
            if dtype not in _ELEMENT_BYTES:
                raise ModelError(
                    f"tensor {shown(name)} has type {shown(dtype)}; supported are F32, F16, BF16, and gpt-oss's MXFP4"
                )
            if end - start == math.prod(shape) * _ELEMENT_BYTES[dtype]:
                return dtype, tuple(shape), start, end
    raise ModelError(f"its header is damaged at tensor {shown(name)}")
