"""Every pass, in order. Each takes a program and the scheduler, and gives a program with the same meaning."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

from lowering.decisions import Choices
from lowering.ir.nodes import Program
from lowering.limits import deep_recursion
from lowering.options import Options
from lowering.passes.accumulate import accumulate
from lowering.passes.apart import set_apart
from lowering.passes.axes import find_axes
from lowering.passes.bins import sum_into_bins
from lowering.passes.blocks import block_scans
from lowering.passes.bounds import mark_bounds
from lowering.passes.distribute import distribute
from lowering.passes.fills import find_fills
from lowering.passes.folds import lower_folds
from lowering.passes.fuse import fuse_chunks, fuse_loads
from lowering.passes.halves import scale_to_halves
from lowering.passes.isolate import isolate
from lowering.passes.narrow import narrow_products
from lowering.passes.orient import orient
from lowering.passes.owners import find_owners
from lowering.passes.pad import pad
from lowering.passes.precompute import precompute
from lowering.passes.project import project
from lowering.passes.promote import promote, promote_scaled
from lowering.passes.prune import prune
from lowering.passes.read_back import read_back
from lowering.passes.runs import list_runs
from lowering.passes.scans import sink_stores
from lowering.passes.scatters import stage_scatters
from lowering.passes.separate import separate
from lowering.passes.sizes import apply_sizes
from lowering.passes.slabs import stage_slabs
from lowering.passes.snapshots import take_snapshots
from lowering.passes.specialize import specialize
from lowering.passes.speculate import speculate
from lowering.passes.split import split_folds
from lowering.passes.squeeze import squeeze
from lowering.passes.states import stage_states
from lowering.passes.stream import stream
from lowering.passes.strong_zero import strong_zero
from lowering.passes.tapes import store_tapes
from lowering.passes.ties import drop_marks, keep_ties
from lowering.passes.trees import combine_in_trees
from lowering.passes.unmerge import unmerge
from lowering.passes.unorder import unorder
from lowering.passes.vectorize import vectorize
from lowering.passes.widen import widen_sums
from lowering.passes.windows import add_in_windows
from lowering.schedule.cliffs import cliffs
from lowering.schedule.scheduler import Scheduler
from lowering.schedule.search import improved
from lowering.targets import Target, portable

Pass = Callable[[Program, Scheduler], Program]
_SHAPING: dict[str, Pass] = {
    "fuse_loads": fuse_loads,
    "unorder": unorder,
    "vectorize": vectorize,
    "windows": add_in_windows,
    "owners": find_owners,
    "scatters": stage_scatters,
    "axes": find_axes,
    "fuse_chunks": fuse_chunks,
    "scans": sink_stores,
}
"""The passes that find tiles, and need no sizes for that."""


def _through(passes: Mapping[str, Pass], program: Program, scheduler: Scheduler) -> Program:
    for run in passes.values():
        program = run(program, scheduler)
    return program


def _take_snapshots(program: Program, scheduler: Scheduler) -> Program:
    passes = {**_SHAPING, "stream": stream}
    return take_snapshots(program, scheduler.target, lambda own: _through(passes, own, scheduler.trial()))


_CUTTING: dict[str, Pass] = {
    "snapshots": _take_snapshots,
    "slabs": stage_slabs,
    **_SHAPING,
    "states": stage_states,
    "tapes": store_tapes,
    "fills": find_fills,
    "stream": stream,
    "sizes": apply_sizes,
    "split": split_folds,
    "widen": widen_sums,
    "separate": separate,
    "distribute": distribute,
}
"""The passes that decide what is computed where, and so may compute a value twice."""


def _keep_ties(program: Program, scheduler: Scheduler) -> Program:
    return keep_ties(program, lambda marked: _through(_CUTTING, marked, scheduler.trial()))


PASSES: dict[str, Pass] = {
    "specialize": specialize,
    "simplify": prune,
    "promote": promote,
    "bounds": mark_bounds,
    "read_back": read_back,
    "unmerge": unmerge,
    "blocks": block_scans,
    "ties": _keep_ties,
    **_CUTTING,
    "unmark": drop_marks,
    "accumulate": accumulate,
    "late_fills": find_fills,
    "trees": combine_in_trees,
    "folds": lower_folds,
    "project": project,
    "runs": list_runs,
    "pad": pad,
    "bins": sum_into_bins,
    "isolate": isolate,
    "apart": set_apart,
    "squeeze": squeeze,
    "speculate": speculate,
    "late_promote": promote_scaled,
    "strong_zero": strong_zero,
    "orient": orient,
    "halves": scale_to_halves,
    "precompute": precompute,
    "narrow": narrow_products,
    "prune": prune,
}


def shaped(program: Program) -> Program:
    """The program in tiles that have no sizes yet. The gradient of one with folds or loops is derived from this."""

    def shape(program: Program) -> Program:
        return _through(_SHAPING, program, Scheduler(portable("cpu"), Options()))

    program = block_scans(program, Scheduler(portable("cpu"), Options()))
    return drop_marks(shape(keep_ties(program, shape)))


def _run(names: Iterable[str], program: Program, scheduler: Scheduler) -> Iterator[tuple[str, Program]]:
    for name in names:
        with deep_recursion():
            program = PASSES[name](program, scheduler)
        yield name, dataclasses.replace(program, schedule=scheduler.schedule)


def stages(program: Program, target: Target, options: Options) -> Iterator[tuple[str, Program]]:
    """Each pass's name, and the program as it stands after that pass."""
    program = dataclasses.replace(program, settings={"backend": target.backend, "target": target.name})
    names = list(PASSES)
    first, last = names.index("ties"), names.index("distribute") + 1
    prepared = dict(_run(names[:first], program, Scheduler(target, options)))
    yield from prepared.items()
    program = prepared[names[first - 1]]

    @functools.cache
    def scheduled(choices: Choices) -> dict[str, Program]:
        scheduler = Scheduler(target, dataclasses.replace(options, schedule=choices))
        return dict(_run(names[first:last], program, scheduler))

    def cut(choices: Choices) -> Program:
        return scheduled(choices)["distribute"]

    with deep_recursion():
        choices = options.schedule or improved(program, cut(()), cut, target) or ()
        staged = cut(choices)
        notes = (*staged.notes, *cliffs(program, staged, target))
    yield from scheduled(choices).items()
    for name, lowered in _run(names[last:], dataclasses.replace(staged, notes=notes), Scheduler(target, options)):
        yield name, dataclasses.replace(lowered, schedule=staged.schedule)


def lower(program: Program, target: Target, options: Options, after: str | None = None) -> Program:
    """The plan, or the program as it stands `after` one pass."""
    for name, lowered in stages(program, target, options):
        program = lowered
        if name == after:
            break
    return program
