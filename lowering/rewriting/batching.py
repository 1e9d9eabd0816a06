"""Running code that is written for one element on a whole batch at once, as `jax.vmap` does.

    i: index; y = x[i, :].sum()      ->      i: index[8]; y = x[i[:, None], :].sum(1)

Each value that varies over the batch gains the batch's dimensions in front, by its op's own rule. Where the batch
does not agree on a branch, both sides run under masks. A `while` runs until the last of the batch is done.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lowering import build, ops
from lowering.analysis.placement import may_not_end
from lowering.analysis.verifier import is_inside
from lowering.errors import IntentError
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Region, postorder
from lowering.ir.rewrite import Substitution, inline
from lowering.ir.types import BOOL, Shape
from lowering.ops import control
from lowering.ops.access import access, indexed_shape, is_ordered
from lowering.ops.movement import aligned
from lowering.scoping import assigned

_MOST_IDLE_STEPS = 1 << 20


class Divergent(IntentError):
    """The elements of the batch take different paths, or have values of different shapes."""


def _is_scalar_search(loop: Node) -> bool:
    """Whether a `while` only computes and reads single elements. Scatters, or tensors, gain nothing from masks."""
    inside = [node for region in loop.regions for node in region.nodes if node.types and not node.regions]
    return not loop.effect and not any(node.rank for node in inside)


class Batcher(Substitution):
    """`varying` gives the batch of values for each scalar that varies. Nothing is accessed where `mask` is false."""

    def __init__(
        self, varying: Mapping[Node, Node], batch: Shape, mask: Node | None = None, masks_loops: bool = False
    ) -> None:
        super().__init__(varying)
        self.masks_loops = masks_loops
        self.moving, self.batch = set(varying), batch
        self.mask = build.const(True, BOOL) if mask is None else mask
        self.masked_reads = 0

    def varies(self, node: Node) -> bool:
        return not node.free.isdisjoint(self.moving)

    def lifted(self, node: Node) -> Node:
        """With the batch's dimensions in front, unless it is a scalar that the batch shares."""
        new = self(node)
        if self.varies(node) or not new.rank:
            return new
        return build.view(new, (*[None] * len(self.batch), *range(node.rank)))

    def whole(self, node: Node) -> Node:
        return build.broadcast(self.lifted(node), (*self.batch, *self.shape(node.shape)))

    def shape(self, shape: Shape) -> Shape:
        for length in shape:
            if isinstance(length, Node) and self.varies(length):
                raise Divergent("a tensor whose length varies", length.source)
        return super().shape(shape)

    def visit(self, node: Node) -> Node:
        is_store = isinstance(node.op, ops.Store)
        if isinstance(node.op, ops.Param | ops.Result) or not (is_store or self.varies(node)):
            return super().visit(node)
        if isinstance(node.op, ops.Aside) or is_ordered(node):
            raise Divergent("an ordered effect that varies", node.source)
        op = node.op.with_shape(self.shape(node.op.shape)) if isinstance(node.op, ops.Shaped) else node.op
        args, domain = [self.lifted(arg) for arg in node.args], self.shape(node.op.domain(node))
        is_safe = isinstance(op, ops.Access) and not is_store and is_inside(access(node)[1], indexed_shape(node))
        if isinstance(op, ops.Access) and self.mask.rank and not is_safe:
            # A read that is surely within bounds gets no mask, which would hide it from the search for empty blocks.
            valid, mask = (aligned(x, self.batch, len(domain)) for x in (args[op.mask_position], self.mask))
            args[op.mask_position] = valid & mask
            self.masked_reads += not is_store
        with build.setting(origin=node.origin):
            return op.batched(args, self.batch, domain)

    def control(self, node: Node) -> Sequence[Node]:
        head = control.head(node)
        if not self.varies(node):
            return super().control(node)
        if isinstance(node.op, ops.If) and self.varies(head[0]):
            return self.both_branches(node)
        if isinstance(node.op, ops.While) and self.masks_loops and _is_scalar_search(node):
            return self.until_all_end(node)
        if isinstance(node.op, ops.While) or any(map(self.varies, head)):
            raise Divergent("a runtime loop, fold or scan whose length varies", node.source)
        self.moving.update(param for params in control.carried(node) for param in params)
        bodies = [lambda *args, region=region: self.batched(region, args) for region in node.regions]
        return build.control(node.op, [*self.all(head), *map(self.whole, control.initial(node))], bodies)

    def batched(self, region: Region, args: Sequence[Node]) -> list[Node]:
        self.memo.update(zip(region.params, args))
        self.effects(region)
        return [self.whole(result) for result in region.results]

    def until_all_end(self, loop: Node) -> Sequence[Node]:
        """An element whose test has failed keeps its values, and reads nothing."""
        test, body = loop.regions
        self.moving.update((*test.params, *body.params))

        def under(mask: Node, region: Region, values: Sequence[Node]) -> list[Node]:
            with assigned(self, mask=mask, memo=dict(self.memo)):
                return self.batched(region, values)

        def step(going: Node, *values: Node) -> list[Node]:
            following = under(going, body, values)
            still = going & under(going, test, following)[0]
            return [still, *(build.select(going, new, old) for new, old in zip(following, values))]

        first = list(map(self.whole, loop.args))
        bodies = [lambda going, *_: [build.reduce(going, ops.OR)], step]
        return build.control(loop.op, [self.mask & under(self.mask, test, first)[0], *first], bodies)[1:]

    def both_branches(self, node: Node) -> list[Node]:
        # The branch may be what keeps a loop short, or makes it end.
        loops = [control.length(part) for part in postorder([node]) if isinstance(part.op, ops.Loop)]
        if may_not_end(node) or any(upper(steps) > _MOST_IDLE_STEPS for steps in loops):
            raise Divergent("a runtime loop in a branch that varies", node.source)
        condition, outer, sides = self(node.args[0]), self.mask, []
        for region, own in zip(node.regions, (condition, ~condition)):
            known, reads = dict(self.memo), self.masked_reads
            self.mask = outer & own
            self.effects(region)
            sides.append([self.lifted(result) for result in region.results])
            if self.masked_reads > reads:  # what was read under this mask is of no use outside it
                self.memo = known
        self.mask = outer
        chosen = (
            build.select(aligned(condition, self.batch, len(type.shape)), a, b)
            for type, a, b in zip(node.types, *sides)
        )
        return list(chosen)


def elements_at(fold: Node, positions: Node, mask: Node | None = None) -> list[Node]:
    """For a fold of single elements, each field of those at a vector of positions."""
    position = build.param(fold.regions[0].params[0].type)
    single = inline(fold.regions[0], [position, build.index(1)])
    return list(map(Batcher({position: positions}, positions.shape, mask).whole, single))
