"""Computing each block in the layout of what it comes from, without its dimensions of 1.

    s = view(product, dims=(None, 1, 0)) * scale          s = product * scale
    total = sum(exp(s), axes=(1,))                  ->    total = sum(exp(s), axes=(1,))[None, :]

Every value keeps its type, as a view of its new form. Whatever uses it takes that view off again, so views end up only
at loads and at stores, and hide no step from a pass that looks for it. Vectors and scalars stay as they are.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.matrices import is_thin
from lowering.analysis.work import is_light
from lowering.ir.nodes import Node, Region
from lowering.ir.rewrite import Rewriter
from lowering.ir.shapes import varying
from lowering.ops import control
from lowering.ops.access import access_shape
from lowering.ops.contraction import labels
from lowering.ops.movement import unviewed


def _order(x: Node) -> list[int]:
    """The dimensions that are longer than 1, in the order in which the value behind a view has them."""
    if isinstance(x.op, ops.View):
        return sorted(varying(x.shape), key=x.op.inverse(x.args[0].rank).index)
    return varying(x.shape)


def _laid(x: Node, order: Sequence[int]) -> Node:
    return build.view(x, order) if x.rank else x


def _restored(x: Node, order: Sequence[int], rank: int) -> Node:
    """The inverse of `_laid`, for a value of that rank."""
    return build.view(x, ops.View(tuple(order)).inverse(rank))


def _elementwise(node: Node, args: Sequence[Node]) -> Node:
    whole = [arg for arg in args if varying(arg.shape) == varying(node.shape)]
    order = _order(min(whole, key=is_light, default=node))
    block = build.emit(node.op, *(_laid(arg, order) for arg in args))
    block.name = block.name or node.name
    return _restored(block, order, node.rank)


def _reduction(node: Node, x: Node) -> Node:
    op, order = node.op_as(ops.Reduce), _order(x)
    reduced = build.reduce(_laid(x, order), op.combine, [order.index(axis) for axis in op.axes if axis in order])
    kept = [axis for axis in range(x.rank) if axis not in op.axes]
    return _restored(reduced, [kept.index(axis) for axis in order if axis in kept], node.rank)


def _contraction(node: Node, args: Sequence[Node]) -> Node:
    *own, out = labels(node)
    if any(1 in operand.shape for operand in args[:2]):
        return build.emit(node.op, *args)
    orders = [_order(operand) for operand in args[:2]]
    left, right = ("".join(names[axis] for axis in order) for names, order in zip(own, orders))
    return build.emit(ops.Contract(f"{left},{right}->{out}", node.dtype), *map(_laid, args, orders * 2))


class PlainLayouts(Rewriter):
    def visit(self, node: Node) -> Node:
        if isinstance(node.op, ops.Elementwise) and not is_thin(node):
            return _elementwise(node, self.all(node.args))
        if isinstance(node.op, ops.Reduce) and not is_thin(node.args[0]):
            return _reduction(node, self(node.args[0]))
        if isinstance(node.op, ops.Contract):
            return _contraction(node, self.all(node.args))
        if isinstance(node.op, ops.Store) and not is_thin(node.args[0]):
            return self.store(node)
        return super().visit(node)

    def store(self, node: Node) -> Node:
        """Where two elements may go to one place, their order could matter."""
        value, *rest = args = self.all(node.args)
        spans = [varying(index.shape) for index in rest[1:] if isinstance(unviewed(index).op, ops.Span)]
        if sorted(spans) != [[axis] for axis in varying(value.shape)] or access_shape(node) != value.shape:
            return self.remake(node, args)
        return self.remake(node, [_laid(arg, _order(value)) for arg in args])

    def control(self, node: Node) -> Sequence[Node]:
        if not isinstance(node.op, ops.Loop | ops.If) or not node.types:
            return super().control(node)
        orders = [varying(own.shape) if len(varying(own.shape)) > 1 else range(len(own.shape)) for own in node.types]

        def laid(values: Sequence[Node]) -> list[Node]:
            return list(map(_laid, values, orders))

        def restored(values: Sequence[Node]) -> list[Node]:
            return [_restored(x, order, len(own.shape)) for x, order, own in zip(values, orders, node.types)]

        def body(region: Region, *params: Node) -> list[Node]:
            for new, old in zip(params, region.params):
                new.name = old.name
            return laid(self.inline(region, [*params[:1], *restored(params[1:])]))

        args = [*self.all(control.head(node)), *laid(self.all(control.initial(node)))]
        return restored(build.control(node.op, args, [functools.partial(body, region) for region in node.regions]))
