"""The language of kernels: `import intent.language as I`. `spec/language.md` defines it."""

import math as _math

from intent.language import random
from intent.language.annotations import Constexpr, In, InOut, Out
from intent.language.contractions import dot, einsum, matmul, matvec, outer, vecmat
from intent.language.debugging import print
from intent.language.math import (
    abs, bitcast, cast, ceil, clamp, cos, div_trunc, erf, exp, exp2, expm1, floor, fma, isfinite, isnan, log, log1p,
    log2, maximum, maximum_num, minimum, minimum_num, round, rsqrt, select, sigmoid, sign, sin, sqrt, stop_gradient,
    tanh,
)  # fmt: skip
from intent.language.memory import gather, scatter_reduce, scatter_unique
from intent.language.reductions import arg_reduce, cummax, cummin, cumprod, cumsum, reduce
from intent.language.regions import region_fold, region_scan, scan
from intent.language.shapes import broadcast_to, concatenate, domain, flip, full, indices, pad, reshape, stack, transpose, zeros
from intent.tracing.domain import parallel
from intent.tracing.tensor import Tensor
from intent.tracing.trees import Record as record
from lowering.ir import types as _types

inf = _math.inf
LOG2E = _math.log2(_math.e)
bool, index = _types.BOOL, _types.INDEX
i8, i16, i32, i64 = _types.I8, _types.I16, _types.I32, _types.I64
u8, u16, u32, u64 = _types.U8, _types.U16, _types.U32, _types.U64
f16, bf16, f32, f64 = _types.F16, _types.BF16, _types.F32, _types.F64

__all__ = [
    "LOG2E", "Constexpr", "In", "InOut", "Out", "Tensor", "abs", "arg_reduce", "bf16", "bitcast", "bool",
    "broadcast_to", "cast", "ceil", "clamp", "concatenate", "cos", "cummax", "cummin", "cumprod", "cumsum",
    "div_trunc", "domain", "dot", "einsum", "erf", "exp", "exp2", "expm1", "f16", "f32", "f64", "flip", "floor", "fma",
    "full", "gather", "i8", "i16", "i32", "i64", "index", "indices", "inf", "isfinite", "isnan", "log", "log1p",
    "log2", "matmul", "matvec", "maximum", "maximum_num", "minimum", "minimum_num", "outer", "pad", "parallel",
    "print", "random", "record", "reduce", "region_fold", "region_scan", "reshape", "round", "rsqrt", "scan",
    "scatter_reduce", "scatter_unique", "select", "sigmoid", "sign", "sin", "sqrt", "stack", "stop_gradient", "tanh",
    "transpose", "u8", "u16", "u32", "u64", "vecmat", "zeros",
]  # fmt: skip
