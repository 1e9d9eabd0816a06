"""Give every value a fixed shape, and mask the padding wherever it could be seen.

    sum(x[start : start + size])      ->      sum(select(0:64 < size, x[start : start + 64], 0))

Padding can reach a result only through a reduction, a contraction or a store, and memory only through a load.
"""

from __future__ import annotations

from collections.abc import Iterable

from lowering import build, ops
from lowering.analysis.lengths import longest
from lowering.errors import Unsupported
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import BOOL, Dim, Shape
from lowering.ops.access import access, access_shape, indexed_shape
from lowering.ops.movement import coordinates, unflattened
from lowering.rewriting.slicing import gather

MOST_PADDED = 1 << 26


class _Padder(Rewriter):
    def __init__(self, to_powers_of_two: bool) -> None:
        super().__init__()
        self.to_powers_of_two = to_powers_of_two

    def capacity(self, length: Dim) -> int:
        most = longest(length)
        if isinstance(length, Node):
            most = max(most, 1)
            if most > MOST_PADDED:
                raise Unsupported(
                    "a value is kept whole, but its runtime length has no bound: clamp it with I.minimum", length.source
                )
        return 1 << (most - 1).bit_length() if self.to_powers_of_two and most else most

    def shape(self, shape: Shape) -> Shape:
        return tuple(map(self.capacity, shape))

    def mask(self, shape: Shape, axes: Iterable[int]) -> Node:
        padded, mask = self.shape(shape), build.const(True, BOOL)
        for axis in axes:
            if shape[axis] != padded[axis]:
                mask = mask & (build.coordinate(padded, axis) < self(build.index(shape[axis])))
        return mask

    def cleared(self, node: Node, axes: Iterable[int], fill: object) -> Node:
        return build.select(self.mask(node.shape, axes), self(node), build.const(fill, node.dtype))

    def visit(self, node: Node) -> Node:
        args = node.args
        if padding := node.op.padding(node):
            cleared = [self.cleared(arg, axes, fill) for arg, (axes, fill) in zip(args, padding)]
            return self.remake(node, [*cleared, *self.all(args[len(cleared) :])])
        match node.op:
            case ops.Bounded():
                return self(args[0])
            case ops.Reshape() if self.shape(node.shape) != node.shape or self.shape(args[0].shape) != args[0].shape:
                new, old = (Rewriter.shape(self, x.shape) for x in (node, args[0]))
                padded = self.shape(node.shape)
                picks = unflattened(coordinates(padded), new, old)
                return build.broadcast(
                    gather(self(args[0]), picks, node.rank, self.mask(node.shape, range(node.rank))), padded
                )
            case ops.Access():
                return self.access(node)
        return super().visit(node)

    def access(self, node: Node) -> Node:
        args, shape = self.all(node.args), access_shape(node)
        first = len(args) - len(access(node)[1])
        lengths = indexed_shape(node)
        safe = all(isinstance(n, int) and 0 <= bounds(x)[0] <= bounds(x)[1] < n for x, n in zip(args[first:], lengths))
        if isinstance(node.op, ops.Store | ops.Put):
            args[first - 1] = args[first - 1] & self.mask(shape, range(len(shape)))
        elif not safe:
            moving = [k for k in range(len(shape)) if any(x.rank and x.shape[k] != 1 for x in access(node)[1])]
            args[first - 1] = args[first - 1] & self.mask(shape, moving)
        return self.remake(node, args)


def pad(program: Program, to_powers_of_two: bool = False) -> Program:
    return _Padder(to_powers_of_two).program(program)
