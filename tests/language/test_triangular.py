"""`solve_triangular`, against NumPy's general solver and JAX's derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.everywhere import BACKENDS, on
from numpy.testing import assert_allclose

import intent
import intent.language as I


@intent.kernel
def solve(
    a: I.In[I.f32, ("N", "N")],
    b: I.In[I.f32, ("N", "M")],
    x: I.Out[I.f32, ("N", "M")],
    LOWER: I.Constexpr[bool] = True,
    UNIT: I.Constexpr[bool] = False,
):
    x[:, :] = I.solve_triangular(a, b, LOWER, UNIT)


def system(length, lower=True, unit=False, batch=()):
    """A matrix with NaN wherever it must not be read, what it stands for, and a right side."""
    rng, eye = np.random.default_rng(0), np.eye(length, dtype=np.float32)
    full = rng.standard_normal((*batch, length, length), np.float32) / length + 2 * eye
    is_read = np.tri(length, k=-unit, dtype=bool)
    is_read = is_read if lower else is_read.T
    meant = np.where(is_read, full, eye * unit)
    return np.where(is_read, full, np.float32("nan")), meant, rng.standard_normal((length, 5), np.float32)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("length", "lower", "unit"), [(1, True, False), (19, False, True), (70, False, False), (300, True, True)]
)
@pytest.mark.slow
def test_only_one_triangle_is_read(backend, length, lower, unit):
    a, meant, b = system(length, lower, unit)
    assert_allclose(on(backend, solve)(a, b, lower, unit), np.linalg.solve(meant, b), atol=1e-5)


@pytest.mark.parametrize("length", [6, 70])
def test_leading_axes_broadcast(length):
    @intent.kernel
    def batched(
        a: I.In[I.f32, (2, 1, "N", "N")],
        b: I.In[I.f32, (3, "N", 5)],
        x: I.Out[I.f32, (2, 3, "N", 5)],
        y: I.Out[I.f32, (2, 1, "N")],
    ):
        x[...] = I.solve_triangular(a, b)
        y[...] = I.solve_triangular(a, b[0, :, 0])

    a, meant, b = system(length, batch=(2, 1))
    b = np.stack([b, b**2, -b])
    x, y = batched(a, b)
    assert_allclose(x, np.linalg.solve(meant, b), atol=1e-5)
    assert_allclose(y, np.linalg.solve(meant, b[0, :, :1])[..., 0], atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("length", "lower", "unit"), [(7, True, True), (70, False, False)])
@pytest.mark.slow
def test_gradients_under_vmap(backend, length, lower, unit):
    a, meant, b = system(length, lower, unit, batch=(2,))

    def gradients(function, a):
        return jax.jit(jax.vmap(jax.grad(lambda a, b: jnp.sin(function(a, b)).sum(), (0, 1)), (0, None)))(a, b)

    expected = gradients(lambda a, b: jax.scipy.linalg.solve_triangular(a, b, lower=lower, unit_diagonal=unit), meant)
    for ours, theirs in zip(gradients(lambda a, b: on(backend, solve)(a, b, lower, unit), a), expected):
        assert_allclose(ours, theirs, atol=1e-4)


def test_second_derivative():
    _, a, b = system(6)

    def curvature(function):
        return jax.jvp(jax.grad(lambda a: jnp.sin(function(a, b)).sum()), (a,), (np.cos(a),))[1]

    expected = curvature(lambda a, b: jax.scipy.linalg.solve_triangular(a, b, lower=True))
    assert_allclose(curvature(solve), expected, atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_a_runtime_length(backend):
    @intent.kernel
    def of_the_first(a: I.In[I.f32, (9, 9)], b: I.In[I.f32, (9, 5)], n: I.i32, x: I.Out[I.f32, (9, 5)]):
        first = I.domain(0, I.minimum(n, 9))
        x[first, :] = I.solve_triangular(a[first, first], b[first, :], lower=False)

    a, meant, b = system(9, lower=False)
    assert_allclose(on(backend, of_the_first)(a, b, 6)[:6], np.linalg.solve(meant[:6, :6], b[:6]), atol=1e-5)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ((3, 4), (3, 2), r"needs a square matrix \[..., N, N\], but a is f32\[3, 4\]"),
        ((3,), (3,), "needs a square matrix"),
        ((3, 3), (2, 3), r"as many rows, but it is f32\[2, 3\]"),
        ((3, 3), (), "as many rows"),
        ((2, 3, 3), (4, 3, 1), "do not broadcast"),
    ],
)
def test_a_wrong_shape_names_its_line(a, b, message):
    @intent.kernel
    def kernel(out: I.Out[I.f32, ()]):
        I.solve_triangular(I.ones(a), I.ones(b))

    with pytest.raises(intent.IntentError, match=rf"(?s)test_triangular.py:\d+.*{message}"):
        kernel()
