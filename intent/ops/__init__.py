"""A neural network's operators, each a short kernel. `docs/operators.md` lists them."""

# ruff: noqa: I001 (one name a line would take two screens)
from intent.ops.integers import dequantize, fake_quantize, fixed_divide, fixed_multiply, int8_matmul, quantize
from intent.ops.layout import concatenate, narrow, pad, reverse, rotary, transpose
from intent.ops.norms import group_norm, layer_norm, log_softmax, rms_norm, softmax
from intent.ops.pointwise import (
    add, cast, clamp, compare, divide, exp, fma, full, gelu, maximum, minimum, multiply, relu, sigmoid, silu,
    stop_gradient, subtract, tanh, where,
)  # fmt: skip
from intent.ops.products import grouped_matmul, matmul
from intent.ops.quantized import QuantizedWeights, quantize_weights, quantized_linear
from intent.ops.reductions import argmax, argmin, cummax, cumprod, cumsum, max, mean, min, sum
from intent.ops.windows import avg_pool, convolution, im2col, max_pool

__all__ = [
    "QuantizedWeights", "add", "argmax", "argmin", "avg_pool", "cast", "clamp", "compare", "concatenate", "convolution",
    "cummax", "cumprod", "cumsum", "dequantize", "divide", "exp", "fake_quantize", "fixed_divide", "fixed_multiply",
    "fma", "full", "gelu", "group_norm", "grouped_matmul", "im2col", "int8_matmul", "layer_norm", "log_softmax",
    "matmul", "max", "max_pool", "maximum", "mean", "min", "minimum", "multiply", "narrow", "pad", "quantize",
    "quantize_weights", "quantized_linear", "relu", "reverse", "rms_norm", "rotary", "sigmoid", "silu", "softmax",
    "stop_gradient", "subtract", "sum", "tanh", "transpose", "where",
]  # fmt: skip
