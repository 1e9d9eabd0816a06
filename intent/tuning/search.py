"""A search for the schedule that runs fastest, outwards from the compiler's own.

It is the planner's search, with a stopwatch in place of the cost model. It first tries one tile and one chunk for all
loops together. Then it changes the decisions of the best plan so far, one at a time.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np

from intent.checking.agreement import mismatch, rounding
from intent.runtime import records
from intent.runtime.call import Call
from intent.tuning.stopwatch import repeat
from lowering.backends import dispatch
from lowering.decisions import Choices, Schedule
from lowering.errors import IntentError
from lowering.ir.nodes import Program
from lowering.options import Options
from lowering.schedule.search import Candidate, search
from lowering.text.printer import show

TileAndChunk: TypeAlias = tuple[int | None, int | None]
"""A tile and a chunk. None leaves one to the compiler."""
Move: TypeAlias = tuple[TileAndChunk, Choices]
UNTUNED: TileAndChunk = None, None

_SIZES = (8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096)
_SECONDS_EACH = 0.2
_FREE_SCRATCH = 1 << 26
_FINAL_ROUNDS = 3
_WORTHWHILE = 0.97
"""A smaller gain is within the noise, and not worth departing from the compiler's choice."""


@dataclass
class Trial:
    choice: TileAndChunk
    schedule: Choices = ()
    """What is forced beside the tile and the chunk."""
    seconds: float = math.inf
    rejected: str = ""
    run: Callable[[], Any] | None = field(default=None, repr=False)
    decisions: Schedule = field(default_factory=Schedule, repr=False)


@dataclass(frozen=True)
class Outcome:
    untuned: Trial
    best: Trial
    trials: list[Trial]
    record: Path


def _fastest(trial: Trial) -> float:
    assert trial.run is not None
    return min(repeat(trial.run, _SECONDS_EACH))


def _code(plan: Program) -> str:
    """Equal for choices that come to the same plan, as all tiles longer than their axis do."""
    return show(dataclasses.replace(plan, notes=(), settings={}, schedule=Schedule()))


class _Trials:
    def __init__(
        self, program: Program, options: Options, arrays: Sequence[Any], with_long_chunks: Callable[[], Program] | None
    ) -> None:
        self.program, self.options, self.with_long_chunks = program, options, with_long_chunks
        self.arrays = jax.device_put(list(arrays))
        call = self.call(options)
        self.plan = call.plan()
        if self.plan.settings["backend"] == "reference":
            raise IntentError("the reference back end has no tiles to tune")
        self.untuned = Trial(UNTUNED, run=self.compiled(call), decisions=self.plan.schedule)
        self.expected = [np.asarray(x) for x in call(*self.arrays)]
        self.seen = {_code(self.plan)}
        self.trials = [self.untuned]

    def call(self, options: Options) -> Call:
        call = Call(self.program, options)
        call.with_long_chunks = self.with_long_chunks
        return call

    def compiled(self, call: Call) -> Callable[[], Any]:
        return functools.partial(jax.jit(lambda *arrays: call(*arrays)), *self.arrays)

    def sizes(self, best: Trial) -> list[Move]:
        """The nearest to the best so far come first."""
        longest = max(
            (length for buffer in self.program.inputs + self.program.outputs for length in buffer.shape), default=1
        )
        sizes = [size for size, before in zip(_SIZES, (0, *_SIZES)) if before < longest]
        own = [self.plan.settings.get(name) for name in ("tile", "chunk")]
        axes: list[Sequence[int | None]] = [sizes if isinstance(size, int) else [None] for size in own]
        centre = [size or default for size, default in zip(best.choice, own)]

        def distance(choice: TileAndChunk) -> float:
            return sum(abs(math.log(a / int(b or a))) for a, b in zip(choice, centre) if a)

        return [(choice, ()) for choice in sorted(itertools.product(axes[0], axes[1]), key=distance) if any(choice)]

    def changes(self, best: Trial) -> list[Move]:
        """Those that change the loops come before those that resize them. The back end stays."""
        decisions = sorted((own for own in best.decisions if own.kind != "backend"), key=lambda own: own.is_step)
        return [(best.choice, best.decisions.changed(own, other)) for own in decisions for other in own.others]

    def attempt(self, choice: TileAndChunk, schedule: Choices) -> Trial | None:
        """A candidate, compiled and checked; None if it is an earlier one again."""
        call = self.call(dataclasses.replace(self.options, tile=choice[0], chunk=choice[1], schedule=schedule))
        try:
            if (code := _code(call.plan())) in self.seen:
                return None
            self.seen.add(code)
            if call.plan().settings["backend"] != self.plan.settings["backend"]:
                return Trial(choice, schedule, rejected=f"the {self.plan.settings['backend']} back end cannot run it")
            if dispatch.scratch_bytes(call.plan()) > max(4 * dispatch.scratch_bytes(self.plan), _FREE_SCRATCH):
                return Trial(choice, schedule, rejected="it needs too much memory")
            run = self.compiled(call)
            outputs = [np.asarray(x) for x in run()]
        except (IntentError, jax.errors.JaxRuntimeError) as error:
            return Trial(choice, schedule, rejected=str(error).strip().split("\n")[0])
        share = rounding(self.program, matrix_unit=jax.default_backend() != "cpu")
        for buffer, found, expected in zip(self.program.outputs, outputs, self.expected):
            if mismatch(found, expected, share).any():
                return Trial(choice, schedule, rejected=f"it changes '{buffer.name}': try intent check")
        return Trial(choice, schedule, run=run, decisions=call.plan().schedule)


def tune(
    program: Program,
    options: Options,
    arrays: Sequence[Any],
    budget: float,
    progress: Callable[[float, Trial], None] = lambda spent, best: None,
    measure: Callable[[Trial], float] = _fastest,
    with_long_chunks: Callable[[], Program] | None = None,
) -> Outcome:
    """Searches for about `budget` seconds, and records the winner. A candidate must give the untuned plan's results."""
    start = time.perf_counter()
    space = _Trials(program, options, arrays, with_long_chunks)
    best = untuned = space.untuned
    untuned.seconds = measure(untuned)

    def timed(move: Move) -> Candidate[Trial] | None:
        if (trial := space.attempt(*move)) is None:
            return None
        trial.seconds = math.inf if trial.rejected else measure(trial)
        space.trials.append(trial)
        return Candidate(trial, trial.seconds)

    for moves, limit in ((space.sizes, budget / 3), (space.changes, budget)):

        def lines(best: Trial) -> Iterator[list[Move]]:
            for move in moves(best):
                progress(spent := time.perf_counter() - start, best)
                if spent >= limit:
                    return
                yield [move]

        best = search(Candidate(best, best.seconds), lines, timed).found
    if best is not untuned:
        # The least of many noisy times flatters the winner: measure it again, in turns with its rival.
        rounds = [(measure(untuned), measure(best)) for _ in range(_FINAL_ROUNDS)]
        untuned.seconds, best.seconds = map(min, zip(*rounds))
        best = best if best.seconds < _WORTHWHILE * untuned.seconds else untuned
    # What holds for the default back end holds for a call that names it.
    schedule = best.decisions.choices if best.schedule else ()
    for backend in dict.fromkeys([str(space.plan.settings["backend"]), options.backend]):
        record = records.save(
            program, dataclasses.replace(options, backend=backend), *best.choice, best.seconds, schedule
        )
    return Outcome(untuned, best, space.trials, record)
