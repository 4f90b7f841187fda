"""A model as a list of layers. The families write these records, and all else reads them.

Every field but `draft_head` is part of the model's identity, under its name here: see `identity.py`.
"""

from dataclasses import dataclass, replace
from typing import Literal

from bonsaiq.protocol.errors import ModelError

MAX_LAYERS = 1024
MAX_VOCAB = 1 << 21
MAX_CONTEXT = 2**31 - 1


@dataclass(frozen=True)
class Norm:
    """An RMS norm. `offset` is added to its stored weights, except in ssm_norm."""

    epsilon: float
    offset: float = 0.0


@dataclass(frozen=True)
class RopeScaling:
    """Frequencies are divided by `factor`: all of them, unless there is an original context.

    With one, as in Llama 3, only those that turn fewer than `low_freq_factor` times in it are. From `high_freq_factor`
    turns on none is, and between the two they blend.
    """

    factor: float
    low_freq_factor: float = 0.0
    high_freq_factor: float = 0.0
    original_context: int = 0


@dataclass(frozen=True)
class Yarn:
    """Pair i has the frequency f * (1 - r + r / factor), where r = clamp((i - ramp_start) / (ramp_end - ramp_start)).

    The turned values of queries and keys are then multiplied by `magnitude`.
    """

    factor: float
    ramp_start: int
    ramp_end: int
    magnitude: float


@dataclass(frozen=True)
class Rope:
    dimensions: int
    base: float
    # True turns (x[2i], x[2i + 1]); False turns (x[i], x[i + dimensions / 2]).
    adjacent: bool = False
    scaling: RopeScaling | Yarn | None = None


@dataclass(frozen=True)
class Attention:
    label = "attention"

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    # Each query head is followed by a gate of its size.
    gated: bool = False
    # Query and key heads are normalised before they are turned.
    qk_norm: bool = False
    # Queries, keys and values have biases.
    bias: bool = False
    # Multiplies the scores in place of 1 / sqrt(head_size).
    score_scale: float | None = None

    def check(self) -> None:
        _check_heads(self.label, self.head_size, self.heads, "heads", self.kv_heads, "KV heads")
        if (turned := self.rope.dimensions) % 2 or not 0 < turned <= self.head_size:
            raise ModelError(f"RoPE turns {turned} values, which must be even and from 2 to {self.head_size}")


@dataclass(frozen=True)
class DeltaNet:
    label = "DeltaNet"

    key_heads: int
    value_heads: int
    head_size: int
    conv_kernel: int
    # Value head j reads key head j // (value_heads / key_heads), as in a checkpoint. In GGUF it is j % key_heads.
    grouped_heads: bool = False

    def check(self) -> None:
        _check_heads(self.label, self.head_size, self.value_heads, "value heads", self.key_heads, "key heads")


@dataclass(frozen=True)
class DenseFfn:
    """down(activation(gate x) * up x)"""

    width: int
    activation: Literal["silu"] = "silu"


@dataclass(frozen=True)
class LayerSpec:
    """x += residual_scale * mixer(norm(x)), and then the same with the FFN."""

    mixer: Attention | DeltaNet
    ffn: DenseFfn
    norm: Norm
    residual_scale: float = 1.0


@dataclass(frozen=True)
class Architecture:
    family: str
    width: int
    vocab_size: int
    layers: tuple[LayerSpec, ...]
    output_norm: Norm
    # These multiply a token's embedding, and the logits.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    # An MTP head, which has the number after the last layer's.
    draft_head: LayerSpec | None = None

    @property
    def all_layers(self) -> tuple[LayerSpec, ...]:
        return (*self.layers, self.draft_head) if self.draft_head else self.layers

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    def with_draft_head(self) -> "Architecture":
        """An MTP head is built like the last attention layer."""
        for layer in reversed(self.layers):
            if isinstance(layer.mixer, Attention):
                return replace(self, draft_head=layer)
        raise ModelError("an MTP head needs a model with an attention layer")

    def check(self) -> None:
        """Refuse sizes that the kernels cannot run."""
        for layer in self.layers:
            layer.mixer.check()
            for name, width in (("hidden", self.width), ("feed-forward", layer.ffn.width)):
                if width % 32:
                    raise ModelError(f"its {name} width is {width}; only multiples of 32 are supported")


def _check_heads(mixer: str, size: int, count: int, name: str, shared_count: int, shared_name: str) -> None:
    if size % 32 or size > 256:
        raise ModelError(f"its {mixer} head size is {size}; only multiples of 32 up to 256 are supported")
    if count % shared_count:
        raise ModelError(f"its {count} {mixer} {name} cannot be shared evenly among {shared_count} {shared_name}")
