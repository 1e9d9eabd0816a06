"""A row that sees nothing has the mean 0, and a quotient of NaN behind it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from intent import nn


@pytest.mark.parametrize("backend", ["reference", pytest.param("native", marks=pytest.mark.slow)])
def test_the_gradient_of_a_gradient_is_finite(backend):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 70, 4), np.float32)
    is_seen = (np.arange(70) % 9 > 0)[:, None]
    bias = np.broadcast_to(np.float32(np.where(is_seen, 0, -np.inf)), (70, 70))

    def ours(q, k, v):
        return nn.attention(q, k, v, score_fn=nn.scores.bias(bias), options={"backend": backend})

    def plain(q, k, v):
        return is_seen * (jax.nn.softmax(q @ jnp.swapaxes(k, -1, -2) / 2) @ v)

    def second(attend):
        first = jax.grad(lambda *x: (attend(*x) ** 2).sum(), (0, 1, 2))
        return jax.grad(lambda *x: sum((y**2).sum() for y in first(*x)), (0, 1, 2))(q, k, v)

    for found, expected in zip(second(ours), second(plain)):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
