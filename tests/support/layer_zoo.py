"""Small architectures that between them use every field of a layer."""

from dataclasses import replace

import numpy as np

from bonsaiq.models.architecture import (
    NO_ROPE,
    Architecture,
    Attention,
    DeltaNet,
    DenseFfn,
    Experts,
    LayerSpec,
    Norm,
    PairScaling,
    Projection,
    Rope,
    ShortConv,
    Yarn,
)
from tests.support.engines import random_model

WIDTH = 64
_RMS, _CENTRED = Norm(1e-5), Norm(1e-6, centred=True)
_PLAIN, _DENSE = Attention(4, 2, 32, Rope(32, 1e4)), DenseFfn(96)


def _decoder(*layers, **fields):
    return Architecture("zoo", WIDTH, 768, layers, _RMS, 8.0, **fields)


def _sinks():
    attention = replace(
        _PLAIN, rope=Rope(32, 1e5, scaling=Yarn(32.0, 2.09, 7.4, 1.35)), bias=True, output_bias=True, sinks=True
    )
    experts = Experts(6, 2, 32, "clamped_swiglu", bias=True)
    return _decoder(*(LayerSpec(replace(attention, window=window), experts, _RMS) for window in (24, 0, 300, 1)))


def _norms_around():
    local = Attention(2, 1, 64, Rope(64, 1e4, ignores_rope_freqs=True), qk_norm=True, window=70, value_norm=True)
    wide = Attention(2, 1, 512, Rope(512, 1e6), qk_norm=True, value_norm=True, values_from_keys=True)
    experts = Experts(5, 2, 32, "gelu_tanh", shared_width=64, own_norms=True)
    layer = LayerSpec(
        local, DenseFfn(96, "gelu_tanh"), Norm(1e-6, offset=-0.25), norm_place="around", scaled_output=True
    )
    return _decoder(
        replace(layer, ffn=replace(experts, own_norms=False)),
        replace(layer, ffn=experts),
        replace(layer, mixer=wide),
        replace(layer, mixer=replace(local, shares_kv=True)),
        replace(layer, mixer=replace(wide, shares_kv=True)),
        logit_cap=2.0,
        layer_input_width=32,
    )


def _convolutions():
    experts = Experts(7, 3, 64, sigmoid=True, sum_epsilon=0.1, weight_scale=1.8, choice_bias=True)
    stretched = Rope(24, 1e4, scaling=PairScaling(tuple(np.linspace(1, 9, 12)), 1.2))
    return _decoder(
        LayerSpec(ShortConv(3), _DENSE, _RMS),
        LayerSpec(replace(_PLAIN, rope=NO_ROPE), experts, _RMS, 0.5),
        LayerSpec(ShortConv(2), Experts(4, 4, 32, normalised=False), _RMS),
        LayerSpec(
            replace(_PLAIN, rope=stretched, query_growth=0.3, growth_period=50),
            DenseFfn(32, "gelu", bias=True),
            _CENTRED,
        ),
    )


def _shared_expert():
    experts = Experts(40, 4, 32, shared_width=96, shared_gate=True)
    attention = replace(_PLAIN, rope=Rope(16, 1e3, sections=(3, 3, 2)), gated=True, qk_norm=True)
    return _decoder(
        LayerSpec(DeltaNet(1, 2, 32, 4), experts, _RMS),
        LayerSpec(attention, Experts(8, 2, 32, normalised=False, shared_width=32), _RMS, 0.7),
        LayerSpec(attention, experts, _RMS),
    ).with_draft_head()


def _encoder():
    attention = Attention(2, 2, 32, NO_ROPE, bias=True, output_bias=True, both_ways=True)
    bert = LayerSpec(attention, DenseFfn(96, "gelu", ungated=True, bias=True), _CENTRED, norm_place="after")
    nomic = replace(bert, mixer=Attention(4, 2, 16, Rope(16, 1e3), both_ways=True), ffn=_DENSE)
    head = Projection(WIDTH, WIDTH, bias=True, activation="tanh"), Projection(WIDTH, 1, bias=True)
    tables = {"position_rows": 702, "first_position": 2, "type_rows": 2, "embedding_norm": _CENTRED}
    return Architecture("zoo", WIDTH, 768, (bert, nomic, bert), _CENTRED, projections=head, **tables)


def _tower():
    attention = Attention(4, 4, 72, Rope(72, 1e4, grid=True), bias=True, output_bias=True, both_ways=True)
    layer = LayerSpec(attention, DenseFfn(75, "gelu_tanh", ungated=True, bias=True), _CENTRED)
    ends = Projection(588, WIDTH, bias=True), Projection(4 * WIDTH, 1100, activation="gelu", norm=_CENTRED)
    return Architecture("zoo", WIDTH, 0, (layer, layer), _CENTRED, projections=ends)


DECODERS = {
    "sinks": _sinks(),
    "norms around": _norms_around(),
    "convolutions": _convolutions(),
    "shared expert": _shared_expert(),
}
ENCODER, TOWER = _encoder(), _tower()
# Values that random ones are too small for: sinks that matter, and gates and ups that reach their clamps.
_GIVEN = {
    "sinks": {
        "attn_sinks": [-1, 0, 2, 4],
        "ffn_gate_exps.bias": np.linspace(-3, 8, 32),
        "ffn_up_exps.bias": np.linspace(8, -8, 32),
    },
    "norms around": {"rope_freqs": [1] * 64 + [1e30] * 192},
}


def zoo_model(folder, name):
    return random_model(folder, DECODERS[name], **_GIVEN.get(name, {}))
