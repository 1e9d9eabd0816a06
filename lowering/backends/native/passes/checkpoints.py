"""Keep a tape in the cache: record one step in every run of them, and the others just before they are undone.

    tape = for k in 4096: put(tape, state, k)           starts = for run in 64: put(starts, state, run); 64 steps
    for k in 4096: ... tape[4095 - k] ...        ->     for run in 64:
                                                          tape = 64 steps from starts[63 - run]
                                                          for k in 64: ... tape[63 - k] ...

The steps are pure, so they give the same values again. This pays where a step is a few operations on its state: the
tape would cost more in memory than they do, or else keep the tile too narrow for whole rows to be read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from lowering import build, ops
from lowering.analysis.work import elements
from lowering.ir.nodes import Node, Program, constant
from lowering.ir.rewrite import Rewriter, inline, substitute
from lowering.ir.types import BOOL, Type
from lowering.ops import control
from lowering.rewriting.nests import nodes_with
from lowering.rewriting.pruning import prune
from lowering.rewriting.records import Reading, read_of_tape
from lowering.schedule.sites import Scheduler, Site
from lowering.thresholds import CACHED, VECTOR


def _read_backwards(loop: Node) -> dict[Node, Reading]:
    """What a loop reads from the tapes of one other, if it takes the same steps, last first."""
    if not isinstance(loop.op, ops.Loop) or loop.op.parallel or constant(loop.args[1]) is None:
        return {}
    (body,) = loop.regions
    found = {node: own for node in body.nodes if (own := read_of_tape(node)) and own.loop.free <= loop.free}
    mirrored = loop.args[1] - 1 - body.params[0]
    is_mirror = all(own.step is mirrored and own.loop.args[:2] == loop.args[:2] for own in found.values())
    return found if is_mirror and len({own.loop for own in found.values()}) == 1 else {}


def _pays(undoing: Node, steps: Node, readings: Mapping[Node, Reading]) -> bool:
    rows = [elements(node.shape) for node in readings]
    work = [node for node in steps.regions[0].nodes if not isinstance(node.op, ops.If | ops.Result | ops.Put)]
    values = (node for node in work if not isinstance(node.op, ops.Param))
    is_light = all(not node.op.is_heavy and not node.regions and elements(node.shape) <= max(rows) for node in values)
    is_largest = all(elements(type.shape) <= max(rows) for type in undoing.types)
    return is_light and is_largest and max(rows) > VECTOR and constant(steps.args[1]) * sum(rows) > CACHED


def _recorded(
    count: Node, most: int, first: Sequence[Node], kept: Sequence[Node], step: Callable[..., Sequence[Node]]
) -> Sequence[Node]:
    """Tapes with the types of `kept`. `step` gives the next carried values, and then those to record."""

    def body(k: Node, *carried: Node) -> list[Node]:
        results, fields = step(k, *carried[: len(first)]), len(first)
        tapes = (build.put(tape, [k], x, inside=True) for tape, x in zip(carried[fields:], results[fields:]))
        return [*results[:fields], *tapes]

    empty = [build.full(Type(x.dtype, (most, *x.shape)), 0) for x in kept]
    return build.loop(0, count, [*first, *empty], body)[len(first) :]


def _row(tape: Node, k: Node) -> Node:
    return build.broadcast(build.take(tape, [k], inside=True), tape.shape[1:])


def _in_runs(undoing: Node, steps: Node, readings: Mapping[Node, Reading]) -> Sequence[Node]:
    (body,), count, first = steps.regions, constant(steps.args[1]), control.initial(steps)
    most = math.isqrt(count)
    length = next((own for own in range(most, most // 2, -1) if count % own == 0), most)
    runs, values = -(-count // length), [own.value for own in readings.values()]

    def size(run: Node) -> Node:
        return build.minimum(count - run * length, length)

    def place(run: Node, k: Node) -> Node:
        return build.minimum(run * length + k, count - 1)  # the same number, but provably within bounds

    def whole_run(run: Node, *state: Node) -> list[Node]:
        return [*build.loop(0, size(run), state, lambda k, *own: inline(body, [place(run, k), *own])), *state]

    starts = _recorded(build.index(runs), runs, first, first, whole_run)

    def undo_run(undone: Node, *carried: Node) -> Sequence[Node]:
        run = runs - 1 - undone

        def again(k: Node, *state: Node) -> list[Node]:
            return substitute([*body.results, *values], dict(zip(body.params, [place(run, k), *state])))

        tapes = _recorded(size(run), length, [_row(tape, run) for tape in starts], values, again)

        def undo(undone: Node, *carried: Node) -> list[Node]:
            k = build.maximum(size(run) - 1 - undone, 0)
            known = {node: _row(tape, k) for node, tape in zip(readings, tapes)}
            return inline(undoing.regions[0], [count - 1 - place(run, k), *carried], known)

        return build.loop(0, size(run), carried, undo, undoing.op_as(ops.Loop))

    return build.loop(0, runs, control.initial(undoing), undo_run, undoing.op_as(ops.Loop))


class _Checkpointer(Rewriter):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.scheduler = scheduler

    def control(self, node: Node) -> Sequence[Node]:
        if not _read_backwards(node):
            return super().control(node)
        built = build.region((), lambda: Rewriter.control(self, node))
        loop = next((x.args[0] for x in built.results if isinstance(x.op, ops.Result)), next(iter(built.effects), None))
        readings = _read_backwards(loop) if loop is not None and loop.op == node.op else {}
        steps = next((own.loop for own in readings.values()), None)
        if loop is None or steps is None or any(type.dtype is BOOL for type in steps.types):
            return inline(built, ())
        site = Site.at("checkpoints", "the tape of the loop", node, constant(loop.args[1]))
        if built.results != build.results(loop) or not self.scheduler.agrees(site, _pays(loop, steps, readings)):
            return inline(built, ())
        return _in_runs(loop, steps, readings)


def checkpoint_tapes(program: Program, scheduler: Scheduler) -> Program:
    has_tapes = any(map(_read_backwards, nodes_with(program, ops.Loop)))
    return prune(_Checkpointer(scheduler).program(program)) if has_tapes else program
