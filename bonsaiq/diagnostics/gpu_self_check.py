"""Before a GPU serves, tiny random models run on it and on the CPU, and must give the same bits.

Each trial adds one kernel, or one path through a kernel, to those before it. So the first that fails names the culprit.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from bonsaiq.models.architecture import Architecture, Attention, DeltaNet, DenseFfn, LayerSpec, Norm, Rope
from bonsaiq.models.description import TensorType
from bonsaiq.models.roles import OPTIONAL, split_name, tensor_shapes
from bonsaiq.native.engine import Capacity, Cells, Device, Engine, KvType, Span, TensorLayout
from bonsaiq.native.gpu import open_gpu
from bonsaiq.native.handle import NativeError
from bonsaiq.worker.model.geometry import geometry_of

log = logging.getLogger(__name__)

Logits = Iterator[NDArray[np.float32]]

_VOCABULARY = 40
_ATTENTION = Attention(4, 2, 32, Rope(16, 1e4), gated=True, qk_norm=True, score_scale=0.2)
_PAGES, _OTHER_PAGES = [4, 2, 0, 1, 3], [5]
_TOKENS = [7 * i % _VOCABULARY for i in range(300)]


def _step(engine: Engine, start: int, end: int, drafts: int = 0) -> NDArray[np.float32]:
    return engine.step([Span(_TOKENS[start:end], start, _PAGES, 0, end - start, drafts)])


def _few_rows(engine: Engine) -> Logits:
    """The third step replays the graph of the second."""
    for start, end in (0, 11), (11, 12), (12, 13):
        yield _step(engine, start, end)


def _many_rows(engine: Engine) -> Logits:
    yield _step(engine, 0, 97)


def _two_segments(engine: Engine) -> Logits:
    yield engine.step([Span(_TOKENS[:259], 0, _PAGES, 0, 2)])
    yield _step(engine, 259, 260)


def _moved_cells(engine: Engine) -> Logits:
    yield _step(engine, 0, 5)
    engine.move_cells(Cells(_OTHER_PAGES, 0), Cells(_PAGES, 2), 3)
    yield engine.step([Span([1], 3, _OTHER_PAGES, 0, 1)])


def _accepted_drafts(engine: Engine) -> Logits:
    yield _step(engine, 0, 4, drafts=2)
    yield _step(engine, 3, 4)


def _draft_head(engine: Engine) -> Logits:
    yield _step(engine, 0, 3)
    for position in 3, 4:
        yield engine.draft([Span([1], position, _PAGES, 0, 1)], chained=position > 3)


@dataclass(frozen=True)
class _Trial:
    kernel: str
    run: Callable[[Engine], Logits] = _few_rows
    weights: str = "F32"
    kv_type: KvType = "f16"
    mixer: Attention | DeltaNet = _ATTENTION
    width: int = 128
    vocab_size: int = _VOCABULARY
    hadamard_block: int = 0
    ffn_width: int = 0

    @property
    def architecture(self) -> Architecture:
        layer = LayerSpec(self.mixer, DenseFfn(self.ffn_width or self.width), Norm(1e-6), residual_scale=0.7)
        head = replace(layer, mixer=_ATTENTION) if self.run is _draft_head else None
        return Architecture("trial", self.width, self.vocab_size, (layer,), layer.norm, 1.5, 0.3, head)


_WIDE_ATTENTION = replace(_ATTENTION, head_size=256)
_INTEGER_TYPES = ("Q8_0", "Q2_0", "PQ2_0")
# Between them: 4 and 8 bits, groups of 16 and 32, and each form of factors and minima. By where their fp16 scales lie.
_K_TYPES = {"Q2_K": (80, 82), "Q4_K": (0, 2), "Q6_K": (208,)}
_K_TRIAL = partial(_Trial, mixer=_WIDE_ATTENTION, width=256)
_TRIALS = [
    _Trial("the embedding, norm, F32 product or f16 attention"),
    *(_Trial(f"the {kind} product", weights=kind) for kind in ("F16", "BF16", *_INTEGER_TYPES)),
    # Only a matrix of this many rows gives every processor of a large card a block of whole panels.
    *(_Trial(f"the {kind} product of a large batch", _many_rows, kind, vocab_size=17_000) for kind in _INTEGER_TYPES),
    *(_K_TRIAL(f"the {kind} product", weights=kind) for kind in _K_TYPES),
    *(_K_TRIAL(f"the {kind} product of a large batch", _many_rows, kind, vocab_size=17_000) for kind in _K_TYPES),
    _Trial("a product that is too long for shared memory", weights="PQ2_0", ffn_width=17_408),
    _Trial("the Hadamard transform", weights="PQ2_0", hadamard_block=64),
    _Trial("q8 attention", kv_type="q8"),
    _Trial("the merging of attention segments", _two_segments, "PQ2_0", "q8"),
    _Trial("the move of f16 keys", _moved_cells),
    _Trial("the move of q8 keys", _moved_cells, kv_type="q8"),
    *(_Trial(f"DeltaNet with heads of {size}", mixer=DeltaNet(2, 4, size, 4)) for size in (32, 64, 128)),
    _Trial("DeltaNet's replay", _accepted_drafts, mixer=DeltaNet(2, 4, 32, 4)),
    _Trial("the MTP head", _draft_head, mixer=DeltaNet(2, 4, 32, 4)),
    # The sizes above fit one warp and one group of weights, so they cannot show a race between warps.
    _Trial(
        "a kernel of several warps", _moved_cells, "PQ2_0", "q8", _WIDE_ATTENTION, 1024,
        hadamard_block=1024,
    ),
    _Trial("a long product of a large batch", _many_rows, "PQ2_0", width=2048, ffn_width=128, vocab_size=6200),
]  # fmt: skip


def check_kernels() -> None:
    for trial in _TRIALS:
        if _results(trial, "cuda") != _results(trial, "cpu"):
            raise NativeError(f"refusing to serve on {open_gpu().name}: {trial.kernel} differs from the CPU's")
    log.info("Every kernel on %s gives the CPU's bits", open_gpu().name)


def _results(trial: _Trial, device: Device) -> list[bytes]:
    sizes = {"pages": 6, "states": 1, "weight_bytes": 2**24, "drafting_states": 1, "max_draft_rows": 2}
    capacity = Capacity(trial.kv_type, 1, len(_TOKENS), 97, device=device, **sizes)
    random = np.random.default_rng(0)
    signs = random.choice(np.array([-1, 1], np.int8), trial.width) if trial.hadamard_block else None
    with Engine(geometry_of(trial.architecture, trial.hadamard_block), capacity) as engine:
        for name, shape in tensor_shapes(trial.architecture).items():
            (layer, role), (columns, rows) = split_name(name), (*shape, 1)[:2]
            layout = TensorLayout("F32", rows, columns)
            if rows > 1 and columns >= trial.width:
                layout = replace(layout, type=trial.weights, signs=signs)
            if role not in OPTIONAL:  # ssm_a must be negative, which its logarithm's form sees to
                engine.load(layer, "ssm_a_log" if role == "ssm_a" else role, layout, _random_data(layout, random))
        engine.seal()
        return [logits.tobytes() for logits in trial.run(engine)]


def _random_data(layout: TensorLayout, random: np.random.Generator) -> NDArray[np.uint8]:
    count, spread = layout.rows * layout.columns, layout.columns**-0.5 if layout.rows > 1 else 1
    values = random.normal(0, spread, count).astype("<f4")
    match layout.type:
        case "F32":
            return values.view(np.uint8)
        case "F16":
            return values.astype("<f2").view(np.uint8)
        case "BF16":
            return values.view("<u2")[1::2].copy().view(np.uint8)
    weights, block_bytes, _ = TensorType[layout.type].value
    blocks = random.integers(0, 256, (count // weights, block_bytes), np.uint8)
    scales = values[: len(blocks), None] / (64 if layout.type in ("Q8_0", *_K_TYPES) else 1)
    for offset in _K_TYPES.get(layout.type, (0,)):
        blocks[:, offset : offset + 2] = scales.astype("<f2").view(np.uint8)
    return blocks.ravel()
