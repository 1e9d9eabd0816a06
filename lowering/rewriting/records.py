"""Running an ordered loop in earlier statements, which leave values of its steps in memory."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from lowering import build, ops
from lowering.analysis.matrices import has_large_product
from lowering.analysis.placement import may_not_end
from lowering.analysis.verifier import is_inside
from lowering.ir.nodes import Node, Region, constant, postorder
from lowering.ir.rewrite import Rewriter, substitute
from lowering.ir.types import BOOL, Shape
from lowering.ops import control
from lowering.ops.dynamic import is_fixed
from lowering.rewriting.cuts import cuts
from lowering.rewriting.materialise import MOST_STORED, Materialiser, place_of
from lowering.rewriting.nests import Level, counters_of, largest, reopen, replay
from lowering.rewriting.pruning import Pruner


@dataclass(frozen=True)
class Reading:
    """What a loop's `value` is in one of its steps."""

    loop: Node
    step: Node
    value: Node

    def at_step(self, x: Node) -> Node:
        return substitute([x], {self.loop.regions[0].params[0]: self.step})[0]


def read_of_tape(node: Node) -> Reading | None:
    """A tape is a carried array into whose k-th row step k puts a value."""
    if not isinstance(node.op, ops.Take) or len(node.args) != 3:
        return None
    tape, valid, step = node.args
    if not isinstance(tape.op, ops.Result) or step.rank or constant(valid) is not True:
        return None
    if not node.op.inside and not is_inside([step], tape.shape):
        return None
    loop, position = tape.args[0], tape.op.index
    if not isinstance(loop.op, ops.Loop) or loop.effect or constant(control.initial(loop)[position]) != 0:
        return None
    (body,), put = loop.regions, loop.regions[0].results[position]
    expected = body.params[1 + position], build.const(True, BOOL), body.params[0]
    is_tape = isinstance(put.op, ops.Put) and (put.args[0], *put.args[2:]) == expected
    is_whole = list(map(constant, loop.args[:2])) == [0, tape.shape[0]]
    return Reading(loop, step, build.broadcast(put.args[1], node.shape)) if is_tape and is_whole else None


class Recorder(Materialiser):
    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side
        """From which a product is large."""
        self.summarised: dict[Node, dict[Node, Node]] = {}

    def can_record(self, loop: Node, values: Sequence[Node]) -> bool:
        around = all(level.op.parallel and level.is_fixed for level in self.nest)
        is_known = loop.free <= {loop, *counters_of(self.nest)}
        if not around or not is_known or not Level.of(loop).is_fixed or may_not_end(loop):
            return False
        nest = [*self.nest, Level.of(loop)]
        places = [place_of(x.shape, counters_of(nest), nest) for x in values]
        has_fixed_lengths = all(is_fixed(d) or d in self.tiles for x in values for d in x.shape)
        return has_fixed_lengths and all(own is not None and own.size <= MOST_STORED for own in places)

    def is_worth_a_stage(self, summaries: Sequence[Node]) -> bool:
        return has_large_product(summaries, self.side)

    def summaries(self, loop: Node) -> dict[Node, Node]:
        """Loads in place of what the steps compute without their carried values, if that is worth a stage."""
        (body,) = loop.regions

        def is_summary(node: Node) -> bool:
            is_free = not node.regions and body.params[0] in node.free and node.free.isdisjoint(body.params[1:])
            return is_free and not isinstance(node.op, ops.Movement) and any(x.op.is_heavy for x in postorder([node]))

        if loop not in self.summarised:
            values = largest(body.results, is_summary)
            self.summarised[loop] = {}
            if self.is_worth_a_stage(values) and self.can_record(loop, values):
                each = dataclasses.replace(Level.of(loop), op=ops.Loop(parallel=True))
                with self.within([*self.nest, each]):
                    loads = self.materialise(values)
                self.summarised[loop] = dict(zip(values, loads))
        return self.summarised[loop]

    def record(self, loop: Node, values: Sequence[Node]) -> dict[Node, Node]:
        """Loads in place of some values of each step, and of the loop's results."""
        alike: dict[Shape, list[Node]] = defaultdict(list)
        for x in dict.fromkeys(values):
            alike[tuple(length for length in x.shape if length != 1)].append(x)
        return {x: load for group in alike.values() for x, load in self.record_alike(loop, group).items()}

    def record_alike(self, loop: Node, values: Sequence[Node]) -> dict[Node, Node]:
        """Values of one shape, so that the statement can be cut along its rows."""
        (body,), summaries = loop.regions, self.summaries(loop)
        finals = {x: x.op.index for x in values if isinstance(x.op, ops.Result) and x.args[0] is loop}
        nests = {x: self.nest if x in finals else [*self.nest, Level.of(loop)] for x in values}
        homes = {x: self.home(x, nest, counters_of(nest), x.name or "state") for x, nest in nests.items()}

        def step(*_: Node) -> list[Node]:
            for x in (x for x in values if x not in finals):
                homes[x].store(x)
            return substitute(body.results, summaries)

        def once() -> None:
            results = build.results(build.assemble(loop.op_as(ops.Loop), loop.args, [build.region(body.params, step)]))
            for x, position in finals.items():
                homes[x].store(results[position])

        statement = build.region((), lambda: self.in_tiles(build.region((), once)))
        with self.earlier():
            reopen(self.nest, lambda mapped, _: mapped.effects(statement))
        return {x: home.load() for x, home in homes.items()}

    def in_tiles(self, region: Region) -> None:
        """Steps wait for each other, so the more workers share them the better."""
        effects = build.region((), Pruner(region).body(region)).effects
        cut = next((own for own in cuts(effects, self.tiles) if not own.repeated), None)
        if cut is None:
            return replay(effects)
        sweep = ops.Sweep(parallel=True, role=ops.Role.TILE)
        build.control(sweep, [build.index(cut.length)], [Rewriter().body(cut.region)])
