"""Programs at the edges of what the native emitter assumes, each against a formula."""

import jax.numpy as jnp
import numpy as np
import pytest

import intent
import intent.language as I
from lowering.backends.native import backend


@intent.kernel
def scaled_by_an_element(x: I.In[I.i32, ("N",)], z: I.In[I.i32, ("N",)], y: I.Out[I.i32, ("N",)]):
    sums, terms = I.cumsum(x[:]), z[:]
    for step in range(8):
        terms = terms * 3 ^ step
    y[:] = sums[5] * I.cumsum(sums + terms)


def test_one_element_is_read_before_its_memory_is_used_again():
    x = terms = np.arange(32, dtype=np.int32)
    for step in range(8):
        terms = terms * 3 ^ step
    expected = x[:6].sum() * np.cumsum(np.cumsum(x) + terms)
    np.testing.assert_array_equal(scaled_by_an_element.options(backend="native")(x, x), expected)


@intent.kernel
def narrowed(x: I.In["S", ("M", "N")], y: I.InOut["T", ("M", "W")]):
    y[:, : x.shape[1]] = I.cast(x[:, :], y.dtype)


@pytest.mark.parametrize(
    ("source", "dtype"), [(np.int32, np.int8), (np.int32, np.int16), (np.float32, np.uint8), (np.float32, jnp.bfloat16)]
)
def test_a_last_vector_of_one_narrowed_element_leaves_its_neighbours(source, dtype):
    x, y = np.arange(2 * 17).reshape(2, 17).astype(source), np.full((2, 24), 99, dtype)
    found = narrowed.options(backend="native")(x, y)
    y[:, :17] = x
    np.testing.assert_array_equal(found, y)


def minimax(values):
    while values.ndim > 1:
        values = values.max(0) if values.ndim % 2 else values.min(0)
    return values


@intent.kernel
def best_play(x: I.In[I.f32, (4, 4, 4, 4, 4, 4, "N")], y: I.Out[I.f32, ("N",)]):
    y[:] = minimax(x[...])


def test_short_reductions_inside_each_other_do_not_multiply_the_code():
    x = np.random.default_rng(0).standard_normal((4, 4, 4, 4, 4, 4, 16)).astype(np.float32)
    plan = best_play.options(backend="native").lower(x)
    assert sum(code.text.count("\n") for _, code in backend.code(plan.program)) < 4**6
    np.testing.assert_array_equal(plan(x), minimax(x))
