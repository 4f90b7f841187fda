"""The forward pass in plain float32 NumPy: slow, obvious, and sharing no code with the engine."""

import gguf
import numpy as np

from bonsaiq.models.architecture import Attention, RopeScaling, Yarn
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
    mapped = np.memmap(tensor.path, np.uint8, "r", tensor.offset, (tensor.size_bytes,))
    stored = np.array(mapped.reshape(tensor.rows, -1)[rows])
    return dequantise_blocks(tensor.type, stored.ravel()).reshape(len(stored), tensor.columns)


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


class ReferenceModel:
    def __init__(self, model):
        self.architecture, self.tensors, self.hadamard = model.architecture, model.tensors, model.hadamard
        self.head = f"blk.{len(model.architecture.layers)}."

    def logits(self, tokens):
        """float32[len(tokens), vocab]: at each position, the logits for the next token."""
        return self._product("output.weight", self.hidden(tokens)) * self.architecture.logit_scale

    def hidden(self, tokens):
        """The state that the output layer reads."""
        x = self.embed(tokens) * self.architecture.embedding_scale
        for number, layer in enumerate(self.architecture.layers):
            x = self._layer(f"blk.{number}.", layer, x)
        return self._norm("output_norm.weight", x)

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
        mixer = self._attention if isinstance(layer.mixer, Attention) else self._delta_net
        x = x + layer.residual_scale * mixer(block, layer.mixer, self._norm(block + "attn_norm.weight", x))
        u = self._norm(block + "ffn_norm.weight", x)
        gated = _silu(self._product(block + "ffn_gate.weight", u)) * self._product(block + "ffn_up.weight", u)
        return x + layer.residual_scale * self._product(block + "ffn_down.weight", gated)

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

    def _norm(self, name, x):
        a, (layer, _) = self.architecture, split_name(name)
        norm = a.output_norm if layer is None else a.all_layers[layer].norm
        weights = self._vector(name) + (0 if "ssm_norm" in name else norm.offset)
        return weights * x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.epsilon)

    def _frequencies(self, rope):
        pairs = np.arange(rope.dimensions // 2)
        frequencies = rope.base ** (-pairs / len(pairs))
        if "rope_freqs.weight" in self.tensors:
            frequencies /= self._vector("rope_freqs.weight")
        if isinstance(s := rope.scaling, Yarn):
            return frequencies * np.interp(pairs, (s.ramp_start, s.ramp_end), (1, 1 / s.factor))
        if isinstance(s, RopeScaling) and s.original_context:
            turns = frequencies * s.original_context / (2 * np.pi)
            return frequencies * np.interp(turns, (s.low_freq_factor, s.high_freq_factor), (1 / s.factor, 1))
        return frequencies / s.factor if s else frequencies

    def _rope(self, rope, x):
        """x is [positions, heads, head size]."""
        angles, pairs = np.arange(len(x))[:, None, None] * self._frequencies(rope), np.arange(rope.dimensions // 2)
        first, second = (2 * pairs, 2 * pairs + 1) if rope.adjacent else (pairs, pairs + len(pairs))
        magnitude = rope.scaling.magnitude if isinstance(rope.scaling, Yarn) else 1
        points = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles) * magnitude
        turned = x.copy()
        turned[..., first], turned[..., second] = points.real, points.imag
        return turned

    def _attention(self, block, a, u):
        n = len(u)
        q, gate = np.split(self._product(block + "attn_q.weight", u).reshape(n, a.heads, -1), [a.head_size], -1)
        k, v = (self._product(f"{block}attn_{name}.weight", u).reshape(n, a.kv_heads, -1) for name in "kv")
        if a.qk_norm:
            q, k = self._norm(block + "attn_q_norm.weight", q), self._norm(block + "attn_k_norm.weight", k)
        q, k = self._rope(a.rope, q), self._rope(a.rope, k)

        out, causal = np.empty_like(q), np.tri(n, dtype=bool)
        for head in range(a.heads):
            kv_head = head // (a.heads // a.kv_heads)
            scores = np.where(causal, q[:, head] @ k[:, kv_head].T * (a.score_scale or a.head_size**-0.5), -np.inf)
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            out[:, head] = weights @ v[:, kv_head] / weights.sum(-1, keepdims=True)
        if a.gated:
            out *= _sigmoid(gate)
        return self._product(block + "attn_output.weight", out.reshape(n, -1))

    def _delta_net(self, block, d, u):
        n = len(u)
        beta = _sigmoid(self._product(block + "ssm_beta.weight", u))
        rate = np.logaddexp(0, self._product(block + "ssm_alpha.weight", u) + self._vector(block + "ssm_dt.bias"))
        in_logs = block + "ssm_a_log" in self.tensors
        decay = np.exp(
            rate * (-np.exp(self._vector(block + "ssm_a_log")) if in_logs else self._vector(block + "ssm_a"))
        )

        padded = np.pad(self._product(block + "attn_qkv.weight", u), ((d.conv_kernel - 1, 0), (0, 0)))
        taps = dequantise(self.tensors[block + "ssm_conv1d.weight"])
        mixed = _silu(sum(padded[tap : tap + n] * taps[:, tap] for tap in range(d.conv_kernel)))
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
