"""Running a function that is written on scalars over every pair of a query and a key.

The function is traced once on true scalars, so it may branch and may reduce rows of its operands. Each node that
depends on the pair then gains two leading dimensions, and each branch becomes a select.
"""

from __future__ import annotations

import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from intent.tracing.scopes import fail
from intent.tracing.tensor import Tensor, tensor
from lowering.ir import build
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, buffers, constant
from lowering.ir.shapes import access, indexed_shape, labels
from lowering.ir.table import Kind
from lowering.ir.types import INDEX, Type


class _Lifter:
    def __init__(self, role: str, pairs: Mapping[Node, Node], swept: Sequence[Node], visible: Node | None) -> None:
        self.role, self.pairs, self.swept, self.visible = role, pairs, swept, visible
        self.memo: dict[tuple[Node, Node | None], Node] = {}

    def fitted(self, node: Node, rank: int, guard: Node | None) -> Node:
        """The lifted node, as an operand beside others whose own rank is `rank`."""
        if node.free.isdisjoint(self.pairs):
            if node.op == "load":
                self.check_reach(node, guard)
            return build.view(node, (None, None, *range(node.rank))) if node.rank else node
        if (node, guard) not in self.memo:
            with build.setting(locate=None, source=node.source):
                self.memo[node, guard] = self.pairs[node] if node in self.pairs else self.lift(node, guard)
        lifted = self.memo[node, guard]
        return lifted if node.rank or not lifted.rank else build.view(lifted, (0, 1, *[None] * rank))

    def whole(self, node: Node, guard: Node | None) -> Node:
        """Like `fitted`, but never a scalar."""
        lifted = self.fitted(node, node.rank, guard)
        return lifted if lifted.rank else build.view(lifted, (None, None))

    def lift(self, node: Node, guard: Node | None) -> Node:
        """`guard` says which pairs take the branch that holds the node."""
        args, attrs = node.args, node.attrs
        if any(isinstance(length, Node) and not length.free.isdisjoint(self.pairs) for length in node.shape):
            fail(f"{self.role} cannot make a tensor whose length depends on the query or the key", node.source)
        if node.kind is Kind.ELEMENTWISE:
            return build.emit(node.op, *(self.fitted(arg, node.rank, guard) for arg in args), **attrs)
        match node.op:
            case "load" | "take":
                return self.read(node, guard)
            case "result" if args[0].op == "if":
                return self.branch(args[0], attrs["index"], guard)
            case "contract":
                return self.contract(node, guard)
            case "span":
                return self.fitted(args[0], 1, guard) + build.along(build.span(0, node.shape[0]), 2, 3)
            case "view":
                return build.view(
                    self.whole(args[0], guard), (0, 1, *(k if k is None else k + 2 for k in attrs["dims"]))
                )
            case "broadcast" | "reshape":
                x = self.fitted(args[0], node.rank, guard)
                return build.emit(node.op, x, shape=(*x.shape[:2], *node.shape))
            case "reduce":
                return build.reduce(self.whole(args[0], guard), attrs["combine"], (k + 2 for k in attrs["axes"]))
            case "cumulate":
                return build.emit(node.op, self.whole(args[0], guard), **{**attrs, "axis": attrs["axis"] + 2})
        fail(f"{self.role} cannot hold a runtime loop, fold or scan: use a reduction such as I.reduce.any", node.source)

    def branch(self, node: Node, index: int, guard: Node | None) -> Node:
        rank = len(node.types[index].shape)
        condition = self.whole(node.args[0], guard)
        sides = [
            self.fitted(region.results[index], rank, taken if guard is None else guard & taken)
            for region, taken in zip(node.regions, (condition, ~condition))
        ]
        return build.select(build.view(condition, (0, 1, *[None] * rank)), *sides)

    def check_reach(self, node: Node, guard: Node | None) -> None:
        """An operand that is too short for a coordinate would otherwise go unnoticed in compiled code."""
        valid, indices = access(node)
        for axis, (index, length) in enumerate(zip(indices, node.attrs["buffer"].shape)):
            if guard is None and constant(valid) is True and index in self.swept and 0 < length <= bounds(index)[1]:
                shape, needed = list(node.attrs["buffer"].shape), bounds(index)[1] + 1
                fail(f"{self.role} reads {needed} places along axis {axis} of an array of shape {shape}", node.source)

    def read(self, node: Node, guard: Node | None) -> Node:
        valid, *indices = (self.fitted(part, node.rank, guard) for part in (access(node)[0], *access(node)[1]))
        reach = zip(map(bounds, indices), indexed_shape(node))
        # A guard would make a vector's load two-dimensional, and hide it from the search for empty blocks.
        if not all(isinstance(length, int) and low >= 0 and high < length for (low, high), length in reach):
            for mask in (guard, self.visible):
                if mask is not None:
                    valid = valid & (build.view(mask, (0, 1, *[None] * node.rank)) if mask.rank else mask)
        if node.op == "load":
            self.check_reach(node, guard)
            return build.load(node.attrs["buffer"], indices, valid)
        x, count = self.whole(node.args[0], guard), len(indices)
        rest = range(2 + count, x.rank) or [None] * node.rank
        return build.take(build.view(x, (*range(2, 2 + count), 0, 1, *rest)), indices, valid, node.attrs["inside"])

    def contract(self, node: Node, guard: Node | None) -> Node:
        left, right, out = labels(node)
        spare = [label for label in string.ascii_letters if label not in left + right][:2]
        operands, masks, own = [], [], []
        for operand, live in zip(node.args[:2], node.args[2:]):
            x, mask = self.whole(operand, guard), self.fitted(live, operand.rank, guard)
            kept = [k for k in range(x.rank) if k >= 2 or x.shape[k] != 1]
            operands.append(build.view(x, kept))
            masks.append(build.view(mask, kept) if mask.rank else mask)
            own.append("".join(spare[k] for k in kept if k < 2))
        lead = "".join(label for label in spare if label in own[0] + own[1])
        spec = f"{own[0]}{left},{own[1]}{right}->{lead}{out}"
        result = build.contract(spec, operands[0], operands[1], node.dtype, *masks)
        dims = (lead.index(label) if label in lead else None for label in spare)
        return build.view(result, (*dims, *range(len(lead), result.rank)))


def over_pairs(
    role: str, function: Callable[..., Any], arguments: Sequence[Tensor], operands: Sequence[Any], visible: Any = None
) -> Tensor:
    """`function(*arguments, *operands)` for each element of the arguments, which are scalars or of rank 2.

    An access that could be out of bounds is not made for pairs that are not `visible`.
    """
    nodes = [argument.node for argument in arguments]
    scalars = [build.param(Type(x.dtype), bounds(x) if x.dtype is INDEX else None) if x.rank else x for x in nodes]
    result = function(*map(Tensor, scalars), *operands)
    if not isinstance(result, Tensor | bool | int | float) or tensor(result).shape:
        found = result.node.type if isinstance(result, Tensor) else type(result).__name__
        fail(f"{role} must return a scalar, but it returns {found}")
    pairs = {scalar: node for scalar, node in zip(scalars, nodes) if node.rank}
    swept = [scalar for scalar, node in zip(scalars, nodes) if node.dtype is INDEX and not buffers([node])]
    lifter = _Lifter(role, pairs, swept, None if visible is None else visible.node)
    return Tensor(lifter.whole(tensor(result).node, None))
