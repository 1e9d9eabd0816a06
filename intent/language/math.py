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


def _unary(op: ops.Function, doc: str) -> Callable[[Any], Tensor]:
    def function(x: Any) -> Tensor:
        return elementwise(op, x)

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = doc
    return function


exp = _unary(ops.EXP, "`e ** x`.")
expm1 = _unary(ops.EXPM1, "`exp(x) - 1`, with all its digits where `x` is near 0.")
log = _unary(ops.LOG, "The natural logarithm: -inf at 0, and NaN below.")
log2 = _unary(ops.LOG2, "The logarithm to base 2: -inf at 0, and NaN below.")
log1p = _unary(ops.LOG1P, "`log(1 + x)`, with all its digits where `x` is near 0.")
sin = _unary(ops.SIN, "The sine of an angle in radians.")
cos = _unary(ops.COS, "The cosine of an angle in radians.")
atan = _unary(ops.ATAN, "The angle in [-pi / 2, pi / 2] whose tangent is `x`.")
sigmoid = _unary(ops.SIGMOID, "`1 / (1 + exp(-x))`.")
erf = _unary(ops.ERF, "The error function, which rises from -1 to 1.")
sqrt = _unary(ops.SQRT, "The square root, or NaN for a negative number.")
rsqrt = _unary(ops.RSQRT, "`1 / sqrt(x)`.")
abs = _unary(ops.ABS, "The absolute value. Its derivative at 0 is 1.")
floor = _unary(ops.FLOOR, "The greatest whole number that is not above `x`, in the type of `x`.")
ceil = _unary(ops.CEIL, "The least whole number that is not below `x`, in the type of `x`.")
round = _unary(ops.ROUND, "The nearest whole number, in the type of `x`. A tie goes to the even one.")


def atan2(y: Any, x: Any) -> Tensor:
    """The angle of the point `(x, y)`, in [-pi, pi], as in NumPy."""
    return elementwise(ops.ATAN2, y, x)


def exp2(x: Any, *, approximate: bool = False, flush_to_zero: bool = False) -> Tensor:
    """`2 ** x`. `approximate` and `flush_to_zero` are accepted, and change nothing."""
    return elementwise(ops.EXP2, x)


def tanh(x: Any, *, approximate: bool = False, flush_to_zero: bool = False) -> Tensor:
    """The hyperbolic tangent. `approximate` and `flush_to_zero` are accepted, and change nothing."""
    return elementwise(ops.TANH, x)


def select(condition: Any, a: Any, b: Any) -> Any:
    """`a` where `condition` holds, else `b`; field by field for records. A zero chosen here is a strong zero."""
    others = trees.matching(b, a, "the second branch of select", "the first")
    return trees.rebuild(a, (select_tensor(condition, x, y) for x, y in zip(trees.leaves(a).values(), others)))


where = select


def cast(x: Any, dtype: DTypeLike) -> Tensor:
    """`x` as another type.

    Floats round to nearest even. To an integer they truncate and saturate, and NaN gives 0. Integers wrap.
    """
    x, dtype = operand(x), as_dtype(dtype)
    return Tensor(build.const(x, dtype) if isinstance(x, int) else convert(x, dtype))


def bitcast(x: Any, dtype: DTypeLike) -> Tensor:
    """The same bits, read as another type of the same width. It has no derivative."""
    node, dtype = tensor(x).node, as_dtype(dtype)
    if node.dtype.bits != dtype.bits or BOOL in (node.dtype, dtype):
        fail(f"cannot bitcast {node.dtype} to {dtype}: both must be numbers of one width")
    return Tensor(node if node.dtype is dtype else build.bitcast(node, dtype))


def stop_gradient(x: Any) -> Any:
    """`x` itself, with a derivative of zero; field by field for records."""
    return trees.mapped(lambda leaf: elementwise(ops.STOP_GRADIENT, leaf), x)


def fma(a: Any, b: Any, c: Any) -> Tensor:
    """`a * b + c`, rounded once where the hardware can."""
    return elementwise(ops.FMA, a, b, c) if _are_floats(a, b, c) else tensor(a) * b + c


def maximum(a: Any, b: Any) -> Tensor:
    """The greater operand, or NaN if either is."""
    return elementwise(ops.MAXIMUM, a, b)


def minimum(a: Any, b: Any) -> Tensor:
    """The lesser operand, or NaN if either is."""
    return elementwise(ops.MINIMUM, a, b)


def isnan(x: Any) -> Tensor:
    """Whether each element is NaN."""
    return tensor(x) != x


def isfinite(x: Any) -> Tensor:
    """Whether each element is neither NaN nor infinite."""
    x = tensor(x)
    return abs(x) < float("inf") if x.dtype.has_infinity else x == x


def isinf(x: Any) -> Tensor:
    """Whether each element is inf or -inf."""
    return ~(isfinite(x) | isnan(x))


def fmax(a: Any, b: Any) -> Tensor:
    """The greater operand. If one is NaN, the other."""
    return elementwise(ops.FMAX, a, b) if _are_floats(a, b) else maximum(a, b)


def fmin(a: Any, b: Any) -> Tensor:
    """The lesser operand. If one is NaN, the other."""
    return elementwise(ops.FMIN, a, b) if _are_floats(a, b) else minimum(a, b)


maximum_num, minimum_num = fmax, fmin


def _are_floats(*operands: Any) -> bool:
    return common_dtype(*map(operand, operands)).is_float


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
    if _are_floats(a, b):
        exact = elementwise(ops.DIV, a, b)
        return select_tensor(exact < 0, ceil(exact), floor(exact))
    quotient = elementwise(ops.FLOORDIV, a, b)
    return select_tensor((quotient < 0) & (elementwise(ops.MOD, a, b) != 0), quotient + 1, quotient)
