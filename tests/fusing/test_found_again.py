"""Programs on which the respelling of `lax.associative_scan` once went wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing.agreement import assert_agrees, assert_same, normal
from fusing.test_prefixes import linear, mamba, shapes, states
from jax import lax

import intent


@pytest.mark.slow
def test_rounding_does_not_grow_with_the_length_of_a_scan():
    def f(u, w):
        return lax.associative_scan(linear, (jnp.exp(-1e-9 * u[:, None] * w), u[:, None] * w))[1].mean(1)

    length = 100_003
    arrays, fused = (jnp.full(length, 0.1), jnp.ones(16)), intent.fuse(f, prefer="memory")
    sums, pull_back = jax.vjp(fused, *arrays)
    expected = 0.1 * np.arange(1, length + 1)
    assert fused.explain(*arrays).plans
    np.testing.assert_allclose(sums, expected, rtol=1e-5)
    np.testing.assert_allclose(pull_back(arrays[0])[0], expected[::-1], rtol=3e-5)


@pytest.mark.slow
def test_the_runs_of_a_long_scan_are_combined_in_order(monkeypatch):
    def returned(u, rates, b):
        return states(u, rates, b), jax.nn.logsumexp(u.reshape(-1, 1) * b.reshape(-1), 1)

    monkeypatch.setattr("intent.fusing.prefixes._LONGEST_RUN", 4)
    u, rates, b, c = normal(*shapes(77))
    assert len(assert_agrees(lambda *x: mamba(*x), u, rates / 8, b, c).plans) == 1
    assert_same(intent.fuse(returned, prefer="memory"), returned, u[:7], rates, b[:7])


def test_halves_of_arrays_of_two_lengths_are_no_tree():
    def halves(*arrays):
        return [lax.slice_in_dim(x, start, len(x) // 2 * 2, 2) for start in (0, 1) for x in arrays]

    def f(u, w):
        a, b, c, d = halves(u[:, None] * w, u[1:, None] + w)
        return halves(a + c, b + d)

    arrays = normal(41, 40)
    np.testing.assert_allclose(intent.fuse(f)(*arrays), f(*arrays), atol=1e-5)
