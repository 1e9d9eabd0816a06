"""Gradients through branches. The rows are long, so that the branches do not become selections."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import intent
import intent.language as I

F = I.f32

ROWS = {
    "a fold": lambda row: I.exp(row) / I.region_fold(row, 0, lambda part: I.exp(part).sum(), I.add, I.cast(0.0, F)),
    "a sum": lambda row: row / I.sqrt((row * row).sum()),
}
PLAIN = {"a fold": jax.nn.softmax, "a sum": lambda row: row / jnp.linalg.norm(row)}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.slow
def test_a_branch_that_is_not_taken_adds_nothing_to_a_gradient(name):
    @intent.kernel
    def rows(x: I.In[F, (4, 4200)], flags: I.In[I.i32, (2, 4)], y: I.Out[F, (2, 4, 4200)]):
        for i in I.parallel(I.domain(0, 4)):
            if flags[0, i] > 0:
                y[0, i] = ROWS[name](x[i])
            if flags[1, i] > 0:
                y[1, i] = ROWS[name](x[i])

    x, weights = np.random.default_rng(0).normal(size=(2, 4, 4200)).astype(np.float32)
    x[0], flags = 0, np.int32([[0, 1, 0, 1], [0, 0, 1, 1]])
    found = jax.grad(lambda x: (rows(x, flags) * weights).sum())(x)
    expected = jax.grad(lambda x: (jax.vmap(PLAIN[name])(x[1:]) * (weights * flags.sum(0)[:, None])[1:]).sum())(x)
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.slow
def test_a_value_that_only_branches_use_has_its_gradient_whichever_is_taken(name):
    @intent.kernel
    def rows(x: I.In[F, (4, 4200)], flags: I.In[I.i32, (2, 4)], y: I.Out[F, (2, 4, 4200)]):
        for i in I.parallel(I.domain(0, 4)):
            row = ROWS[name](x[i])
            if flags[0, i] > 0:
                y[0, i] = row
            if flags[1, i] > 0:
                y[1, i] = row

    x, weights = np.random.default_rng(0).normal(size=(2, 4, 4200)).astype(np.float32)
    flags = np.int32([[0, 1, 0, 1], [0, 0, 1, 1]])
    found = jax.grad(lambda x: (rows(x, flags) * weights).sum())(x)
    expected = jax.grad(lambda x: (jax.vmap(PLAIN[name])(x) * weights * flags.sum(0)[:, None]).sum())(x)
    np.testing.assert_allclose(found, expected, atol=1e-6)
