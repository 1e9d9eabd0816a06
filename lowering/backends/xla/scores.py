"""Give a softmax's scores the same bits in both passes of a gradient, in whatever order XLA's products add.

    s = q @ k.T                     s = if norm(q) * norm(k) * abs(scale) <= 4096:  q @ k.T
    exp(s * scale - top)     ->         else:  its terms, one after another

A weight is off by the factor `exp` of any difference between the passes. Under that bound the difference is too small
to matter, so the passes need not take the same branch. Any other sum behind a score is added pairwise, at no cost.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict

import numpy as np

from lowering import build, ops
from lowering.analysis.digits import Origins
from lowering.analysis.exponents import growth, sums_in_exponents
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import F32, F64, accumulator
from lowering.ops.contraction import labels, summed_labels
from lowering.ops.elementwise import scaled
from lowering.passes.tiling.ties import in_order
from lowering.schedule.sites import Scheduler

_LARGEST_DIFFERENCE = 2.0**-11
"""That one rounding of a product may make to an exponent."""


def _largest(x: Node) -> Node:
    return build.cast(build.reduce(ops.ABS(x), ops.MAXIMUM), F32)


def _norm(product: Node, side: int) -> Node:
    """The greatest length of the vectors that one operand gives to the sums."""
    x, axes = build.cast(product.args[side], F32), map(labels(product)[side].index, summed_labels(product))
    return ops.SQRT(build.reduce(build.reduce(x * x, ops.ADD, axes), ops.MAXIMUM))


def _slope(node: Node, position: int) -> Node:
    """The most by which an element of a value moves, if those of one argument move by 1."""
    one = build.const(1, accumulator(node.dtype))
    if isinstance(node.op, ops.Contract):
        other = build.cast(ops.ABS(node.args[1 - position]), F32)
        return _largest(build.reduce(other, ops.ADD, map(labels(node)[1 - position].index, summed_labels(node))))
    if not isinstance(node.op, ops.Function) or node.op.picks:
        return build.const(1, F32)
    partial = node.op.partials(*(build.cast(x, one.dtype) for x in (node, *node.args)))[position]
    return build.const(0, F32) if partial is None else _largest(scaled(one, partial))


def _is_followed(node: Node) -> bool:
    return isinstance(node.op, ops.Elementwise | ops.Movement | ops.Contract) and node.dtype.is_float


def _gains(program: Program) -> dict[Node, Node]:
    """For the products whose way to the exponents is known: the most by which a change in them moves an exponent.

    A way through a maximum is no other way, since the maximum's operand is in the exponent too.
    """
    nodes, origins = list(postorder(program.body.roots)), Origins(program)
    behind = set(postorder(filter(growth, nodes), origins))
    products = (node for node in nodes if isinstance(node.op, ops.Contract))
    moving = set(products)
    for node in filter(_is_followed, nodes):
        if not moving.isdisjoint(node.args):
            moving.add(node)
    shares: dict[Node, list[Node]] = defaultdict(list)
    found = {}
    for node in (node for node in reversed(nodes) if node in moving and node in behind):
        if not growth(node) and not shares[node]:
            continue
        found[node] = build.const(1, F32) if growth(node) else functools.reduce(operator.add, shares[node])
        for position, arg in enumerate(node.args):
            if arg in moving and arg.dtype.is_float:
                shares[arg].append(found[node] * (1 if growth(node) else _slope(node, position)))
    return found


def _is_at_hand(test: Node, product: Node) -> bool:
    """Whether the test can be made wherever the product is computed."""
    extra = set(postorder([test])) - set(postorder([product]))
    return test.free <= product.free and not any(node.effect or node.regions for node in extra)


def _pairwise(x: Node, axis: int) -> Node:
    """The sum along an axis, which stays with length 1."""
    length = x.shape[axis]
    assert isinstance(length, int)
    if length == 1:
        return x
    half, rest = divmod(length, 2)
    first, second = (build.take_along(x, axis, build.span(start, half)) for start in (0, half))
    total = _pairwise(first + second, axis)
    return total + build.take_along(x, axis, build.span(length - 1, 1)) if rest else total


class _Orderer(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.sums, self.gains = sums_in_exponents(program), _gains(program)

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        if node not in self.sums or new.op != node.op or 0 in new.args[0].shape:
            return new
        if isinstance(new.op, ops.Reduce):
            return self.reduction(new, new.op.axes)
        if node not in self.gains or not _is_at_hand(self.gains[node], node):
            return in_order(new, each=1)
        # A slope may depend on the product itself, and then takes XLA's.
        gain = Rewriter(self.memo | {node: new})(self.gains[node])
        most = _LARGEST_DIFFERENCE / float(np.finfo((F64 if new.dtype is F64 else F32).numpy).eps)
        is_small = _norm(new, 0) * _norm(new, 1) * gain <= most
        return build.branch(is_small, lambda: [new], lambda: [in_order(new, each=1)], ops.If(likely=True))[0]

    def reduction(self, node: Node, axes: tuple[int, ...]) -> Node:
        x = node.args[0]
        if not all(isinstance(x.shape[axis], int) for axis in axes):
            return in_order(node, each=1)
        total = functools.reduce(_pairwise, axes, build.cast(x, accumulator(x.dtype)))
        return build.cast(build.view(total, (k for k in range(x.rank) if k not in axes)), node.dtype)


def order_scores(program: Program, scheduler: Scheduler) -> Program:
    return _Orderer(program).program(program) if scheduler.options.repeats_scores else program
