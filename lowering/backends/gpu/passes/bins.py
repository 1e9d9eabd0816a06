"""Add a block into a few *bins* with one sum for each, in place of one addition for each element.

    table[bucket] += block      ->      for bin in range(min(bucket), max(bucket) + 1):
                                          table[bin] += sum(select(bucket == bin, block, 0))

Such is the gradient of a relative bias, most of whose blocks fall into one bin. A `put` into a short axis is another.
Only the order of the additions changes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

from lowering import build, ops
from lowering.analysis.matrices import has_large_product
from lowering.analysis.placement import Stage
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.shapes import varying
from lowering.ir.types import INDEX
from lowering.ops.access import access, access_shape, adds, indexed_shape, written
from lowering.rewriting.stages import Known, StageRewriter
from lowering.schedule.sites import Scheduler
from lowering.simplify.linear import affine


def _binned(node: Node) -> int | None:
    """The one index that varies, if it may collide, and has no more bins than the block has elements."""
    if not (adds(node) or isinstance(node.op, ops.Put)) or written(node)[0].dtype.is_narrow:
        return None
    indices = access(node)[1]
    moving = [k for k, index in enumerate(indices) if varying(index.shape)]
    if len(moving) != 1 or affine(indices[moving[0]]):
        return None
    bins, elements = cast(int, indexed_shape(node)[moving[0]]), math.prod(cast(Sequence[int], access_shape(node)))
    return moving[0] if bins <= elements else None


class _Binner(Rewriter):
    def __init__(self, known: Known, chosen: dict[Node, int]) -> None:
        super().__init__(known)
        self.chosen = chosen

    def visit(self, node: Node) -> Node:
        if node not in self.chosen:
            return super().visit(node)
        dim, shape, value = self.chosen[node], access_shape(node), self(written(node)[0])
        valid, *indices = self.all((access(node)[0], *access(node)[1]))
        bucket, everywhere = indices[dim], range(len(shape))
        least, most = (build.reduce(bucket, own, everywhere) for own in (ops.MINIMUM, ops.MAXIMUM))
        first, last = (build.minimum(build.maximum(x, 0), indexed_shape(node)[dim] - 1) for x in (least, most))

        def total(number: Node, axes: Sequence[int]) -> Node:
            number.name = "bin"
            terms = build.select(valid & build.equal(bucket, number), value, 0)
            return build.reduce(build.broadcast(terms, shape), ops.ADD, axes)

        def place(number: Node) -> list[Node]:
            return [number if k == dim else build.view(index, ()) for k, index in enumerate(indices)]

        def store(number: Node) -> None:
            build.restate(node, [total(number, everywhere), build.const(True, valid.dtype), *place(number)])

        def put(number: Node, x: Node) -> list[Node]:
            kept = [axis - len(indices) for axis in varying(x.shape) if axis >= len(indices)]
            axes = [axis for axis in everywhere if axis not in kept]
            sums = build.unreduce(total(number, axes), axes) if kept else total(number, axes)
            return [build.put(x, place(number), sums, inside=node.op_as(ops.Put).inside)]

        if isinstance(node.op, ops.Put):
            return build.loop(first, last + 1, [self(node.args[0])], put)[0]
        build.loop(first, last + 1, (), store)
        return build.const(0, INDEX)


class _Bins(StageRewriter):
    def rewrite(self, stage: Stage) -> None:
        """A stage without products that stores into bins is left as it is, since XLA's atomics are faster."""
        kinds = (ops.Put, ops.Store) if has_large_product(stage.body.roots, self.side) else ops.Put
        nodes = (node for node in postorder(stage.body.roots) if isinstance(node.op, kinds))
        chosen = {node: dim for node in nodes if (dim := _binned(node)) is not None}
        if not chosen:
            return self.keep(stage)
        self.launch(stage.coordinates, lambda known: _Binner(known, chosen).effects(stage.body))


def sum_into_bins(program: Program, scheduler: Scheduler) -> Program:
    return _Bins(program, scheduler.blocking.alignment).run()
