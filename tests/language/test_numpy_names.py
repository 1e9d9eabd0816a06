"""The names that NumPy's users reach for, against NumPy and JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.everywhere import BACKENDS, on
from numpy.testing import assert_allclose

import intent
import intent.language as I

X = np.random.default_rng(0).standard_normal((3, 5, 6), np.float32)
ALIKE = {
    "arange": lambda xp, x: x * xp.arange(6, dtype=x.dtype) + xp.arange(11, -1, -2).astype(x.dtype),
    "arange of floats": lambda xp, x: x + xp.arange(0.5, 2, 0.25, dtype=x.dtype),
    "eye": lambda xp, x: x + xp.eye(5, 6, 1, dtype=x.dtype) + xp.eye(6, dtype=x.dtype)[1:],
    "tril": lambda xp, x: xp.tril(x) + 2 * xp.tril(x, -2),
    "triu": lambda xp, x: xp.triu(x) + 2 * xp.triu(x, 3),
    "like": lambda xp, x: xp.zeros_like(x) + xp.full_like(x, 2.5) + xp.ones_like(x[0]),
    "split evenly": lambda xp, x: xp.stack(xp.split(x, 3, axis=-1)[::-1]),
    "split at places": lambda xp, x: xp.concatenate(xp.split(x, [1, -2, 9], axis=1)[::-1], 1),
    "repeat": lambda xp, x: xp.repeat(x, 3, axis=1).repeat(2, -1),
    "repeat flat": lambda xp, x: xp.repeat(x, 2),
    "logaddexp": lambda xp, x: xp.logaddexp(100 * x, x[::-1]),
    "var": lambda xp, x: xp.var(x + 100, axis=(0, 2), keepdims=True) + x.var(1, ddof=1)[:, None],
    "transposes": lambda xp, x: x.mT.swapaxes(0, -1) + xp.swapaxes(x, 0, 1).swapaxes(1, 2),
    "einsum of one": lambda xp, x: xp.einsum("bij->jb", x),
    "einsum of three": lambda xp, x: xp.einsum("...ij,...kj,kl->...il", x, x, x[0]),
    "einsum of four": lambda xp, x: xp.einsum("ij,kj,kl,i", x[0], x[1], x[2], x[0, :, 0]),
}


@pytest.mark.parametrize("name", ALIKE)
@pytest.mark.slow
def test_it_gives_what_numpy_gives(name, computes):
    computes(lambda x: ALIKE[name](I, x), [X], ALIKE[name](np, X.astype(float)).astype(np.float32))


def test_einsum_takes_its_dtype_by_name(defines):
    expected = np.einsum("ij,kj", X[0], X[1]).astype(np.float16)
    defines(lambda x: I.einsum("ij,kj", x[0], x[1], acc_dtype=I.f16), [X], expected)
    with pytest.raises(intent.IntentError, match="expected a tensor or a number, but got DType"):
        defines(lambda x: I.einsum("ij,kj", x[0], x[1], I.f16), [X], expected)


def test_the_smooth_functions_at_the_ends_of_the_range(computes):
    x = np.array([[-np.inf, -1e4, -30, 0, 30, 1e4, np.inf, np.nan], [-np.inf] * 8], np.float32)
    computes(I.softplus, [x], jax.nn.softplus(x))
    computes(lambda x: I.logaddexp(x[0, :, None], x[0]), [x], jnp.logaddexp(x[0, :, None], x[0]))
    computes(lambda x: I.logsumexp(x[:, :6], 1), [x], jax.nn.logsumexp(x[:, :6], 1))
    computes(lambda x: I.logsumexp(x[:, :7], keepdims=True), [x], jax.nn.logsumexp(x[:, :7], keepdims=True))


@intent.kernel
def smooth(q: I.In[I.f32, ("N", "D")], k: I.In[I.f32, ("N", "D")], out: I.Out[I.f32, ("N", "D")]):
    scores = I.select(I.tril(I.ones((q.shape[0],) * 2, I.bool)), q @ k.mT, -I.inf)
    out[...] = I.softmax(scores) @ I.softplus(k) + I.logsumexp(scores, 1, keepdims=True) + I.var(q, 0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_a_plain_formula_of_them_and_its_gradient(backend):
    def plain(q, k):
        scores = jnp.where(jnp.tri(len(q), dtype=bool), q @ k.T, -jnp.inf)
        return jax.nn.softmax(scores) @ jax.nn.softplus(k) + jax.nn.logsumexp(scores, 1, keepdims=True) + q.var(0)

    q, k = np.random.default_rng(0).standard_normal((2, 300, 16), np.float32) / 2
    k[0] = 0  # where the two arguments of logaddexp are equal
    found, expected = (
        jax.value_and_grad(lambda *x: jnp.sin(f(*x)).sum(), (0, 1))(q, k) for f in (on(backend, smooth), plain)
    )
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=2e-4), found, expected)


def test_a_softmax_under_a_triangle_is_a_fold_that_skips_blocks():
    shape = jax.ShapeDtypeStruct((4096, 64), np.float32)
    assert smooth.lower(shape, shape).blocks.skipped > 0


@pytest.mark.parametrize(
    ("formula", "match"),
    [
        (lambda x: I.split(x, 4, 1), "5 cannot be split into 4 equal parts"),
        (lambda x: I.repeat(x, [1, 2, 3], 0), "repeats must be one Python integer"),
        (lambda x: I.tril(x[0, 0]), "part of a matrix"),
        (lambda x: x[0, 0].mT, "is no matrix"),
        (lambda x: I.arange(0, 4, 0), "step of a range cannot be 0"),
        (lambda x: I.einsum("bij,bij,ij->b", x, x), "does not fit"),
    ],
)
def test_a_misuse_is_named(formula, match, defines):
    with pytest.raises(intent.IntentError, match=match):
        defines(formula, [X], X)
