"""A small buffer in a parallel loop takes no array on a CPU, and every iteration still has its own."""

import jax
import numpy as np
import pytest

import intent
import intent.language as I

F = I.f32


@intent.kernel
def orthonormal(a: I.In[F, ("B", "M", "N")], q: I.Out[F, ("B", "M", "N")]):
    for b in I.parallel(a.shape[0]):
        rest = I.buffer(a.shape[1:], F, a[b])
        for j in I.domain(0, a.shape[2]):
            unit = rest[:, j] / I.sqrt((rest[:, j] ** 2).sum())
            q[b, :, j] = unit
            for k in I.domain(j + 1, a.shape[2]):
                rest[:, k] -= (unit * rest[:, k]).sum() * unit


@intent.kernel
def inserted(x: I.In[F, ("B", "N")], y: I.Out[F, ("B", "N")]):
    for b in I.parallel(x.shape[0]):
        row = I.buffer((x.shape[1],), F, x[b])
        for i in I.domain(1, x.shape[1]):
            key, j = row[i], i
            while j > 0 and row[j - 1] > key:
                row[j] = row[j - 1]
                j -= 1
            row[j] = key
        y[b] = row[:]


@intent.kernel
def commonest(x: I.In[I.i32, ("A", "B", "N")], y: I.Out[I.i32, ("A", "B")]):
    for a in I.parallel(x.shape[0]):
        for b in I.parallel(x.shape[1]):
            counts = I.buffer((200,), I.i32)
            for i in I.domain(0, x.shape[2]):
                counts[x[a, b, i]] += 1
            y[a, b] = counts[:].max()


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("vectorize", ["yes", "no"])
def test_columns_of_a_buffer(vectorize):
    a = normal(1001, 20, 5)
    q, r = np.linalg.qr(a.astype(np.float64))
    (site,) = (name for name in orthonormal.lower(a).schedule if name.startswith("vectorize"))
    kernel = orthonormal.options(backend="native", schedule={site: vectorize})
    np.testing.assert_allclose(kernel(a), q * np.sign(np.diagonal(r, axis1=1, axis2=2))[:, None], atol=1e-5)
    assert jax.jit(kernel).lower(a).compile().memory_analysis().temp_size_in_bytes < a.nbytes


def test_an_index_that_a_while_loop_found():
    x = normal(5000, 19)
    np.testing.assert_array_equal(inserted.options(backend="native")(x), np.sort(x))


def test_each_iteration_starts_from_zeros():
    x = np.random.default_rng(0).integers(0, 200, (7, 61, 50), np.int32)
    expected = (x[..., None] == np.arange(200)).sum(2).max(2)
    np.testing.assert_array_equal(commonest.options(backend="native")(x), expected)
