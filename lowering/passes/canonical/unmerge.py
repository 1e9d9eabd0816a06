"""Sum along the axes that the data has, and not along one that a reshape or a concatenation made of them.

    x . reshape(concatenate(a[g, k], b[g, k]))      ->      x[32 * g + k] . a[g, k] + x[32 * g + 16 + k] . b[g, k]

Along the merged axis every element needs a division and a mask, and is gathered. Only the order of the terms changes.
"""

from __future__ import annotations

import functools
import itertools
import string
from collections.abc import Sequence
from typing import cast

from lowering import build, ops
from lowering.analysis.predicates import conjuncts
from lowering.analysis.work import is_light
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.shapes import varying
from lowering.ir.types import INDEX
from lowering.ops.access import access
from lowering.ops.reductions import Reduced, reduced_axes
from lowering.rewriting.slicing import Slicer, chunks_of, gather
from lowering.simplify.linear import Linear, coordinate_axis, linear

_MOST_PARTS = 4


def _slicer(node: Node, axis: Reduced) -> Slicer:
    return Slicer(build.span(0, axis.length), zip(node.args, axis.axes), shallow=True)


def _inner_length(node: Node, axis: Reduced) -> int | None:
    """Of the last of the dimensions that a reshape merges into this axis."""
    for value, own in _slicer(node, axis).reached:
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
        picks = [build.coordinate(shape, k) for k in range(len(shape))]
        picks[own : own + 2] = [picks[own] * inner + picks[own + 1]]
        return build.broadcast(gather(x, picks, len(shape)), shape)

    first, args = cast(int, axis.axes[0]), list(map(split, node.args, axis.axes))
    if isinstance(node.op, ops.Reduce):
        return build.reduce(args[0], node.op.combine, [first + 1, *(k + (k > first) for k in node.op.axes)])
    op = node.op_as(ops.Contract)
    label, spare = op.labels[0][first], next(k for k in string.ascii_letters if k not in op.spec)
    return build.emit(ops.Contract(op.spec.replace(label, label + spare), op.dtype), *args)


def _seams(node: Node, axis: Reduced) -> list[int]:
    """The places along the axis at which the mask of some read turns."""
    found = set()
    for read, own in _slicer(node, axis).reached:
        for mask in conjuncts(access(read)[0]) if isinstance(read.op, ops.Load | ops.Take) else ():
            test = mask.args[0] if isinstance(mask.op, ops.View) else mask
            if test.op not in (ops.LT, ops.LE) or test.args[0].dtype is not INDEX or varying(mask.shape) != [own]:
                continue
            slack = linear(test.args[1]) - linear(test.args[0]) - Linear(int(test.op is ops.LT))
            slopes = [factor for atom, factor in slack.terms.items() if coordinate_axis(atom) is not None]
            if len(slack.terms) == 1 and slopes in ([1], [-1]):
                found.add(-slack.offset if slopes == [1] else slack.offset + 1)
    return sorted(seam for seam in found if 0 < seam < cast(int, axis.length))


def _in_parts(node: Node, axis: Reduced, seams: Sequence[int]) -> Node:
    ends, slots = [0, *seams, cast(int, axis.length)], list(zip(node.args, axis.axes))
    parts = (build.emit(node.op, *chunks_of(slots, build.span(a, b - a))) for a, b in itertools.pairwise(ends))
    return functools.reduce(node.op_as(ops.Reduction).function, parts)


def _unmerged(node: Node) -> Node:
    is_masked = isinstance(node.op, ops.Contract) and any(mask.rank for mask in node.args[2:])
    if not isinstance(node.op, ops.Reduction) or is_masked or node.dtype.is_narrow_float:
        return node
    for axis in reduced_axes(node):
        if not isinstance(axis.length, int) or axis.length < 2:
            continue
        if (inner := _inner_length(node, axis)) and all(map(is_light, node.args)):
            return _unmerged(_in_two_axes(node, axis, inner))
        if all(map(is_light, node.args)) and 0 < len(seams := _seams(node, axis)) < _MOST_PARTS:
            return _in_parts(node, axis, seams)
    return node


class _Unmerger(Rewriter):
    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        return _unmerged(new) if isinstance(node.op, ops.Reduction) else new


def unmerge(program: Program) -> Program:
    may_hide = any(isinstance(node.op, ops.Reshape | ops.Take) for node in postorder(program.body.roots))
    return _Unmerger().program(program) if may_hide else program
