"""How near `plan.seconds` is to the measured time, and how much the tuner gains over the cost model's own choice."""

from __future__ import annotations

import dataclasses
import os
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from unittest import mock

import jax

import intent
from benchmarks import delta_rule, held_out, suite
from benchmarks.harness import INTENT, Figure, Race, Rows, Run, Settings, jitted, warm_times
from benchmarks.suite.entry import Entry
from intent.doctor.workloads import equations
from intent.runtime.primitives import kernel_p
from intent.tuning.search import tune
from lowering.backends import dispatch

_SECONDS = 8.0


def _gap(entry: Entry, settings: Settings) -> Figure:
    assert isinstance(entry.kernel, intent.Kernel)
    call, arrays = entry.kernel._prepare(entry.arrays(), {})
    with tempfile.TemporaryDirectory() as records, mock.patch.dict(os.environ, INTENT_CACHE=records):
        outcome = tune(call.program, call.options, arrays, 0 if settings.quick else _SECONDS)
    untuned, best = outcome.untuned.seconds, outcome.best.seconds
    details = {"the model, ms": untuned * 1e3, "the tuner, ms": best * 1e3, "plans tried": len(outcome.trials)}
    return Figure(untuned / best, "x", most=1.15, details=details)


def rows(settings: Settings) -> Rows:
    """Every fifth kernel of the suite."""
    kernels = [entry for entry in suite.entries(settings) if isinstance(entry.kernel, intent.Kernel)]
    for entry in kernels[::5]:
        yield entry.name, partial(_gap, entry, settings)


def expected_seconds(run: Run) -> float:
    """The sum over all kernels that a jitted function calls."""
    assert isinstance(run, partial)
    calls = (own for own in equations(jax.make_jaxpr(run.func)(*run.args).jaxpr) if own.primitive is kernel_p)
    return sum(dispatch.seconds(own.params["call"].plan()) or 0 for own in calls)


def _accuracy(runs: Callable[[Settings], Iterable[tuple[str, Run]]], settings: Settings) -> Figure:
    """The details name every miss, with the model's time over the measured one."""
    ratios = {name: expected_seconds(run) / warm_times({INTENT: run}, settings)[INTENT] for name, run in runs(settings)}
    missed = {name: ratio for name, ratio in ratios.items() if not 0.5 <= ratio <= 2}
    details = {"programs": len(ratios), "median ratio": statistics.median(ratios.values()), **missed}
    return Figure(100 * (1 - len(missed) / len(ratios)), "%", least=80, details=details)


def benchmark_runs(settings: Settings) -> Iterator[tuple[str, Run]]:
    for group in (*suite.KINDS.values(), delta_rule.rows):
        for name, build in group(dataclasses.replace(settings, with_peers=False)):
            if isinstance(race := build(), Race):
                yield name, race.contestants[INTENT]


def held_out_runs(settings: Settings) -> Iterator[tuple[str, Run]]:
    return ((name, jitted(function, *arrays)) for name, function, arrays in held_out.programs(settings))


def accuracy_rows(settings: Settings) -> Rows:
    yield "benchmarks within a factor of two", partial(_accuracy, benchmark_runs, settings)
    yield "held-out programs within a factor of two", partial(_accuracy, held_out_runs, settings)
