"""Every pass, in order. Each takes a program and the scheduler, and gives a program with the same meaning."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from lowering.ir.nodes import Program
from lowering.limits import deep_recursion
from lowering.options import Options
from lowering.passes.accumulate import accumulate
from lowering.passes.axes import find_axes
from lowering.passes.bounds import mark_bounds
from lowering.passes.distribute import distribute
from lowering.passes.fills import find_fills
from lowering.passes.folds import lower_folds
from lowering.passes.fuse import fuse_chunks, fuse_loads
from lowering.passes.pad import pad
from lowering.passes.project import project
from lowering.passes.prune import prune
from lowering.passes.scans import sink_stores
from lowering.passes.separate import separate
from lowering.passes.sizes import apply_sizes
from lowering.passes.specialize import specialize
from lowering.passes.split import split_folds
from lowering.passes.stream import stream
from lowering.passes.strong_zero import strong_zero
from lowering.passes.ties import drop_marks, keep_ties
from lowering.passes.vectorize import vectorize
from lowering.passes.widen import widen_sums
from lowering.schedule.scheduler import Scheduler
from lowering.targets import Target, portable

Pass = Callable[[Program, Scheduler], Program]
_SHAPING: dict[str, Pass] = {
    "fuse_loads": fuse_loads,
    "vectorize": vectorize,
    "axes": find_axes,
    "fuse_chunks": fuse_chunks,
    "scans": sink_stores,
}
"""The passes whose decisions do not depend on the target."""
_CUTTING: dict[str, Pass] = {
    **_SHAPING,
    "fills": find_fills,
    "stream": stream,
    "sizes": apply_sizes,
    "split": split_folds,
    "widen": widen_sums,
    "separate": separate,
    "distribute": distribute,
}
"""The passes that decide what is computed where, and so may compute a value twice."""


def _through(passes: Mapping[str, Pass], program: Program, scheduler: Scheduler) -> Program:
    for run in passes.values():
        program = run(program, scheduler)
    return program


def _keep_ties(program: Program, scheduler: Scheduler) -> Program:
    return keep_ties(program, lambda marked: _through(_CUTTING, marked, scheduler.trial()))


PASSES: dict[str, Pass] = {
    "specialize": specialize,
    "simplify": prune,
    "bounds": mark_bounds,
    "ties": _keep_ties,
    **_CUTTING,
    "unmark": drop_marks,
    "accumulate": accumulate,
    "folds": lower_folds,
    "project": project,
    "pad": pad,
    "strong_zero": strong_zero,
    "prune": prune,
}


def shaped(program: Program) -> Program:
    """The program in tiles that have no sizes yet. The gradient of one with folds or loops is derived from this."""

    def shape(program: Program) -> Program:
        return _through(_SHAPING, program, Scheduler(portable("cpu"), Options()))

    return drop_marks(shape(keep_ties(program, shape)))


def stages(program: Program, target: Target, options: Options) -> Iterator[tuple[str, Program]]:
    """Each pass's name, and the program as it stands after that pass."""
    program = dataclasses.replace(program, settings={"backend": target.backend, "target": target.name})
    scheduler = Scheduler(target, options)
    for name, run in PASSES.items():
        with deep_recursion():
            program = run(program, scheduler)
        yield name, dataclasses.replace(program, schedule=scheduler.schedule)


def lower(program: Program, target: Target, options: Options, after: str | None = None) -> Program:
    """The plan, or the program as it stands `after` one pass."""
    for name, lowered in stages(program, target, options):
        program = lowered
        if name == after:
            break
    return program
