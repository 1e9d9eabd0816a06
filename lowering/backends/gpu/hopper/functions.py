"""The elementwise ops that a Mosaic GPU kernel can compute, on f32, 32-bit integers and booleans of one shape."""

from __future__ import annotations

import math
import operator

import jax.numpy as jnp
from jax import lax

from lowering import ops
from lowering.backends.accelerator import functions
from lowering.backends.rule_tables import EmitRule, RuleTable
from lowering.ir.nodes import Node, constant
from lowering.ir.op import Array
from lowering.ir.types import BOOL

_LOG2_E = math.log2(math.e)


def _modulo(a: Array, b: Array) -> Array:
    rest = lax.rem(a, b)
    return lax.select(rest < 0, rest + b, rest)


def _tanh(x: Array, reciprocal: EmitRule) -> Array:
    """To 1e-5 of its value, from two fast approximations. A GPU's own has only 11 bits, too few for an exponent."""
    square = x * x
    far = reciprocal(lax.exp2(x * (2 * _LOG2_E)) + 1) * -2 + 1
    return lax.select(square < 2.5e-3, x * (square * (-1 / 3) + 1), far)


_OF_NUMBERS: dict[ops.Op, EmitRule] = {
    ops.ADD: operator.add,
    ops.SUB: operator.sub,
    ops.MUL: operator.mul,
    ops.NEG: lambda a: a * -1,
    ops.ABS: lax.abs,
    ops.MAXIMUM: lax.max,
    ops.MINIMUM: lax.min,
    ops.LT: operator.lt,
    ops.LE: operator.le,
    ops.EQ: operator.eq,
}
_OF_FLOATS: dict[ops.Op, EmitRule] = {
    ops.DIV: operator.truediv,
    ops.FMA: lambda a, b, c: a * b + c,
    ops.EXP: lambda a: lax.exp2(a * _LOG2_E),
    ops.EXP2: lax.exp2,
    ops.LOG: lax.log,
    ops.LOG2: lambda a: lax.log(a) * _LOG2_E,
    ops.SQRT: lax.sqrt,
    ops.RSQRT: lax.rsqrt,
    ops.FMAX: lambda a, b: lax.select((a > b) | (b != b), a, b),
    ops.FMIN: lambda a, b: lax.select((a < b) | (b != b), a, b),
    ops.ATAN: functions.atan,
    ops.ATAN2: functions.atan2,
}
_OF_INTEGERS: dict[ops.Op, EmitRule] = {
    ops.AND: operator.and_,
    ops.OR: operator.or_,
    ops.XOR: operator.xor,
    ops.NOT: lambda a: a ^ jnp.full(a.shape, -1).astype(a.dtype),
    ops.SHL: lax.shift_left,
    ops.SHR: lax.shift_right_arithmetic,
    ops.FLOORDIV: lambda a, b: lax.div(a - _modulo(a, b), b),
    ops.MOD: _modulo,
}
BY_RECIPROCAL: dict[ops.Op, EmitRule] = {
    ops.SIGMOID: lambda a, reciprocal: reciprocal(1 + lax.exp2(a * -_LOG2_E)),
    ops.TANH: _tanh,
}
"""These rules also take the warpgroup's fastest reciprocal."""
TABLE = RuleTable(of_floats=_OF_NUMBERS | _OF_FLOATS | BY_RECIPROCAL, of_integers=_OF_NUMBERS | _OF_INTEGERS)


def supports(node: Node) -> bool:
    """Of an elementwise node. Some rules hold only for certain operands."""
    source = node.args[-1]
    if isinstance(node.op, ops.Cast):
        return node.dtype is not BOOL and (node.dtype.is_float or not source.dtype.is_float)
    if node.op in (ops.SHL, ops.SHR):
        return constant(source) in range(32)
    return TABLE.supports(node) and (node.op not in (ops.FLOORDIV, ops.MOD) or (constant(source) or 0) > 0)
