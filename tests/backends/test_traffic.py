"""Native code makes no pass over memory that it can do without. Results are compared with NumPy's."""

import jax
import numpy as np
import pytest

import intent
import intent.language as I

F = I.f32
Matrix = I.In[F, ("N", "D")]


def normal(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def gradients(kernel, cotangent, *arrays):
    return jax.vjp(kernel, *arrays)[1](cotangent)


def test_a_load_of_what_is_written_elsewhere_needs_no_copy():
    @intent.kernel
    def steps(u: I.InOut[F, (300, 2000)], count: I.i32):
        for _ in range(count):
            u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4

    assert steps.options(backend="native").lower(*normal((300, 2000)), 4).scratch_bytes < 4 * 301 * 2000


def test_a_load_does_not_wait_past_a_store_to_its_buffer():
    @intent.kernel
    def shuffle(u: I.InOut[F, (4, 100)], v: I.InOut[F, (4, 100)], rows: I.In[I.i32, (3,)]):
        for k in range(3):
            first = u[rows[k], :]
            u[0, :] = v[k, :]
            v[k, :] = first
            second = u[rows[k], :]
            for j in range(rows[k] + 1):
                v[j, :] += second
                u[rows[k], :] = v[3, :]

    (u, v), rows = normal((4, 100), (4, 100)), np.array([0, 3, 2], np.int32)
    found = np.array(shuffle(u, v, rows))
    for k, row in enumerate(rows):
        u[0], v[k] = v[k].copy(), u[row].copy()
        second = u[row].copy()
        for j in range(row + 1):
            v[j] += second
            u[row] = v[3]
    np.testing.assert_array_equal(found, (u, v))


def test_a_gradient_does_not_sum_long_rows_again():
    @intent.kernel
    def lengths(x: Matrix, y: I.Out[F, ("N",)]):
        y[:] = I.sqrt((x * x).sum(1))

    x, dy = normal((3, 1000000), (3,))
    assert "sum(" not in str(lengths.lower(x).backward())
    expected = x * (dy / np.linalg.norm(x.astype(float), axis=1))[:, None]
    np.testing.assert_allclose(gradients(lengths, dy, x)[0], expected, rtol=1e-5)


def test_sums_down_short_rows_come_before_the_stores_that_need_them():
    @intent.kernel
    def centred(a: Matrix, b: Matrix, p: I.Out[F, ("N", "D")], q: I.Out[F, ("N", "D")]):
        p[...], q[...] = a - (a * b).mean(0), b - (a + b).mean(0)

    a, b = normal(*[(30000, 200)] * 2)
    assert "= sums first" in str(centred.options(backend="native").lower(a, b))
    expected = a - (a * b).mean(0, dtype=float), b - (a + b).mean(0, dtype=float)
    np.testing.assert_allclose(centred(a, b), expected, atol=1e-5)


def test_a_sum_that_covers_its_buffer_goes_first_and_needs_no_zeros():
    @intent.kernel
    def picked(x: Matrix, labels: I.In[I.i32, ("N",)], y: I.Out[F, ("N",)]):
        y[:] = (x * x).sum(1) - x[I.arange(x.shape[0]), labels[:]]

    (x, dy), labels = normal((301, 1000), (301,)), np.arange(301, dtype=np.int32) * 3
    assert 'filled="d_x"' in str(picked.options(backend="native").lower(x, labels).backward())
    expected = (2 * x - np.eye(1000)[labels]) * dy[:, None]
    np.testing.assert_allclose(gradients(lambda x: picked(x, labels), dy, x)[0], expected, atol=1e-5)


def test_a_stencils_gradient_reads_a_rows_cotangent_once():
    @intent.kernel
    def roughness(u: Matrix, y: I.Out[F, ("N",)]):
        y[:] = ((u[:, 1:] - u[:, :-1]) ** 2).sum(1)

    u, dy = normal((37, 3001), (37,))
    assert str(roughness.options(backend="native").lower(u).backward()).count("= d_y[") <= 1
    slopes = np.pad(2 * np.diff(u) * dy[:, None], ((0, 0), (1, 1)))
    np.testing.assert_allclose(gradients(roughness, dy, u)[0], -np.diff(slopes), atol=1e-4)


def test_heavy_iterations_test_their_indices_side_by_side():
    @intent.kernel
    def ranked(x: Matrix, table: I.In[I.i32, ("D",)], y: I.Out[I.i32, ("N",)]):
        for row in I.parallel(x.shape[0]):
            y[row] = table[I.cast(I.exp(x[row]).sum(), I.i32) - x.shape[1]]

    x, table = np.zeros((6, 50000), np.float32), np.arange(50000, dtype=np.int32) + 7
    text = str(ranked.lower(x, table))
    assert "codes_0" in text
    for run in (ranked, intent.parse_plan(text)):
        x[4, :3] = 0
        np.testing.assert_array_equal(run(x, table), [7] * 6)
        x[4, :3] = -np.inf
        with pytest.raises(Exception, match="index -3 is out of bounds"):
            jax.block_until_ready(run(x, table))
