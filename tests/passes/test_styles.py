import dataclasses

import jax
import numpy as np
import pytest
from passes import styles
from passes.accesses import verify_rewrite
from passes.machines import processor
from passes.styles import STYLES

from lowering import cpus
from lowering.analysis.verifier import verify
from lowering.backends import reference
from lowering.options import Options
from lowering.passes.pipeline import stages


def assert_close(found, expected):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, atol=3e-5 * float(np.abs(y).max()) + 1e-7)


def with_gradients(function, arguments):
    def loss(*arrays):
        results = function(*arrays)
        return sum((x * x).sum() for x in jax.tree.leaves(results)), results

    floats = tuple(k for k, x in enumerate(arguments) if x.dtype == np.float32)
    return jax.jit(jax.grad(loss, floats, has_aux=True))(*arguments)


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.slow
def test_values_and_gradients(name):
    kernel, formula, arguments = STYLES[name]
    arrays = arguments(70 if name == "one_long_row" else 150)
    assert_close(with_gradients(kernel.options(backend="native"), arrays), with_gradients(formula, arrays))


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.slow
def test_values_on_xla_in_small_tiles(name):
    kernel, formula, arguments = STYLES[name]
    arrays = arguments(22)
    assert_close(kernel.options(backend="xla", tile=8, chunk=6)(*arrays), jax.jit(formula)(*arrays))


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.slow
def test_every_pass_keeps_the_program_valid_and_its_meaning(name):
    kernel, formula, arguments = STYLES[name]
    arrays, options = arguments(10), Options(tile=4, chunk=3)
    program, expected = kernel._prepare(arrays, {})[0].program, jax.tree.leaves(jax.jit(formula)(*arrays))
    for _, after in stages(program, processor("avx2"), options):
        verify(after)
        verify_rewrite(program, after)
        program = after
    assert_close(reference.run(program, arrays), expected)


def plan_of(name, n, **options):
    kernel, _, arguments = STYLES[name]
    return kernel.options(**options).lower(*jax.eval_shape(lambda: arguments(n)))


@pytest.mark.parametrize("name", ["one_query_at_a_time", "projections_inside"])
def test_the_query_axis_is_found_however_it_is_written(name):
    blocks = plan_of(name, 2048, tile=64, chunk=64).blocks
    assert (blocks.skipped, blocks.full, blocks.mixed) == (496, 496, 32)


def test_what_every_tile_would_repeat_is_computed_once():
    assert len(plan_of("projections_inside", 2048).program.temporaries) == 4  # keys and values, written and finished


def test_a_loop_over_elements_becomes_a_matrix_product():
    assert "f32[128, 128] = contract" in str(plan_of("one_element_at_a_time", 2048, tile=128))


def test_a_long_row_is_never_held_whole():
    assert plan_of("one_long_row", 4096).scratch_bytes < 1 << 20


def test_a_fold_is_split_when_nothing_else_is_parallel(monkeypatch):
    eight = dataclasses.replace(cpus.host(), cores=8)
    monkeypatch.setattr("lowering.backends.native.backend._processor", lambda name: eight)
    kernel, arrays = (
        styles.one_long_fold.options(backend="native", precision="highest"),
        STYLES["one_long_fold"][2](999),
    )
    assert "is split into" in str(kernel.lower(*arrays))
    assert_close(kernel(*arrays), styles.dense(*arrays, True))
