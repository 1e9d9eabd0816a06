"""Finding the maxima that exponentials are taken relative to, as in `exp(s - max(s))`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lowering import ops
from lowering.analysis.frames import Regular
from lowering.ir.nodes import Node, Program, children, constant, postorder
from lowering.ir.shapes import varying
from lowering.transforms.monoids.rows import varies

Places = Sequence[int | None]
"""For each dimension of a value, the axis of the scores along which it lies."""
_LOG_OF_BASE: dict[ops.Op, float] = {ops.EXP: 1.0, ops.LOG: 1.0, ops.EXP2: math.log(2), ops.LOG2: math.log(2)}


@dataclass(frozen=True)
class Peak:
    """A maximum, or a minimum, of some scores along one axis."""

    extreme: Node
    scores: Node
    axis: int
    rates: dict[Node, float]
    """The exponentials of the form `exp(rate * scores + a row value)` that this extreme keeps from overflowing."""

    @property
    def function(self) -> ops.Function:
        return self.extreme.op_as(ops.Reduce).combine


def outside_folds(program: Program) -> list[Node]:
    """The nodes that no fold or scan holds, operands first."""
    return list(
        postorder(
            program.body.roots, lambda node: node.operands if isinstance(node.op, ops.Chunked) else children(node)
        )
    )


class _Exponent:
    """Reads an exponent as `rate * (scores - top) - log(total)`, where `top` is no nearer than the extreme.

    The logarithm of a float is above the least exponent, so such an exponential cannot overflow.
    """

    def __init__(self, extreme: Node, scores: Node, axis: int) -> None:
        self.extreme, self.scores, self.axis = extreme, scores, axis
        self.function = extreme.op_as(ops.Reduce).combine
        self.of_scores = self.of_top = self.of_logarithms = 0.0

    def rate(self, exponential: Node) -> float | None:
        if not self.add(exponential.args[0], _LOG_OF_BASE[exponential.op], range(exponential.rank)):
            return None
        is_downwards = self.of_scores > 0 if self.function is ops.MAXIMUM else self.of_scores < 0
        is_balanced = math.isclose(self.of_scores, -self.of_top, rel_tol=1e-6) and self.of_logarithms < 1.001
        return self.of_scores if is_downwards and is_balanced else None

    def add(self, node: Node, factor: float, places: Places) -> bool:
        """Takes `factor * node` into the form, if it fits."""
        numbers = [constant(arg) for arg in node.args]
        if node is self.scores:
            self.of_scores += factor
            return all(places[k] == k for k in varying(node.shape))
        if self.is_top(node, places):
            self.of_top += factor
            return True
        match node.op:
            case ops.LOG | ops.LOG2 if self.axis not in (places[k] for k in varying(node.shape)):
                self.of_logarithms += abs(factor) / _LOG_OF_BASE[node.op]
                return True
            case ops.ADD | ops.SUB:
                sign = 1 if node.op is ops.ADD else -1
                return self.add(node.args[0], factor, places) and self.add(node.args[1], sign * factor, places)
            case ops.STOP_GRADIENT if self.axis not in (places[k] for k in varying(node.shape)):
                return self.add(node.args[0], factor, places)
            case ops.NEG:
                return self.add(node.args[0], -factor, places)
            case ops.MUL if any(numbers):
                side = 0 if numbers[0] else 1
                return self.add(node.args[1 - side], factor * numbers[side], places)
            case ops.DIV if numbers[1]:
                return self.add(node.args[0], factor / numbers[1], places)
        return _keeps_values(node) and self.add(node.args[0], factor, _inner(node, places))

    def is_top(self, node: Node, places: Places) -> bool:
        """Whether a value is the row's own extreme or beyond it, wherever that is finite."""
        if node is self.extreme:
            return all(places[k] == k + (k >= self.axis) for k in varying(node.shape))
        if self.axis in (places[k] for k in varying(node.shape)):
            return False
        if node.op is self.function:
            return any(self.is_top(arg, places) for arg in node.args)
        if node.op is ops.SELECT:
            condition, *arms = node.args
            tops = [arm for arm in arms if self.is_top(arm, places)]
            if_finite = constant(Regular({}, [self.extreme, *tops], math.inf)(condition))
            return if_finite is not None and arms[not if_finite] in tops
        is_same = _keeps_values(node) or node.op is ops.STOP_GRADIENT or isinstance(node.op, ops.CustomJVP)
        return is_same and self.is_top(node.args[0], _inner(node, places))


def _keeps_values(node: Node) -> bool:
    if isinstance(node.op, ops.Cast):
        return node.args[0].dtype.is_float and node.dtype.is_float and node.dtype.bits > node.args[0].dtype.bits
    return isinstance(node.op, ops.View | ops.Broadcast)


def _inner(node: Node, places: Places) -> Places:
    if not isinstance(node.op, ops.View):
        return places
    return [None if k is None else places[k] for k in node.op.inverse(node.args[0].rank)]


def is_extreme(node: Node) -> bool:
    """Whether it is a maximum or a minimum of floats along one axis of fixed length."""
    if not isinstance(node.op, ops.Reduce) or node.op.combine not in (ops.MAXIMUM, ops.MINIMUM):
        return False
    length = node.args[0].shape[node.op.axes[0]]
    is_fixed = len(node.op.axes) == 1 and isinstance(length, int) and length > 1
    return is_fixed and node.dtype.is_float and not node.dtype.is_float8


def scores_of(extreme: Node) -> Node:
    (x,) = extreme.args
    return x.args[0] if x.op is ops.STOP_GRADIENT else x


def row_values(exponential: Node, peak: Peak) -> list[Node]:
    """Those that an exponent starts from, beside the scores."""
    if exponential is peak.scores:
        return []
    if not varies(exponential, peak.axis):
        return [exponential]
    return [own for arg in exponential.args for own in row_values(arg, peak)]


def peaks(program: Program) -> Iterator[Peak]:
    nodes = outside_folds(program)
    exponentials = [node for node in nodes if node.op in (ops.EXP, ops.EXP2)]
    for extreme in filter(is_extreme, nodes):
        scores, (axis,) = scores_of(extreme), extreme.op_as(ops.Reduce).axes
        alike = (node for node in exponentials if node.rank == scores.rank and varies(node, axis))
        found = {node: _Exponent(extreme, scores, axis).rate(node) for node in alike}
        if rates := {node: rate for node, rate in found.items() if rate is not None}:
            yield Peak(extreme, scores, axis, rates)
