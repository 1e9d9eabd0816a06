"""How much the tuner gains over the cost model's own choice, on every third program of the field."""

from __future__ import annotations

import os
import tempfile
from functools import partial
from unittest import mock

import intent
from benchmarks import field
from benchmarks.field.entry import Entry
from benchmarks.harness import Figure, Rows, Settings
from intent.tuning.search import tune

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
    kernels = [entry for entry in field.entries(settings) if isinstance(entry.kernel, intent.Kernel)]
    for entry in kernels[::3]:
        yield entry.name, partial(_gap, entry, settings)
