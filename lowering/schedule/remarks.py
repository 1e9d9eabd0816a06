"""Notes on a plan that the cost model expects to be far from the machine's limit: where, why, and what to write."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from lowering import ops
from lowering.analysis.matrices import reads_memory
from lowering.errors import Source
from lowering.ir.nodes import Node, Program, buffer_of
from lowering.ops.access import access
from lowering.rewriting.nests import nodes_with
from lowering.schedule.cost import NEAR_THE_LIMIT, limit, work_seconds
from lowering.schedule.cost.estimate import Cause, Estimate
from lowering.schedule.features import Work
from lowering.simplify.linear import affine
from lowering.thresholds import TOLERATED_SHARE

_NOTICEABLE = 3e-4
"""Seconds. A quicker plan is not worth a note."""
_FEW_OPERATIONS = 10_000
"""No plan of so few is that slow."""


class _Loss(NamedTuple):
    source: Source | None
    problem: str
    advice: str


def _is_placed_by_data(node: Node) -> bool:
    """Such a gather is the work as written. So is one at places that a loop carries, as in a search."""
    places = access(node)[1] if isinstance(node.op, ops.Memory) else ()
    return any((reads_memory(x) or any(own.rank for own in x.free)) and not affine(x) for x in places)


def _busiest(stage: Estimate) -> Source | None:
    return max(filter(None, stage.work), key=stage.work.__getitem__, default=None)


def _of_charges(stage: Estimate) -> Iterator[tuple[_Loss, float]]:
    charges = stage.charges
    overlapping = max(sum(own.cycles for own in charges), stage.seconds * stage.busy * stage.machine.clock, 1)
    for cycles, source, cause, node in charges:
        seconds = stage.seconds * cycles / overlapping
        if cause is Cause.LANES:
            advice = "compute on slices, not on single elements, and use a reduction or I.scan for a loop"
            yield _Loss(source, "leaves most lanes of its vectors empty", advice), seconds
        elif cause is Cause.ORDER:
            advice = "put I.parallel around independent steps, or take many at once by a reduction or I.region_scan"
            yield _Loss(source, "waits for memory in each of its steps, one after another", advice), seconds
        elif cause is Cause.GATHER and node is not None and not _is_placed_by_data(node):
            what, advice = "a value", "use slices where the places are known"
            if isinstance(node.op, ops.Memory):
                what = f"'{buffer_of(node).home.name}'"
                advice = "index its last axis with slices, and make that the axis along which work runs side by side"
            yield _Loss(source, f"moves the elements of {what} one at a time", advice), seconds


def _of_stage(stage: Estimate, plan: Program) -> Iterator[tuple[_Loss, float]]:
    workers, source = stage.machine.workers, _busiest(stage)
    if NEAR_THE_LIMIT * stage.busy <= workers:
        cores = "one core" if stage.busy == 1 else f"{stage.busy:.0f} cores"
        advice = "put I.parallel around independent work, or use a reduction or I.scan for a loop that carries a value"
        yield _Loss(source, f"runs on {cores} of {workers}", advice), stage.seconds * (1 - stage.busy / workers)
    if stage.launch_seconds > _NOTICEABLE:
        advice = "give each step of its loop more work, or put an I.parallel loop around that loop"
        yield _Loss(source, "is launched anew for each of many small steps", advice), stage.launch_seconds
    computed = (node for _, node in stage.stage.of_kind(ops.Op) if node.op.cost and not isinstance(node.op, ops.Store))
    only_copies = not any(node.dtype.is_float for node in computed)
    if only_copies and stage.launches > 1 and set(stage.moved(ops.Load)) <= set(plan.temporaries):
        problem = "goes through a temporary in every step, since it overwrites what it reads"
        yield _Loss(source, problem, "read one array and write another, and let the two take turns"), stage.seconds
    yield from _of_charges(stage)


def _repeated(program: Program, stages: Sequence[Estimate]) -> Iterator[tuple[_Loss, float]]:
    flags = {param for loop in nodes_with(program, ops.Loop) for param in loop.regions[0].params}
    if nodes_with(program, ops.While) or any(test.args[0] in flags for test in nodes_with(program, ops.If)):
        return  # only data say where its loops end, and so how much arithmetic it asks for
    planned = sum(stage.work_seconds for stage in stages)
    written = work_seconds(program, stages[0].machine)
    if TOLERATED_SHARE * planned > written > 0:
        stage = max(stages, key=lambda own: own.work_seconds)
        problem = f"is repeated or padded, to {planned / written:.0f} times the arithmetic that the kernel asks for"
        advice = "compute what all tiles share in a kernel of its own, or give it an I.parallel loop over whole rows"
        yield _Loss(_busiest(stage), problem, advice), stage.seconds * (1 - written / planned)


def remarks(program: Program, plan: Program, estimates: Callable[[Program], Sequence[Estimate]]) -> list[str]:
    """At most one note, for the greatest loss. `plan` is that of the logical `program`."""
    stages = estimates(plan) if Work(program.body.effects).total > _FEW_OPERATIONS else []
    seconds = sum(stage.seconds for stage in stages)
    if seconds < _NOTICEABLE:
        return []
    least = limit(program, stages[0].machine, stages)
    if seconds < NEAR_THE_LIMIT * least:
        return []
    losses: defaultdict[_Loss, float] = defaultdict(float)
    by_problem: defaultdict[str, float] = defaultdict(float)
    for loss, lost in (*(own for stage in stages for own in _of_stage(stage, plan)), *_repeated(program, stages)):
        losses[loss] += lost
        by_problem[loss.problem] += lost
    ranked = sorted((own for own in losses if own.source), key=lambda own: (-by_problem[own.problem], -losses[own]))
    return [
        f"slow: the work at {source} ({source.text}) {problem}. The model expects {seconds * 1e3:.3g} ms, "
        f"and the machine's limit is {least * 1e3:.2g} ms. Instead, {advice}"
        for source, problem, advice in ranked[:1]
        if source and by_problem[problem] > TOLERATED_SHARE * seconds
    ]
