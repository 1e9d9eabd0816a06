"""Formulas that look like a softmax, through `fuse` and compiled code, against plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import intent
import intent.language as I
import intent.nn
from lowering.transforms.monoids import masks

N = 300
Q, K, V = np.random.default_rng(0).standard_normal((3, N, 8), np.float32)
ROWS, COLUMNS = np.arange(N)[:, None], np.arange(N)
LEFT_PADDING = np.where(COLUMNS < 200, np.finfo(np.float32).min, 0).astype(np.float32)


def exponentials(s):
    top = s.max(-1, keepdims=True)
    return top, jnp.exp(s - top)


def detached_total(s, v, t, padding):
    _, e = exponentials(s)
    return e / lax.stop_gradient(e.sum(-1, keepdims=True)) @ v


def maximum_as_an_integer(s, v, t, padding):
    top, e = exponentials(s)
    return jnp.log(e.sum(-1, keepdims=True)) + top.astype(jnp.int32)


def entropy_under_padding(s, v, t, padding):
    s = s + padding
    return jax.nn.logsumexp(s, -1) - (jax.nn.softmax(s) * s).sum(-1)


def weighted_scores_under_padding(s, v, t, padding):
    return jax.nn.softmax(s + padding) * (s + padding) @ v / 99


def scaled_fill_beside_infinity(s, v, t, padding):
    seen = ROWS > COLUMNS
    return jax.nn.softmax(jnp.where(COLUMNS < 64, jnp.where(seen, s, -jnp.inf), jnp.where(seen, s, -1e4) / t)) @ v


def subtracted_infinite_cost(s, v, t, padding):
    cost = jnp.where(ROWS % 3 == COLUMNS % 3, s, jnp.where((ROWS + COLUMNS) % 5 < 2, jnp.inf, s + 1))
    return jax.nn.logsumexp(v[:, 0] - cost / 0.5, 1)


def padded_rows_under_a_causal_mask(s, v, t, padding):
    s = s / t + jnp.where((ROWS >= 40) & (COLUMNS >= 40), 0.0, -2e3)
    return jax.nn.softmax(jnp.where(COLUMNS > ROWS, -jnp.inf, s)) @ v


def weights_that_are_cast(s, v, t, padding):
    """Equal weights are all rounded the same way."""
    return jax.nn.softmax(s * (t - 2)).astype(jnp.float16).astype(jnp.float32) @ (v + 9)


@pytest.mark.parametrize(
    "formula",
    [
        detached_total, maximum_as_an_integer, entropy_under_padding, weighted_scores_under_padding,
        scaled_fill_beside_infinity, subtracted_infinite_cost, padded_rows_under_a_causal_mask, weights_that_are_cast,
    ],
)  # fmt: skip
@pytest.mark.slow
def test_values_and_gradients(formula):
    def f(q, *others):
        return formula(q @ K.T, *others)

    def both(function):
        y, pull_back = jax.vjp(lambda q: function(q, V, np.float32(2), LEFT_PADDING), Q)
        return y, *pull_back(jnp.cos(jnp.arange(y.size)).reshape(y.shape) / 9)

    assert intent.fuse(f).explain(Q, V, np.float32(2), LEFT_PADDING).plans
    for found, expected in zip(both(intent.fuse(f)), both(f)):
        assert np.isfinite(expected).all()
        assert_allclose(found, expected, atol=3e-4)


def test_a_mean_of_huge_values():
    def attend(q, k, v):
        return jax.nn.softmax(q @ k.T) @ v

    v = np.full((N, 8), 2e38, np.float32)
    assert_allclose(intent.fuse(attend)(Q / 9, K, v), v, rtol=1e-5)


def test_an_infinite_score_gives_an_infinite_logsumexp():
    def f(q, k, bias):
        return jax.nn.logsumexp(q @ k.T + bias, 1)

    assert (intent.fuse(f)(Q, K, np.where(COLUMNS == 150, np.inf, 0)) == np.inf).all()


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.slow
def test_a_score_that_is_masked_only_after_the_maximum(is_guarded):
    """Rows meet an infinity or a NaN early or late, hidden or not, and some see nothing else."""

    def f(q, k, v, rows, columns, xp=jnp):
        s = q @ k.T + xp.where(columns == rows[0][:, None], rows[1][:, None], 0)
        top = s.max(1, keepdims=True)
        top = xp.where(xp.isfinite(top), top, 0) if is_guarded else top
        e = xp.where(columns < rows[2][:, None], xp.exp(s - top), 0)
        return e.sum(1), e @ v

    rows = np.random.default_rng(1).choice(3, (3, N))
    rows = [np.float32(own)[k] for own, k in zip(([9, 150, 290], [np.inf, np.nan, 1], [0, 100, 200]), rows)]
    arrays = Q * (1 if is_guarded else 30), K, np.abs(V), rows, COLUMNS
    plan = str(intent.fuse(f).explain(*arrays).plans[0])
    assert "a monoid is derived" in plan and "re-based" in plan
    with np.errstate(all="ignore"):
        plain = f(*arrays, np)  # on a CPU, XLA's maximum may pass over a NaN
    for found, expected in zip(intent.fuse(f)(*arrays), plain):
        is_number = np.isfinite(expected)
        assert (np.isfinite(found) == is_number).all()
        assert_allclose(found[is_number], expected[is_number], rtol=1e-4, atol=1e-6)


def test_each_score_is_looked_at_once(monkeypatch):
    def f(x):
        s = jnp.where(ROWS >= COLUMNS, x @ x.T, -1e9)
        for _ in range(40):
            s = s + 0.01 * s
        return jax.nn.softmax(s) @ x

    def counted(node, offsets=masks._offsets):
        visits.append(node)
        assert len(visits) < 9999
        return offsets(node)

    visits = []
    monkeypatch.setattr(masks, "_offsets", counted)
    assert intent.fuse(f).explain(Q).plans and visits


@pytest.mark.slow
def test_totals_of_different_rows_do_not_cancel():
    """Each total is relative to its own row's maximum, so their shares depend on every maximum."""

    @intent.kernel
    def shares(s: I.In[I.f32, ("M", "N")], y: I.Out[I.f32, ("M",)]):
        softmax = intent.nn.softmax
        total = I.region_fold(s[:], 1, softmax.summarize, softmax.combine, softmax.identity(s.shape[0])).total
        y[:] = total / total.sum()

    def plain(s):
        total = exponentials(s)[1].sum(1)
        return total / total.sum()

    s = Q[:5] @ K.T
    found, expected = (jax.grad(lambda s, f=f: f(s) @ np.arange(5.0))(s) for f in (shares, plain))
    assert_allclose(found, expected, atol=1e-5)
