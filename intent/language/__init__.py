"""The language of kernels: `import intent.language as I`. `spec/language.md` defines it."""

# ruff: noqa: I001 (one name a line would take three screens)
import math as _math
import typing as _typing

from intent.language import random
from intent.language.advice import advice_for as _advice_for
from intent.language.annotations import Constexpr, Constraints as constraints, Enum, In, InOut, Out
from intent.language.contractions import dot, einsum, matmul, matvec, outer, vecmat
from intent.language.debugging import assume_in_bounds, print
from intent.language.dialect import add, atomic, fdiv, join, mask, mutable_load, store
from intent.language.groups import members, ragged
from intent.language.math import (
    abs, atan, atan2, bitcast, cast, ceil, clamp, cos, div_trunc, erf, exp, exp2, expm1, floor, fma, fmax, fmin,
    isfinite, isinf, isnan, log, log1p, log2, maximum, maximum_num, minimum, minimum_num, round, rsqrt, select, sigmoid,
    sign, sin, sqrt, stop_gradient, tanh, where,
)  # fmt: skip
from intent.language.memory import gather, scatter_reduce, scatter_unique
from intent.language.ordering import argsort, sort, top_k
from intent.language.reductions import arg_reduce, argmax, argmin, cummax, cummin, cumprod, cumsum, reduce
from intent.language.regions import region_fold, region_scan, scan
from intent.language.scratch import buffer
from intent.language.shapes import (
    arange, broadcast_to, concatenate, domain, eye, flip, full, full_like, indices, ones, ones_like, pad, repeat,
    reshape, split, stack, swapaxes, transpose, tril, triu, zeros, zeros_like,
)  # fmt: skip
from intent.language.statistics import logaddexp, logsumexp, softmax, softplus, var
from intent.language.triangular import solve_triangular
from intent.tracing import scopes as _scopes
from intent.tracing.domain import Parallel as parallel
from intent.tracing.foreign import from_jax
from intent.tracing.tensor import LANGUAGE as _LANGUAGE, Tensor
from intent.tracing.trees import Record as record
from lowering.ir import types as _types

inf, nan, pi = _math.inf, _math.nan, _math.pi
LOG2E, LN2 = _math.log2(_math.e), _math.log(2)

if _typing.TYPE_CHECKING:
    # Annotations must name classes, so editors see each dtype as the class of tensors.
    bool: _typing.TypeAlias = Tensor
    index: _typing.TypeAlias = Tensor
    i8: _typing.TypeAlias = Tensor
    i16: _typing.TypeAlias = Tensor
    i32: _typing.TypeAlias = Tensor
    i64: _typing.TypeAlias = Tensor
    u8: _typing.TypeAlias = Tensor
    u16: _typing.TypeAlias = Tensor
    u32: _typing.TypeAlias = Tensor
    u64: _typing.TypeAlias = Tensor
    f8e4m3fn: _typing.TypeAlias = Tensor
    f8e5m2: _typing.TypeAlias = Tensor
    f16: _typing.TypeAlias = Tensor
    bf16: _typing.TypeAlias = Tensor
    f32: _typing.TypeAlias = Tensor
    f64: _typing.TypeAlias = Tensor
else:
    globals().update(_types.DTYPES)

    def __getattr__(name: str) -> _typing.NoReturn:
        known = [*__all__, *(f"reduce.{own}" for own in dir(reduce) if not own.startswith("_"))]
        raise _scopes.NoSuchName(f"the language has no I.{name}; {_advice_for(name, known)}", _scopes.user_line())


__all__ = [
    "LN2", "LOG2E", "Constexpr", "Enum", "In", "InOut", "Out", "Tensor", "abs", "add", "arange", "arg_reduce", "argmax",
    "argmin", "argsort", "assume_in_bounds", "atan", "atan2", "atomic", "bf16", "bitcast", "bool", "broadcast_to",
    "buffer", "cast", "ceil", "clamp", "concatenate", "constraints", "cos", "cummax", "cummin", "cumprod", "cumsum",
    "div_trunc", "domain", "dot", "einsum", "erf", "exp", "exp2", "expm1", "eye", "f8e4m3fn", "f8e5m2", "f16", "f32",
    "f64", "fdiv", "flip", "floor", "fma", "fmax", "fmin", "from_jax", "full", "full_like", "gather", "i8", "i16",
    "i32", "i64", "index", "indices", "inf", "isfinite", "isinf", "isnan", "join", "log", "log1p", "log2", "logaddexp",
    "logsumexp", "mask", "matmul", "matvec", "maximum", "maximum_num", "members", "minimum", "minimum_num",
    "mutable_load", "nan", "ones", "ones_like", "outer", "pad", "parallel", "pi", "print", "ragged", "random", "record",
    "reduce", "region_fold", "region_scan", "repeat", "reshape", "round", "rsqrt", "scan", "scatter_reduce",
    "scatter_unique", "select", "sigmoid", "sign", "sin", "softmax", "softplus", "solve_triangular", "sort", "split",
    "sqrt", "stack", "stop_gradient", "store", "swapaxes", "tanh", "top_k", "transpose", "tril", "triu", "u8", "u16",
    "u32", "u64", "var", "vecmat", "where", "zeros", "zeros_like",
]  # fmt: skip
_LANGUAGE.update((_name, globals()[_name]) for _name in __all__)
