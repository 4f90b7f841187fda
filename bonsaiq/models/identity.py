"""What tells one model from another: a digest of its architecture and its weights."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from functools import partial

from blake3 import blake3

from bonsaiq.cache_files import cache_folder
from bonsaiq.models.architecture import DeltaNet, RopeScaling, Yarn
from bonsaiq.models.description import Model, Tower
from bonsaiq.models.files import ModelFile, read_note, reading, write_note

PIECE_BYTES = 16 << 20
_READ_BYTES = 1 << 18
_THREADS = 8


def model_digest(model: Model) -> str:
    """A folder's config.json is not among its weight files, yet it changes replies. An MTP head does not."""
    parts = {"weights": weights_digest(model), "architecture": _stated(replace(model.architecture, draft_head=None))}
    return blake3(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def tower_digest(tower: Tower) -> str:
    parts = [weights_digest(tower), _stated(tower.architecture), _stated(tower.spec)]
    return blake3(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _stated(value: object) -> object:
    """A field at its default is left out, so that adding one to a record changes no existing model's digest."""
    if is_dataclass(value):
        pairs = ((field, getattr(value, field.name)) for field in fields(value))
        return {field.name: _stated(item) for field, item in pairs if item != field.default}
    return list(map(_stated, value)) if isinstance(value, tuple) else value


def format1_weights(model: Model) -> str | None:
    """The text from which storage format 1 made this model's fingerprint. Jobs that it queued are found by that."""
    a, first = model.architecture, model.architecture.layers[0]
    if not a.attentions:
        return None
    attention, rope = a.attentions[0], a.attentions[0].rope
    delta_net = scaling = yarn = None
    if d := next((layer.mixer for layer in a.layers if isinstance(layer.mixer, DeltaNet)), None):
        delta_net = (
            f"DeltaNet(key_heads={d.key_heads}, value_heads={d.value_heads}, head_size={d.head_size}, "
            f"conv_kernel={d.conv_kernel}, grouped_heads={d.grouped_heads})"
        )
    if isinstance(s := rope.scaling, RopeScaling):
        scaling = (
            f"RopeScaling(factor={s.factor}, low_freq_factor={s.low_freq_factor}, "
            f"high_freq_factor={s.high_freq_factor}, original_context={s.original_context})"
        )
    elif isinstance(s, Yarn):
        yarn = f"Yarn(factor={s.factor}, ramp_start={s.ramp_start}, ramp_end={s.ramp_end}, magnitude={s.magnitude})"
    return (
        f"{weights_digest(model)} Architecture(name='{a.family}', width={a.width}, ffn_width={first.ffn.width}, "
        f"vocab_size={a.vocab_size}, recurrent_layers={tuple(layer.mixer == d for layer in a.layers)}, "
        f"heads={attention.heads}, kv_heads={attention.kv_heads}, head_size={attention.head_size}, "
        f"norm_epsilon={first.norm.epsilon}, rope_dimensions={rope.dimensions}, rope_base={rope.base}, "
        f"rope_adjacent={rope.adjacent}, gated_attention={attention.gated}, qk_norm={attention.qk_norm}, "
        f"delta_net={delta_net}, attention_bias={attention.bias}, rope_scaling={scaling}, yarn={yarn}, "
        f"norm_offset={first.norm.offset})"
    )


def weights_digest(model: Model | Tower) -> str:
    """Equal for equal files, wherever they lie. Remembered, so that a restart does not read gigabytes twice."""
    digests = []
    for file in model.files:
        with reading(str(file.path)):
            digests.append(_file_digest(file))
    return blake3(" ".join(digests).encode()).hexdigest()


def _file_digest(file: ModelFile) -> str:
    # Copying can keep a file's size and time, but not its inode and the time of that inode's last change.
    status = file.status
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ino} {status.st_ctime_ns} {PIECE_BYTES} "
    entry = cache_folder() / "digests" / blake3(bytes(file.path.resolve())).hexdigest()
    if known := re.fullmatch(stamp + "([0-9a-f]{64})", read_note(entry)):
        return known[1]

    with ThreadPoolExecutor(_THREADS) as pool:
        pieces = pool.map(partial(_piece_digest, file), range(0, status.st_size, PIECE_BYTES))
        digest = blake3(b"".join(pieces)).hexdigest()
    # A cache that cannot be written costs only time.
    with suppress(OSError):
        write_note(entry, stamp + digest)
    return digest


def _piece_digest(file: ModelFile, start: int) -> bytes:
    """Pieces spread the work over the cores. BLAKE3 is four times as quick as SHA-256, which would take most of a first
    start."""
    hasher, end = blake3(), min(start + PIECE_BYTES, file.size_bytes)
    for offset in range(start, end, _READ_BYTES):
        hasher.update(file.read(offset, min(_READ_BYTES, end - offset)).data)
    return hasher.digest()
