"""Kernels in the language of the first release. Run under a release, this file stores their plans and tuning records.

JAX_PLATFORMS=cpu PYTHONPATH=THE_RELEASE python tests/released/programs.py tests/released/ITS_NAME
"""

import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import intent
import intent.language as I
from intent.runtime.call import Call
from lowering.options import Options

DEVICE = "cpu of the stored records"
TILE, CHUNK = 8, 4


@intent.kernel
def causal_mean(x: I.In[I.f32, ("N", "D")], out: I.Out[I.f32, ("N", "D")]):
    rows = I.indices(I.domain(0, x.shape[0]))

    def summarize(values, columns):
        return I.matmul(I.select(rows[:, None] >= columns[None, :], 1.0, 0.0), values)

    total = I.region_fold((x[:, :], rows), 0, summarize, lambda a, b: a + b, 0.0)
    out[:, :] = total / I.cast(rows + 1, I.f32)[:, None]


@intent.kernel
def smoothed(x: I.In[I.f32, ("N",)], out: I.Out[I.f32, ("N",)]):
    def compose(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    out[:] = I.scan((I.sigmoid(x[:]), x[:]), 0, (1.0, 0.0), compose)[1]


@intent.kernel
def histogram(places: I.In[I.i32, ("N",)], counts: I.InOut[I.i32, (5,)]):
    for n in range(places.shape[0]):
        if places[n] < 5:
            counts[places[n]] = counts[places[n]] + 1


@intent.kernel
def normed(x: I.In[I.f32, ("N", "D")], y: I.Out[I.f32, ("N", "D")]):
    centred = x[:, :] - x[:, :].sum(0)[None] / x.shape[0]
    y[:, :] = centred * I.rsqrt((centred * centred).sum(0))[None]


def backward_of_normed(shape):
    call = Call(normed._trace([np.ones(shape, np.float32)]), Options())
    return call.derivative((True,)).backward((True,))


def recurrence(x):
    state, states = 0.0, []
    for value in x.astype(np.float64):
        state = state / (1 + np.exp(-value)) + value
        states.append(state)
    return np.array(states)


_rng = np.random.default_rng(0)
CALLS = {
    "causal_mean": (
        causal_mean,
        [_rng.standard_normal((40, 3), np.float32)],
        lambda x: np.cumsum(x, 0) / np.arange(1, 41)[:, None],
    ),
    "smoothed": (smoothed, [_rng.standard_normal(3000, np.float32)], recurrence),
    "histogram": (
        histogram,
        [_rng.integers(0, 7, 50, np.int32), np.ones(5, np.int32)],
        lambda places, counts: counts + np.bincount(places)[:5],
    ),
}
"""Each kernel, its arguments, and what it computes."""
SCHEDULE = (("axis.1", "whole"),)
LONG = np.zeros((400, 3), np.float32)
STEPS = ("axis.1", "cut 0"), ("axis.2", "whole"), ("step.1", 16), ("step.2", 32)
"""What the tuner records for `causal_mean` of that array, after it has changed both steps."""
NORMED = (3000, 200), (8192, 256)
"""The release keeps no residuals for the first of these."""
BACKENDS = ("reference", "xla", "native", "gpu", "tpu")


def store(folder):
    from intent.runtime import records

    os.environ["INTENT_CACHE"] = str(folder)
    for name, (kernel, args, _) in CALLS.items():
        for backend in BACKENDS:
            plan = kernel.options(backend=backend, interpret=backend in ("gpu", "tpu"), tile=16, chunk=16).lower(*args)
            (folder / f"{name}.{backend}.plan").write_text(str(plan))
        with mock.patch.object(records, "device", lambda: DEVICE):
            records.save(kernel._trace(args), Options(), TILE, CHUNK, 1.0, SCHEDULE)
            records.save(causal_mean._trace([LONG]), Options(), None, None, 1.0, STEPS)
    for call in map(backward_of_normed, NORMED):
        with mock.patch.object(records, "device", lambda: DEVICE):
            records.save(call.program, Options(), None, None, 1.0, call.plan().schedule.changed("step.4", 32))


if __name__ == "__main__":
    store(Path(sys.argv[1]))
