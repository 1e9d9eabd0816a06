"""The elementwise ops. Each entry gives typing, array code, derivative, interval and degree together."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lowering.ir import degree, flow, intervals
from lowering.ir.build import apply, const, equal, select
from lowering.ir.nodes import Node
from lowering.ir.shapes import joint_shape, require
from lowering.ir.table import Kind, define
from lowering.ir.types import BOOL, INDEX, DType, Type

FLOAT = ("float",)
INTEGER = ("signed", "unsigned")
NUMBER = INTEGER + FLOAT
BITS = ("bool", *INTEGER)
ANY = ("bool", *NUMBER)
LN2 = math.log(2)


def entry(
    name: str, arity: int, kinds: Sequence[str], array: Callable[..., Any], result: DType | None = None, **rules: Any
) -> None:
    """An op whose operands share one dtype, of the given kinds."""

    def typing(args: Sequence[Node], attrs: Mapping[str, Any]) -> Type:
        require(len(args) == arity, f"{name} takes {arity} operands, not {len(args)}")
        dtype = args[-1].dtype
        if name == "select":
            require(args[0].dtype is BOOL, f"the condition of select must be bool, not {args[0].dtype}")
        for arg in args[name == "select" :]:
            require(arg.dtype is dtype, f"{name} of {arg.dtype} and {dtype}: cast one of them")
        require(dtype.kind in kinds, f"{name} does not take {dtype}")
        return Type(attrs.get("dtype", result or dtype), joint_shape(arg.shape for arg in args))

    attributes = rules.pop("attributes", ())
    define(name, Kind.ELEMENTWISE, typing, (arity, arity), *attributes, flow=flow.in_place, array=array, **rules)


def _floor_divide(xp: Any, a: Any, b: Any) -> Any:
    return xp.where(b == 0, xp.zeros_like(a), xp.floor_divide(a, xp.where(b == 0, xp.ones_like(b), b)))


def _modulo(xp: Any, a: Any, b: Any) -> Any:
    if a.dtype.kind not in "iu":
        return xp.remainder(a, b)
    return xp.remainder(a, xp.where(b == 0, xp.ones_like(b), b))


def _shift(xp: Any, a: Any, b: Any, left: bool) -> Any:
    """A count that is negative or past the width shifts every bit out."""
    bits = 8 * a.dtype.itemsize
    inside = (b >= 0) & (b < bits)
    moved = (xp.left_shift if left else xp.right_shift)(a, xp.where(inside, b, xp.full_like(b, bits - 1)))
    return moved if not left and a.dtype.kind == "i" else xp.where(inside, moved, xp.zeros_like(moved))


def _cast(xp: Any, x: Any, dtype: DType) -> Any:
    """Floats saturate on the way to integers, and NaN gives 0. XLA does so by itself."""
    if xp is not np or x.dtype.kind in "biu" or not dtype.is_integer:
        return x.astype(dtype.numpy)
    least, greatest = (dtype.numpy.type(limit) for limit in dtype.limits)
    x = x.astype(np.float64)
    inside = (x > float(least)) & (x < float(greatest))
    whole = np.where(inside, x, 0).astype(dtype.numpy)
    return np.where(x >= float(greatest), greatest, np.where(x <= float(least), least, whole))


def _erf(xp: Any, x: Any) -> Any:
    if xp is np:
        return np.vectorize(math.erf, otypes=[np.float64])(x.astype(np.float64))
    from jax import lax

    return lax.erf(x)


def _fma(xp: Any, a: Any, b: Any, c: Any) -> Any:
    return a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64) if xp is np else a * b + c


def _extreme(wins: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """The winner gets the cotangent, and equals share it."""
    half, one = const(0.5, a.dtype), const(1, a.dtype)
    tie = equal(a, b)
    return select(wins | tie, select(tie, half, one), 0), select(~wins, select(tie, half, one), 0)


def _power_partials(y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    return select(equal(b, 0), 0, b * apply("pow", a, b - 1)), select(equal(a, 0), 0, y * apply("log", a))


def _flat(result: Node, *args: Node) -> tuple[None, ...]:
    return (None,) * len(args)


def _same(xp: Any, x: Any) -> Any:
    return x


# fmt: off
entry("add", 2, NUMBER, lambda xp, a, b: a + b, derivative=lambda y, a, b: (1, 1),
      interval=lambda m, a, b: (a[0] + b[0], a[1] + b[1]), degree=degree.added)
entry("sub", 2, NUMBER, lambda xp, a, b: a - b, derivative=lambda y, a, b: (1, -1),
      interval=lambda m, a, b: (a[0] - b[1], a[1] - b[0]), degree=degree.added)
entry("mul", 2, NUMBER, lambda xp, a, b: a * b, derivative=lambda y, a, b: (b, a),
      interval=intervals.product, degree=degree.multiplied)
entry("div", 2, FLOAT, lambda xp, a, b: a / b, derivative=lambda y, a, b: (1 / b, -y / b),
      degree=degree.multiplied, cost=6)
entry("neg", 1, NUMBER, lambda xp, a: -a, derivative=lambda y, a: (-1,),
      interval=lambda m, a: (-a[1], -a[0]), degree=degree.negated)
entry("floordiv", 2, INTEGER, _floor_divide, interval=intervals.quotient, cost=8)
entry("mod", 2, NUMBER, _modulo, derivative=lambda y, a, b: (1, -apply("floor", a / b)),
      interval=intervals.remainder, cost=8)
entry("pow", 2, FLOAT, lambda xp, a, b: xp.power(a, b), derivative=_power_partials, cost=100)
entry("fma", 3, FLOAT, _fma, derivative=lambda y, a, b, c: (b, a, 1))
entry("abs", 1, NUMBER, lambda xp, a: xp.abs(a), derivative=lambda y, a: (select(a < 0, const(-1, a.dtype), 1),),
      interval=intervals.magnitude, degree=degree.root)
entry("maximum", 2, NUMBER, lambda xp, a, b: xp.maximum(a, b), derivative=lambda y, a, b: _extreme(a > b, a, b),
      interval=lambda m, a, b: (m.greatest(a[0], b[0]), m.greatest(a[1], b[1])), degree=degree.common)
entry("minimum", 2, NUMBER, lambda xp, a, b: xp.minimum(a, b), derivative=lambda y, a, b: _extreme(a < b, a, b),
      interval=lambda m, a, b: (m.least(a[0], b[0]), m.least(a[1], b[1])), degree=degree.common)

entry("lt", 2, NUMBER, lambda xp, a, b: a < b, BOOL,
      interval=lambda m, a, b: (a[1] < b[0], a[0] < b[1]), degree=degree.compared)
entry("le", 2, NUMBER, lambda xp, a, b: a <= b, BOOL,
      interval=lambda m, a, b: (a[1] <= b[0], a[0] <= b[1]), degree=degree.compared)
entry("eq", 2, ANY, lambda xp, a, b: a == b, BOOL, interval=intervals.equality, degree=degree.compared)
entry("select", 3, ANY, lambda xp, c, a, b: xp.where(c, a, b), derivative=lambda y, c, a, b: (None, c, ~c),
      interval=intervals.choice, degree=degree.chosen)

entry("and", 2, BITS, lambda xp, a, b: a & b, interval=intervals.conjunction)
entry("or", 2, BITS, lambda xp, a, b: a | b, interval=intervals.disjunction)
entry("xor", 2, BITS, lambda xp, a, b: a ^ b, interval=intervals.difference)
entry("not", 1, BITS, lambda xp, a: ~a, interval=intervals.complement)
entry("shl", 2, INTEGER, lambda xp, a, b: _shift(xp, a, b, True), interval=intervals.shifted_left)
entry("shr", 2, INTEGER, lambda xp, a, b: _shift(xp, a, b, False), interval=intervals.shifted_right)

entry("exp", 1, FLOAT, lambda xp, a: xp.exp(a), derivative=lambda y, a: (y,), degree=degree.exponential, cost=14)
entry("exp2", 1, FLOAT, lambda xp, a: xp.exp2(a), derivative=lambda y, a: (y * LN2,),
      degree=degree.exponential, cost=12)
entry("expm1", 1, FLOAT, lambda xp, a: xp.expm1(a), derivative=lambda y, a: (y + 1,), cost=24)
entry("log", 1, FLOAT, lambda xp, a: xp.log(a), derivative=lambda y, a: (1 / a,), degree=degree.logarithm, cost=24)
entry("log2", 1, FLOAT, lambda xp, a: xp.log2(a), derivative=lambda y, a: (1 / (a * LN2),),
      degree=degree.logarithm, cost=24)
entry("log1p", 1, FLOAT, lambda xp, a: xp.log1p(a), derivative=lambda y, a: (1 / (a + 1),), cost=32)
entry("sin", 1, FLOAT, lambda xp, a: xp.sin(a), derivative=lambda y, a: (apply("cos", a),), cost=60)
entry("cos", 1, FLOAT, lambda xp, a: xp.cos(a), derivative=lambda y, a: (-apply("sin", a),), cost=60)
entry("tanh", 1, FLOAT, lambda xp, a: xp.tanh(a), derivative=lambda y, a: (1 - y * y,), cost=20)
entry("sigmoid", 1, FLOAT, lambda xp, a: 1 / (1 + xp.exp(-a)), derivative=lambda y, a: (y * (1 - y),), cost=20)
entry("erf", 1, FLOAT, _erf, derivative=lambda y, a: (apply("exp", -a * a) * (2 / math.sqrt(math.pi)),), cost=30)
entry("sqrt", 1, FLOAT, lambda xp, a: xp.sqrt(a), derivative=lambda y, a: (0.5 / y,), degree=degree.root, cost=8)
entry("rsqrt", 1, FLOAT, lambda xp, a: 1 / xp.sqrt(a), derivative=lambda y, a: (-0.5 * y / a,),
      degree=degree.root, cost=14)
entry("floor", 1, FLOAT, lambda xp, a: xp.floor(a), derivative=_flat)
entry("ceil", 1, FLOAT, lambda xp, a: xp.ceil(a), derivative=_flat)
entry("round", 1, FLOAT, lambda xp, a: xp.rint(a), derivative=_flat)

entry("cast", 1, ANY, _cast, derivative=lambda y, a: (1,), degree=degree.common, attributes=["dtype"])
entry("bitcast", 1, NUMBER, lambda xp, a, dtype: a.view(dtype.numpy), attributes=["dtype"])
entry("stop_gradient", 1, ANY, _same, derivative=_flat, interval=lambda m, a: a, degree=degree.common)
# A constant that the strong-zero rule must not see, such as the fill of a padding.
entry("ordinary", 1, ANY, _same, derivative=lambda y, a: (1,))
# A condition that only saves work: the result is the same if it is taken to be true.
entry("hint", 1, ("bool",), _same)
# A runtime length that is at most `capacity` in a valid call.
entry("bounded", 1, INTEGER, lambda xp, a, capacity: a, interval=lambda m, a: a, attributes=["capacity"])
# A sum that is compared with itself, so that its copies can be found after the passes that make them.
entry("compared", 1, FLOAT, lambda xp, a, number: a, cost=0, attributes=["number"])
# The length of a block, given what is left of its axis.
entry("extent", 1, INTEGER, lambda xp, a, capacity: xp.clip(a, 1, capacity), INDEX, attributes=["capacity"])
# fmt: on


def neutral(combine: str, dtype: DType) -> Any:
    """The identity element of a reduction."""
    least, greatest = dtype.limits
    return {"add": 0, "mul": 1, "maximum": least, "minimum": greatest, "or": 0, "and": -1}[combine]
