"""Before a GPU serves, tiny random models run on it and on the CPU, and must give the same bits.

Each trial adds one kernel, or one path through a kernel, to those before it. So the first that fails names the culprit.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from bonsaiq.models.description import TensorType
from bonsaiq.native.engine import Capacity, Cells, Device, Engine, KvType, Span, TensorLayout
from bonsaiq.native.gpu import open_gpu
from bonsaiq.native.handle import NativeError

log = logging.getLogger(__name__)

Logits = Iterator[NDArray[np.float32]]

_WIDTH, _VOCABULARY, _HEAD = 128, 40, 32
_PAGES, _OTHER_PAGES = [4, 2, 0, 1, 3], [5]
_TOKENS = [7 * i % _VOCABULARY for i in range(300)]


def _step(engine: Engine, start: int, end: int, drafts: int = 0) -> NDArray[np.float32]:
    return engine.step([Span(_TOKENS[start:end], start, _PAGES, 0, end - start, drafts)])


def _few_rows(engine: Engine) -> Logits:
    """The third step replays the graph of the second."""
    for start, end in (0, 3), (3, 4), (4, 5):
        yield _step(engine, start, end)


def _many_rows(engine: Engine) -> Logits:
    yield _step(engine, 0, 11)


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
    geometry: Mapping[str, int] = field(default_factory=dict)


_TRIALS = [
    _Trial("the embedding, norm, F32 product or f16 attention"),
    *(_Trial(f"the {kind} product", weights=kind) for kind in ("F16", "BF16")),
    *(_Trial(f"the {kind} dp4a product", weights=kind) for kind in ("Q8_0", "Q2_0", "PQ2_0")),
    *(_Trial(f"the {kind} tensor-core product", _many_rows, kind) for kind in ("Q8_0", "Q2_0", "PQ2_0")),
    _Trial("the Hadamard transform", weights="PQ2_0", geometry={"hadamard_block": 64}),
    _Trial("q8 attention", kv_type="q8"),
    _Trial("the merging of attention segments", _two_segments, "PQ2_0", "q8"),
    _Trial("the move of f16 keys", _moved_cells),
    _Trial("the move of q8 keys", _moved_cells, kv_type="q8"),
    *(_Trial(f"DeltaNet with heads of {size}", geometry={"delta_head_size": size}) for size in (32, 64, 128)),
    _Trial("DeltaNet's replay", _accepted_drafts, geometry={"delta_head_size": 32}),
    _Trial("the MTP head", _draft_head, geometry={"delta_head_size": 32, "draft_head": True}),
    # The sizes above fit one warp and one group of weights, so they cannot show a race between warps.
    _Trial(
        "a kernel of several warps",
        _moved_cells,
        "PQ2_0",
        "q8",
        {"width": 1024, "head_size": 256, "hadamard_block": 1024},
    ),
]


def check_kernels() -> None:
    for trial in _TRIALS:
        if _results(trial, "cuda") != _results(trial, "cpu"):
            raise NativeError(f"refusing to serve on {open_gpu().name}: {trial.kernel} differs from the CPU's")
    log.info("Every kernel on %s gives the CPU's bits", open_gpu().name)


def _results(trial: _Trial, device: Device) -> list[bytes]:
    width = trial.geometry.get("width", _WIDTH)
    geometry = {
        "layers": 1,
        "width": _WIDTH,
        "ffn_width": width,
        "vocab_size": _VOCABULARY,
        "norm_epsilon": 1e-6,
        "heads": 4,
        "kv_heads": 2,
        "head_size": _HEAD,
        "rope_dimensions": 16,
        "rope_base": 1e4,
        "gated_attention": True,
        "qk_norm": True,
        "delta_key_heads": 2,
        "delta_value_heads": 4,
        "conv_taps": 4,
        **trial.geometry,
    }
    sizes = {"pages": 6, "states": 1, "weight_bytes": 2**22, "drafting_states": 1, "max_draft_rows": 2}
    capacity = Capacity(trial.kv_type, 1, len(_TOKENS), 16, device=device, **sizes)
    random = np.random.default_rng(0)
    signs = random.choice(np.array([-1, 1], np.int8), width) if "hadamard_block" in geometry else None
    with Engine({**geometry, "recurrent": ["delta_head_size" in geometry]}, capacity) as engine:
        for layer, shapes in _shapes(trial.geometry).items():
            for name, (rows, columns) in shapes.items():
                is_matrix = rows > 1 and columns >= _WIDTH
                layout = TensorLayout(
                    trial.weights if is_matrix else "F32", rows, columns, signs=signs if is_matrix else None
                )
                engine.load(layer, name, layout, _random_data(layout, random))
        engine.seal()
        return [logits.tobytes() for logits in trial.run(engine)]


def _shapes(geometry: Mapping[str, int]) -> dict[int | None, dict[str, tuple[int, int]]]:
    width, head = geometry.get("width", _WIDTH), geometry.get("head_size", _HEAD)
    size, row, square = geometry.get("delta_head_size", 0), (1, width), (width, width)
    common = {"attn_norm": row, "ffn_norm": row, "ffn_gate": square, "ffn_up": square, "ffn_down": square}
    attention = {"attn_q": (8 * head, width), "attn_k": (2 * head, width), "attn_v": (2 * head, width)}
    attention |= {"attn_output": square, "attn_q_norm": (1, head), "attn_k_norm": (1, head)}
    delta_net = {"attn_qkv": (8 * size, width), "attn_gate": (4 * size, width), "ssm_out": (width, 4 * size)}
    delta_net |= {"ssm_alpha": (4, width), "ssm_beta": (4, width), "ssm_conv1d": (8 * size, 4), "ssm_norm": (1, size)}
    layers = {
        None: {"token_embd": (_VOCABULARY, width), "output_norm": row},
        0: common | (delta_net if size else attention),
    }
    if geometry.get("draft_head"):
        layers[1] = common | attention | {"nextn.eh_proj": (width, 2 * width), "nextn.enorm": row, "nextn.hnorm": row}
    named = {layer: {f"{name}.weight": shape for name, shape in shapes.items()} for layer, shapes in layers.items()}
    if size:
        named[0] |= {"ssm_a_log": (1, 4), "ssm_dt.bias": (1, 4)}
    return named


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
    scales = values[: len(blocks), None] / (64 if layout.type == "Q8_0" else 1)
    blocks[:, :2] = scales.astype("<f2").view(np.uint8)
    return blocks.ravel()
