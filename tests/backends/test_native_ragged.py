"""Ragged rows in native code: vectors that a loop carries, tests of bounds, and rows that are dealt out in runs."""

import jax
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import intent
import intent.language as I


def test_the_sums_and_extremes_of_segments():
    @intent.kernel
    def summarize(x: I.In[I.f32, ("Z",)], starts: I.In[I.i32, (102,)], y: I.Out[I.f32, (101, 3)]):
        for s in I.parallel(101):
            own = x[starts[s] : starts[s + 1]]
            y[s, 0], y[s, 1], y[s, 2] = own.sum(), own.min(), own.max()

    starts = np.int32(np.cumsum([0, *range(101)]))
    x = np.float32(np.random.default_rng(0).integers(-1000, 1000, starts[-1]))
    x[starts[40] + 3] = np.nan
    expected = [(own.sum(), own.min(initial=np.inf), own.max(initial=-np.inf)) for own in np.split(x, starts[1:-1])]
    assert_array_equal(summarize.options(backend="native")(x, starts), expected)


def test_the_gradient_of_a_sparse_product():
    rows = 1001

    @intent.kernel
    def product(
        x: I.In[I.f32, (rows,)], starts: I.In[I.i32, ("R",)], columns: I.In[I.i32, ("Z",)], y: I.Out[I.f32, (rows,)]
    ):
        for row in I.parallel(rows):
            y[row] = x[columns[I.domain(starts[row], starts[row + 1])]].sum()

    rng = np.random.default_rng(0)
    lengths, weights = rng.integers(0, 20, rows), np.float32(rng.integers(1, 9, rows))
    starts, columns = np.int32(np.cumsum([0, *lengths])), np.int32(rng.integers(0, rows, lengths.sum()))
    found = jax.grad(lambda x: product.options(backend="native")(x, starts, columns) @ weights)(weights)
    assert_allclose(found, np.bincount(columns, np.repeat(weights, lengths), rows))
