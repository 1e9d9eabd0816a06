"""Bounds of a float along each row, as row values that cost far less than the float itself."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.work import is_light
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, constant
from lowering.ir.shapes import operand_axes, varies
from lowering.ir.types import DType
from lowering.ops.contraction import labels, summed_labels
from lowering.transforms.monoids.rows import beside_result, moved, over_axis, without_axis

Ends = tuple[Node, Node]
"""The least and the greatest. A NaN says nothing."""


class Unbounded(Exception):
    """No rule bounds this value without computing it."""


def _hull(*values: Node) -> Ends:
    return functools.reduce(ops.MINIMUM, values), functools.reduce(ops.MAXIMUM, values)


class Magnitudes:
    """Bounds in `dtype`, which hold up to the rounding of the values themselves."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.of = functools.cache(self._of)

    def _of(self, node: Node, axis: int | None) -> Ends:
        if axis is None or not varies(node, axis) or constant(node) is not None:
            value = node if constant(node) is None else build.const(constant(node), node.dtype)
            return (build.cast(value, self.dtype),) * 2
        if not node.dtype.is_float:
            return self.between(*bounds(node))
        if (flow := operand_axes(node, axis)) is not None and (found := self.by_rule(node, axis, flow)) is not None:
            return self.rounded(found[0], node), self.rounded(found[1], node)
        if not is_light(node):
            raise Unbounded
        wide = self.number(node)
        return over_axis(wide, ops.MINIMUM, axis), over_axis(wide, ops.MAXIMUM, axis)

    def rounded(self, end: Node, like: Node) -> Node:
        """Rounding keeps the order of numbers, so a bound that is rounded as the value is stays one."""
        return build.cast(build.cast(end, like.dtype), self.dtype) if like.dtype.is_narrow else end

    def number(self, node: Node) -> Node:
        """Bounds are only compared, so what is stored of them needs no cotangent."""
        return ops.STOP_GRADIENT(build.cast(node, self.dtype))

    def between(self, low: float, high: float) -> Ends:
        return build.const(low, self.dtype), build.const(high, self.dtype)

    def by_rule(self, node: Node, axis: int, flow: Sequence[int | None]) -> Ends | None:
        def ends(position: int) -> Ends:
            return self.of(node.args[position], flow[position])

        match node.op:
            case ops.Movement():
                return moved(ends(0)[0], node, axis), moved(ends(0)[1], node, axis)
            case ops.Cast():
                return ends(0)
            case ops.Contract():
                size = self.of_contraction(node, flow)
                return -size, size
            case ops.Reduce(combine=ops.ADD | ops.MAXIMUM | ops.MINIMUM) if flow[0] is not None:
                shape = without_axis(node.args[0].shape, flow[0])
                low, high = (build.emit(node.op, build.broadcast(end, shape)) for end in ends(0))
                return low, high
            case ops.SELECT:
                return ops.MINIMUM(ends(1)[0], ends(2)[0]), ops.MAXIMUM(ends(1)[1], ends(2)[1])
            case ops.SUB:
                return ends(0)[0] - ends(1)[1], ends(0)[1] - ends(1)[0]
            case ops.NEG:
                return -ends(0)[1], -ends(0)[0]
            case ops.ABS:
                return build.const(0, self.dtype), self.size(node.args[0], flow[0])
            case ops.SQRT:
                return build.const(0, self.dtype), ops.SQRT(ends(0)[1])
            case ops.MUL:
                return _hull(*(a * b for a, b in itertools.product(ends(0), ends(1))))
            case ops.DIV if flow[1] is None:
                return _hull(*(end / ends(1)[0] for end in ends(0)))
        if not isinstance(node.op, ops.Elementwise):
            return None
        if node.op.is_rising:
            low, high = (build.emit(node.op, *side) for side in zip(*map(ends, range(len(node.args)))))
            return low, high
        return self.between(*node.op.image) if all(map(math.isfinite, node.op.image)) else None

    def size(self, node: Node, axis: int | None) -> Node:
        if axis is not None and is_light(node):
            return over_axis(ops.ABS(self.number(node)), ops.MAXIMUM, axis)
        low, high = self.of(node, axis)
        return ops.ABS(high) if low is high else ops.MAXIMUM(ops.ABS(low), ops.ABS(high))

    def of_contraction(self, node: Node, flow: Sequence[int | None]) -> Node:
        """The greatest magnitude in the operand that varies along the axis, times the other's summed magnitudes."""
        factors, varying_side = [], 0 if flow[0] is not None else 1
        for side, (operand, axis) in enumerate(zip(node.args[:2], flow)):
            shape = operand.shape if axis is None else without_axis(operand.shape, axis)
            size = build.broadcast(self.size(operand, axis), shape)
            for label in summed_labels(node):
                combine = ops.MAXIMUM if side == varying_side else ops.ADD
                size = over_axis(size, combine, labels(node)[side].index(label))
            factors.append(beside_result(size, node, side))
        return factors[0] * factors[1]
