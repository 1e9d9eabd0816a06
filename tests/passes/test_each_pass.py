"""Each pass by itself, on a program of a few lines: `golden/NAME.before` must become `golden/NAME.after`.

`pytest --update-golden` writes the second file. Whatever it holds must be a valid program with the same results.
"""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from fuzz import interpreter

import intent
import intent.language as I
from lowering.analysis.effects import verify_rewrite
from lowering.analysis.verifier import verify
from lowering.backends import reference
from lowering.options import Options
from lowering.passes.pipeline import PASSES
from lowering.schedule.scheduler import Scheduler
from lowering.targets import Machine, Target
from lowering.text.parser import parse
from lowering.text.printer import show

GOLDEN = Path(__file__).parent / "golden"
SMALL = Target("xla", "cpu", workers=2, rows=16, chunk=16, square=16, elements=1024, longest_sum=256, longest_row=256)
"""A machine on which short programs already need tiles, chunks and stages."""
VECTORS = dataclasses.replace(SMALL, multiplies_bf16=True, machine=Machine(lanes=4, near_bytes=1 << 15))
"""For the passes that only serve a processor's own instructions."""
MATRICES = dataclasses.replace(
    SMALL, alignment=8, rounds_products=True, matrix_rows=8, multiplies_f16=True, widest_sum=16, stores_tapes=True,
    stages_scans=True,
    speculates_from=0, multiplies_tf32=True,
)  # fmt: skip
FOR_MATRIX_UNITS = "promote snapshots slabs states tapes runs isolate apart squeeze speculate orient halves precompute"
MANY_WORKERS = dataclasses.replace(MATRICES, shares_accumulators=False)
TARGETS = {"trees": VECTORS, "narrow": VECTORS, **dict.fromkeys(FOR_MATRIX_UNITS.split(), MATRICES)}
TARGETS |= dict.fromkeys(["unorder", "windows", "owners", "scatters", "bins"], MANY_WORKERS)
TARGETS["late_promote"] = MATRICES


def inputs_of(program):
    rng = np.random.default_rng(0)
    return [
        (rng.standard_normal(x.shape) if x.dtype.is_float else rng.integers(1, 30, x.shape)).astype(x.dtype.numpy)
        for x in program.inputs
    ]


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.slow
def test_a_pass_alone(name, assert_golden):
    before = parse((GOLDEN / f"{name}.before").read_text(), "example")
    after = PASSES[name](before, Scheduler(TARGETS.get(name, SMALL), Options()))
    assert show(after) != show(before), "the example does not show what the pass is for"
    verify(after)
    verify_rewrite(before, after)
    arrays = inputs_of(before)
    for found, expected in zip(interpreter.run(after, arrays, 7), reference.run(before, arrays), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
    assert_golden(GOLDEN / f"{name}.after", show(after))


def test_a_chunk_of_a_product_is_the_product_of_a_chunk():
    """A text cannot promise that a chunk is within bounds, so this part of `fuse_chunks` needs a traced program."""

    @intent.kernel
    def best(a: I.In[I.f32, (40, 8)], w: I.In[I.f32, (8,)], y: I.Out[I.f32, ()]):
        y[...] = I.region_fold(a @ w, 0, lambda chunk: chunk.max(), I.maximum, -I.inf)

    after = PASSES["fuse_chunks"](
        best._trace([np.ones((40, 8), np.float32), np.ones(8, np.float32)]), Scheduler(SMALL, Options())
    )
    assert 'f32[chunk] = contract("mk,k->m", a[start :+ chunk, :]' in show(after)
