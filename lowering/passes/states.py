"""Run a scan as three stages: the chunks' summaries in parallel, a pass over the states, and the outputs in parallel.

    for k, carrying state:                           parallel k:             summary[k] = k[k].T @ v[k]
      out[k] = q[k] @ state + ...          ->        for k, carrying state:  states[k] = state; state += summary[k]
      state += k[k].T @ v[k]                         parallel k:             out[k] = q[k] @ states[k] + ...

A *summary* is whatever the next state needs that does not depend on this one. The backward pass of a scan is such a
loop too. The tape that it reads is a list of states, which the first two stages leave in memory.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from lowering import build, ops
from lowering.analysis.matrices import has_large_product
from lowering.analysis.placement import may_not_end
from lowering.analysis.work import Work, is_light
from lowering.ir.nodes import Node, Program, buffer_of, constant, inputs, postorder
from lowering.ir.rewrite import inline, substitute
from lowering.ir.types import BOOL
from lowering.ops import control
from lowering.ops.access import access, adds
from lowering.passes.axes import find_axes
from lowering.passes.distribute import chunk_of
from lowering.passes.prune import prune
from lowering.rewriting.nests import Level, NestRewriter, StagedPlace, place_of, reopen, replay, stored_dtype
from lowering.schedule.grids import separates
from lowering.schedule.scheduler import Scheduler, described

_MOST_STORED = 1 << 28
"""Elements of one state, over all steps and all loops around it."""
_FEWEST_STEPS, _SHORTEST_SIDE, _MOST_PRODUCTS = 2, 16, 4
_LONG_TAPE = 1 << 11


def _largest(roots: Sequence[Node], is_wanted: Callable[[Node], bool]) -> list[Node]:
    """The wanted values that the roots use, but not those that only other wanted ones use."""
    reached = postorder(roots, lambda node: () if is_wanted(node) else inputs(node))
    return [node for node in reached if is_wanted(node)]


def _counters(nest: Sequence[Level]) -> frozenset[Node]:
    return frozenset(param for level in nest for param in level.params)


def _taped(take: Node) -> tuple[Node, Node] | None:
    """Of a read of a tape: the loop that records it, and the value that each step puts there."""
    tape = take.args[0]
    if (
        not isinstance(tape.op, ops.Result)
        or len(take.args) != 3
        or take.args[2].rank
        or not take.op_as(ops.Take).inside
    ):
        return None
    loop, position = tape.args[0], tape.op.index
    if not isinstance(loop.op, ops.Loop) or loop.effect or constant(control.initial(loop)[position]) != 0:
        return None
    (body,), put = loop.regions, loop.regions[0].results[position]
    expected = body.params[1 + position], build.const(True, BOOL), body.params[0]
    if not isinstance(put.op, ops.Put) or (put.args[0], *put.args[2:]) != expected:
        return None
    is_whole = list(map(constant, loop.args[:2])) == [0, tape.shape[0]] and constant(take.args[1]) is True
    return (loop, build.broadcast(put.args[1], tape.shape[1:])) if is_whole else None


def _as_steps(scan: Node, step: int) -> Node:
    """A sweep, as a loop over the numbers of its chunks."""
    length, (old,) = scan.args[0], scan.regions
    args = build.index(0), build.ceil_div(length, step), *control.initial(scan)
    op = ops.Loop(fields=control.fields(scan))
    (params,) = op.params(args)
    params[0].name = "chunk"
    body = build.region(params, lambda number, *carried: inline(old, [*chunk_of(number, step, length), *carried]))
    return build.region((), lambda: build.results(build.assemble(op, args, [body]))).effects[0]


class _Stager(NestRewriter):
    def __init__(self, program: Program, scheduler: Scheduler) -> None:
        super().__init__()
        self.scheduler, self.target = scheduler, scheduler.target
        self.used = {node for node in postorder(program.body.roots) if isinstance(node.op, ops.Result)}
        self.is_in_scan = False
        self.tapes: dict[tuple[Node, Node], Node] = {}
        self.summarised: dict[Node, dict[Node, Node]] = {}

    def can_record(self, loop: Node, values: Sequence[Node]) -> bool:
        """Whether earlier statements can run the loop, and store these values of each step."""
        around = all(level.op.parallel and level.is_static for level in self.nest)
        known = {loop, *_counters(self.nest)}
        if not around or not loop.free <= known or not Level.of(loop).is_static or may_not_end(loop):
            return False
        nest = [*self.nest, Level.of(loop)]
        places = [place_of(x.shape, _counters(nest), nest) for x in values]
        return all(place is not None and math.prod(place.shape) <= _MOST_STORED for place in places)

    def place(self, value: Node, nest: Sequence[Level]) -> StagedPlace:
        found = place_of(value.shape, _counters(nest), nest)
        assert found is not None
        return found

    def summaries(self, loop: Node) -> dict[Node, Node]:
        """Loads in place of what the steps compute without their state, if that holds a product."""
        (body,) = loop.regions

        def is_summary(node: Node) -> bool:
            is_value = not node.regions and not is_light(node)
            return is_value and body.params[0] in node.free and node.free.isdisjoint(body.params[1:])

        if loop not in self.summarised:
            values = _largest(body.results, is_summary)
            self.summarised[loop] = {}
            if has_large_product(values, _SHORTEST_SIDE) and self.can_record(loop, values):
                each = dataclasses.replace(Level.of(loop), op=ops.Loop(parallel=True))
                with self.within([*self.nest, each]):
                    loads = self.stage(values, lambda region: replay(region.effects))
                self.summarised[loop] = dict(zip(values, loads))
        return self.summarised[loop]

    def record(self, loop: Node, states: Sequence[Node], fields: Sequence[int] = ()) -> list[Node]:
        """Loads of some values of each step, and then of some final results. An earlier statement runs the loop."""
        (body,), summaries, finals = loop.regions, self.summaries(loop), [loop.regions[0].results[k] for k in fields]
        places = [self.place(x, [*self.nest, Level.of(loop)]) for x in states]
        places += [self.place(x, self.nest) for x in finals]
        values = [*states, *finals]
        homes = [self.temporary(x.name or "state", stored_dtype(x), own.shape) for x, own in zip(values, places)]

        def store(position: int, value: Node) -> None:
            build.store(homes[position], places[position].indices, build.cast(value, homes[position].dtype))

        def step(*_: Node) -> list[Node]:
            for position, value in enumerate(states):
                store(position, value)
            return substitute(body.results, summaries)

        def once() -> None:
            results = build.results(build.assemble(loop.op_as(ops.Loop), loop.args, [build.region(body.params, step)]))
            for position, field in enumerate(fields, len(states)):
                store(position, results[field])

        def statement() -> None:
            inner = build.region((), once)
            reopen(self.nest, lambda mapped, _: mapped.effects(inner))

        tiled = find_axes(prune(Program("", (), tuple(homes), build.region((), statement))), self.scheduler)
        with build.setting(regions=build.state.regions[: self.root]):
            replay(tiled.body.effects)
        loads = (build.load(home.finished(), own.indices) for home, own in zip(homes, places))
        return [build.broadcast(build.cast(load, x.dtype), x.shape) for load, x in zip(loads, values)]

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        found = _taped(new) if isinstance(new.op, ops.Take) else None
        if found is None or (Work(()).elements(new.args[0].shape) < _LONG_TAPE and not self.is_in_scan):
            return new
        loop, value = found
        with self.within([level for level in self.nest if level.op.parallel]):
            if found not in self.tapes and self.can_record(loop, [value]):
                (self.tapes[found],) = self.record(loop, [value])
        if found not in self.tapes:
            return new
        return substitute([self.tapes[found]], {loop.regions[0].params[0]: new.args[2]})[0]

    def control(self, node: Node) -> Any:
        is_scan = isinstance(node.op, ops.Iteration) and node.effect and node.types
        if not is_scan or not has_large_product(node.regions[0].roots, _SHORTEST_SIDE):
            return super().control(node)
        outer, self.is_in_scan = self.is_in_scan, True
        built = build.region((), lambda: NestRewriter.control(self, node))
        self.is_in_scan = outer
        loop = built.effects[0] if len(built.effects) == 1 else None
        if loop is not None and isinstance(loop.op, ops.Sweep) and constant(loop.args[0]) is not None:
            longest_chunk = min(self.target.scan, self.target.chunk)
            loop = _as_steps(loop, loop.op.step or self.scheduler.options.chunk or longest_chunk)
        if loop is None or not self.can_split(loop):
            return inline(built, ())
        if not self.scheduler.agrees("states", described("the scan", build.dim(control.length(loop)), node), True):
            return inline(built, ())
        self.notes.append(f"the scan at {node.source} is three steps: summaries, states, and then outputs in parallel")
        return self.split(loop, [k for k, result in enumerate(build.results(node)) if result in self.used])

    def can_split(self, loop: Node) -> bool:
        if not isinstance(loop.op, ops.Loop) or (constant(control.length(loop)) or 0) < _FEWEST_STEPS:
            return False
        stores, level = loop.regions[0].effects, Level.of(loop)
        if not all(isinstance(own.op, ops.Store) and (adds(own) or own.op.combine is None) for own in stores):
            return False
        inner = frozenset(param for own in postorder([loop]) for region in own.regions for param in region.bound)
        for store in (own for own in stores if not adds(own)):
            is_alone = [buffer_of(own) for own in stores].count(buffer_of(store)) == 1
            if not is_alone or not any(separates(level, index, inner) for index in access(store)[1]):
                return False
        return self.can_record(loop, [*self.states(loop), *loop.regions[0].results])

    def states(self, loop: Node) -> list[Node]:
        """What the stores need of the carried values, as far as it is computed without this step's data."""
        (body,) = loop.regions

        def is_state(node: Node) -> bool:
            is_value = len(node.types) == 1 and not node.regions and not node.effect
            is_carried = is_value and body.params[0] not in node.free and not node.free.isdisjoint(body.params)
            return is_carried and not isinstance(node.op, ops.Movement)

        return _largest(body.effects, is_state)

    def split(self, loop: Node, fields: Sequence[int]) -> dict[int, Node]:
        """Gives the final results of those fields."""
        (body,), states = loop.regions, self.states(loop)
        loads: dict[Node, Node] = {}
        finals: dict[int, Node] = {}
        # A statement for each shape, so that it can be cut along that shape's rows.
        for shape in dict.fromkeys(x.shape for x in (*states, *(body.results[k] for k in fields))):
            alike, ending = [x for x in states if x.shape == shape], [k for k in fields if loop.types[k].shape == shape]
            found = self.record(loop, alike, ending)
            loads.update(zip(alike, found))
            finals.update(zip(ending, found[len(alike) :]))
        products = sum(isinstance(node.op, ops.Contract) for node in postorder(body.effects))
        for stores in [body.effects] if products <= _MOST_PRODUCTS else [(store,) for store in body.effects]:

            def each(counter: Node) -> None:
                counter.name, known = "chunk", {body.params[0]: counter}
                replay(stores, known | dict(zip(loads, substitute(loads.values(), known))))

            build.parallel(loop.args[0], loop.args[1], each)
        return finals


def stage_states(program: Program, scheduler: Scheduler) -> Program:
    has_loops = any(isinstance(node.op, ops.Iteration) and node.types for node in postorder(program.body.roots))
    if not scheduler.target.stages_scans or not has_loops:
        return program
    return prune(_Stager(program, scheduler).program(program))
