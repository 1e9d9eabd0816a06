"""A sum less itself is exactly 0 where a root or a pole would show the last bit, and across calls and branches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing.agreement import normal
from jax import lax

import intent

X, NOISE = normal((700, 64), (700, 64))
Y = X + 0.1 * NOISE
OWN = np.arange(700)


def beaten(s, own):
    return (s > own[:, None]).sum(1)


def is_best(own, top):
    return own == top


def distances(x, y):
    products = x @ x.T
    squares = jnp.diagonal(products)
    return jnp.sqrt(-2 * products + squares[:, None] + squares).sum(1)


def of_scores(f):
    return lambda x, y: f(x @ y.T)


def own_and_top(s):
    return jnp.diagonal(s), s.max(1)


PROGRAMS = {
    "root": distances,
    "pole": of_scores(lambda s: (1 / (abs(jnp.diagonal(s)[:, None] - s) + 1e-6)).sum(1)),
    "negative power": of_scores(lambda s: ((jnp.diagonal(s)[:, None] - s + 1e-5) ** -2).sum(1)),
    "focal loss": of_scores(lambda s: (1 - jax.nn.softmax(s)[OWN, OWN]) ** 1.5 + 1),
    "focal loss from a logsumexp": of_scores(lambda s: (1 - jnp.exp(s[OWN, OWN] - jax.nn.logsumexp(s, 1))) ** 1.5 + 1),
    "unlikelihood": of_scores(lambda s: jnp.log1p(-jnp.diagonal(jax.nn.softmax(s)) + 1e-6)),
    "angle": of_scores(lambda s: jnp.arccos(jnp.diagonal(s) / s.max(1))),
    "mean of one": of_scores(lambda s: beaten(s, jnp.diagonal(s)[:, None].mean(1))),
    "from a checkpoint": of_scores(lambda s: beaten(s, jax.checkpoint(jnp.diagonal)(s))),
    "from a branch": of_scores(lambda s: beaten(s, lax.cond(X[0, 0] < 9, lambda: jnp.diagonal(s), lambda: s[:, 0]))),
    "two results of a checkpoint": lambda x, y: is_best(*jax.checkpoint(of_scores(own_and_top))(x, y)),
    "two results of a loop": lambda x, y: is_best(*lax.map(lambda own: own_and_top(own @ y.T), x[None])),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_sum_less_itself_is_zero(name):
    f = PROGRAMS[name]
    np.testing.assert_allclose(np.float32(intent.fuse(f)(X, Y)), np.float32(jax.jit(f)(X, Y)), 1e-4, equal_nan=False)


def test_the_root_of_the_gap_to_the_maximum_in_one_kernel():
    def f(x, y, v):
        near = abs(np.arange(203)[:, None] - np.arange(645)) < 33
        s = jnp.where(near, -((x[:, None] - y) ** 2).sum(-1), -1e30)
        return (jax.nn.softmax(s) * jnp.sqrt(s.max(1, keepdims=True) - s))[:, ::-1] @ v

    arrays, fused = normal((203, 8), (645, 8), (645, 8)), intent.fuse(f)
    assert fused.explain(*arrays).plans
    np.testing.assert_allclose(fused(*arrays), f(*arrays), atol=1e-3, equal_nan=False)


def test_no_weight_of_a_softmax_is_above_one():
    def f(x, y, v):
        return jnp.sqrt(1 - jax.nn.softmax(-20 * ((x[:, None] - y) ** 2).sum(-1))) @ v

    arrays, fused = normal((203, 20), (645, 20), (645, 8)), intent.fuse(f)
    assert fused.explain(*arrays).plans
    np.testing.assert_allclose(fused(*arrays), f(*arrays), atol=1e-2, equal_nan=False)


def contrast(s):
    own, others = jnp.exp(jnp.diagonal(s)), jnp.where(jnp.eye(700, dtype=bool), 0, jnp.exp(s)).sum(1)
    return jnp.log(own / (own + others))


@pytest.mark.parametrize(
    "f",
    [
        contrast,
        lambda s: (1 - jax.nn.softmax(s)[OWN, OWN]) ** 2.0 * jnp.log(jax.nn.softmax(s)[OWN, OWN]),
        lambda s: (1 - jnp.take_along_axis(jax.nn.softmax(s), OWN[:, None], 1)) ** 1.5,
        lambda s: jnp.exp((jax.nn.logsumexp(s, 1) - s[OWN, OWN]).mean()),
        lambda s: jnp.log(jax.nn.sigmoid(jnp.diagonal(s)[:, None] - s)).sum(1),
        lambda s: (jax.nn.relu(0.2 + s - jnp.diagonal(s)[:, None]) ** 2 / 700).sum(1),
        lambda s: (s / jnp.sqrt(jnp.diagonal(s)[:, None] * jnp.diagonal(s))).sum(1),
    ],
)
def test_differences_that_meet_no_edge_stay_fused(f):
    explanation = intent.fuse(of_scores(f), options={"backend": "reference"}).explain(X, Y)
    assert explanation.plans
    assert not explanation.declined


def test_a_loop_that_only_sums_its_costs_stays_fused_beside_their_argmin():
    def f(x, y):
        costs = ((x[:, None] - y) ** 2).sum(-1)

        def step(_, g):
            return -jax.nn.logsumexp(-jax.nn.logsumexp(g - costs, 1, keepdims=True) - costs, 0)

        return (costs - lax.fori_loop(0, 3, step, y[:, 0])).argmin(1)

    assert not intent.fuse(f, options={"backend": "reference"}).explain(X, Y).declined


@pytest.mark.parametrize(
    "pick",
    [
        lambda p, labels: p.max(1),
        lambda p, labels: jnp.take_along_axis(p, labels[:, None], 1),
        lambda p, labels: (jax.nn.one_hot(labels, 700) * p).sum(1),
    ],
    ids=["max", "take", "one-hot"],
)
def test_a_picked_probability_is_at_most_one_under_a_root(pick):
    x, y = normal((700, 600), (700, 600))
    fused = intent.fuse(lambda x, y, labels: jnp.sqrt(1 - pick(jax.nn.softmax(x @ y.T * 3), labels)), prefer="memory")
    assert not np.isnan(fused(x, y, (x @ y.T).argmax(1))).any()
