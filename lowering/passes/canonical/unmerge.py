"""Sum along the axes that the data has, and not along one that a reshape or a concatenation made of them.

    x . reshape(concatenate(a[g, k], b[g, k]))      ->      x[32 * g + k] . a[g, k] + x[32 * g + 16 + k] . b[g, k]

Along the merged axis every element needs a division and a mask, and is gathered. Only the order of the terms changes.
"""

from __future__ import annotations

import functools
import itertools
import string
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

from lowering import build, ops
from lowering.analysis.patterns import turn
from lowering.analysis.predicates import conjuncts
from lowering.analysis.ties import compared_sums
from lowering.analysis.work import is_light
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.ir.shapes import varying
from lowering.ir.types import INDEX, accumulator
from lowering.ops.access import access
from lowering.ops.custom import Rule
from lowering.ops.movement import coordinates, unviewed
from lowering.ops.reductions import Reduced, reduced_axes
from lowering.rewriting.nests import nodes_with
from lowering.rewriting.slicing import along_terms, chunks_of, gather

_MOST_PARTS = 4
"""Each has its own copy of the summand to compile."""


def _inner_length(node: Node, axis: Reduced) -> int | None:
    """Of the last of the dimensions that a reshape merges into this axis."""
    for value, own in along_terms(node, axis, shallow=True).reached:
        if isinstance(value.op, ops.Reshape) and value.op.flow(value, own) is None and own == value.rank - 1:
            inner = value.args[0].shape[-1]
            if isinstance(inner, int) and isinstance(axis.length, int) and 1 < inner < axis.length:
                return None if axis.length % inner else inner
    return None


def _in_two_axes(node: Node, axis: Reduced, inner: int) -> Node:
    def split(x: Node, own: int | None) -> Node:
        if own is None:
            return x
        shape = (*x.shape[:own], cast(int, axis.length) // inner, inner, *x.shape[own + 1 :])
        picks = coordinates(shape)
        picks[own : own + 2] = [picks[own] * inner + picks[own + 1]]
        return build.broadcast(gather(x, picks, len(shape)), shape)

    first, args = cast(int, axis.axes[0]), list(map(split, node.args, axis.axes))
    if isinstance(node.op, ops.Reduce):
        return build.reduce(args[0], node.op.combine, [first + 1, *(k + (k > first) for k in node.op.axes)])
    op = node.op_as(ops.Contract)
    label, spare = op.labels[0][first], next(k for k in string.ascii_letters if k not in op.spec)
    return build.emit(ops.Contract(op.spec.replace(label, label + spare), op.dtype), *args)


def _masked_seams(node: Node, axis: Reduced) -> Iterator[int | None]:
    """The places along the axis at which the mask of some read turns."""
    for read, own in along_terms(node, axis, shallow=True).reached:
        for mask in conjuncts(access(read)[0]) if isinstance(read.op, ops.Load | ops.Take) else ():
            test = unviewed(mask)
            if test.op in (ops.LT, ops.LE) and test.args[0].dtype is INDEX and varying(mask.shape) == [own]:
                yield turn(test.args[0], test.args[1], is_strict=test.op is ops.LT)


def _is_clamp(node: Node) -> bool:
    return node.op in (ops.MINIMUM, ops.MAXIMUM) and node.dtype is INDEX and len(varying(node.shape)) == 1


def _clamped_seams(along: Iterable[Node]) -> Iterator[int | None]:
    """The ends of the parts whose positions are clamped. Beyond them a part only repeats its work."""
    for clamp in filter(_is_clamp, along):
        end, places = sorted(clamp.args, key=lambda x: x.rank)
        places = max(places.args, key=lambda x: x.rank) if _is_clamp(places) else places
        yield turn(places, end) if clamp.op is ops.MINIMUM else turn(end, places)


class _SharedExtreme(Rule):
    """Of the parts' extremes, then how many elements equal each. Those share the derivative evenly, in any part."""

    def value(self, y: Node, operands: Sequence[Node]) -> Node:
        return ops.CustomJVP(self)(y, *operands)

    def slopes(self, operands: Sequence[Node], transposed: bool = False) -> Sequence[Node | None]:
        tops, counts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
        top = functools.reduce(ops.MAXIMUM if self == ops.MAXIMUM.name else ops.MINIMUM, tops)
        equals = [build.select(build.equal(own, top), count, 0) for own, count in zip(tops, counts)]
        return [*(own / functools.reduce(ops.ADD, equals) for own in equals), *[None] * len(counts)]


def _in_parts(node: Node, axis: Reduced, seams: Iterable[int | None], is_moving: bool = False) -> Node:
    """`is_moving` says that a derivative may yet be taken through it."""
    length, slots = cast(int, axis.length), list(zip(node.args, axis.axes))
    ends = sorted({0, length, *(seam for seam in seams if seam is not None and 0 < seam < length)})
    if not 1 < len(ends) - 1 <= _MOST_PARTS:
        return node
    cuts = [chunks_of(slots, build.span(a, b - a)) for a, b in itertools.pairwise(ends)]
    parts, function = [build.emit(node.op, *args) for args in cuts], node.op_as(ops.Reduction).function
    whole = functools.reduce(function, parts)
    if not is_moving or not node.dtype.is_float or function not in (ops.MAXIMUM, ops.MINIMUM):
        return whole
    axes, wide = node.op_as(ops.Reduce).axes, accumulator(node.dtype)
    equals = (build.equal(x, build.unreduce(top, axes)) for (x,), top in zip(cuts, parts))
    counts = [build.reduce(build.cast(own, wide), ops.ADD, axes) for own in equals]
    return ops.CustomJVP(_SharedExtreme(function.name))(whole, *parts, *counts)


def _long_axes(node: Node) -> list[Reduced]:
    return [axis for axis in reduced_axes(node) if isinstance(axis.length, int) and axis.length > 1]


def _unmerged(node: Node) -> Node:
    is_masked = isinstance(node.op, ops.Contract) and any(mask.rank for mask in node.args[2:])
    if not isinstance(node.op, ops.Reduction) or is_masked or node.dtype.is_narrow_float:
        return node
    for axis in _long_axes(node) if all(map(is_light, node.args)) else ():
        if inner := _inner_length(node, axis):
            return _unmerged(_in_two_axes(node, axis, inner))
        if (split := _in_parts(node, axis, _masked_seams(node, axis))) is not node:
            return split
    return node


def unmerge(program: Program) -> Program:
    rewriter = ByRule(lambda new, x: _unmerged(Rewriter.visit(new, x)) if isinstance(x.op, ops.Reduction) else None)
    return rewriter.program(program) if nodes_with(program, ops.Reshape | ops.Take) else program


class _Splitter(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.is_changed = False
        self.moving = set(postorder(program.body.roots, within=lambda node: node.op is not ops.STOP_GRADIENT))
        self.compared = compared_sums(program)
        """A part of such a sum would have other bits."""

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        if not isinstance(node.op, ops.Reduction) or not isinstance(new.op, ops.Reduction):
            return new
        if new.dtype.is_narrow_float and new.op.function in (ops.ADD, ops.MUL):
            return new
        for axis in _long_axes(new):
            along = [own for own, _ in along_terms(new, axis).reached]
            if any(self.memo.get(own) in along for own in self.compared):
                continue
            if (split := _in_parts(new, axis, _clamped_seams(along), node in self.moving)) is not new:
                self.is_changed = True
                return split
        return new


def split_parts(program: Program) -> Program:
    """Parts that hold products too, before folds and gradients are derived. Each then keeps its own mask."""
    if not any(map(_is_clamp, program.body.reached)):
        return program
    split = (splitter := _Splitter(program)).program(program)
    return split if splitter.is_changed else program
