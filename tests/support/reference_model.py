"""The forward pass in plain float32 NumPy: slow, obvious, and sharing no code with the engine."""

import math

import gguf
import numpy as np

from bonsaiq.models.architecture import Attention, DeltaNet, Experts, PairScaling, RopeScaling, Yarn
from bonsaiq.models.description import TensorType
from bonsaiq.models.roles import split_name

# Matrices are widened this many rows at a time and not kept, so that the 27B's widths need little memory.
_ROWS_AT_ONCE = 2048


def dequantise_blocks(kind, data):
    """The float32 weights that a run of whole blocks holds. The `gguf` package reads all but Bonsai's types."""
    if kind.name not in ("Q2_0", "PQ2_0", "PTQ1_0", "Q1_0"):
        return gguf.dequantize(data, gguf.GGMLQuantizationType[kind.name])

    blocks = data.reshape(-1, kind.value[1])
    if kind is TensorType.PTQ1_0:
        scales, runs = blocks[:, 26:], ((0, 16, 5), (16, 8, 5), (24, 2, 4))
        fractions = [blocks[:, at : at + size] * np.uint8(3**n) for at, size, digits in runs for n in range(digits)]
        codes = (np.hstack(fractions).astype(np.int16) * 3 >> 8) - 1
    elif kind is TensorType.Q1_0:
        scales, codes = blocks[:, :2], np.unpackbits(blocks[:, 2:], 1, bitorder="little").view(np.int8) * 2 - 1
    else:
        by_byte = ((np.arange(256)[:, None] >> np.array([0, 2, 4, 6]) & 3) - 1).astype(np.int8)
        scales, codes = blocks[:, :2], by_byte.view("<u4")[:, 0][blocks[:, 2:]].view(np.int8)
    return (codes * scales.copy().view("<f2").astype(np.float32)).ravel()


def dequantise(tensor, rows=slice(None)):
    """float32[rows, columns]. `rows` is a slice or a list."""
    size, numbers = tensor.size_bytes // tensor.rows, np.arange(tensor.rows)[rows]
    runs = [(numbers[0], len(numbers))] if isinstance(rows, slice) else [(number, 1) for number in numbers]
    stored = np.concatenate(
        [tensor.file.read(tensor.offset + int(first) * size, count * size) for first, count in runs]
    )
    return dequantise_blocks(tensor.type, stored).reshape(len(numbers), tensor.columns)


def hadamard_transform(x, block_size):
    """Each run of `block_size` values times the normalised Sylvester matrix, which is its own inverse."""
    index = np.arange(block_size)
    matrix = (-1.0) ** np.bitwise_count(index[:, None] & index) / np.sqrt(block_size)
    return (x.reshape(-1, block_size) @ matrix.astype(np.float32)).reshape(x.shape)


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _sigmoid(x):
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _silu(x):
    return x * _sigmoid(x)


ACTIVATIONS = {
    "identity": lambda x: x,
    "silu": _silu,
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf, [np.float32])(x / 2**0.5)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "tanh": np.tanh,
}


def _gated(activation, gate, up):
    if activation != "clamped_swiglu":
        return ACTIVATIONS[activation](gate) * up
    gate = np.minimum(gate, 7)
    return gate * _sigmoid(1.702 * gate) * (np.clip(up, -7, 7) + 1)


def _rms(x, epsilon):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


class ReferenceModel:
    def __init__(self, model):
        self.architecture, self.tensors, self.hadamard = model.architecture, model.tensors, model.hadamard
        self.head = f"blk.{len(model.architecture.layers)}."
        # By layer, the ascending ids of each row's experts. Those in `forced_experts` are taken in their place.
        self.chosen_experts, self.forced_experts = {}, {}
        self._places, self._kv_by_window = None, {}

    def logits(self, tokens, **inputs):
        """float32[len(tokens), vocab]: at each position, the logits for the next token."""
        logits = self._product("output.weight", self.hidden(tokens, **inputs)) * self.architecture.logit_scale
        return cap * np.tanh(logits / cap) if (cap := self.architecture.logit_cap) else logits

    def hidden(self, tokens, *, vectors=None, pair_at=0, places=None, image_rows=(), image_vectors=()):
        """The state that the output layer reads. The options are a `Span`'s."""
        a, self._places = self.architecture, places
        x = self._enter(tokens, pair_at) if vectors is None else vectors
        layer_inputs = self._layer_inputs(tokens, x) if a.layer_input_width else None
        for number, layer in enumerate(a.layers):
            block = f"blk.{number}."
            if number < len(image_vectors):
                x[image_rows] = image_vectors[number] + (x[image_rows] if number else 0)
            x = self._layer(block, layer, x)
            if a.layer_input_width:
                gate = self._product(block + "inp_gate.weight", x)
                added = self._product(
                    block + "proj.weight", _gated(layer.ffn.activation, gate, layer_inputs[:, number])
                )
                x = x + self._norm(block + "post_norm.weight", added)
            if layer.scaled_output:
                x = x * self._vector(block + "layer_output_scale.weight")
        return self._norm("output_norm.weight", x) if a.has_output_norm else x

    def project(self, number, x):
        spec, name = self.architecture.projections[number], f"projection.{number}"
        x = self._norm(name + ".norm.weight", x, spec.norm) if spec.norm else x
        return ACTIVATIONS[spec.activation](self._product(name + ".weight", x))

    def _enter(self, tokens, pair_at):
        a, index = self.architecture, np.arange(len(tokens))
        x = self.embed(tokens) * a.embedding_scale
        if a.position_rows:
            x += self.embed(index + a.first_position, "position_embd.weight")
        if a.type_rows:
            x += self.embed((index >= (pair_at or len(tokens))).astype(int), "token_types.weight")
        return self._norm("token_embd_norm.weight", x, a.embedding_norm) if a.embedding_norm else x

    def _layer_inputs(self, tokens, x):
        shape = (len(tokens), -1, self.architecture.layer_input_width)
        mixed = self._product("per_layer_model_proj.weight", x).reshape(shape) / x.shape[1] ** 0.5
        own = self.embed(tokens, "per_layer_token_embd.weight").reshape(shape) * shape[2] ** 0.5
        return (own + self._norm("per_layer_proj_norm.weight", mixed)) / 2**0.5

    def draft_logits(self, tokens, chained=0):
        """At each position, the MTP head's logits for the next token.

        The head reads a position's token and the trunk's state of the position before, which is zero at the start.
        The last `chained` positions read the head's own state in its place, as second and later drafts do.
        """
        states = np.pad(self.hidden(tokens)[: len(tokens) - 1 - chained], ((1, 0), (0, 0)))
        for _ in range(chained):
            states = np.vstack([states, self._head(tokens[: len(states)], states)[-1]])
        return self._product(self._heads_own("shared_head_head", "output.weight"), self._head(tokens, states))

    def embed(self, tokens, table="token_embd.weight"):
        rows = dequantise(self.tensors[table], list(tokens))
        if table == "token_embd.weight" and self.hadamard and self.hadamard.rotated_embedding:
            return self.hadamard.signs[rows.shape[1]] * hadamard_transform(rows, self.hadamard.block_size)
        return rows

    def _heads_own(self, name, otherwise):
        own = f"{self.head}nextn.{name}.weight"
        return own if own in self.tensors else otherwise

    def _head(self, tokens, states):
        embedded = self.embed(tokens, self._heads_own("embed_tokens", "token_embd.weight"))
        halves = (
            self._norm(self.head + "nextn.enorm.weight", embedded),
            self._norm(self.head + "nextn.hnorm.weight", states),
        )
        x = self._product(self.head + "nextn.eh_proj.weight", np.hstack(halves))
        x = self._layer(self.head, self.architecture.draft_head, x)
        return self._norm(self._heads_own("shared_head_norm", "output_norm.weight"), x)

    def _layer(self, block, layer, x):
        mix = {Attention: self._attention, DeltaNet: self._delta_net}.get(type(layer.mixer), self._short_conv)
        x = self._branch(block, layer, "attn_norm", "post_attention_norm", x, lambda u: mix(block, layer.mixer, u))
        if isinstance(layer.ffn, Experts):
            return self._branch(
                block, layer, "ffn_norm", "post_ffw_norm", x, lambda u: self._experts(block, layer, x, u)
            )
        return self._branch(block, layer, "ffn_norm", "post_ffw_norm", x, lambda u: self._dense(block, layer.ffn, u))

    def _branch(self, block, layer, norm, post_norm, x, function):
        if layer.norm_place == "after":
            return self._norm(f"{block}{norm}.weight", x + layer.residual_scale * function(x))
        y = function(self._norm(f"{block}{norm}.weight", x))
        y = self._norm(f"{block}{post_norm}.weight", y) if layer.norm_place == "around" else y
        return x + layer.residual_scale * y

    def _dense(self, block, ffn, u, suffix=""):
        up, gate = self._product(f"{block}ffn_up{suffix}.weight", u), f"{block}ffn_gate{suffix}.weight"
        hidden = (
            _gated(ffn.activation, self._product(gate, u), up)
            if gate in self.tensors
            else ACTIVATIONS[ffn.activation](up)
        )
        return self._product(f"{block}ffn_down{suffix}.weight", hidden)

    def _route(self, block, e, u):
        """Each row's weight for every expert."""
        scores, layer = self._product(block + "ffn_gate_inp.weight", u), split_name(block + "_")[0]
        weights = _sigmoid(scores) if e.sigmoid else np.exp(log_softmax(scores)).astype(np.float32)
        ranks = weights + self._vector(block + "exp_probs_b.bias") if e.choice_bias else scores
        self.chosen_experts[layer] = np.sort(np.argsort(-ranks, -1, kind="stable")[:, : e.used])
        ids = self.forced_experts.get(layer, self.chosen_experts[layer])
        weights = weights * (ids[:, :, None] == np.arange(e.count)).any(1)
        return e.weight_scale * weights / (weights.sum(-1, keepdims=True) + e.sum_epsilon if e.normalised else 1)

    def _expert_product(self, name, e, number, x):
        rows = self.tensors[name + ".weight"].rows // e.count
        y = x @ dequantise(self.tensors[name + ".weight"], slice(number * rows, (number + 1) * rows)).T
        return y + dequantise(self.tensors[name + ".bias"])[number] if e.bias else y

    def _experts(self, block, layer, x, u):
        e, routed, y = layer.ffn, u, np.zeros_like(u)
        if e.own_norms:
            scaled = _rms(x, layer.norm.epsilon) * self._vector(block + "ffn_gate_inp.scale") / x.shape[1] ** 0.5
            weights = self._route(block, e, scaled) * self._vector(block + "ffn_down_exps.scale")
            routed = self._norm(block + "pre_ffw_norm_2.weight", x)
        else:
            weights = self._route(block, e, u)
        for number in range(e.count):
            gate, up = (self._expert_product(f"{block}ffn_{part}_exps", e, number, routed) for part in ("gate", "up"))
            down = self._expert_product(block + "ffn_down_exps", e, number, _gated(e.activation, gate, up))
            y += weights[:, number, None] * down
        if not e.shared_width:
            return y
        shared = self._dense(block, e, u, "_shexp")
        if e.shared_gate:
            shared *= _sigmoid(self._product(block + "ffn_gate_inp_shexp.weight", u))
        if e.own_norms:
            return self._norm(block + "post_ffw_norm_1.weight", shared) + self._norm(
                block + "post_ffw_norm_2.weight", y
            )
        return y + shared

    def _rotated(self, name):
        return self.hadamard is not None and name in self.hadamard.rotated

    def _product(self, name, x):
        if self._rotated(name):
            x = hadamard_transform(self.hadamard.signs[x.shape[1]] * x, self.hadamard.block_size)
        tied = name == "output.weight" and name not in self.tensors
        tensor = self.tensors["token_embd.weight" if tied else name]
        starts = range(0, tensor.rows, _ROWS_AT_ONCE)
        y = np.hstack([x @ dequantise(tensor, slice(start, start + _ROWS_AT_ONCE)).T for start in starts])
        bias = name.replace(".weight", ".bias")
        return y + self._vector(bias) if bias in self.tensors else y

    def _vector(self, name):
        return dequantise(self.tensors[name])[0]

    def _norm(self, name, x, norm=None):
        a, (layer, _) = self.architecture, split_name(name)
        norm = norm or (a.output_norm if layer is None else a.all_layers[layer].norm)
        weights = self._vector(name) + (0 if "ssm_norm" in name else norm.offset)
        if (bias := name.replace(".weight", ".bias")) in self.tensors:
            return weights * _rms(x - x.mean(-1, keepdims=True), norm.epsilon) + self._vector(bias)
        return weights * _rms(x, norm.epsilon)

    def _frequencies(self, rope):
        pairs = np.arange(rope.dimensions // 2)
        frequencies = rope.base ** (-pairs / len(pairs))
        if rope.grid:
            frequencies = np.tile(frequencies[::2], 2)
        if "rope_freqs.weight" in self.tensors and not rope.ignores_rope_freqs:
            frequencies /= self._vector("rope_freqs.weight")
        if isinstance(rope.scaling, PairScaling):
            return frequencies / (rope.scaling.divisors or 1)
        if isinstance(s := rope.scaling, Yarn):
            return frequencies * np.interp(pairs, (s.ramp_start, s.ramp_end), (1, 1 / s.factor))
        if isinstance(s, RopeScaling) and s.original_context:
            turns = frequencies * s.original_context / (2 * np.pi)
            return frequencies * np.interp(turns, (s.low_freq_factor, s.high_freq_factor), (1 / s.factor, 1))
        return frequencies / s.factor if s else frequencies

    def _rope(self, rope, x):
        """x is [positions, heads, head size]."""
        if not rope.dimensions:
            return x
        pairs = np.arange(rope.dimensions // 2)
        axes = np.repeat([1, 2], len(pairs) // 2) if rope.grid else np.zeros_like(pairs)
        for axis, count in enumerate(rope.sections[1:], 1):
            axes[axis : 3 * count : 3] = axis
        positions = np.arange(len(x))[:, None] if self._places is None else self._places[:, axes]
        angles = (positions * self._frequencies(rope))[:, None]
        first, second = (2 * pairs, 2 * pairs + 1) if rope.adjacent else (pairs, pairs + len(pairs))
        magnitude = getattr(rope.scaling, "magnitude", 1)
        points = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles) * magnitude
        turned = x.copy()
        turned[..., first], turned[..., second] = points.real, points.imag
        return turned

    def _keys_and_values(self, block, a, u):
        k = self._product(block + "attn_k.weight", u).reshape(len(u), a.kv_heads, -1)
        v = k if a.values_from_keys else self._product(block + "attn_v.weight", u).reshape(k.shape)
        if a.value_norm:
            v = _rms(v, self.architecture.layers[split_name(block + "_")[0]].norm.epsilon)
        return self._rope(a.rope, self._norm(block + "attn_k_norm.weight", k) if a.qk_norm else k), v

    def _attention(self, block, a, u):
        n = len(u)
        q, gate = np.split(self._product(block + "attn_q.weight", u).reshape(n, a.heads, -1), [a.head_size], -1)
        q = self._rope(a.rope, self._norm(block + "attn_q_norm.weight", q) if a.qk_norm else q)
        if a.query_growth:
            q = q * (1 + a.query_growth * np.log1p(np.arange(n, dtype=np.float32) // a.growth_period))[:, None, None]
        if not a.shares_kv:
            self._kv_by_window[a.window] = self._keys_and_values(block, a, u)
        k, v = self._kv_by_window[a.window]

        out, seen = np.empty_like(q), a.both_ways | np.tri(n, dtype=bool) & ~np.tri(n, k=-(a.window or n), dtype=bool)
        sinks = self._vector(block + "attn_sinks.weight") if a.sinks else np.full(a.heads, -np.inf, np.float32)
        for head in range(a.heads):
            kv_head = head // (a.heads // a.kv_heads)
            scores = np.where(seen, q[:, head] @ k[:, kv_head].T * (a.score_scale or a.head_size**-0.5), -np.inf)
            largest = scores.max(-1, keepdims=True)
            weights = np.exp(scores - largest)
            out[:, head] = weights @ v[:, kv_head] / (weights.sum(-1, keepdims=True) + np.exp(sinks[head] - largest))
        if a.gated:
            out *= _sigmoid(gate)
        return self._product(block + "attn_output.weight", out.reshape(n, -1))

    def _convolve(self, name, x):
        taps = dequantise(self.tensors[name]).T
        padded = np.pad(x, ((len(taps) - 1, 0), (0, 0)))
        return sum(padded[tap : tap + len(x)] * weights for tap, weights in enumerate(taps))

    def _short_conv(self, block, _, u):
        b, c, x = np.split(self._product(block + "shortconv.in_proj.weight", u), 3, -1)
        return self._product(
            block + "shortconv.out_proj.weight", c * self._convolve(block + "shortconv.conv.weight", b * x)
        )

    def _delta_net(self, block, d, u):
        n = len(u)
        beta = _sigmoid(self._product(block + "ssm_beta.weight", u))
        rate = np.logaddexp(0, self._product(block + "ssm_alpha.weight", u) + self._vector(block + "ssm_dt.bias"))
        in_logs = block + "ssm_a_log" in self.tensors
        decay = np.exp(
            rate * (-np.exp(self._vector(block + "ssm_a_log")) if in_logs else self._vector(block + "ssm_a"))
        )

        mixed = _silu(self._convolve(block + "ssm_conv1d.weight", self._product(block + "attn_qkv.weight", u)))
        q, k, v = np.split(mixed.reshape(n, -1, d.head_size), [d.key_heads, 2 * d.key_heads], 1)
        heads = np.arange(d.value_heads)
        key_head = heads // (d.value_heads // d.key_heads) if d.grouped_heads else heads % d.key_heads
        q, k = ((y / np.sqrt((y * y).sum(-1, keepdims=True) + 1e-6))[:, key_head] for y in (q, k))
        q /= d.head_size**0.5

        state, out = np.zeros((d.value_heads, d.head_size, d.head_size), np.float32), np.empty_like(v)
        for t in range(n):
            state *= decay[t, :, None, None]
            delta = beta[t, :, None, None] * (v[t, :, None] - k[t, :, None] @ state)
            state += k[t, :, :, None] * delta
            out[t] = (q[t, :, None] @ state)[:, 0]

        gate = _silu(self._product(block + "attn_gate.weight", u)).reshape(out.shape)
        out = self._norm(block + "ssm_norm.weight", out) * gate
        if self._rotated(block + "ssm_out.weight") and self.hadamard.grouped_values:
            out = out.reshape(n, -1, d.key_heads, d.head_size).swapaxes(1, 2)
        return self._product(block + "ssm_out.weight", out.reshape(n, -1))
