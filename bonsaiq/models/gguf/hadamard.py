"""The prism.hadamard.* keys. A skipped transform gives garbage and no error, so anything unexpected is refused."""

import re
from collections import Counter
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from bonsaiq.models.description import Hadamard, StoredTensor
from bonsaiq.models.fields import Fields, shown
from bonsaiq.models.roles import EMBEDDING, OUTPUT
from bonsaiq.protocol.errors import ModelError

PREFIX = "prism.hadamard."
_KEYS = {
    PREFIX + key
    for key in (
        "version",
        "block_size",
        "transform",
        "axis",
        "sign_mode",
        "sign_widths",
        "sign_values",
        "weight_names",
        "inverse_weight_names",
        "gdn_v_grouped",
        "tied_output",
    )
}
_ROTATABLE = re.compile(r"(output|blk\.\d+\.(attn_(qkv|gate|q|k|v|output)|ssm_out|ffn_(gate|up|down)))\.weight")


def read_hadamard(metadata: Fields, tensors: Mapping[str, StoredTensor]) -> Hadamard | None:
    keys = {key for key in metadata.values if key.startswith("prism.")}
    if not keys:
        return None
    if unknown := keys - _KEYS:
        raise ModelError(f"the key {shown(min(unknown))} is unknown, and may change how the weights are read")

    fields = metadata.under(PREFIX)
    version = fields.integer("version", high=2)
    for key, supported in (("transform", "normalized-sylvester-walsh-hadamard"), ("axis", "input-last-dimension")):
        fields.text(key)
        fields.only(key, supported)
    block_size = fields.integer("block_size")
    if block_size & (block_size - 1) or block_size < 16:
        raise ModelError(f"{PREFIX}block_size is {block_size}, but must be a power of two, at least 16")

    rotated = _names(fields, "weight_names", None, tensors)
    if not rotated:
        raise ModelError(f"{PREFIX}weight_names is empty")
    if wrong := [name for name in rotated if not _ROTATABLE.fullmatch(name)]:
        raise ModelError(f"{PREFIX}weight_names lists {shown(wrong[0])}, which cannot be rotated")
    inverse = _names(fields, "inverse_weight_names", [], tensors)
    if wrong := [name for name in inverse if name != EMBEDDING]:
        raise ModelError(f"{PREFIX}inverse_weight_names lists {shown(wrong[0])}; only {EMBEDDING} is supported")

    tied = fields.flag("tied_output", False)
    if tied != (version == 2):
        raise ModelError(f"{PREFIX}tied_output is {str(tied).lower()}, which disagrees with version {version}")
    if tied and (OUTPUT in tensors or not inverse):
        raise ModelError(f"{PREFIX}version 2 needs a rotated {EMBEDDING} and no {OUTPUT}")
    if not tied and inverse and OUTPUT not in tensors:
        raise ModelError(f"{PREFIX}version 1 with a rotated {EMBEDDING} needs its own {OUTPUT}")

    widths = {tensors[name].shape[0]: name for name in (*inverse, *rotated)}
    for width, name in widths.items():
        if width % block_size:
            raise ModelError(f"{PREFIX}block_size {block_size} does not divide the input width {width} of {name}")
    return Hadamard(
        block_size=block_size,
        signs=_signs(fields, widths),
        rotated=frozenset([*rotated, OUTPUT] if tied else rotated),
        rotated_embedding=bool(inverse),
        grouped_values=fields.flag("gdn_v_grouped", False),
    )


def _names(fields: Fields, key: str, default: list[str] | None, tensors: Mapping[str, StoredTensor]) -> list[str]:
    names = fields.texts(key, default)
    for name, count in Counter(names).items():
        if count > 1 or name not in tensors:
            raise ModelError(f"{PREFIX}{key} lists {shown(name)}{' twice' if count > 1 else ', which is absent'}")
    return names


def _signs(fields: Fields, needed: Mapping[int, str]) -> dict[int, NDArray[np.int8]]:
    """`needed` has a tensor's name for each input width."""
    fields.only("sign_mode", "explicit", "identity")
    if fields.text("sign_mode") == "identity":
        if any(np.size(fields.get(key, ())) for key in ("sign_widths", "sign_values")):
            raise ModelError(f"{PREFIX}sign_mode is identity, but the file has sign vectors")
        return {width: np.ones(width, np.int8) for width in needed}

    widths, values = fields.array("sign_widths").tolist(), fields.array("sign_values")
    if len(set(widths)) != len(widths) or min(widths, default=1) < 1:
        raise ModelError(f"{PREFIX}sign_widths {shown(widths)} must be positive and all different")
    if len(values) != sum(widths):
        raise ModelError(f"{PREFIX}sign_values has {len(values)} signs, but sign_widths add up to {sum(widths)}")
    if (np.abs(values) != 1).any():
        raise ModelError(f"{PREFIX}sign_values holds a value other than 1 and -1")
    for width, name in needed.items():
        if width not in widths:
            raise ModelError(f"{PREFIX}sign_widths has no sign vector for the input width {width} of {name}")
    starts = {width: sum(widths[: widths.index(width)]) for width in needed}
    return {width: values[start : start + width].astype(np.int8) for width, start in starts.items()}
