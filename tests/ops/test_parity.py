"""The reference against each row's formula, then every back end against the reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ops import support
from ops.table import ROWS, Ops

import intent.ops


def assert_close(found, expected, exact_f32=True):
    for x, y in zip(found, expected):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        if not jnp.issubdtype(y.dtype, jnp.floating):
            np.testing.assert_array_equal(x, y)
            continue
        # One step of bf16 is 2**-7, and two right answers may round apart.
        tolerance = 2**-7 if y.dtype == jnp.bfloat16 else 1e-5 if y.dtype == np.float32 and exact_f32 else 3e-3
        x, y = np.asarray(x, float), np.asarray(y, float)
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance * np.abs(y[np.isfinite(y)]).max())


@functools.cache
def on_reference(name):
    return support.lowered(ROWS[name], "reference")[1].compile()(*ROWS[name].arrays)


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.slow
def test_reference(name):
    row = ROWS[name]
    differentiable = support.is_differentiable(row)
    formula = jax.jit(support.with_gradients(row.formula, row)) if differentiable else lambda *xs: [row.formula(*xs)]
    expected = formula(*row.arrays)
    assert len(on_reference(name)) == len(expected)
    assert_close(on_reference(name), expected)


@pytest.mark.parametrize("backend", support.BACKENDS)
@pytest.mark.parametrize("name", ROWS)
@pytest.mark.slow
def test_backend(name, backend):
    status, lowered = support.lowered(ROWS[name], backend)
    documented = support.exceptions().get((name, backend), support.WHOLE)
    assert status == documented, support.__doc__
    if lowered is not None:
        assert_close(lowered.compile()(*ROWS[name].arrays), on_reference(name), backend in ("xla", "native"))


def test_every_operator_has_a_row():
    with_own_tests = {"QuantizedWeights", "quantize_weights", "quantized_linear"}
    assert {name.partition(",")[0] for name in ROWS} >= set(intent.ops.__all__) - with_own_tests
    assert {name for name, _ in support.exceptions()} <= set(ROWS)


def test_straight_through_gradient():
    x = np.array([-70, -64.2, 0.25, 0.75, 63.7, 63.8, np.inf], np.float32)
    value, slope = jax.jvp(lambda x: Ops("reference").fake_quantize(x, 0.5), (x,), (np.ones_like(x),))
    assert value.tolist() == [-64, -64, 0, 1, 63.5, 63.5, 63.5]
    assert slope.tolist() == [0, 1, 1, 1, 1, 0, 0]
