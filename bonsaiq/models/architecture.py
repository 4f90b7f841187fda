"""A model as a list of layers. The families write these records, and all else reads them.

Every field but `draft_head` is part of the model's identity, under its name here: see `identity.py`.
"""

from dataclasses import dataclass, replace
from typing import Literal

from bonsaiq.protocol.errors import ModelError

MAX_LAYERS = 1024
MAX_VOCAB = 1 << 21
MAX_CONTEXT = 2**31 - 1

# "gelu" is the exact one, with erf. "clamped_swiglu" is gpt-oss's: with g = min(gate, 7), the FFN's hidden values are
# g * sigmoid(1.702 g) * (clamp(up, -7, 7) + 1).
Activation = Literal["silu", "gelu", "gelu_tanh", "clamped_swiglu", "tanh", "identity"]


@dataclass(frozen=True)
class Norm:
    """An RMS norm. `offset` is added to its stored weights, except in ssm_norm."""

    epsilon: float
    offset: float = 0.0
    # A LayerNorm: the mean is taken off first, and a bias is added last.
    centred: bool = False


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
    ramp_start: float
    ramp_end: float
    magnitude: float


@dataclass(frozen=True)
class PairScaling:
    """Each pair's frequency has its own divisor, as in LongRoPE. None are given where the tensor rope_freqs has them.

    The turned values of queries and keys are then multiplied by `magnitude`.
    """

    divisors: tuple[float, ...]
    magnitude: float = 1.0


@dataclass(frozen=True)
class Rope:
    dimensions: int
    base: float
    # True turns (x[2i], x[2i + 1]); False turns (x[i], x[i + dimensions / 2]).
    adjacent: bool = False
    scaling: RopeScaling | Yarn | PairScaling | None = None
    # The tensor rope_freqs, where a model has it, divides the frequencies of all layers but those that ignore it.
    ignores_rope_freqs: bool = False
    # These two read a row's place (t, y, x). With sections (a, b, c), as in interleaved M-RoPE, pair i turns by y if
    # i % 3 = 1 and i < 3b, by x if i % 3 = 2 and i < 3c, and else by t. In a grid the first half of the pairs turns by
    # y and the second by x, each with the frequencies of a RoPE of half the dimensions.
    sections: tuple[int, ...] = ()
    grid: bool = False


NO_ROPE = Rope(0, 1.0)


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
    output_bias: bool = False
    # Position p sees the keys from p - window + 1 on, or with 0 all. A window's KV is part of the recurrent state.
    window: int = 0
    # Each head's softmax has one more term, which has no value.
    sinks: bool = False
    # A row sees its whole span, as in an encoder or a vision tower, and no KV is kept. All layers do so, or none.
    both_ways: bool = False
    # After RoPE, queries are multiplied by 1 + query_growth * ln(1 + position // growth_period).
    query_growth: float = 0.0
    growth_period: int = 0
    # Value heads are normalised, without weights.
    value_norm: bool = False
    # There is no value matrix: values are the keys before their norm and RoPE.
    values_from_keys: bool = False
    # The layer has no keys or values, and reads those of the last one that has them and the same window.
    shares_kv: bool = False

    def check(self) -> None:
        step, most = (2, 256) if self.both_ways else (32, 512)
        _check_head_size(self.label, self.head_size, step, most)
        _check_sharing(self.label, self.heads, "heads", self.kv_heads, "KV heads")
        turned = self.rope.dimensions
        if self.rope != NO_ROPE and (turned % 2 or not 0 < turned <= self.head_size):
            raise ModelError(f"RoPE turns {turned} values, which must be even and from 2 to {self.head_size}")
        if isinstance(scaling := self.rope.scaling, PairScaling) and len(scaling.divisors) not in (0, turned // 2):
            raise ModelError(f"RoPE has {len(scaling.divisors)} factors for {turned // 2} pairs")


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
        _check_head_size(self.label, self.head_size, 32, 256)
        _check_sharing(self.label, self.value_heads, "value heads", self.key_heads, "key heads")


@dataclass(frozen=True)
class ShortConv:
    """out(c * convolve(b * u)), where the input matrix gives b, c and u. The convolution is causal, by channel."""

    label = "convolution"

    conv_kernel: int

    def check(self) -> None:
        if not 2 <= self.conv_kernel <= 8:
            raise ModelError(f"its convolution has {self.conv_kernel} taps; only 2 to 8 are supported")


@dataclass(frozen=True)
class DenseFfn:
    """down(activation(gate x) * up x)"""

    width: int
    activation: Activation = "silu"
    # down(activation(up x))
    ungated: bool = False
    # Each matrix has a bias.
    bias: bool = False


@dataclass(frozen=True)
class Experts:
    """A weighted sum of `used` gated FFNs out of `count`: those with the best scores, ties going to the lower id."""

    count: int
    used: int
    width: int
    activation: Activation = "silu"
    # The router's scores become weights by a softmax over all experts, or each by a sigmoid.
    sigmoid: bool = False
    # The chosen experts' weights are divided by their sum plus `sum_epsilon`. Either way they are then scaled.
    normalised: bool = True
    sum_epsilon: float = 0.0
    weight_scale: float = 1.0
    # With a sigmoid: exp_probs_b is added to the weights for choosing, and only for that.
    choice_bias: bool = False
    # The router and each expert's matrices have biases.
    bias: bool = False
    # A further FFN that every row passes, and whether its result is multiplied by sigmoid(ffn_gate_inp_shexp . x).
    shared_width: int = 0
    shared_gate: bool = False
    # Gemma 4's form. The router and the experts each have their own norm of the residual row, each expert has a scale,
    # and the experts' sum and the shared FFN's result each pass a norm before they are added.
    own_norms: bool = False

    def check(self) -> None:
        if not 0 < self.used <= min(self.count, 64) or self.count > 1024:
            raise ModelError(f"it uses {self.used} of {self.count} experts; at most 64 of 1024 are supported")
        _check_width("experts'", self.width)
        _check_width("shared expert's", self.shared_width)


@dataclass(frozen=True)
class LayerSpec:
    """The mixer and then the FFN each take a turn as f, with s the residual scale. No two norms share weights.

    before: x += s * f(norm(x))      around: x += s * norm(f(norm(x)))      after: x = norm(x + s * f(x))
    """

    mixer: Attention | DeltaNet | ShortConv
    ffn: DenseFfn | Experts
    norm: Norm
    residual_scale: float = 1.0
    norm_place: Literal["before", "around", "after"] = "before"
    # The layer ends by multiplying x by the tensor layer_output_scale.
    scaled_output: bool = False


@dataclass(frozen=True)
class Projection:
    """activation(matrix * norm(x) + bias), outside the walk: a patch embedding, a merger's half, a classifier."""

    inputs: int
    outputs: int
    bias: bool = False
    activation: Activation = "identity"
    norm: Norm | None = None


@dataclass(frozen=True)
class Architecture:
    family: str
    width: int
    # 0 for a tower, whose rows enter and leave only as vectors.
    vocab_size: int
    layers: tuple[LayerSpec, ...]
    # Not read if the last layer's norms come after. Such a model gives no logits.
    output_norm: Norm
    # These multiply a token's embedding, and the logits.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    # An MTP head, which has the number after the last layer's.
    draft_head: LayerSpec | None = None
    # Logits become logit_cap * tanh(logit / logit_cap), unless it is 0.
    logit_cap: float = 0.0
    # The rows of two tables that are added to a token's embedding, before its norm. Position 0 has `first_position`.
    position_rows: int = 0
    first_position: int = 0
    type_rows: int = 0
    embedding_norm: Norm | None = None
    # Gemma 4 gives each layer a further embedding of the token, of this width.
    layer_input_width: int = 0
    projections: tuple[Projection, ...] = ()

    @property
    def has_output_norm(self) -> bool:
        return self.layers[-1].norm_place != "after"

    @property
    def both_ways(self) -> bool:
        return any(attention.both_ways for attention in self.attentions)

    @property
    def last_cut(self) -> int:
        """A range of layers that begins after this one would lack the KV that some of them share."""
        cut = len(self.layers) - 1
        holders: dict[int, int] = {}
        for number, layer in enumerate(self.layers):
            if isinstance(layer.mixer, Attention) and layer.mixer.shares_kv:
                cut = min(cut, holders.get(layer.mixer.window, 0))
            elif isinstance(layer.mixer, Attention):
                holders[layer.mixer.window] = number
        return cut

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
        _check_width("hidden", self.width)
        _check_width("layer input", self.layer_input_width)
        for layer in self.layers:
            layer.mixer.check()
            if isinstance(layer.ffn, Experts):
                layer.ffn.check()
            elif not self.both_ways:
                _check_width("feed-forward", layer.ffn.width)


def _check_width(name: str, width: int) -> None:
    if width % 32:
        raise ModelError(f"its {name} width is {width}; only multiples of 32 are supported")


def _check_head_size(mixer: str, size: int, step: int, most: int) -> None:
    if size % step or size > most:
        raise ModelError(f"its {mixer} head size is {size}; only multiples of {step} up to {most} are supported")


def _check_sharing(mixer: str, count: int, name: str, shared_count: int, shared_name: str) -> None:
    if count % shared_count:
        raise ModelError(f"its {count} {mixer} {name} cannot be shared evenly among {shared_count} {shared_name}")
