"""Spread a long fold over the workers when the loops around it cannot keep them busy.

    s = fold over 8192      ->      for part in parallel(8): partial[part] = fold over its 1024
                                    s = combine(partial[0], ..., partial[7]), in order

`combine` is associative, and the parts keep their order. A sum that another plan must repeat bit for bit stays whole.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowering import build, ops
from lowering.analysis.matrices import has_large_product
from lowering.ir.nodes import Node, Program, constant, postorder
from lowering.ir.rewrite import Substitution, inline
from lowering.ops import control
from lowering.rewriting.materialise import Materialiser
from lowering.rewriting.nests import Level, nodes_with
from lowering.schedule.features import Work
from lowering.schedule.sites import Scheduler
from lowering.schedule.space.grids import choose_parts
from lowering.schedule.space.streams import adds_up, repeated_sums
from lowering.thresholds import TOLERATED_SHARE

Start = Callable[[Node], Node]


def _part_of(fold: Node, length: Node, start_of: Start) -> Sequence[Node]:
    summarize, combine = fold.regions
    bodies = [lambda start, size: inline(summarize, [start_of(start), size]), lambda *x: inline(combine, x)]
    return build.control(fold.op, [length, *control.initial(fold)], bodies)


def _waits_for_loops(fold: Node) -> bool:
    """Whether much of its work lies in sorts or in ordered loops that come before it, which each part would repeat."""
    before = (node for node in postorder([fold]) if node.free <= fold.free)
    results = [(x, x.args[0] if isinstance(x.op, ops.Result) else x) for x in before]
    kinds = ops.Argsort, ops.Sort, ops.Loop, ops.While
    repeated = [x for x, maker in results if isinstance(maker.op, kinds) and not x.regions]
    return bool(repeated) and Work(repeated).total > TOLERATED_SHARE * Work(build.results(fold)).total


class _Splitter(Materialiser):
    def __init__(self, scheduler: Scheduler, repeated: set[Node]) -> None:
        super().__init__()
        self.scheduler, self.repeated = scheduler, repeated

    def control(self, node: Node) -> Sequence[Node]:
        results = super().control(node)
        if not isinstance(node.op, ops.Fold) or not results or adds_up(node, self.repeated):
            return results
        owners = {x.args[0] if isinstance(x.op, ops.Result) else None for x in results}
        fold = owners.pop()
        if owners or fold is None or not isinstance(fold.op, ops.Fold) or not all(map(self.can_materialise, results)):
            return results
        if _waits_for_loops(fold) or (count := choose_parts(fold, self, self.scheduler)) == 1:
            return results
        self.notes.append(f"the fold at {node.source} is split into {count} parts, which run in parallel")
        return self.split(fold, count)

    def split(self, fold: Node, count: int) -> Sequence[Node]:
        summarize, length, step = fold.regions[0], fold.args[0], fold.op_as(ops.Chunked).step
        known = constant(length)
        has_products = has_large_product(summarize.roots, self.scheduler.machine.matrix_rows)
        if known is not None and known >= step and has_products:
            return self.split_whole_chunks(fold, count, known)
        each = build.ceil_div(length, count * step) * step

        def piece(part: Node) -> tuple[Node, Start]:
            return build.maximum(build.minimum(length - part * each, each), 0), lambda start: part * each + start

        return self.joined(fold, count, piece)

    def split_whole_chunks(self, fold: Node, count: int, length: int) -> Sequence[Node]:
        """The parts then need no masks, and their loads are provably within bounds. A short last chunk comes after."""
        step = fold.op_as(ops.Chunked).step
        chunks, rest = divmod(length, step)

        def piece(part: Node) -> tuple[Node, Start]:
            first, end = part * chunks // count, (part + 1) * chunks // count
            own = build.minimum(build.maximum(end - first, 0), -(-chunks // count))
            return own * step, lambda start: build.minimum(first + start // step, chunks - 1) * step

        last = _part_of(fold, build.index(rest), lambda start: chunks * step + start)
        whole = self.joined(fold, count, piece)
        return inline(fold.regions[1], [*whole, *last]) if rest else whole

    def joined(self, fold: Node, count: int, piece: Callable[[Node], tuple[Node, Start]]) -> Sequence[Node]:
        """`piece` gives a part's length, and where each of its chunks starts in the whole."""
        bounds = build.index(0), build.index(count)
        part = control.counter(*bounds)
        part.name = "part"
        partial = _part_of(fold, *piece(part))
        with self.within([*self.nest, Level(ops.Loop(parallel=True), bounds, (part,))]):
            loads = self.materialise(partial)

        def once(position: Node, *carried: Node) -> list[Node]:
            return inline(fold.regions[1], [*carried, *Substitution({part: position}).all(loads)])

        return build.loop(0, count, control.initial(fold), once, ops.Loop(fields=control.fields(fold)))


def split_folds(program: Program, scheduler: Scheduler) -> Program:
    may_split = scheduler.machine.workers > 1 and nodes_with(program, ops.Fold)
    return _Splitter(scheduler, repeated_sums(program, scheduler)).program(program) if may_split else program
