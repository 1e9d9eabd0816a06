"""Notes that say where a plan is likely to be slow, at the user's line."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from lowering.analysis.work import Work
from lowering.errors import Source
from lowering.ir.nodes import Program
from lowering.machine import Machine
from lowering.schedule.cost import Estimate, estimates

_NOTICEABLE = 2_000_000
"""Cycles. Nothing that takes less is worth a note."""
_MUCH = 3


def _wasted(program: Program, stages: Sequence[Estimate]) -> Iterator[str]:
    """Lines whose arithmetic the plan multiplies: by computing it again, or by padding it."""
    written: defaultdict[Source | None, float] = defaultdict(float)
    planned: defaultdict[Source | None, float] = defaultdict(float)
    work = Work(program.body.effects)
    for node in work.nodes:
        written[node.source] += work.of(node)
    for stage in stages:
        for source, count in stage.operations().items():
            planned[source] += count * stage.stage.repeats
    for source, count in planned.items():
        is_large = count > _NOTICEABLE * 16 and count > sum(planned.values()) / 4
        if source and is_large and count > _MUCH * written[source] > 0:
            times = count / written[source]
            yield f"slow: the work at {source} ({source.text}) is repeated or padded, to {times:.0f} times its size"


def cliffs(program: Program, staged: Program, machine: Machine) -> list[str]:
    """`staged` is the `program` after `distribute`."""
    if not machine.near_bytes or Work(program.body.effects).total < _NOTICEABLE:
        return []
    stages = estimates(staged, machine)
    alone = [own.stage.source for own in stages if own.spread()[0] == 1 < machine.workers and own.cycles > _NOTICEABLE]
    notes = [f"slow: the statement at {source} ({source.text}) runs on one core" for source in alone if source]
    return [*dict.fromkeys(notes), *_wasted(program, stages)]
