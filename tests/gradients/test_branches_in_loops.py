"""A value that a loop does not change, and whose derivative is NaN in the rows where no step uses it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import intent
import intent.language as I


@pytest.mark.parametrize("kind", ["a branch in a fixed loop", "a branch in a ragged loop", "a loop of no steps"])
@pytest.mark.parametrize("width", [3, 4200])
def test_a_value_that_no_step_uses_adds_nothing_to_a_gradient(kind, width):
    """In short rows the branches become selections."""

    @intent.kernel
    def rows(x: I.In[I.f32, (2, width)], steps: I.In[I.i32, (2,)], y: I.Out[I.f32, (2, width)]):
        for i in I.parallel(2):
            row, norm = x[i], lambda i=i: I.sqrt((x[i] * x[i]).sum())
            if kind == "a loop of no steps":
                for _ in I.domain(0, steps[i]):
                    row = row / norm()
            else:
                for step in I.domain(0, 3 if kind == "a branch in a fixed loop" else steps[i] + 1):
                    if step < steps[i]:
                        row = row / norm()
            y[i] = row

    x, weights = np.random.default_rng(0).normal(size=(2, 2, width)).astype(np.float32)
    x[0] = 0
    found = jax.grad(lambda x: (rows.options(backend="reference")(x, np.int32([0, 2])) * weights).sum())(x)
    expected = weights[0], jax.grad(lambda row: (row / jnp.sum(row * row) * weights[1]).sum())(x[1])
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-9)
