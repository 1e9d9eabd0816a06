"""What the compiler spells in another way, before it derives folds, means the same to JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing.test_primitives import F32, hostile
from jax import lax

import intent

ROWS = hostile(F32)
COLUMNS = np.tile(ROWS[:-1], 2)


@pytest.mark.parametrize("stop", [lax.stop_gradient, lambda x: x])
def test_a_maximum_that_is_taken_twice(stop):
    """The rows have ties, infinities of either sign, and NaN."""

    def f(a, b):
        s = jnp.minimum(a[:, None], b)
        return (s - stop(s.max(1, keepdims=True))).max(1)

    def with_derivatives(g):
        y, change = jax.jvp(g, [ROWS, COLUMNS], [np.ones_like(ROWS), np.arange(len(COLUMNS), dtype=F32)])
        is_number = np.isfinite(ROWS)
        shares = jax.grad(lambda a, b: g(a, b).sum(), (0, 1))(np.where(is_number, ROWS, 0), COLUMNS)
        return y, change[is_number], *shares

    fused = intent.fuse(f, prefer="memory")
    (plan,) = fused.explain(ROWS, COLUMNS).plans
    assert str(plan).count(" max(") == 1
    with np.errstate(all="ignore"):
        for found, expected in zip(with_derivatives(fused), with_derivatives(f)):
            np.testing.assert_allclose(found, expected, atol=1e-4)
