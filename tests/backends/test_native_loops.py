"""Loops that native code fuses, flattens, runs across its lanes or moves by strips, against NumPy."""

import numpy as np
import pytest
from backends.rows import F, Result, Rows, choices, whole_numbers
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import intent
import intent.language as I


def test_sums_along_rows_and_down_columns_share_their_terms(native):
    @intent.kernel
    def spread(x: Rows, y: Result, rows: I.Out[F, ("B",)], columns: I.Out[F, ("N",)], top: I.Out[F, ("B",)]):
        terms = x * x - 3 * x
        y[:, :], rows[:], columns[:], top[:] = terms + 1, terms.sum(1), terms.sum(0), terms.max(1)

    x = whole_numbers(203, 301)
    x[7, 300] = np.nan
    terms = x * x - 3 * x
    for found, expected in zip(native(spread)(x), (terms + 1, terms.sum(1), terms.sum(0), terms.max(1)), strict=True):
        assert_array_equal(found, expected)


@pytest.mark.parametrize("reverse", [False, True])
def test_running_values_along_both_axes(native, reverse):
    @intent.kernel
    def areas(x: I.In[F, ("B", "H", "W")], y: I.Out[F, ("B", "H", "W")]):
        level = I.cumsum(x[...], 2, reverse=reverse)
        y[...] = I.cummax(level, 2) - I.cumsum(level, 1, reverse=not reverse)

    def running(x, axis, reverse):
        return np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)

    x = whole_numbers(40, 19, 277)
    level = running(x, 2, reverse)
    assert_array_equal(native(areas)(x), np.maximum.accumulate(level, 2) - running(level, 1, not reverse))


@pytest.mark.parametrize("width", [3, 10])
def test_short_rows(native, width):
    @intent.kernel
    def moved(x: Rows, v: Rows, y: Result, centred: Result):
        y[:, :], centred[:, :] = x + 2 * v, x - x.max(1, keepdims=True)

    x, v = whole_numbers(2, 9001, width)
    assert_array_equal(native(moved)(x, v), (x + 2 * v, x - x.max(1, keepdims=True)))


def test_sums_of_bytes(native):
    @intent.kernel
    def matches(a: I.In[I.u8, ("N", "D")], b: I.In[I.u8, ("M", "D")], y: I.Out[I.i32, ("N", "M")]):
        y[:, :] = (a[:, None, :] ^ b[None, :, :]).sum(2)

    a, b = (whole_numbers(rows, 128, most=127, dtype=np.uint8) for rows in (70, 192))
    assert_array_equal(native(matches)(a, b), (a[:, None] ^ b).sum(2))


@pytest.mark.parametrize("step", [1, -1])
def test_a_recurrence_along_rows_moves_by_strips(native, step):
    @intent.kernel
    def filtered(x: Rows, y: I.InOut[F, ("B", "N")]):
        for b in I.parallel(x.shape[0]):
            for t in range(2, x.shape[1] - 2)[::step]:
                y[b, t] = (x[b, t] + x[b, t - 1] + y[b, t - step] - 2 * y[b, t - 2 * step] + y[b, t + step]) % 16

    x, y = whole_numbers(2, 83, 303)
    expected = y.copy()
    for t in range(2, 301)[::step]:
        earlier = expected[:, t - step] - 2 * expected[:, t - 2 * step]
        expected[:, t] = (x[:, t] + x[:, t - 1] + earlier + expected[:, t + step]) % 16
    plan = native(filtered).lower(x, y)
    assert ("strips", "yes") in choices(plan)
    assert_array_equal(plan(x, y), expected)


def test_a_search_runs_across_the_lanes_until_all_are_done(native):
    @intent.kernel
    def bisected(edges: I.In[F, ("K",)], x: I.In[F, ("N",)], places: I.Out[I.i32, ("N",)]):
        for i in I.parallel(x.shape[0]):
            low, high = 0, edges.shape[0]
            while low < high:
                middle = (low + high) // 2
                if edges[middle] < x[i]:
                    low = middle + 1
                else:
                    high = middle
            places[i] = low

    edges, x = np.arange(-50, 51, dtype=np.float32), whole_numbers(1003, most=60)
    plan = native(bisected).lower(edges, x)
    assert "yield any(" in str(plan)
    assert_array_equal(plan(edges, x), np.searchsorted(edges, x))


def test_a_loop_ends_at_its_last_break(native):
    @intent.kernel
    def crossing(x: Rows, steps: I.Out[I.i32, ("B",)]):
        for b in I.parallel(x.shape[0]):
            level, found = I.cast(0, F), -1
            for t in range(x.shape[1]):
                level += x[b, t]
                if abs(level) > 20:
                    found = t
                    break
            steps[b] = found

    x = whole_numbers(150, 300, most=2)
    is_out = abs(x.cumsum(1)) > 20
    plan = native(crossing).lower(x)
    assert "while(" in str(plan)
    assert_array_equal(plan(x), np.where(is_out.any(1), is_out.argmax(1), -1))


def test_windows_that_slide_along_two_axes(native):
    @intent.kernel
    def boxes(x: Rows, sums: I.Out[F, (59, 281)], tops: I.Out[F, (59, 281)]):
        rows, columns = I.arange(59)[:, None] + I.arange(12), I.arange(281)[:, None] + I.arange(21)
        windows = x[rows[:, None, :, None], columns[None, :, None, :]]
        sums[:, :], tops[:, :] = (windows * windows).sum((2, 3)), windows.max((2, 3))

    x = whole_numbers(70, 301, most=99)
    x[30, 100], x[60, 200] = np.nan, -np.inf
    windows = sliding_window_view(x, (12, 21))
    plan = native(boxes).lower(x)
    assert "sum(" not in str(plan)
    assert_array_equal(plan(x), ((windows * windows).sum((2, 3)), windows.max((2, 3))))


def test_a_loop_is_cut_along_the_columns_of_its_state(native):
    @intent.kernel
    def mixed(x: I.In[F, ("N", 64)], y: I.Out[F, ("N", 64)]):
        state = I.zeros((64, 64), F)
        for start in range(0, x.shape[0], 64):
            rows = I.domain(start, min(start + 64, x.shape[0]))
            y[rows] = x[rows] @ state
            state += x[rows].T @ x[rows]

    x = whole_numbers(1000, 64, most=2)
    expected = [x[start : start + 64] @ (x[:start].T @ x[:start]) for start in range(0, 1000, 64)]
    plan = native(mixed).lower(x)
    assert ("axis", "cut 1") in choices(plan)
    assert_allclose(plan(x), np.concatenate(expected))


def test_the_indices_of_a_ragged_loop_are_tested_at_its_ends():
    @intent.kernel
    def totals(values: I.In[I.i32, ("Z",)], starts: I.In[I.i32, (20001,)], y: I.Out[I.i32, (20000,)]):
        for row in I.parallel(20000):
            total = 0
            for k in range(starts[row], starts[row + 1]):
                total += values[k]
            y[row] = total

    starts = np.arange(0, 60001, 3, dtype=np.int32)
    values = whole_numbers(60000, dtype=np.int32)
    assert_array_equal(totals(values, starts), values.reshape(-1, 3).sum(1))
    with pytest.raises(intent.IntentError, match="index 59999 is out of bounds for axis 0 of 'values'"):
        totals(values[:-1], starts)
