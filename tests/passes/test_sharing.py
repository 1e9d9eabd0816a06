"""What keeps planning cheap: rungs of a GPU's ladder share their work, and dead programs are freed at once."""

import types
import weakref

import jax
import numpy as np
from backends.kernels import flagged, product

from lowering.backends.gpu.target import BLOCKS, blocking_of, target_of
from lowering.ir import builder
from lowering.ir.rewrite import copied
from lowering.ir.types import F32
from lowering.limits import deep_recursion, no_collection
from lowering.options import Options
from lowering.passes.pipeline import Lowerings, in_turn, lower
from lowering.text.printer import show

OPTIONS = Options()
RUNGS = [target_of("h100", blocking_of(block), OPTIONS) for block in BLOCKS]


def traced(kernel, *shapes):
    return kernel._trace([jax.ShapeDtypeStruct(shape, np.float16) for shape in shapes])


def test_rungs_with_the_same_tiles_share_the_plan_that_each_would_get():
    program = traced(flagged, *[(64, 32)] * 3)
    lowerings = Lowerings(program, RUNGS[0], OPTIONS)
    plans = [lowerings.plan(rung) for rung in RUNGS]
    assert 1 < len(set(plans)) < len(RUNGS)
    assert [show(plan) for plan in plans] == [show(lower(program, rung, OPTIONS)) for rung in RUNGS]


def test_a_gpus_block_passes_read_only_the_part_of_the_blocking_that_plans_are_shared_by():
    target = RUNGS[0]
    tiled, scheduler = lower(traced(flagged, *[(1024, 64)] * 3), target, OPTIONS, "tiled"), target.scheduler(OPTIONS)
    scheduler.blocking = types.SimpleNamespace(**dict(target.blocking.after_tiling))
    with deep_recursion():
        in_turn(target.pipeline.blocks, tiled, scheduler)


def test_a_dead_program_needs_no_collection():
    with no_collection():
        program = copied(traced(product, (8, 8), (8, 8)))
        (store,) = map(weakref.ref, program.body.effects)
        assert store() in store().free
        del program
        assert store() is None


def test_constants_that_python_calls_equal_stay_apart():
    assert builder.const(0.0, F32) is builder.const(0, F32) is not builder.const(-0.0, F32)
