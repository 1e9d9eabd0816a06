"""The elementwise ops that a Mosaic GPU kernel can compute, on f32, 32-bit integers and booleans of one shape."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from lowering import ops
from lowering.backends.accelerator import functions
from lowering.backends.evaluator import Array
from lowering.ir.nodes import Node, constant
from lowering.ir.types import BOOL

_LOG2_E = math.log2(math.e)


def _modulo(a: Array, b: Array) -> Array:
    rest = lax.rem(a, b)
    return lax.select(rest < 0, rest + b, rest)


def _same(x: Array) -> Array:
    return x


FUNCTIONS: dict[ops.Op, Callable[..., Array]] = {
    ops.ADD: operator.add,
    ops.SUB: operator.sub,
    ops.MUL: operator.mul,
    ops.DIV: operator.truediv,
    ops.FMA: lambda a, b, c: a * b + c,
    ops.NEG: lambda a: a * -1,
    ops.ABS: lax.abs,
    ops.MAXIMUM: lax.max,
    ops.MINIMUM: lax.min,
    ops.LT: operator.lt,
    ops.LE: operator.le,
    ops.EQ: operator.eq,
    ops.AND: operator.and_,
    ops.OR: operator.or_,
    ops.XOR: operator.xor,
    ops.NOT: lambda a: a ^ jnp.full(a.shape, -1).astype(a.dtype),
    ops.SHL: lax.shift_left,
    ops.SHR: lax.shift_right_arithmetic,
    ops.FLOORDIV: lambda a, b: lax.div(a - _modulo(a, b), b),
    ops.MOD: _modulo,
    ops.EXP: lambda a: lax.exp2(a * _LOG2_E),
    ops.EXP2: lax.exp2,
    ops.LOG: lax.log,
    ops.LOG2: lambda a: lax.log(a) * _LOG2_E,
    ops.SQRT: lax.sqrt,
    ops.RSQRT: lax.rsqrt,
    ops.SELECT: lax.select,
    ops.STOP_GRADIENT: _same,
    ops.OPAQUE: _same,
    ops.HINT: _same,
}
WITH_RECIPROCAL: dict[ops.Op, Callable[[Array, Callable[[Array], Array]], Array]] = {
    ops.SIGMOID: lambda a, reciprocal: reciprocal(1 + lax.exp2(a * -_LOG2_E)),
    ops.TANH: lambda a, reciprocal: functions.tanh(a, lax.exp2, reciprocal),
}


def can_compute(node: Node) -> bool:
    source = node.args[-1]
    if isinstance(node.op, ops.Cast):
        return node.dtype is not BOOL and (node.dtype.is_float or not source.dtype.is_float)
    if node.op in (ops.SHL, ops.SHR):
        return constant(source) in range(32)
    if node.op in (ops.FLOORDIV, ops.MOD):
        return source.dtype.is_integer and (constant(source) or 0) > 0
    return node.op in FUNCTIONS or node.op in WITH_RECIPROCAL or isinstance(node.op, ops.Extent | ops.Bitcast)
