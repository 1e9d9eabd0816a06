"""Each pass by itself, on a program of a few lines: `golden/NAME.before` must become `golden/NAME.after`.

`pytest --update-golden` writes the second file. Whatever it holds must be a valid program with the same results.
"""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from fuzz import interpreter
from fuzz.quick import for_call
from passes.accesses import verify_rewrite
from passes.machines import FOR_MATRIX_UNITS, GPU_PASSES, changed, processor, with_passes

import intent
import intent.language as I
from lowering.analysis.verifier import verify
from lowering.backends import reference
from lowering.backends.xla import target as xla
from lowering.machine import Machine, MatrixUnit
from lowering.options import Options
from lowering.passes.tiling.barriers import store_across_barriers
from lowering.passes.tiling.fuse import fuse_chunks
from lowering.schedule.blocking import Blocking
from lowering.text.parser import parse
from lowering.text.printer import show

GOLDEN = Path(__file__).parent / "golden"
SMALL = dataclasses.replace(
    xla.targets_of("cpu")[0],
    machine=Machine("cpu", workers=2),
    blocking=Blocking(rows=16, chunk=16, square=16, elements=1024, longest_sum=256, longest_row=256),
)
MATRICES = with_passes(changed(SMALL, alignment=8, matrix=MatrixUnit(8, True, 16, True)), GPU_PASSES)
VECTORS = with_passes(changed(SMALL, lanes=4, near_bytes=1 << 15), processor("avx512-bf16").pipeline)
TARGETS = {
    **dict.fromkeys(GPU_PASSES.passes, changed(MATRICES, caches_stores=False)),
    **dict.fromkeys(FOR_MATRIX_UNITS.split(), MATRICES),
    **dict.fromkeys(VECTORS.pipeline.passes, VECTORS),
    **dict.fromkeys(SMALL.pipeline.passes, SMALL),
}
"""For each pass of any back end, the plainest target that has it."""


def inputs_of(program):
    rng = np.random.default_rng(0)
    return [
        (rng.standard_normal(x.shape) if x.dtype.is_float else rng.integers(1, 30, x.shape)).astype(x.dtype.numpy)
        for x in program.inputs
    ]


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.slow
def test_a_pass_alone(name, assert_golden):
    before = parse((GOLDEN / f"{name}.before").read_text(), "example")
    options = Options(repeats_scores=name in ("chains", "scores"))
    after = TARGETS[name].pipeline.passes[name](before, TARGETS[name].scheduler(options))
    assert show(after) != show(before), "the example does not show what the pass is for"
    verify(after)
    verify_rewrite(before, after)
    arrays = inputs_of(before)
    results = interpreter.run(*for_call(after, arrays), 7), reference.run(*for_call(before, arrays))
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
    assert_golden(GOLDEN / f"{name}.after", show(after))


def test_a_value_that_must_cross_a_stage_goes_through_memory(assert_golden):
    before = parse((GOLDEN / "barriers.before").read_text(), "example")
    assert_golden(GOLDEN / "barriers.after", show(store_across_barriers(before)))


def test_a_chunk_of_a_product_is_the_product_of_a_chunk():
    """A text cannot promise that a chunk is within bounds, so this part of `fuse_chunks` needs a traced program."""

    @intent.kernel
    def best(a: I.In[I.f32, (40, 8)], w: I.In[I.f32, (8,)], y: I.Out[I.f32, ()]):
        y[...] = I.region_fold(a @ w, 0, lambda chunk: chunk.max(), I.maximum, -I.inf)

    after = fuse_chunks(best._trace([np.ones((40, 8), np.float32), np.ones(8, np.float32)]))
    assert 'f32[chunk] = contract("mk,k->m", a[start :+ chunk, :]' in show(after)


def test_a_guard_of_part_of_a_body_skips_no_block():
    text = """intent plan 2
kernel example(in x: f32[48], out y: f32[48], out z: f32[48]):
  for _, _ in chunks(1, grid=true, parallel=true, role="tile", step=1):
    for start, size in chunks(48, role="tile", step=16):
      y[start :+ size] = x[start :+ size]
      if hint(any(span(start, size) < 5, axes=(0,))):
        z[start :+ size] = select(span(start, size) < 5, x[start :+ size], 0.0)
"""
    after, x = SMALL.pipeline.passes["project"](parse(text, "example"), SMALL.scheduler(Options())), np.arange(48.0)
    y, z = interpreter.run(after, [np.float32(x)], 7)
    assert (y == x).all() and (z == np.where(x < 5, x, 0)).all()


def after_gpu_pass(name, text, **options):
    before = parse(f"intent plan 2\n{text}", "example")
    return before, TARGETS[name].pipeline.passes[name](before, TARGETS[name].scheduler(Options(**options)))


@pytest.mark.parametrize("repeats_scores", [False, True])
def test_scores_that_another_plan_repeats_are_not_summed_late(repeats_scores):
    text = """kernel example(in x: f32[8, 64], out out: f32[8]):
  for tile in grid(0, 1):
    scores = for chunk in range(0, 8, blocks="full", chunks=8):
      carry scores: f32[8] = broadcast(0.0, [8])
      yield scores + sum(x[:, chunk * 8 :+ 8], axes=(1,))
    out[:] = exp(scores - max(scores, axes=(0,)))
"""
    before, after = after_gpu_pass("late_sums", text, repeats_scores=repeats_scores)
    assert (show(after) == show(before)) == repeats_scores


@pytest.mark.parametrize("use", ["max({}, axes=(1,))", 'contract("mk,k->m", {}, y[:], dtype=f32)'])
def test_a_transpose_that_also_drops_an_axis_is_not_turned_back(use):
    text = f"""kernel example(in x: f32[4], in y: f32[8], in z: f32[8, 4, 1], out out: f32[4]):
  for tile in grid(0, 1):
    out[:] = max(sin(x[:][:, None] - y[:][None, :]), axes=(1,)) + {use.format("view(z[:, :, :], dims=(1, 0))")}
"""
    before, after = after_gpu_pass("columns", text)
    arrays = inputs_of(before)
    np.testing.assert_allclose(interpreter.run(after, arrays, 7), reference.run(before, arrays), 1e-5)
