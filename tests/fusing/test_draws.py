"""Random numbers of the pairs' size, which a kernel draws for itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing.agreement import assert_agrees, normal, temporary_bytes
from jax.extend.random import threefry_2x32

import intent


def dropped(key, q, k, v):
    weights = jax.nn.softmax(jnp.where(jnp.tri(len(q), dtype=bool), q @ k.T / 4, -jnp.inf))
    return jnp.where(jax.random.bernoulli(key, 0.7, weights.shape), weights / 0.7, 0) @ v


def one_key(q, k, v):
    return dropped(jax.random.split(jax.random.key(1))[1], q, k, v)


def a_key_for_each_head(q, k, v):
    keys = jax.random.split(jax.random.PRNGKey(1))
    return jax.vmap(dropped, (0, 0, None, None))(keys, jnp.stack([q, -q]), k, v)


@pytest.mark.parametrize("f", [one_key, a_key_for_each_head])
@pytest.mark.slow
def test_dropout_is_that_of_jax_and_is_not_stored(f):
    (plan,) = assert_agrees(f, *normal(*[(300, 16)] * 3)).plans
    assert plan.blocks.skipped and temporary_bytes(f, *[(8192, 16)] * 3) < 8192**2 / 4


@pytest.mark.parametrize("dtype", [jnp.uint8, jnp.uint16, jnp.uint32])
@pytest.mark.parametrize("generator", ["threefry2x32", "the earlier threefry", "rbg"])
@pytest.mark.slow
def test_the_bits_are_those_of_jax(generator, dtype):
    def f(key, x):
        bits = jax.random.bits(key, (2, 300, 300), dtype)
        return jnp.where(x[:, None] - x < 0.5, bits, 0).sum(2, jnp.uint32)

    key, (x,) = jax.random.key(5, impl="rbg" if generator == "rbg" else "threefry2x32"), normal((300,))
    with jax.threefry_partitionable(generator != "the earlier threefry"):
        np.testing.assert_array_equal(intent.fuse(f)(key, x), f(key, x))


def test_positions_beyond_32_bits():
    """JAX could not store this draw, so its cipher gives the diagonal."""
    side, key = 66_000, jax.random.key(3)

    def diagonal(x):
        bytes_ = jax.random.bits(key, (side, side)) >> 24
        return jnp.where(jnp.eye(side, dtype=bool), (x[:, None] * x) * bytes_, 0).sum(1)

    places = np.arange(side, dtype=np.uint64) * (side + 1)
    counters = np.concatenate([places >> 32, places]).astype(np.uint32)
    first, second = threefry_2x32(jax.random.key_data(key), counters).reshape(2, side)
    np.testing.assert_array_equal(intent.fuse(diagonal)(jnp.ones(side)), (first ^ second) >> 24)
