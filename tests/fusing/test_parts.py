"""Pairs that are concatenated before they are reduced."""

import jax
import jax.numpy as jnp
import optax
import pytest
from fusing.agreement import assert_agrees, normal, temporary_bytes


def causal(q, k, fill=-jnp.inf):
    return jnp.where(jnp.tri(len(q), k=-1, dtype=bool), q @ k.T / 4, fill)


def sink(q, k, v):
    """Its first row sees only the sink."""
    scores = jnp.concatenate([causal(q, k, -1e9), jnp.broadcast_to(v[0, 0], (len(q), 1))], 1)
    return jax.nn.softmax(scores - scores.max(1, keepdims=True))[:, :-1] @ v


def memory(q, k, v):
    return jax.nn.softmax(jnp.hstack([q @ v.T / 4, causal(q, k)])) @ jnp.vstack([k, v])


def masked_as_one(q, k, v):
    scores = jnp.where(jnp.tri(len(q), 2 * len(q), len(q), dtype=bool), jnp.hstack([q @ v.T, q @ k.T]) / 4, -jnp.inf)
    weights = jnp.exp(scores - scores.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True) @ jnp.vstack([k, v])


def negatives(q, k, v):
    logits = jnp.hstack([(q * v).sum(1, keepdims=True), q @ k.T]) / 4
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(q)) % 3)


@pytest.mark.parametrize("f", [sink, memory, masked_as_one, negatives])
@pytest.mark.slow
def test_the_parts_share_one_kernel_and_keep_their_masks(f):
    explained = assert_agrees(f, *normal(*[(300, 16)] * 3))
    (plan,) = explained.plans
    assert not explained.declined and bool(plan.blocks.skipped) == (f is not negatives)


@pytest.mark.parametrize("f", [sink, memory, masked_as_one, negatives])
@pytest.mark.slow
def test_no_part_is_stored(f):
    assert temporary_bytes(f, *[(8192, 16)] * 3) < 8192**2 / 4


def test_equal_maxima_share_the_derivative_evenly_across_parts():
    q, k, extra = (jnp.round(x) for x in normal((300, 4), (300, 4), (300, 1)))
    extra = (q @ k.T).max(1, keepdims=True) + jnp.sign(extra)
    assert assert_agrees(lambda q, k, extra: jnp.hstack([q @ k.T, extra]).max(1), q, k, extra).plans


def test_pairs_that_are_needed_whole_stay_whole():
    def f(q, k):
        scores = jnp.hstack([q @ k.T, q[:, :1]])
        return scores.sum(1), jnp.sort(scores)[:, -2]

    explained = assert_agrees(f, *normal(*[(300, 16)] * 2))
    assert not explained.plans and explained.declined


@pytest.mark.parametrize("extreme", [jnp.max, jnp.min])
def test_a_row_that_a_clamped_index_repeats_shares_the_derivative(extreme):
    def f(q, k):
        return extreme(q @ k.T * 2, 1) + extreme((q @ k.T).at[:, jnp.arange(-2, 303)].get(mode="clip"), 1)

    assert_agrees(f, *(jnp.round(x) for x in normal((300, 4), (300, 4))))
