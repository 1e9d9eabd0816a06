"""The three phases, and the passes that all back ends share. Each back end lists its own pipeline of them."""

from __future__ import annotations

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from lowering.decisions import Choices
from lowering.errors import IntentError
from lowering.ir.fingerprint import fingerprint
from lowering.ir.nodes import Program
from lowering.limits import deep_recursion
from lowering.machine import Machine
from lowering.options import Options
from lowering.passes.blocks.accumulate import accumulate
from lowering.passes.blocks.folds import lower_folds
from lowering.passes.blocks.pad import pad
from lowering.passes.blocks.project import project
from lowering.passes.blocks.strong_zero import strong_zero
from lowering.passes.canonical.bounds import mark_bounds
from lowering.passes.canonical.long_scans import block_scans
from lowering.passes.canonical.read_back import read_back
from lowering.passes.canonical.specialize import specialize
from lowering.passes.canonical.unmerge import unmerge
from lowering.passes.forms import check_form
from lowering.passes.tiling.axes import find_axes
from lowering.passes.tiling.distribute import distribute
from lowering.passes.tiling.fuse import fuse_chunks, fuse_loads
from lowering.passes.tiling.headroom import add_headroom
from lowering.passes.tiling.scans import sink_stores
from lowering.passes.tiling.shifts import store_shifted
from lowering.passes.tiling.sizes import apply_sizes
from lowering.passes.tiling.split import split_folds
from lowering.passes.tiling.stream import stream
from lowering.passes.tiling.ties import drop_marks, keep_ties
from lowering.passes.tiling.vectorize import vectorize
from lowering.passes.tiling.widen import widen_sums
from lowering.passes.tiling.zeroing import spare_zeros
from lowering.rewriting.pruning import prune
from lowering.schedule.blocking import Blocking
from lowering.schedule.sites import Scheduler
from lowering.schedule.space.moves import better_tiling

Pass: TypeAlias = Callable[[Program, Scheduler], Program]
"""It gives a program with the same meaning."""
Passes: TypeAlias = Mapping[str, Pass]


def unscheduled(rewrite: Callable[[Program], Program]) -> Pass:
    """The pass of a rewrite that needs neither the machine nor a decision, as all the canonical ones are."""
    return lambda program, _: rewrite(program)


SHARED: Passes = {
    "specialize": unscheduled(specialize),
    "simplify": unscheduled(prune),
    "bounds": unscheduled(mark_bounds),
    "read_back": unscheduled(read_back),
    "unmerge": unscheduled(unmerge),
    "long_scans": unscheduled(block_scans),
    "fuse_loads": lambda program, scheduler: fuse_loads(store_shifted(program, scheduler.machine.near_bytes > 0)),
    "vectorize": vectorize,
    "axes": find_axes,
    "fuse_chunks": unscheduled(fuse_chunks),
    "scans": unscheduled(sink_stores),
    "zeroing": spare_zeros,
    "stream": stream,
    "sizes": apply_sizes,
    "headroom": add_headroom,
    "split": split_folds,
    "widen": widen_sums,
    "distribute": distribute,
    "accumulate": accumulate,
    "folds": lower_folds,
    "project": project,
    "pad": unscheduled(pad),
    "strong_zero": strong_zero,
}
"""With `ties`, which stands around every tiling phase."""
SHAPING = "fuse_loads vectorize axes fuse_chunks scans"
"""The passes that find tiles, and need no sizes for that."""


def listed(names: str, own: Passes | None = None) -> Passes:
    """Passes by name, from a back end's `own` or else the shared ones. `name.2` is a second run of `name`."""
    known = {**SHARED, **(own or {})}
    return {name: known[name.partition(".")[0]] for name in names.split()}


def in_turn(passes: Passes, program: Program, scheduler: Scheduler) -> Program:
    return functools.reduce(lambda done, run: run(done, scheduler), passes.values(), program)


@dataclass(frozen=True)
class Pipeline:
    """Each phase ends in one of the `forms`."""

    canonical: Passes
    tiling: Passes
    blocks: Passes

    @property
    def tiling_with_ties(self) -> Passes:
        """Tiling may compute a value twice. So it is tried first, to see which sums must be kept equal."""

        def ties(program: Program, scheduler: Scheduler) -> Program:
            return keep_ties(program, lambda marked: in_turn(self.tiling, marked, scheduler.trial()))

        return {"ties": ties, **self.tiling, "tiled": unscheduled(drop_marks)}

    @property
    def passes(self) -> Passes:
        return {**self.canonical, **self.tiling_with_ties, **self.blocks}


@dataclass(frozen=True)
class Target:
    """All that a back end gives to get a plan."""

    backend: str
    machine: Machine
    blocking: Blocking
    pipeline: Pipeline

    def scheduler(self, options: Options) -> Scheduler:
        return Scheduler(self.machine, self.blocking, options)


def without_machine(forced: Choices = ()) -> Scheduler:
    """For what is decided before the machine is known."""
    blocking = Blocking(512, 512, 4096, 1 << 22, longest_sum=1 << 14, longest_row=1 << 20)
    return Scheduler(Machine("any", workers=1), blocking, Options(schedule=forced))


def fuse_for_gradient(program: Program) -> Program:
    return fuse_loads(store_shifted(program, for_gradient=True))


def shaped(program: Program) -> Program:
    """The program in tiles that have no sizes yet. The gradient of one with folds or loops is derived from this."""

    own = {"fuse_loads": unscheduled(fuse_for_gradient)}

    def shape(program: Program) -> Program:
        return in_turn(listed(SHAPING, own), program, without_machine())

    return drop_marks(shape(keep_ties(block_scans(program), shape)))


def _run(passes: Passes, program: Program, scheduler: Scheduler) -> Iterator[tuple[str, Program]]:
    for name, run in passes.items():
        with deep_recursion():
            program = run(program, scheduler)
        yield name, dataclasses.replace(program, schedule=scheduler.schedule)


def _canonical(program: Program, target: Target, options: Options) -> Iterator[tuple[str, Program]]:
    program = dataclasses.replace(program, settings={"backend": target.backend, "target": target.machine.name})
    for name, program in _run(target.pipeline.canonical, program, target.scheduler(options)):  # noqa: B020
        yield name, program
    check_form(program, "canonical")


def _tiling(canonical: Program, target: Target, options: Options) -> tuple[dict[str, Program], Scheduler]:
    """The program after each pass, and the scheduler that has decided so far."""
    history: dict[Program, tuple[dict[str, Program], Scheduler]] = {}

    def cut(choices: Choices) -> Program:
        scheduler = target.scheduler(dataclasses.replace(options, schedule=choices))
        steps = dict(_run(target.pipeline.tiling_with_ties, canonical, scheduler))
        history[steps["tiled"]] = steps, scheduler
        return steps["tiled"]

    with deep_recursion():
        is_given = options.schedule or options.is_strict
        return history[cut(options.schedule) if is_given else better_tiling(canonical, cut, target.machine)]


def _blocks(tiled: Program, target: Target, scheduler: Scheduler) -> Iterator[tuple[str, Program]]:
    check_form(tiled, "tiled")
    for name, plan in _run(target.pipeline.blocks, tiled, scheduler):
        yield name, plan
    check_form(plan, "plan")


def stages(program: Program, target: Target, options: Options) -> Iterator[tuple[str, Program]]:
    """Each pass's name, and the program as it stands after that pass."""
    for name, program in _canonical(program, target, options):  # noqa: B020
        yield name, program
    steps, scheduler = _tiling(program, target, options)
    yield from steps.items()
    yield from _blocks(steps["tiled"], target, scheduler)


def _last(steps: Iterator[tuple[str, Program]]) -> Program:
    return deque(steps, maxlen=1)[0][1]


class Lowerings:
    """The plans of one program for targets that differ only in their blocking. No phase runs twice on one input."""

    def __init__(self, program: Program, first: Target, options: Options) -> None:
        self._canonical = _last(_canonical(program, first, options))
        self._options = options
        self._tilings: dict[tuple[Blocking, Choices], tuple[Program, Scheduler]] = {}
        self._plans: dict[Hashable, Program] = {}

    def _tiled(self, target: Target, choices: Choices) -> tuple[Program, Scheduler]:
        if (target.blocking, choices) not in self._tilings:
            options = dataclasses.replace(self._options, schedule=choices + self._options.schedule)
            steps, scheduler = _tiling(self._canonical, target, options)
            self._tilings[target.blocking, choices] = steps["tiled"], scheduler
        return self._tilings[target.blocking, choices]

    def tiled(self, target: Target, choices: Choices = ()) -> Program:
        """The `choices` are forced beside those of the options."""
        return self._tiled(target, choices)[0]

    def plan(self, target: Target, choices: Choices = ()) -> Program:
        """One object for all the blockings that lead to the same tiles."""
        tiled, scheduler = self._tiled(target, choices)
        names = (tuple(own.name for own in group) for group in (tiled.temporaries, tiled.filled))
        key = fingerprint(tiled), *names, tiled.notes, tiled.schedule, choices, target.blocking.after_tiling
        if key not in self._plans:
            self._plans[key] = _last(_blocks(tiled, target, scheduler.trial()))
        return self._plans[key]


def lower(program: Program, target: Target, options: Options, after: str | None = None) -> Program:
    """The plan, or the program as it stands `after` one pass."""
    if after is not None and after not in target.pipeline.passes:
        names = ", ".join(["traced", *target.pipeline.passes])
        raise IntentError(f"there is no stage '{after}' on the {target.backend} back end; in order, there are: {names}")
    for name, lowered in stages(program, target, options):
        program = lowered
        if name == after:
            break
    return program
