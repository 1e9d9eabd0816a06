"""Turn every vector of a plan into a matrix of one row.

    top: f32[64] = max(scores, axes=(1,))      ->      top: f32[1, 64] = max(scores[None], axes=(2,))

Mosaic TPU gives a vector a layout with a hidden dimension, and can abort where two such layouts meet.
"""

from __future__ import annotations

import string
from collections.abc import Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import Shape
from lowering.ops.access import access, access_shape
from lowering.ops.contraction import labels


class _Lifter(Rewriter):
    def shape(self, shape: Shape) -> Shape:
        return (1, *shape) if len(shape) == 1 else shape

    def viewed(self, old: Node, dims: Sequence[int | None]) -> Node:
        """A view of a value as it was before it was lifted."""
        if isinstance(old.op, ops.View):
            return self.viewed(old.args[0], [k if k is None else old.op.dims[k] for k in dims])
        return build.view(self(old), [k if k is None else k + (old.rank == 1) for k in dims])

    def raised(self, old: Node) -> Node:
        return self.viewed(old, [None, *range(old.rank)])

    def visit(self, node: Node) -> Node:
        args = node.args
        match node.op:
            case ops.Span():
                return build.view(build.span(self(args[0]), node.shape[0]), (None, 0))
            case ops.View():
                return self.viewed(args[0], [None, *node.op.dims] if node.rank == 1 else node.op.dims)
            case ops.Cumulate() if node.rank == 1:
                return build.cumulate(self(args[0]), node.op.combine, 1, node.op.reverse)
            case ops.Reduce() if node.rank == 1:
                return build.reduce(self.raised(args[0]), node.op.combine, (k + 1 for k in node.op.axes))
            case ops.Reduce() if args[0].rank == 1:
                return build.reduce(self(args[0]), node.op.combine, (0, 1))
            case ops.Contract() if 1 in (node.rank, args[0].rank, args[1].rank):
                new = next(k for k in string.ascii_letters if k not in node.op.spec)
                spec = "{0}{1},{0}{2}->{0}{3}".format(new, *labels(node))
                found = build.contract(spec, self.raised(args[0]), self.raised(args[1]), node.dtype)
                return found if node.rank == 1 else build.view(found, range(1, found.rank))
            case ops.Indexing():
                count, dims = len(access(node)[1]), list[int | None](range(args[0].rank))
                if len(access_shape(node)) == 1 and len(dims) > count:
                    dims.insert(count, None)
                found = self.remake(node, [self.viewed(args[0], dims), *self.all(args[1:])])
                if isinstance(node.op, ops.Take):
                    return found
                return build.view(found, [None] * (node.rank == 1) + [dims.index(k) for k in range(node.rank)])
        return super().visit(node)


def planar(plan: Program) -> Program:
    with build.setting(simplifying=False):
        return _Lifter().program(plan)
