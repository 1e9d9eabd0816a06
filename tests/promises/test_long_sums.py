"""Rounding does not grow with the input: 2^20 equal terms, the worst case for one accumulator, sum to within 1e-5."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import intent
import intent.language as I

N = 1 << 20


def add(a, b):
    return a[0] + b[0], a[1] + b[1]


def scanned_in_chunks(x):
    def emit(chunk, state):
        return I.cumsum(chunk) + state

    plus = lambda a, b: a + b  # noqa: E731
    return I.region_scan(x, 0, lambda chunk: chunk.sum(), plus, 0.0, 0.0, plus, emit)[0][N - 1]


SUMS = {
    "sum": lambda x: x.sum(),
    "columns": lambda x: (x[:, None] * I.cast(I.indices(I.domain(1, 17)), I.f32)[None, :]).sum(0)[0],
    "dot": lambda x: x @ (x > 0).astype(I.f32),
    "cumsum": lambda x: I.cumsum(x)[N - 1],
    "monoid": lambda x: I.reduce((x, x), 0, (0.0, 0.0), add)[1],
    "scan": lambda x: I.scan((x, x), 0, (0.0, 0.0), add, reverse=True)[1][0],
    "fold": lambda x: I.region_fold(x, 0, lambda chunk: chunk.sum(), lambda a, b: a + b, 0.0),
    "region scan": scanned_in_chunks,
}


@intent.kernel
def summed(x: I.In[I.f32, (N,)], out: I.Out[I.f32, ()], way: I.Constexpr[str]):
    out[...] = SUMS[way](x[:])


CASES = [(way, "native") for way in SUMS] + [(way, "xla") for way in ("sum", "columns", "dot", "cumsum", "monoid")]


@pytest.mark.parametrize(
    ("way", "backend"), [*CASES, ("sum", "reference"), ("cumsum", "reference"), ("fold", "reference")]
)
def test_a_long_sum(way, backend):
    chunk = 64 if way in ("fold", "region scan") else None
    assert_allclose(summed.options(backend=backend, chunk=chunk)(np.full(N, 0.1, np.float32), way), N * 0.1, rtol=1e-5)


def test_a_long_mean_by_the_authors_monoid():
    @intent.kernel
    def mean(x: I.In[I.f32, ("N",)], out: I.Out[I.f32, ()]):
        count, total = I.reduce((I.ones(x.shape), x[:]), 0, (0.0, 0.0), add)
        out[...] = total / count

    assert_allclose(mean(np.full(10**7, 0.1, np.float32)), 0.1, rtol=1e-5)


@pytest.mark.parametrize("backend", ["native", "xla", "reference"])
def test_a_histogram_with_one_full_bin(backend):
    @intent.kernel
    def histogram(places: I.In[I.i32, ("N",)], weights: I.In[I.f32, ("N",)], bins: I.Out[I.f32, (10,)]):
        I.scatter_reduce(bins, places[:], weights[:], "add")

    found = histogram.options(backend=backend)(np.full(N, 3, np.int32), np.full(N, 0.1, np.float32))
    assert_allclose(found, (np.arange(10) == 3) * N * 0.1, rtol=1e-5)


def test_the_gradient_of_a_parameter_that_every_step_shares():
    @intent.kernel
    def drift(x: I.In[I.f32, ("N",)], rate: I.f32, out: I.Out[I.f32, ()]):
        level = 0.0
        for i in I.domain(0, x.shape[0]):
            level = level + rate * x[i]
        out[...] = level

    assert_allclose(jax.grad(drift, 1)(np.full(N, 0.1, np.float32), 1.0), N * 0.1, rtol=1e-5)


@pytest.mark.parametrize("width", [40, 100])
def test_a_large_table_with_a_few_busy_rows(width):
    rows, count = 8000, 1 << 17

    @intent.kernel
    def scatter(places: I.In[I.i32, ("N",)], row: I.In[I.f32, (1, width)], table: I.Out[I.f32, (rows, width)]):
        I.scatter_reduce(table, (places[:], slice(None)), row[:, :] + I.zeros((count, width)), "add")

    rng = np.random.default_rng(0)
    busy = np.repeat([0, 5, 6, 77, rows - 1], [30000, 1024, 1025, 60000, 2000])
    places = np.int32(rng.permutation(np.concatenate([busy, rng.integers(100, rows - 1, count - len(busy))])))
    row = np.linspace(0.1, 0.2, width, dtype=np.float32)[None, :]
    kernel = scatter.options(backend="native")
    assert f"f64[{rows}," not in str(kernel.lower(places, row))
    found, expected = np.asarray(kernel(places, row)), np.bincount(places)[:, None] * np.float64(row)
    assert_allclose(found, expected, rtol=2e-5)
    assert_allclose(found[[0, 6, 77, -1]], expected[[0, 6, 77, -1]], rtol=1e-7)


@pytest.mark.parametrize("options", [{"backend": "native"}, {"backend": "gpu", "interpret": True}], ids=str)
def test_a_variable_that_an_authors_loop_adds_to_takes_each_steps_sum_whole(options):
    @intent.kernel
    def totals(x: I.In[I.f32, (40, 16)], out: I.Out[I.f32, ()]):
        total = I.zeros(())
        for row in I.domain(0, 40):
            total = total + x[row, :].sum()
        out[...] = total

    x = np.zeros((40, 16), np.float32)
    x[:, 0], x[:, 1] = 1e38, -1e38  # each column alone would overflow
    assert totals.options(**options)(x) == 0
