"""Elementwise functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from intent.tracing import trees
from intent.tracing.scopes import fail
from intent.tracing.tensor import DTypeLike, Tensor, as_dtype, common_dtype, convert, elementwise, operand, tensor
from intent.tracing.tensor import select as select_tensor
from lowering import build, ops
from lowering.ir.types import BOOL


def _unary(op: ops.Function) -> Callable[[Any], Tensor]:
    def function(x: Any) -> Tensor:
        return elementwise(op, x)

    function.__name__ = function.__qualname__ = op.name
    return function


exp, expm1, log, log2, log1p = map(_unary, (ops.EXP, ops.EXPM1, ops.LOG, ops.LOG2, ops.LOG1P))
sin, cos, sigmoid, erf, sqrt, rsqrt = map(_unary, (ops.SIN, ops.COS, ops.SIGMOID, ops.ERF, ops.SQRT, ops.RSQRT))
abs, floor, ceil, round = map(_unary, (ops.ABS, ops.FLOOR, ops.CEIL, ops.ROUND))


def exp2(x: Any, *, approximate: bool = False, flush_to_zero: bool = False) -> Tensor:
    """`2 ** x`. The hints are ignored."""
    return elementwise(ops.EXP2, x)


def tanh(x: Any, *, approximate: bool = False, flush_to_zero: bool = False) -> Tensor:
    """The hyperbolic tangent. The hints are ignored."""
    return elementwise(ops.TANH, x)


def select(condition: Any, a: Any, b: Any) -> Any:
    """`a` where `condition` holds, else `b`; field by field for records. A zero chosen here is a strong zero."""
    others = trees.matching(b, a, "the second branch of select", "the first")
    return trees.rebuild(a, (select_tensor(condition, x, y) for x, y in zip(trees.leaves(a).values(), others)))


where = select


def cast(x: Any, dtype: DTypeLike) -> Tensor:
    """Floats round to nearest even. To an integer they truncate and saturate, and NaN gives 0. Integers wrap."""
    x, dtype = operand(x), as_dtype(dtype)
    return Tensor(build.const(x, dtype) if isinstance(x, int) else convert(x, dtype))


def bitcast(x: Any, dtype: DTypeLike) -> Tensor:
    node, dtype = tensor(x).node, as_dtype(dtype)
    if node.dtype.bits != dtype.bits or BOOL in (node.dtype, dtype):
        fail(f"cannot bitcast {node.dtype} to {dtype}: both must be numbers of one width")
    return Tensor(node if node.dtype is dtype else build.bitcast(node, dtype))


def stop_gradient(x: Any) -> Any:
    return trees.mapped(lambda leaf: elementwise(ops.STOP_GRADIENT, leaf), x)


def fma(a: Any, b: Any, c: Any) -> Tensor:
    """`a * b + c`, rounded once where the hardware can."""
    floats = common_dtype(*map(operand, (a, b, c))).is_float
    return elementwise(ops.FMA, a, b, c) if floats else tensor(a) * b + c


def maximum(a: Any, b: Any) -> Tensor:
    """The greater operand, or NaN if either is."""
    return elementwise(ops.MAXIMUM, a, b)


def minimum(a: Any, b: Any) -> Tensor:
    """The lesser operand, or NaN if either is."""
    return elementwise(ops.MINIMUM, a, b)


def isnan(x: Any) -> Tensor:
    return tensor(x) != x


def isfinite(x: Any) -> Tensor:
    x = tensor(x)
    return abs(x) < float("inf") if x.dtype.has_infinity else x == x


def isinf(x: Any) -> Tensor:
    return ~(isfinite(x) | isnan(x))


def maximum_num(a: Any, b: Any) -> Tensor:
    """The greater operand, ignoring a NaN."""
    return select_tensor(isnan(a), _opaque(b), select_tensor(isnan(b), _opaque(a), maximum(a, b)))


def minimum_num(a: Any, b: Any) -> Tensor:
    """The lesser operand, ignoring a NaN."""
    return select_tensor(isnan(a), _opaque(b), select_tensor(isnan(b), _opaque(a), minimum(a, b)))


def _opaque(x: Any) -> Any:
    """Keeps a zero that the user did not select from being a strong one."""
    return x if isinstance(x, int | float) and x != 0 else elementwise(ops.OPAQUE, x)


def clamp(x: Any, low: Any, high: Any) -> Tensor:
    """`minimum(maximum(x, low), high)`. A bound of None is left out."""
    x = tensor(x) if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def sign(x: Any) -> Tensor:
    """-1, 0 or 1, and NaN for NaN."""
    x = stop_gradient(x)
    return select_tensor(x > 0, 1, x if x.dtype.kind == "unsigned" else select_tensor(x < 0, -1, x))


def div_trunc(a: Any, b: Any) -> Tensor:
    """The quotient, rounded toward zero."""
    if common_dtype(operand(a), operand(b)).is_float:
        exact = elementwise(ops.DIV, a, b)
        return select_tensor(exact < 0, ceil(exact), floor(exact))
    quotient = elementwise(ops.FLOORDIV, a, b)
    return select_tensor((quotient < 0) & (elementwise(ops.MOD, a, b) != 0), quotient + 1, quotient)
