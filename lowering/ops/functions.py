"""The elementwise functions of numbers. Each entry gives all of an op's rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowering.ir import degree, intervals
from lowering.ir.builder import const, index
from lowering.ir.nodes import OPERATORS, Node, constant, is_factor
from lowering.ir.op import Array, Fault
from lowering.ir.types import BOOL, Dim, DType
from lowering.ops import strong
from lowering.ops.elementwise import ANY, BITS, FLOAT, INTEGER, NUMBER, SELECT, Elementwise, Partial

LN2 = math.log(2)
_Derivative = Callable[..., Sequence[Partial]]
"""From the result and the arguments, to a partial for each argument."""
FUNCTIONS: dict[str, Function] = {}
_NAN, _ANY = Fault.NAN, Fault.NOT_FINITE


def _flat(result: Node, *args: Node) -> tuple[None, ...]:
    return (None,) * len(args)


class Function(Elementwise):
    """An elementwise op with no attributes. There is one object for each, so `is` compares them.

    Its other `rules` go by their names in `Elementwise` and `Op`. A method there is a function here, without `self`.
    """

    def __init__(
        self,
        name: str,
        arity: int,
        kinds: Sequence[str],
        array: Callable[..., Array],
        *,
        result: DType | None = None,
        derivative: _Derivative | None = None,
        **rules: Any,
    ) -> None:
        if derivative is None and "float" in kinds and result is None:
            raise TypeError(f"the op {name} lacks the rules: derivative")
        if unknown := rules.keys() - dir(Elementwise):
            raise TypeError(f"the op {name} has unknown rules: {', '.join(sorted(unknown))}")
        self.name, self.arity, self.kinds, self.is_flat = name, (arity, arity), kinds, derivative is _flat
        self._array, self._result, self._derivative = array, result, derivative or _flat
        vars(self).update(rules)
        FUNCTIONS[name] = OPERATORS[name] = self

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    def result_dtype(self, operands: DType) -> DType:
        return self._result or operands

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        return self._array(xp, *arrays)

    def partials(self, result: Node, *args: Node) -> Sequence[Partial]:
        return self._derivative(result, *args)


def _named(name: str) -> Function:
    return FUNCTIONS[name]


def _of_a_float(name: str, derivative: _Derivative, array: Any = None, **rules: Any) -> Function:
    """It gives NaN for NaN. Unless `array` says otherwise, it is NumPy's function of that name."""
    array = array or (lambda xp, a: getattr(xp, name)(a))
    return Function(name, 1, FLOAT, array, derivative=derivative, passes=_NAN, **rules)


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


def _erf(xp: Any, x: Any) -> Any:
    if xp is np:
        return np.vectorize(math.erf, otypes=[np.float64])(x.astype(np.float64))
    from jax import lax

    return lax.erf(x)


def _fma(xp: Any, a: Any, b: Any, c: Any) -> Any:
    return a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64) if xp is np else a * b + c


def _same(xp: Any, x: Any) -> Any:
    return x


def _extreme(wins: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """The winner gets the cotangent, and equals share it."""
    half, one = const(0.5, a.dtype), const(1, a.dtype)
    tie = EQ(a, b)
    return SELECT(wins | tie, SELECT(tie, half, one), 0), SELECT(~wins, SELECT(tie, half, one), 0)


def _angle_partials(angle: Node, y: Node, x: Node) -> tuple[Node, Node]:
    """`x` and `-y` over the sum of their squares, scaled so that no square leaves the range of floats."""
    scale = STOP_GRADIENT(1 / MINIMUM(MAXIMUM(ABS(x), ABS(y)), float(np.finfo(x.dtype.numpy).max) / 4))
    x, y = (MINIMUM(MAXIMUM(own * scale, -8), 8) for own in (x, y))  # only an infinity is so far out
    squares = x * x + y * y
    return x / squares * scale, -y / squares * scale


def _power_partials(y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    return SELECT(EQ(b, 0), 0, b * POW(a, b - 1)), SELECT(EQ(a, 0), 0, y * LOG(a))


def _quotient_partials(y: Node, a: Node, b: Node) -> tuple[Partial, Partial]:
    """Two factors, one after the other: for a tiny `b` their product overflows where the derivative does not."""
    return 1 / b, (1 / b, -y)


def _of_product(node: Node) -> tuple[float, float] | None:
    left, right = map(constant, node.args)
    return (right, 0) if is_factor(right) else (0, left) if is_factor(left) else None


def _of_quotient(node: Node) -> tuple[float, float] | None:
    divisor = constant(node.args[1])
    return (1 / divisor, 0) if is_factor(divisor) and is_factor(1 / divisor) else None


def _always(moving: Sequence[bool]) -> bool:
    return True


def _in_one_factor(moving: Sequence[bool]) -> bool:
    return not (moving[0] and moving[1])


# fmt: off
ADD = Function("add", 2, NUMBER, lambda xp, a, b: a + b, derivative=lambda y, a, b: (1, 1), is_linear=_always,
               interval=lambda m, a, b: (a[0] + b[0], a[1] + b[1]), degree=degree.summed, live=strong.of_sum,
               coefficients=lambda node: (1, 1), passes=_ANY, is_rising=True)
SUB = Function("sub", 2, NUMBER, lambda xp, a, b: a - b, derivative=lambda y, a, b: (1, -1), is_linear=_always,
               interval=lambda m, a, b: (a[0] - b[1], a[1] - b[0]), degree=degree.summed, live=strong.of_sum,
               coefficients=lambda node: (1, -1), passes=_ANY)
MUL = Function("mul", 2, NUMBER, lambda xp, a, b: a * b, derivative=lambda y, a, b: (b, a), is_linear=_in_one_factor,
               interval=intervals.product, degree=degree.multiplied, live=strong.of_product,
               coefficients=_of_product, passes=_ANY)
DIV = Function("div", 2, FLOAT, lambda xp, a, b: a / b, derivative=_quotient_partials, degree=degree.divided, cost=6,
               is_linear=lambda moving: not moving[1], coefficients=_of_quotient, is_partial=True,
               passes_on=lambda position: _NAN if position else _ANY)
NEG = Function("neg", 1, NUMBER, lambda xp, a: -a, derivative=lambda y, a: (-1,), is_linear=_always, keeps_zero=True,
               interval=lambda m, a: (-a[1], -a[0]), degree=degree.summed, live=strong.as_operand,
               coefficients=lambda node: (-1,), passes=_ANY)
FLOORDIV = Function("floordiv", 2, INTEGER, _floor_divide, interval=intervals.quotient, cost=8)
MOD = Function("mod", 2, NUMBER, _modulo, derivative=lambda y, a, b: (1, -FLOOR(a / b)),
               interval=intervals.remainder, cost=8, passes=_NAN, is_partial=True)
POW = Function("pow", 2, FLOAT, lambda xp, a, b: xp.power(a, b), derivative=_power_partials, cost=100, is_partial=True)
FMA = Function("fma", 3, FLOAT, _fma, derivative=lambda y, a, b, c: (b, a, 1), is_linear=_in_one_factor, passes=_ANY)
ABS = Function("abs", 1, NUMBER, lambda xp, a: xp.abs(a), interval=intervals.magnitude, degree=degree.power(1),
               derivative=lambda y, a: (SELECT(a < 0, const(-1, a.dtype), 1),), passes=_ANY)
MAXIMUM = Function("maximum", 2, NUMBER, lambda xp, a, b: xp.maximum(a, b), degree=degree.common,
                   derivative=lambda y, a, b: _extreme(a > b, a, b),
                   interval=lambda m, a, b: (m.greatest(a[0], b[0]), m.greatest(a[1], b[1])),
                   passes=_NAN, picks=True, is_rising=True)
MINIMUM = Function("minimum", 2, NUMBER, lambda xp, a, b: xp.minimum(a, b), degree=degree.common,
                   derivative=lambda y, a, b: _extreme(a < b, a, b),
                   interval=lambda m, a, b: (m.least(a[0], b[0]), m.least(a[1], b[1])),
                   passes=_NAN, picks=True, is_rising=True)
FMAX = Function("fmax", 2, FLOAT, lambda xp, a, b: xp.where((a > b) | (b != b), a, b), degree=degree.common,
                derivative=lambda y, a, b: _extreme((a > b) | ~EQ(b, b), a, b), cost=3, picks=True)
FMIN = Function("fmin", 2, FLOAT, lambda xp, a, b: xp.where((a < b) | (b != b), a, b), degree=degree.common,
                derivative=lambda y, a, b: _extreme((a < b) | ~EQ(b, b), a, b), cost=3, picks=True)

LT = Function("lt", 2, NUMBER, lambda xp, a, b: a < b, result=BOOL,
              interval=lambda m, a, b: (a[1] < b[0], a[0] < b[1]), degree=degree.compared)
LE = Function("le", 2, NUMBER, lambda xp, a, b: a <= b, result=BOOL,
              interval=lambda m, a, b: (a[1] <= b[0], a[0] <= b[1]), degree=degree.compared)
EQ: Function = Function("eq", 2, ANY, lambda xp, a, b: a == b, result=BOOL,
                        interval=intervals.equality, degree=degree.compared)

AND = Function("and", 2, BITS, lambda xp, a, b: a & b, interval=intervals.conjunction)
OR = Function("or", 2, BITS, lambda xp, a, b: a | b, interval=intervals.disjunction)
XOR = Function("xor", 2, BITS, lambda xp, a, b: a ^ b, interval=intervals.difference)
NOT = Function("not", 1, BITS, lambda xp, a: ~a, interval=intervals.complement)
SHL = Function("shl", 2, INTEGER, lambda xp, a, b: _shift(xp, a, b, True), interval=intervals.shifted_left)
SHR = Function("shr", 2, INTEGER, lambda xp, a, b: _shift(xp, a, b, False), interval=intervals.shifted_right)

EXP = _of_a_float("exp", lambda y, a: (y,), degree=degree.exponential(math.e), cost=14, is_rising=True)
EXP2 = _of_a_float("exp2", lambda y, a: (y * LN2,), degree=degree.exponential(2), cost=12, is_rising=True)
EXPM1 = _of_a_float("expm1", lambda y, a: (y + 1,), cost=24, is_rising=True)
LOG = _of_a_float("log", lambda y, a: (1 / a,), degree=degree.logarithm(math.e), cost=24, is_partial=True)
LOG2 = _of_a_float("log2", lambda y, a: (1 / (a * LN2),), degree=degree.logarithm(2), cost=24, is_partial=True)
LOG1P = _of_a_float("log1p", lambda y, a: (1 / (a + 1),), cost=32, is_partial=True)
SIN: Function = _of_a_float("sin", lambda y, a: (COS(a),), cost=60, image=(-1, 1))
COS: Function = _of_a_float("cos", lambda y, a: (-SIN(a),), cost=60, image=(-1, 1))
ATAN = _of_a_float("atan", lambda y, a: (1 / (a * a + 1),), lambda xp, a: xp.arctan(a), cost=24, image=(-2, 2))
ATAN2 = Function("atan2", 2, FLOAT, lambda xp, y, x: xp.arctan2(y, x), derivative=_angle_partials, cost=32,
                 passes=_NAN, image=(-4, 4))
TANH = _of_a_float("tanh", lambda y, a: (1 - y * y,), cost=20, image=(-1, 1))
SIGMOID = _of_a_float("sigmoid", lambda y, a: (y * (1 - y),), lambda xp, a: 1 / (1 + xp.exp(-a)), cost=20, image=(0, 1))
ERF = _of_a_float("erf", lambda y, a: (EXP(-a * a) * (2 / math.sqrt(math.pi)),), _erf, cost=30, image=(-1, 1))
SQRT = _of_a_float("sqrt", lambda y, a: (0.5 / y,), degree=degree.power(0.5), cost=8, is_partial=True)
RSQRT = _of_a_float("rsqrt", lambda y, a: (-0.5 * y / a,), lambda xp, a: 1 / xp.sqrt(a), degree=degree.power(-0.5),
                    cost=14, is_partial=True)
FLOOR: Function = _of_a_float("floor", _flat, is_rising=True)
CEIL = _of_a_float("ceil", _flat, is_rising=True)
ROUND = _of_a_float("round", _flat, lambda xp, a: xp.rint(a), is_rising=True)

STOP_GRADIENT = Function("stop_gradient", 1, ANY, _same, derivative=_flat,
                         interval=lambda m, a: a, degree=degree.common, live=strong.as_operand,
                         coefficients=lambda node: (1,), passes=_ANY, picks=True, is_rising=True)
OPAQUE = Function("ordinary", 1, ANY, _same, derivative=lambda y, a: (1,), passes=_NAN)
"""Hides a constant from the strong-zero rule, such as the fill of a padding. Its name is fixed by plan format 1."""
HINT = Function("hint", 1, ("bool",), _same)
"""A condition that only saves work: the result is the same if it is taken to be true."""
# fmt: on


def neutral(combine: Function, dtype: DType) -> Any:
    """The identity element of a reduction."""
    least, greatest = dtype.limits
    return {ADD: 0, MUL: 1, MAXIMUM: least, MINIMUM: greatest, OR: 0, AND: -1}[combine]


def ceil_div(a: Dim, b: int) -> Node:
    return (index(a) + (b - 1)) // b
