"""The edges of the passes that reshape loops: no steps, lengths that change, long sums and large values."""

import jax
import numpy as np
import pytest

import intent
import intent.language as I

Numbers, Results = I.In[I.i32, ("N",)], I.Out[I.i32, ("N",)]


def span(length):
    return I.indices(I.domain(0, length))


def halvings(number):
    """Never ends for 0."""
    count = 0
    while number != 1:
        number //= 2
        count += 1
    return count


def test_an_index_is_tested_against_the_length_of_its_own_step():
    @intent.kernel
    def look_back(x: Numbers, y: Results, gap: I.i32):
        for t in I.domain(3, x.shape[0]):
            y[t] = (x[0 : t + 1] * 2)[t - gap]

    x = np.arange(20, dtype=np.int32)
    np.testing.assert_array_equal(look_back(x, 2)[3:], 2 * x[1:-2])
    with pytest.raises(intent.IntentError, match="out of bounds"):
        look_back(x, -1)


@pytest.mark.parametrize("backend", ["native", "xla", "gpu", "tpu"])
def test_a_while_in_a_loop_of_no_steps_does_not_run(backend):
    @intent.kernel
    def repeat(x: Numbers, y: Results, z: Results, number: I.i32):
        for i in I.parallel(I.domain(0, x.shape[0])):
            left, total, other = x[i], 0, 0
            while left > 0:
                left, total = left - 1, total + halvings(number)
            for _ in range(x[i]):
                other += halvings(number * 2)
            y[i], z[i] = total, other

    kernel, x = repeat.options(backend=backend, interpret=backend in ("gpu", "tpu")), np.arange(19, dtype=np.int32)
    np.testing.assert_array_equal(kernel(x, 8), [3 * x, 4 * x])
    np.testing.assert_array_equal(kernel(0 * x, 0), [0 * x, 0 * x])


def test_a_loop_of_no_steps_does_not_search_for_its_columns():
    @intent.kernel
    def totals(x: I.In[I.f32, ("R", "T")], y: I.Out[I.f32, ("R", "T")], steps: I.i32):
        for t in I.domain(0, steps):
            column = t + halvings(steps)
            y[:, column] = x[:, column] + y[:, column - 1]

    x = np.ones((20, 150), np.float32)
    np.testing.assert_array_equal(totals(x, 8)[0, :12], [0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 0])
    np.testing.assert_array_equal(totals(x, 0), 0 * x)


@pytest.mark.parametrize("steps", [4000, 5000], ids=["counted", "while"])
def test_a_long_scatter_stays_accurate_in_a_loop_that_may_break(steps):
    @intent.kernel
    def add_up(x: I.In[I.f32, ("N",)], ids: I.In[I.i32, (256,)], y: I.Out[I.f32, (2,)]):
        for t in range(steps):
            I.scatter_reduce(y, ids[:], x[0:256], "add")
            if x[t] < 0:
                break

    found = add_up(np.full(steps, 0.1, np.float32), np.zeros(256, np.int32))
    np.testing.assert_allclose(found, [steps * 25.6, 0], rtol=1e-5)


def test_a_few_very_wide_windows_need_less_memory_than_their_input():
    @intent.kernel
    def peaks(x: I.In[I.f32, ("N",)], y: I.Out[I.f32, (21,)]):
        y[:] = x[span(21)[:, None] + span(x.shape[0] - 20)].max(1)

    x = jax.ShapeDtypeStruct((1 << 22,), np.float32)
    assert peaks.options(backend="native").lower(x).scratch_bytes < 4 * x.size


def test_columns_of_a_long_runtime_length_are_not_held_by_strips():
    @intent.kernel
    def smooth(x: I.In[I.f32, ("R", "T")], y: I.Out[I.f32, ("R", "T")], rows: I.i32):
        level = x[0:rows, 0]
        for t in I.domain(0, x.shape[1]):
            level = level * 0.5 + x[0:rows, t]
            y[0:rows, t] = level

    x = jax.ShapeDtypeStruct((1 << 20, 200), np.float32)
    assert smooth.options(backend="native").lower(x, 3).scratch_bytes < 16 * 4 * x.shape[0]


def highest_window(x):
    return x[span(x.shape[0] - 99)[:, None] + span(100)].sum(1).max()


def sum_of_orbits(x):
    values, done = x[:], x[:] > 4
    for _ in range(40):
        values = I.select(done, values, values * values + 0.3)
        done = done | (values > 4)
    return values.sum()


@pytest.mark.parametrize("total", [highest_window, sum_of_orbits])
def test_a_long_reduction_never_holds_all_its_terms(total):
    @intent.kernel
    def reduced(x: I.In[I.f32, ("N",)], y: I.Out[I.f32, (1,)]):
        y[0] = total(x)

    x = jax.ShapeDtypeStruct((1 << 26,), np.float32)
    assert reduced.options(backend="native").lower(x).scratch_bytes < x.size
