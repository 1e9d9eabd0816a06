"""JAX's elementwise primitives.

Masks reach a jaxpr as `int32` arithmetic on iotas, and often pass through floats. Projection wants comparisons of
indices, and skipping wants selects. So integers that cannot wrap become indices, and a value that is one of two
constants stays a `select` between them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from intent.importing.types import NotImportable, dtype_of
from intent.importing.zeros import is_finite
from lowering import build, ops
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, constant
from lowering.ir.types import BOOL, I32, I64, INDEX, U64, DType
from lowering.ops import strong
from lowering.ops.elementwise import widened

TwoValued = tuple[Node, Node, Node]
"""A condition, and two scalar constants."""
_COMPARISONS = (ops.LT, ops.LE, ops.EQ)
_OF_INDICES = (ops.ADD, ops.SUB, ops.MUL, ops.NEG, ops.ABS, ops.MAXIMUM, ops.MINIMUM, ops.FLOORDIV, ops.MOD)


def _through_movement(x: Node, inner: Callable[[Node], Node | None]) -> Node | None:
    """`inner` of what `x` only lays out, laid out in the same way."""
    if not isinstance(x.op, ops.Movement):
        return inner(x)
    found = _through_movement(x.args[0], inner)
    return None if found is None else build.emit(x.op, build.broadcast(found, x.args[0].shape))


def _unmoved(x: Node) -> Node:
    return _unmoved(x.args[0]) if isinstance(x.op, ops.Movement) else x


def _choice(x: Node) -> TwoValued | None:
    inner = _unmoved(x)
    numbers = [constant(arg) for arg in inner.args[1:]]
    if inner.op is not ops.SELECT or None in numbers:
        return None
    condition = _through_movement(x, lambda own: own.args[0])
    assert condition is not None
    return condition, build.const(numbers[0], x.dtype), build.const(numbers[1], x.dtype)


def _is_a_mask(choice: TwoValued | None) -> bool:
    return choice is not None and (constant(choice[1]), constant(choice[2])) == (1, 0)


def _uncast(x: Node) -> Node | None:
    """The index that an integer was made from, if no bit was lost."""

    def inner(own: Node) -> Node | None:
        is_index = isinstance(own.op, ops.Cast) and own.args[0].dtype is INDEX and _fits(own.args[0], own.dtype)
        return own.args[0] if is_index else None

    return _through_movement(x, inner)


def _fits(index: Node, dtype: DType) -> bool:
    low, high = bounds(index)
    return bool(dtype.limits[0] <= low and high <= dtype.limits[1])


def as_index(x: Node) -> Node:
    """What an index cannot hold is past every end, and stays so."""
    if (found := _uncast(x)) is not None:
        return found
    return build.cast(build.minimum(x, INDEX.limits[1]) if x.dtype is U64 else x, INDEX)


def _on_indices(op: ops.Elementwise, args: tuple[Node, ...]) -> Node | None:
    dtype = args[0].dtype
    if dtype not in (I32, I64) or all(_uncast(x) is None for x in args):
        return None
    if dtype is I64 and any(_uncast(x) is None and constant(x) is None for x in args):
        return None
    if max(abs(end) for x in args for end in bounds(x)) > 1 << 31:
        return None
    exact = op(*map(as_index, args))
    return exact if op in _COMPARISONS else build.cast(exact, dtype) if _fits(exact, dtype) else None


def apply(op: ops.Elementwise, *args: Node) -> Node:
    unknown = [x for x in args if constant(x) is None]
    if len(unknown) == 1 and (choice := _choice(unknown[0])) is not None:
        condition, *numbers = choice
        scalars = [[own if x is unknown[0] else build.const(constant(x), x.dtype) for x in args] for own in numbers]
        return build.select(condition, *(build.emit(op, *own) for own in scalars))
    if op in (*_COMPARISONS, *_OF_INDICES) and (found := _on_indices(op, args)) is not None:
        return found
    if op is ops.MUL:
        return _multiply(*args)
    return build.divide(*args) if op is ops.DIV and not _is_reduced(args[0]) else build.emit(op, *args)


def _is_reduced(x: Node) -> bool:
    """A strong zero would skip nothing more after a sum, and would only make 0 of the mean of nothing."""
    while x.op.keeps_zero:
        x = x.args[0]
    return isinstance(x.op, ops.Reduction)


def _multiply(a: Node, b: Node) -> Node:
    for x, mask in ((a, _choice(b)), (b, _choice(a))):
        if mask is not None and _is_a_mask(mask):
            return select(mask[0], x, build.const(0, x.dtype))
    return build.multiply(a, b)


def select(condition: Node, a: Node, b: Node) -> Node:
    indices = [build.cast(x, INDEX) if constant(x) is not None else _uncast(x) for x in (a, b) if x.dtype in (I32, I64)]
    if len(indices) == 2 and None not in indices and None in (constant(a), constant(b)):
        return build.cast(build.select(condition, *indices), a.dtype)  # type: ignore[arg-type]
    if strong.is_zero(b) and (choice := _choice(a)) is not None and constant(choice[2]) == 0:
        return build.select(condition & choice[0], choice[1], 0)
    return build.select(condition, a, b)


def convert(x: Node, dtype: DType) -> Node:
    if x.dtype is dtype:
        return x
    if x.dtype is BOOL:
        return build.select(x, build.const(1, dtype), 0)
    if x.dtype.is_integer and (index := _uncast(x)) is not None and dtype.is_integer:
        return build.cast(index, dtype)
    return apply(ops.Cast(dtype), x)


def _number(like: Node, value: float) -> Node:
    return build.const(value, like.dtype)


def _less(op: ops.Function, a: Node, b: Node) -> Node:
    return apply(op, *(convert(x, I32) if x.dtype is BOOL else x for x in (a, b)))


def _both(a: Node, b: Node) -> Node:
    """JAX spells `//` and `%` with tests of a sign and of a remainder. For an index, both hold only at 0, where the
    remainder is none."""
    if a.dtype is BOOL and a.op is ops.NOT and b.op is ops.NOT and a.args[0].op is ops.LT and b.args[0].op is ops.EQ:
        (zero, x), (remainder, nothing) = a.args[0].args, b.args[0].args
        is_of_x = remainder.op is ops.MOD and remainder.args[0] is x and x.dtype is INDEX and bounds(x)[0] >= 0
        if is_of_x and constant(zero) == 0 and constant(nothing) == 0:
            return build.const(False, BOOL)
    return apply(ops.AND, a, b)


def _equal(a: Node, b: Node) -> Node:
    for x, other in ((a, b), (b, a)):
        if x.dtype is BOOL and constant(other) is not None:
            return x if constant(other) else ~x
    return apply(ops.EQ, a, b)


def _is_natural(a: Node, b: Node) -> bool:
    return bool(bounds(a)[0] >= 0 and bounds(b)[0] > 0)


def _remainder(a: Node, b: Node) -> Node:
    """It has the sign of `a`, and is `a` itself where an integer `b` is 0."""
    if a.dtype.is_integer and _is_natural(a, b):
        return apply(ops.MOD, a, b)
    if a.dtype.is_float:
        size = ops.ABS(a) % ops.ABS(b)
        return build.select(a < 0, -size, build.select(build.equal(a, 0) & build.equal(size, 0), a, size))
    floored = a % b
    truncated = build.select(build.equal(floored, 0) | build.equal(a < 0, b < 0), floored, floored - b)
    return build.select(build.equal(b, 0), a, truncated)


def _quotient(a: Node, b: Node) -> Node:
    """Integers round towards zero, and give all ones where `b` is 0."""
    if a.dtype.is_float:
        return apply(ops.DIV, a, b)
    if _is_natural(a, b):
        return apply(ops.FLOORDIV, a, b)
    return build.select(build.equal(b, 0), _number(a, -1), (a - _remainder(a, b)) // b)


def _sign(x: Node) -> Node:
    zero = _number(x, 0)
    rest = select(apply(ops.LT, x, zero), _number(x, -1), ops.STOP_GRADIENT(x) if x.dtype.is_float else zero)
    return select(apply(ops.LT, zero, x), _number(x, 1), rest)


def _clamp(low: Node, x: Node, high: Node) -> Node:
    """Where two of them are equal, none has a derivative."""
    value = apply(ops.MINIMUM, apply(ops.MAXIMUM, x, low), high)
    if not x.dtype.is_float:
        return value
    above = build.select((high < x) & build.equal(low, low), high, ops.STOP_GRADIENT(value))
    at_an_end = build.select((x < low) & (low < high), low, above)
    return build.select((low < x) & (x < high), x, at_an_end)


def _integer_power(x: Node, y: int) -> Node:
    """A negative one is a power of the reciprocal. The other way round, its derivative would divide by infinity."""
    if y < 0:
        return build.cast(_integer_power(1 / widened(x), -y), x.dtype)
    if y < 2:
        return x if y else _number(x, 1)
    half = _integer_power(x, y // 2)
    return apply(ops.MUL, apply(ops.MUL, half, half), x) if y % 2 else apply(ops.MUL, half, half)


def _power(x: Node, y: Node) -> Node:
    """A few products take the place of `x ** 2.0`."""
    if (count := constant(y)) in range(1, 9) and x.dtype.is_float:
        return build.cast(_integer_power(widened(x), int(count)), x.dtype)
    return apply(ops.POW, x, convert(y, x.dtype))


def _round(x: Node, rounding_method: Any) -> Node:
    if rounding_method:  # to even
        return ops.ROUND(x)
    whole = ops.FLOOR(ops.ABS(x))
    size = build.select(ops.ABS(x) - whole < 0.5, whole, whole + 1)
    return build.select(x < 0, -size, build.select(x > 0, size, ops.ROUND(x)))


def _shift_right(x: Node, count: Node, kind: str) -> Node:
    if x.dtype.kind == kind:
        return x >> count
    other = dtype_of(x.dtype.numpy.type(0).view(f"{'u' if kind == 'unsigned' else 'i'}{x.dtype.bytes}").dtype)
    return build.bitcast(build.bitcast(x, other) >> build.bitcast(count, other), x.dtype)


def _select_n(which: Node, *cases: Node) -> Node:
    if which.dtype is BOOL:
        return select(which, cases[-1], cases[0])
    found = cases[-1]
    for position, case in reversed(list(enumerate(cases[:-1]))):
        found = select(apply(ops.LE, which, _number(which, position)), case, found)
    return found


def _bitcast(x: Node, new_dtype: Any) -> Node:
    if dtype_of(new_dtype).bits != x.dtype.bits:
        raise NotImportable("this bitcast changes the width")
    return build.bitcast(ops.STOP_GRADIENT(x), dtype_of(new_dtype))


def _plain(op: ops.Function, on_bools: ops.Function | None = None) -> Callable[..., Node]:
    def rule(*args: Node, out_dtype: Any = None, **_: Any) -> Node:
        args = args if out_dtype is None else tuple(convert(x, dtype_of(out_dtype)) for x in args)
        return apply(on_bools if on_bools and args[0].dtype is BOOL else op, *args)

    return rule


def _exp(x: Node, **_: Any) -> Node:
    """That of a mask's -inf is a zero by which blocks are skipped, as under a triangle of decays."""
    y = apply(ops.EXP, x)
    return build.select(x.args[0], y, 0) if x.op is ops.SELECT and constant(x.args[2]) == -math.inf else y


def _same(x: Node, **_: Any) -> Node:
    return x


_PLAIN = {
    "sub": ops.SUB, "neg": ops.NEG, "abs": ops.ABS, "exp2": ops.EXP2, "expm1": ops.EXPM1,
    "log": ops.LOG, "log1p": ops.LOG1P, "sin": ops.SIN, "cos": ops.COS, "tanh": ops.TANH, "logistic": ops.SIGMOID,
    "erf": ops.ERF, "sqrt": ops.SQRT, "rsqrt": ops.RSQRT, "floor": ops.FLOOR, "ceil": ops.CEIL, "or": ops.OR,
    "xor": ops.XOR, "not": ops.NOT, "shift_left": ops.SHL, "add_any": ops.ADD, "atan": ops.ATAN, "atan2": ops.ATAN2,
}  # fmt: skip
ELEMENTWISE: dict[str, Callable[..., Node]] = {
    **{name: _plain(op) for name, op in _PLAIN.items()},
    "add": _plain(ops.ADD, ops.OR),
    "mul": _plain(ops.MUL, ops.AND),
    "max": _plain(ops.MAXIMUM, ops.OR),
    "min": _plain(ops.MINIMUM, ops.AND),
    "exp": _exp,
    "and": _both,
    "div": _quotient,
    "rem": _remainder,
    "sign": _sign,
    "clamp": _clamp,
    "round": _round,
    "select_n": _select_n,
    "integer_pow": _integer_power,
    "square": lambda x: _integer_power(x, 2),
    "one_minus_square": lambda x: 1 - x * x,
    "pow": _power,
    "tan": lambda x, **_: ops.SIN(x) / ops.COS(x),
    "is_finite": is_finite,
    "eq": _equal,
    "ne": lambda a, b: ~_equal(a, b),
    "lt": lambda a, b: _less(ops.LT, a, b),
    "le": lambda a, b: _less(ops.LE, a, b),
    "gt": lambda a, b: _less(ops.LT, b, a),
    "ge": lambda a, b: _less(ops.LE, b, a),
    "shift_right_logical": lambda x, count: _shift_right(x, count, "unsigned"),
    "shift_right_arithmetic": lambda x, count: _shift_right(x, count, "signed"),
    "convert_element_type": lambda x, new_dtype, **_: convert(x, dtype_of(new_dtype)),
    "bitcast_convert_type": _bitcast,
    "stop_gradient": lambda x: apply(ops.STOP_GRADIENT, x) if x.dtype.is_float else x,
    "copy": _same,
    "pvary": _same,
}
