"""A sum that a function compares with itself is equal to itself, however it gets to the comparison."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing.agreement import normal
from jax import lax

import intent
import intent.language as I

N = 300
X, NOISE, V = normal((N, 32), (N, 32), (N, 4))
Y = X + 0.1 * NOISE
OWN = np.arange(N)


def is_top(s):
    return s == s.max(1, keepdims=True)


def rank(s, own):
    return (s > own[:, None]).sum(1) + (s >= own[:, None]).sum(1)


COMPARISONS = {
    "diagonal": lambda s: rank(s, jnp.diagonal(s)),
    "gather": lambda s: rank(s, jnp.take_along_axis(s, OWN[::-1, None], 1)[:, 0]),
    "column": lambda s: rank(s, s[:, 7]),
    "row": lambda s: (s == s[5]).sum(1),
    "element": lambda s: (s == s[3, 9]).sum(1),
    "dynamic slice": lambda s: (s == lax.dynamic_slice_in_dim(s, (V[0, 0] > 0).astype(int), 1, 1)).sum(1),
    "masked sum": lambda s: rank(s, jnp.where(jnp.eye(N, dtype=bool), s, 0).sum(1)),
    "one hot": lambda s: rank(s, jnp.einsum("ij,ij->i", s, jax.nn.one_hot(OWN, N))),
    "difference": lambda s: jnp.sign(s - jnp.diagonal(s)[:, None]).sum(1),
    "two results": lambda s: jnp.diagonal(s) == s.max(1),
    "both axes": lambda s: (is_top(s) & (s == s.max(0))).sum(1),
    "reversed": lambda s: (jax.nn.softmax(s) * is_top(s))[:, ::-1] @ V,
    "reversed maximum": lambda s: (s == s[:, ::-1].max(1, keepdims=True)) @ V,
    "strided": lambda s: is_top(s)[:, 1::2] @ V[1::2],
    "rolled": lambda s: jnp.roll(is_top(s) * 1.0, 5, 1) @ V,
    "concatenated": lambda s: jnp.concatenate([jnp.diagonal(s)[:, None], s], 1).argmax(1),
    "beside a softmax": lambda s: jax.nn.softmax(s) @ V + is_top(s) @ V,
    "beside a total": lambda s: jnp.exp(s - s.max(1, keepdims=True)).sum(1) + is_top(s).sum(1),
    "in a loop": lambda s: lax.scan(lambda top, _: (top, (s == top).sum(1)), s.max(0), length=2)[1],
}
SCORES = {
    "product": lambda x, y: x @ y.T / 32,
    "distance": lambda x, y: -((x[:, None, :24] - y[:, :24]) ** 2).sum(-1),
}


@pytest.mark.slow
@pytest.mark.parametrize("scores", SCORES)
@pytest.mark.parametrize("name", COMPARISONS)
def test_a_sum_equals_itself(name, scores):
    def f(x, y):
        return COMPARISONS[name](SCORES[scores](x, y))

    np.testing.assert_allclose(np.float32(intent.fuse(f)(X, Y)), np.float32(f(X, Y)), atol=1e-4)


@pytest.mark.slow
def test_a_fold_does_not_find_the_maximum_that_its_scores_meet():
    x, y, v = normal((700, 20), (300, 20), (300, 4))

    def f(x, y):
        s = -((x[:, None] - y) ** 2).sum(-1)
        return jax.nn.softmax(s) @ v + is_top(s) @ v

    np.testing.assert_allclose(intent.fuse(f)(x, y), f(x, y), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("part", [np.s_[::-1], np.s_[1::2]], ids=["backwards", "odd"])
def test_the_nearest_point_in_a_band(part):
    x, y, v = normal((203, 8), (645, 8), (645, 8))

    def f(x, y):
        near = abs(np.arange(203)[:, None] - np.arange(645)) < 33
        s = jnp.where(near, -((x[:, None] - y) ** 2).sum(-1), -1e30)
        return (jax.nn.softmax(s) * is_top(s))[:, part] @ v[part]

    assert intent.fuse(f).explain(x, y).plans
    np.testing.assert_allclose(intent.fuse(f)(x, y), f(x, y), atol=1e-3)


def test_a_product_that_is_written_twice_is_one_sum():
    fused = intent.fuse(lambda x, y: rank(x @ y.T, jnp.diagonal(x @ y.T)))
    assert not (explanation := fused.explain(X, Y)).plans
    assert "compares a sum with itself" in explanation.declined[0].reason


@pytest.mark.parametrize(
    "f",
    [
        lambda s: (jax.nn.logsumexp(s, 0) + jax.nn.logsumexp(s, 1) - 2 * jnp.diagonal(s), s.argmax(1) == OWN),
        lambda s: jax.nn.softplus(s - jnp.diagonal(s)[:, None]).sum(1),
        lambda s: (s - jax.nn.logsumexp(s, 0)).argmax(1),
    ],
)
def test_sums_that_meet_in_no_comparison_stay_fused(f):
    assert not intent.fuse(lambda x, y: f(x @ y.T), options={"backend": "reference"}).explain(X, Y).declined


def in_a_kernel(body, dtype, *arrays):
    @intent.kernel
    def kernel(x: I.In[I.f32, ("N", "D")], y: I.In[I.f32, ("M", "D")], z: I.Out[dtype, ("N",)]):
        z[:] = body(x[:, :], y[:, :])

    return kernel(*arrays)


def test_a_diagonal_that_a_kernel_imports_equals_itself():
    def f(x, y):
        s = x @ y.T
        return rank(s, jnp.diagonal(s))

    np.testing.assert_array_equal(in_a_kernel(I.from_jax(f), I.i32, X, Y), f(X, Y))


@pytest.mark.slow
def test_a_kernel_derives_no_fold_for_scores_that_meet_their_maximum():
    def f(xp, x, y):
        s = -((x[:, None] - y) ** 2).sum(-1)
        e = xp.exp(s - s.max(1, keepdims=True))
        return (e / e.sum(1, keepdims=True) + xp.where(s == s.max(1, keepdims=True), 1.0, 0.0)) @ y[:, 0]

    x, y = normal((700, 20), (300, 20))
    np.testing.assert_allclose(in_a_kernel(lambda *xs: f(I, *xs), I.f32, x, y), f(jnp, x, y), atol=1e-3)


def test_a_nan_that_a_kernel_imports_is_seen():
    def f(x, y):
        return jnp.nanmean(x * (y > 0) / (y > 0), 1)

    np.testing.assert_allclose(in_a_kernel(I.from_jax(f), I.f32, X, Y), f(X, Y), atol=1e-5)
