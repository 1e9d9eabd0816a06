"""Folds that are derived from the plain formula, in kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing.agreement import assert_same, normal

import intent
import intent.language as I

N = 256
Q, K, V = normal(*[(2, N, 16)] * 3)
HIDINGS = {
    "-inf": lambda xp, seen, s: xp.where(seen, s, -np.inf),
    "fill": lambda xp, seen, s: xp.where(seen, s, np.finfo(np.float32).min.item()),
    "addend": lambda xp, seen, s: s + (1 - seen.astype(np.float32)) * -1e9,
}


def formula(xp, q, k, v, age, hiding, least_age, extra):
    s = HIDINGS[hiding](xp, (age >= least_age) & (age < 64), q @ k.T / 4)
    e = xp.exp(s - s.max(1, keepdims=True))
    return e / (e.sum(1, keepdims=True) + extra) @ v


@intent.kernel
def windowed(
    q: I.In[I.f32, ("H", "N", "D")],
    k: I.In[I.f32, ("H", "N", "D")],
    v: I.In[I.f32, ("H", "N", "D")],
    y: I.Out[I.f32, ("H", "N", "D")],
    SETTINGS: I.Constexpr,
):
    i = I.indices(I.domain(0, q.shape[1]))
    for h in I.parallel(I.domain(0, q.shape[0])):
        y[h] = formula(I, q[h], k[h], v[h], i[:, None] - i[None, :], *SETTINGS)


def dense(settings):
    return jax.vmap(lambda *x: formula(jnp, *x, jnp.arange(N)[:, None] - jnp.arange(N), *settings))


@pytest.mark.parametrize("hiding", HIDINGS)
@pytest.mark.slow
def test_every_spelling_of_a_mask_skips_blocks(hiding):
    plan = windowed.options(tile=32, chunk=32).lower(Q, K, V, (hiding, 0, 0))
    assert (plan.blocks.skipped, plan.blocks.full, plan.blocks.mixed) == (86, 14, 28)
    assert any("a monoid is derived" in note for note in plan.notes)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.parametrize("settings", [("-inf", 0, 0), ("fill", 3, 0), ("addend", 3, 0)])
def test_values_and_gradients(settings, backend):
    """With a least age of 3, the first rows see nothing."""
    assert_same(lambda *x: windowed.options(backend=backend)(*x, settings), dense(settings), Q, K, V)


@pytest.mark.slow
def test_ties_share_the_gradient_along_the_whole_axis():
    settings, k = ("-inf", 0, 1), jnp.ones_like(K)
    assert_same(lambda *x: windowed.options(chunk=16)(*x, settings), dense(settings), jnp.round(Q), k, V)


def test_a_fill_that_scores_come_near_is_not_skipped():
    q, settings = Q.at[0, 100].set(-1e9 / 4), ("addend", 0, 0)
    k = jnp.zeros_like(K).at[:, 37:101].set(1.5)
    np.testing.assert_allclose(windowed(q, k, V, settings), dense(settings)(q, k, V), atol=1e-5)


@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.slow
def test_minus_infinity_hides_nan_and_an_empty_row_keeps_its_own(backend):
    y = windowed.options(backend=backend)(Q, K.at[:, 100].set(np.nan), V.at[:, 100].set(np.inf), ("-inf", 3, 0))
    rows = np.arange(N)
    np.testing.assert_array_equal(np.isnan(y).all(2)[0], (rows < 3) | ((rows >= 103) & (rows < 164)))
