"""Run a scan as three stages: the chunks' summaries in parallel, a pass over the states, and the outputs in parallel.

    for c, carrying state:                           parallel c:             summary[c] = k[c].T @ v[c]
      out[c] = q[c] @ state + ...          ->        for c, carrying state:  states[c] = state; state += summary[c]
      state += k[c].T @ v[c]                         parallel c:             out[c] = q[c] @ states[c] + ...

A *summary* is whatever the next state needs that does not depend on this one. The backward pass of a scan is such a
loop too. The tape that it reads is a list of states, which two more such stages leave in memory.

A chunk is as long as a block's side, or else it is *lengthened*: fewer states are then stored, and the first and the
last stage are cut into tiles like any other product.

On a GPU that is done to every scan of large products. On a CPU it is done to any scan that would leave cores idle.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lowering import build, ops
from lowering.analysis.matrices import has_large_product, is_thin
from lowering.analysis.work import elements
from lowering.ir.nodes import Node, Program, Region, buffer_of, constant, postorder
from lowering.ir.rewrite import Substitution, inline, substitute
from lowering.ir.types import BF16, F32
from lowering.machine import Machine
from lowering.ops import control
from lowering.ops.access import access, access_shape, adds
from lowering.passes.tiling.axes import find_axes
from lowering.passes.tiling.distribute import chunk_of
from lowering.rewriting.conflicts import separates
from lowering.rewriting.factors import factored
from lowering.rewriting.nests import Level, NestRewriter, largest, nodes_with, replay
from lowering.rewriting.pruning import prune
from lowering.rewriting.records import Reading, Recorder, read_of_tape
from lowering.schedule.cost import MOVED_ELEMENT
from lowering.schedule.features import Work
from lowering.schedule.sites import Scheduler, Site
from lowering.thresholds import ENOUGH_ITEMS, PIECES, WORTH_A_WORKER


def _loop(args: Sequence[Node], body: Region) -> Node:
    """One that no region lists yet."""
    with build.setting(regions=[[]]):
        return build.assemble(ops.Loop(), args, [body])


def _as_steps(scan: Node, step: int) -> Node:
    """A sweep, as a loop over the numbers of its chunks."""
    length, (old,) = scan.args[0], scan.regions
    args = build.index(0), build.ceil_div(length, step), *control.initial(scan)
    (params,) = ops.Loop().params(args)
    return _loop(args, build.region(params, lambda k, *carried: inline(old, [*chunk_of(k, step, length), *carried])))


def _changed(loop: Node, rewriter: Substitution) -> Node:
    (old,) = loop.regions
    inside = Region((), old.effects, old.results)
    return _loop(loop.args, build.region(old.params, lambda *_: rewriter.inline(inside, ())))


def _is_state(node: Node, body: Region) -> bool:
    """Whether it is computed from the carried values, and without this step's data."""
    is_value = len(node.types) == 1 and not node.regions and not node.effect
    return is_value and body.params[0] not in node.free and not node.free.isdisjoint(body.params)


class _Readings:
    """Finds the values that elementwise ops make of one step of some tapes, and of what no step changes."""

    def __init__(self, body: Region) -> None:
        self.body, self.of = body, functools.cache(self._of)

    def _of(self, node: Node) -> Reading | None:
        if not isinstance(node.op, ops.Elementwise | ops.View):
            return read_of_tape(node)
        parts = {arg: own for arg in node.args if (own := self.of(arg))}
        steps = {(own.loop, own.step) for own in parts.values()}
        if len(steps) != 1 or not all(arg in parts or arg.free.isdisjoint(self.body.bound) for arg in node.args):
            return None
        return Reading(*steps.pop(), build.emit(node.op, *(parts[x].value if x in parts else x for x in node.args)))


class _Rounder(Substitution):
    """A state that a product would round to bf16 is stored in it."""

    def __init__(self, body: Region) -> None:
        super().__init__()
        readings = _Readings(body)
        self.states = {node for node in body.nodes if _is_state(node, body) or readings.of(node)}

    def visit(self, node: Node) -> Node:
        if not isinstance(node.op, ops.Contract) or node.dtype is not F32:
            return super().visit(node)
        args = self.all(node.args)
        for side, other in ((0, 1), (1, 0)):
            if node.args[side] in self.states and factored(node.args[other]).core.dtype is BF16:
                args[side] = build.cast(args[side], BF16)
        return self.remake(node, args)


def _terms(x: Node) -> Iterator[Node]:
    if x.op is ops.ADD:
        for arg in x.args:
            yield from _terms(arg)
    else:
        yield x


def _products(roots: Sequence[Node]) -> set[Node]:
    return {node for node in postorder(roots) if isinstance(node.op, ops.Contract)}


def _stages_of(stores: Sequence[Node], machine: Machine) -> list[list[tuple[Node, Node]]]:
    """Each store with its value. A vector's sum is taken apart, and a term joins a store that has its products."""
    # Each product takes the registers of one square of the matrix unit.
    if not machine.widest_sum or len(_products(stores)) * machine.matrix_rows <= machine.widest_sum:
        return [[(store, store.args[0]) for store in stores]]
    parts = [
        (store, build.broadcast(term, access_shape(store)))
        for store in stores
        for term in (_terms(store.args[0]) if adds(store) and is_thin(store.args[0]) else store.args[:1])
    ]
    found: list[list[tuple[Node, Node]]] = []
    for store, value in sorted(parts, key=lambda part: len(_products(part[1:])), reverse=True):
        own = _products([value])
        hosts = (stage for stage in found if own and own <= _products(stage[0][1:]))
        host = next((stage for stage in hosts if all(buffer_of(x) is not buffer_of(store) for x, _ in stage)), None)
        if host is None:
            found.append(host := [])
        host.append((store, value))
    return found


class _Stager(Recorder):
    def __init__(self, program: Program, scheduler: Scheduler) -> None:
        super().__init__(scheduler.blocking.alignment)
        self.scheduler = scheduler
        self.settings, self.has_lengthened = dict(program.settings), False
        self.used = {node for node in postorder(program.body.roots) if isinstance(node.op, ops.Result)}

    def control(self, node: Node) -> Any:
        is_scan = isinstance(node.op, ops.Iteration) and node.effect and node.types
        if not is_scan or not self.is_wanted(node):
            return super().control(node)
        built = build.region((), lambda: NestRewriter.control(self, node))
        loop = self.in_steps(built.effects[0]) if len(built.effects) == 1 else None
        if loop is None or not self.can_split(loop):
            return inline(built, ())
        site = Site.at("states", "the scan", node, build.dim(control.length(loop)))
        if not self.scheduler.agrees(site, self.pays(loop)):
            return inline(built, ())
        self.notes.append(f"the scan at {node.source} runs as summaries, a pass over the states, and then outputs")
        fields = [k for k, result in enumerate(build.results(node)) if result in self.used]
        return self.split(self.without_tapes(self.rounded(loop)), fields)

    def rounded(self, loop: Node) -> Node:
        return _changed(loop, _Rounder(loop.regions[0])) if self.scheduler.machine.rounds_products else loop

    def is_wanted(self, scan: Node) -> bool:
        return has_large_product(scan.regions[0].roots, self.side)

    def pays(self, loop: Node) -> bool:
        return True

    def in_steps(self, loop: Node) -> Node | None:
        """None unless it has a fixed number of steps, and more than one."""
        if not isinstance(loop.op, ops.Iteration) or not Level.of(loop).is_static:
            return None
        if isinstance(loop.op, ops.Loop):
            return loop if constant(control.length(loop)) > 1 else None
        step = loop.op_as(ops.Sweep).step or self.scheduler.options.chunk or self.step_of(loop)
        self.settings["chunk"] = min(step, constant(control.length(loop)))
        return _as_steps(loop, step) if constant(control.length(loop)) > step else None

    def step_of(self, scan: Node) -> int:
        sizes, length = self.scheduler.blocking, constant(control.length(scan))
        site = Site.at("lengthen", "the chunks of the scan", scan, length)
        if sizes.chunk < sizes.scan < length and self.scheduler.agrees(site, sizes.has_long_scans):
            self.has_lengthened = True
            return sizes.scan
        return min(sizes.scan, sizes.chunk)

    def can_split(self, loop: Node) -> bool:
        """Its stores must not depend on their order."""
        (body,), level = loop.regions, Level.of(loop)
        if not all(isinstance(own.op, ops.Store) and (adds(own) or own.op.combine is None) for own in body.effects):
            return False
        inner = frozenset(param for own in postorder([loop]) for region in own.regions for param in region.bound)
        for store in (own for own in body.effects if not adds(own)):
            is_alone = [buffer_of(own) for own in body.effects].count(buffer_of(store)) == 1
            if not is_alone or not any(separates(level, index, inner) for index in access(store)[1]):
                return False
        return self.can_record(loop, [node for node in body.nodes if _is_state(node, body)])

    def without_tapes(self, loop: Node) -> Node:
        readings = _Readings(loop.regions[0])
        nodes = largest(loop.regions[0].roots, lambda node: readings.of(node) is not None)
        found = {node: own for node in nodes if (own := readings.of(node))}
        loads: dict[Node, Node] = {}
        for earlier in dict.fromkeys(own.loop for own in found.values()):
            values = [own.value for own in found.values() if own.loop is earlier]
            if self.can_record(earlier, values):
                recorded = self.record(earlier, values)
                loads |= {node: own.at_step(recorded[own.value]) for node, own in found.items() if own.loop is earlier}
                # A summary that is in memory now is not computed again, unless a matrix unit does that sooner.
                stored, one = self.summaries(earlier), next(own for own in found.values() if own.loop is earlier)
                if not has_large_product(list(stored), self.side):
                    loads |= {one.at_step(value): one.at_step(load) for value, load in stored.items()}
        return _changed(loop, Substitution(loads))

    def split(self, loop: Node, fields: Sequence[int]) -> dict[int, Node]:
        """Gives the final results of those fields."""
        (body,), results = loop.regions, build.results(loop)
        states = largest(body.effects, lambda node: _is_state(node, body) and not isinstance(node.op, ops.Movement))
        loads = self.record(loop, [*states, *(results[k] for k in fields)])
        for stage in _stages_of(body.effects, self.scheduler.machine):

            def stores() -> None:
                for store, value in stage:
                    build.restate(store, [value, *store.args[1:]])

            def each(counter: Node) -> None:
                counter.name, known = "chunk", {body.params[0]: counter}
                known |= zip(states, substitute([loads[x] for x in states], known))
                replay(build.region((), stores).effects, known)

            build.parallel(loop.args[0], loop.args[1], each)
        return {k: loads[results[k]] for k in fields}


def _heavy(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if isinstance(node.op, ops.Reduction | ops.Cumulate)]


class _Spreader(_Stager):
    """For a program that has its steps. The pass over the states stays on one core, so it must be a small share."""

    def is_wanted(self, scan: Node) -> bool:
        return self.items < self.scheduler.machine.workers and bool(_heavy(scan.regions[0].nodes))

    def pays(self, loop: Node) -> bool:
        (body,), steps = loop.regions, constant(control.length(loop))
        tiles = {level.params[1]: level.step for level in self.nest if isinstance(level.op, ops.Sweep)}
        stored = sum(elements(access_shape(store), tiles) for store in body.effects)
        states = sum(elements(type.shape, tiles) for type in loop.types)
        waits = any(not node.free.isdisjoint(body.params[1:]) for node in _heavy(postorder(body.results)))
        work = Work(body.effects, tiles).total + MOVED_ELEMENT * stored
        is_small = states <= stored and PIECES * MOVED_ELEMENT * states <= work
        return not waits and is_small and stored >= ENOUGH_ITEMS and steps * stored >= PIECES * WORTH_A_WORKER

    def is_worth_a_stage(self, summaries: Sequence[Node]) -> bool:
        return bool(_heavy(postorder(summaries)))

    def rounded(self, loop: Node) -> Node:
        return loop

    def in_tiles(self, region: Region) -> None:
        replay(region.effects)


def spread_scans(program: Program, scheduler: Scheduler) -> Program:
    if scheduler.machine.workers == 1 or not any(x.effect and x.types for x in nodes_with(program, ops.Iteration)):
        return program
    spreader = _Spreader(program, scheduler)
    spread = spreader.program(program)
    return prune(spread) if spreader.notes else program


def stage_states(program: Program, scheduler: Scheduler) -> Program:
    has_loops = any(isinstance(node.op, ops.Iteration) and node.types for node in postorder(program.body.roots))
    if not has_loops:
        return program
    stager = _Stager(program, scheduler)
    staged = prune(stager.program(program, settings=stager.settings))
    return find_axes(staged, scheduler) if stager.has_lengthened else staged
