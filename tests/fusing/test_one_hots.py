"""Labels that are made one-hot cost one pass over the logits, as integers do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.common_utils import onehot
from fusing.agreement import assert_agrees, normal

import intent

X, W = normal((2, 150, 8), (8, 260))
LABELS = np.arange(300, dtype=np.int32).reshape(2, 150) - 20
"""Some lie before the first word, and some after the last."""
LOSSES = {
    "optax": lambda s: optax.softmax_cross_entropy(s, jax.nn.one_hot(LABELS, 260)),
    "flax": lambda s: optax.softmax_cross_entropy(s, onehot(LABELS, 260)),
    "all axes": lambda s: jnp.sum(jax.nn.log_softmax(s) * jax.nn.one_hot(LABELS, 260, dtype=int) * X[..., :1]) / 300,
    "focal": lambda s: ((1 - jax.nn.softmax(s)) ** 2 * jax.nn.one_hot(LABELS, 260) * jax.nn.log_softmax(s)).sum(-1),
    "columns": lambda s: (jax.nn.one_hot(np.arange(260)[None], 150, axis=1) * jax.nn.log_softmax(s, 1)).sum(1),
}


def fused(loss, **settings):
    return intent.fuse(lambda x, w: loss(x @ w), **settings)


@pytest.mark.parametrize("name", ["optax", "flax", "all axes"])
def test_the_logits_are_computed_once(name):
    (plan,) = fused(LOSSES[name], options={"tile": 50, "chunk": 52}).explain(X, W).plans
    assert plan.flops == 2 * X.size * 260


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_values_and_gradients(name):
    assert assert_agrees(lambda x, w: LOSSES[name](x @ w), X, W, options={"backend": "xla"}).plans


def test_a_nan_beside_the_label_is_kept_where_it_is_seen():
    def f(s):
        return jnp.isnan(LOSSES["optax"](jnp.where(jnp.arange(260) == 259, -jnp.inf, s)))

    found = fused(f, options={"backend": "reference"})(X, W)
    np.testing.assert_array_equal(found, f(X @ W))
    assert found.any()


def test_places_that_repeat_are_no_one_hot():
    def f(s):
        places = jax.lax.broadcasted_iota(jnp.int32, (130, 2), 0).reshape(260)
        return ((places == LABELS[..., None]) * jax.nn.log_softmax(s)).sum(-1)

    np.testing.assert_allclose(fused(f, options={"backend": "reference"})(X, W), f(X @ W), atol=1e-4)


def test_a_language_models_head_is_taken():
    def f(x, w, labels):
        return optax.softmax_cross_entropy(x @ w, jax.nn.one_hot(labels, 8192)).mean()

    shapes = map(jax.ShapeDtypeStruct, [(2048, 256), (256, 8192), (2048,)], ["float32", "float32", "int32"])
    assert intent.fuse(f, options={"target": "avx512"}).explain(*shapes).plans
