"""Turn a parallel loop into a tensor axis, where its iterations are tiny or read the same memory.

    for h in parallel(32):                    for g in parallel(8):
      s = q[h, :] . k[h // 4, :, :]     ->      s = q[4 * g : 4 * g + 4, :] . k[g, :, :]

Iterations of a parallel loop are independent, so running them side by side changes nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program, Region, constant, postorder
from lowering.ir.rewrite import Rewriter, inline
from lowering.ops import control
from lowering.ops.access import access
from lowering.rewriting.batching import Batcher, Divergent
from lowering.rewriting.nests import nodes_with
from lowering.schedule.sites import Scheduler
from lowering.schedule.space.vectors import choose_vectors


def group_size(loop: Node) -> int | None:
    """The `c` of a `counter // c` that indexes memory, if it divides the loop evenly."""
    counter, (begin, end) = loop.regions[0].params[0], map(constant, loop.args[:2])
    for node in postorder(loop.regions[0].effects):
        for index in access(node)[1] if isinstance(node.op, ops.Memory) else ():
            divisor = constant(index.args[1]) if index.op is ops.FLOORDIV and index.args[0] is counter else None
            if divisor and begin == 0 and end and 1 < divisor < end and end % divisor == 0:
                return int(divisor)
    return None


class _Vectorizer(Rewriter):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.scheduler = scheduler

    def control(self, node: Node) -> Sequence[Node]:
        if not isinstance(node.op, ops.Loop) or not control.is_parallel(node):
            return super().control(node)
        begin, end = self.all(node.args)
        inner = build.region([control.counter(begin, end)], self.body(node.regions[0]))
        if group := group_size(node):

            def each_group(outer: Node) -> None:
                outer.name = "group"
                counter = control.counter(build.index(0), build.index(group))
                counter.name = inner.params[0].name
                body = build.region([counter], lambda i: inline(inner, [outer * group + i]))
                self.loop(node, build.index(0), build.index(group), body)

            return build.parallel(0, end // group, each_group)
        self.loop(node, begin, end, inner)
        return ()

    def loop(self, node: Node, begin: Node, end: Node, region: Region) -> None:
        length = build.maximum(end - begin, 0)
        if constant(length) == 1:
            inline(region, [begin])
        elif not (choose_vectors(node, length, region, self.scheduler) and self.vectorized(begin, length, region)):
            build.parallel(begin, end, lambda i: inline(region, [i]))

    def vectorized(self, begin: Node, length: Node, region: Region) -> bool:
        def body(start: Node, size: Node) -> None:
            start.name, size.name = region.params[0].name or "tile_start", "tile"
            places, has_lanes = build.span(begin + start, size), self.scheduler.machine.lanes > 1
            Batcher({region.params[0]: places}, (size,), masks_loops=has_lanes).effects(region)

        try:
            build.control(ops.Sweep(parallel=True, role=ops.Role.TILE), [length], [body])
        except Divergent:
            return False
        return True


def vectorize(program: Program, scheduler: Scheduler) -> Program:
    has_loops = any(map(control.is_parallel, nodes_with(program, ops.Loop)))
    return _Vectorizer(scheduler).program(program) if has_loops else program
