// Every kernel that is written once for all instruction sets. Include it after the set's vector header. The table also
// takes int_tile() and unpack(), which the SIMD sets get from int_tile.h. Each set adds its float_tile().
#pragma once

#include "backends/cpu/kernels/generic/activations.h"
#include "backends/cpu/kernels/generic/delta_net.h"
#include "backends/cpu/kernels/generic/math.h"
#include "backends/cpu/kernels/generic/rows.h"
#include "backends/cpu/kernels/generic/softmax.h"

#define GENERIC_KERNELS                                                                                                \
    .int_tile = int_tile, .unpack = unpack, .quantize = quantize, .write_sums = write_sums, .dot = dot,                \
    .multiply = multiply, .scale = scale, .blend = blend, .rms_norm = rms_norm, .layer_norm = layer_norm,              \
    .activate = activate, .sigmoid_gate = sigmoid_gate, .hadamard = hadamard, .max = max, .exp_sum = exp_sum,          \
    .convolve = convolve, .delta_rule = delta_rule, .weigh = weigh
