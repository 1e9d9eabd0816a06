"""What `fuse` spells in another way, before it looks for regions, means the same to JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing.test_primitives import F32, hostile
from jax import lax

from intent.fusing.rewritten import prepared

ROWS = hostile(F32)
COLUMNS = np.tile(ROWS[:-1], 2)


def respelt(f, *arrays):
    graph = prepared(jax.make_jaxpr(f)(*arrays))

    def run(*own):
        values = dict(zip(graph.inputs, own))
        for equation in graph.equations:
            values.update(zip(equation.results, equation.run([values.get(x, x.known) for x in equation.operands])))
        return values[graph.outputs[0]]

    return graph, run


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

    graph, g = respelt(f, ROWS, COLUMNS)
    assert [own.name for own in graph.equations].count("reduce_max") == 1
    with np.errstate(all="ignore"):
        for found, expected in zip(with_derivatives(g), with_derivatives(f)):
            np.testing.assert_allclose(found, expected, atol=1e-4)
