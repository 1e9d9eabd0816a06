"""Short records, short windows and bytes in native code, against NumPy."""

import numpy as np
import pytest
from backends.rows import F, Rows, choices, whole_numbers
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import intent
import intent.language as I
from lowering.backends.native import backend


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_fields_are_woven_into_records(native, dtype):
    Pairs = I.f32 if dtype is np.float32 else I.i16

    @intent.kernel
    def products(a: I.In[Pairs, ("N", 2)], b: I.In[Pairs, ("N", 3)], y: I.Out[Pairs, ("N", 3)]):
        y[:, 1] = a[:, 0] * b[:, 1] + a[:, 1] * b[:, 0]
        y[:, 0] = a[:, 0] * b[:, 0] - a[:, 1] * b[:, 1]
        y[:, 2] = b[:, 2]

    a, b = whole_numbers(70001, 2, dtype=dtype), whole_numbers(70001, 3, dtype=dtype)
    expected = (a[:, 0] + 1j * a[:, 1]) * (b[:, 0] + 1j * b[:, 1])
    plan = native(products).lower(a, b)
    assert ("fields", "yes") in choices(plan)
    assert_array_equal(plan(a, b), np.stack([expected.real, expected.imag, b[:, 2]], 1))


@pytest.mark.parametrize("Kind", [I.Out, I.InOut])
def test_small_matrices_move_whole_and_keep_what_is_not_written(native, Kind):
    @intent.kernel
    def factored(a: I.In[F, ("B", 6, 6)], lower: Kind[F, ("B", 6, 6)]):
        for b in I.parallel(a.shape[0]):
            for i in range(6):
                for j in range(i + 1):
                    rest = a[b, i, j]
                    for k in range(j):
                        rest -= lower[b, i, k] * lower[b, j, k]
                    lower[b, i, j] = I.sqrt(rest) if i == j else rest / lower[b, j, j]

    roots, before = whole_numbers(2, 1003, 6, 6, most=2)
    a = roots @ roots.transpose(0, 2, 1) + 9 * np.eye(6, dtype=np.float32)
    arrays = (a, before) if Kind is I.InOut else (a,)
    plan = native(factored).lower(*arrays)
    assert ("fields", "yes") in choices(plan)
    assert_allclose(plan(*arrays), np.linalg.cholesky(a) + np.triu(before, 1) * (Kind is I.InOut), atol=1e-5)


@pytest.mark.parametrize("step", [2, 3, 5])
def test_windows_that_start_several_elements_apart(native, step):
    @intent.kernel
    def decimated(x: Rows, taps: I.In[F, ("K",)], y: I.Out[F, ("B", "M")]):
        y[:, :] = (x[:, 1 + step * I.arange(y.shape[1])[:, None] + I.arange(taps.shape[0])] * taps[:]).sum(2)

    x, taps = whole_numbers(5, 1 + 1100 * step + 17), whole_numbers(17)
    expected = sliding_window_view(x[:, 1:], 17, 1)[:, ::step] @ taps
    assert_array_equal(native(decimated, dims={"M": 1101})(x, taps), expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("last", [15, 3])
def test_bits_are_counted_only_where_all_bytes_agree(native, dtype, last):
    Byte = I.u8 if dtype is np.uint8 else I.i8

    def counted(bits):
        bits = (bits & 0x55) + (bits >> 1 & 0x55)
        bits = (bits & 0x33) + (bits >> 2 & 0x33)
        return (bits & 15) + (bits >> 4 & last)

    @intent.kernel
    def distances(a: I.In[Byte, ("N", "D")], b: I.In[Byte, ("M", "D")], y: I.Out[I.i32, ("N", "M")]):
        y[:, :] = counted(a[:, None, :] ^ b[None, :, :]).sum(2)

    a, b = (np.random.default_rng(rows).integers(0, 256, (rows, 37)).astype(dtype) for rows in (70, 192))
    plan = native(distances).lower(a, b)
    assert any("ctpop" in stage.text for _, stage in backend.code(plan.program)) == (last == 15)
    assert_array_equal(plan(a, b), counted(a[:, None] ^ b).sum(2))


@pytest.mark.parametrize("length", [3, 4, 64, 203])
def test_an_extreme_keeps_a_nan_from_any_place(native, length):
    @intent.kernel
    def extremes(x: Rows, turned: I.In[F, ("N", "B")], high: I.Out[F, ("B",)], low: I.Out[F, ("B",)]):
        high[:], low[:] = x.max(1), turned.min(0)

    x = whole_numbers(2 * length + 40, length, most=99)
    x[np.arange(length), np.arange(length)] = np.nan
    assert_array_equal(native(extremes)(x, x.T.copy()), (x.max(1), x.min(1)))


@pytest.mark.parametrize("length", [3, 16, 21, 64])
def test_a_short_table_is_looked_up_in_registers(native, length):
    @intent.kernel
    def decoded(tables: I.In[F, ("B", "K")], codes: I.In[I.i32, ("B", "N")], y: I.Out[F, ("B", "N")]):
        for b in I.parallel(codes.shape[0]):
            y[b] = tables[b, codes[b]]

    tables, codes = whole_numbers(3, length, most=99), whole_numbers(3, 1001, most=length + 70, dtype=np.int32)
    expected = np.take_along_axis(tables, codes % length, 1)
    assert_array_equal(native(decoded)(tables, codes), np.where((codes >= 0) & (codes < length), expected, np.nan))


@pytest.mark.parametrize("step", [0.3, 1.9, 4.5])
def test_places_from_coordinates_are_looked_up_in_a_window(native, step):
    @intent.kernel
    def resized(x: Rows, rows: I.In[I.i32, ("R",)], y: I.Out[F, ("R", 300)]):
        y[:, :] = x[rows[:][:, None], I.cast(I.cast(I.arange(300), F) * step - 9, I.i32)]

    x, rows = whole_numbers(4, 200, most=99), np.int32([3, 0, 4, -1, 2])
    places = (np.arange(300, dtype=np.float32) * np.float32(step) - 9).astype(int)
    is_inside = ((rows >= 0) & (rows < 4))[:, None] & (places >= 0) & (places < 200)
    assert_array_equal(native(resized)(x, rows), np.where(is_inside, x[rows[:, None] % 4, places % 200], np.nan))


def test_records_use_what_an_earlier_statement_has_read(native):
    @intent.kernel
    def scaled(x: I.In[F, ("N", 6)], factor: I.InOut[F, (1,)], y: I.Out[F, ("N",)], steps: I.i32):
        scale = 1.0
        for _ in range(steps):
            scale *= factor[0]
            factor[0] += 1
        y[:] = (x[:, 0] + x[:, 2] + x[:, 5]) * scale

    arguments = whole_numbers(701, 6), np.float32([3]), 2
    plan = native(scaled).lower(*arguments)
    assert ("fields", "yes") in choices(plan)
    factor, y = plan(*arguments)
    assert factor == 5
    assert_array_equal(y, 12 * arguments[0][:, [0, 2, 5]].sum(1))
