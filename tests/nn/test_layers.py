"""The loss, linear attention and the pairwise reductions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from intent import IntentError, nn
from tests.nn.dense import REFERENCE, SMALL_BLOCKS, assert_close, assert_same_function, normal, with_gradients

both = pytest.mark.parametrize("options", [REFERENCE, SMALL_BLOCKS], ids=["reference", "compiled"])
LABELS = np.int32([[0, 36, -100], [5, 5, 17]])


def with_logits(x, weight):
    logits = jax.nn.log_softmax(x.astype(jnp.float32) @ weight.astype(jnp.float32).T)
    return -(logits * jax.nn.one_hot(LABELS, len(weight))).sum(axis=-1)


@pytest.mark.parametrize(
    "options, dtype, tolerance",
    [(REFERENCE, np.float32, 5e-5), (SMALL_BLOCKS, np.float32, 5e-5), (None, jnp.bfloat16, 2e-2)],
)
@pytest.mark.slow
def test_cross_entropy(options, dtype, tolerance):
    own = functools.partial(nn.linear_cross_entropy, labels=LABELS, options=options)
    assert_same_function(own, with_logits, *normal((2, 3, 6), (37, 6), dtype=dtype), tolerance=tolerance)


@pytest.mark.parametrize(
    "options, cap, smoothing, z", [(REFERENCE, None, 1, 0), (REFERENCE, 2.0, 0, 0.1), (SMALL_BLOCKS, 3.0, 0.2, 0.05)]
)
@pytest.mark.slow
def test_cross_entropy_with_a_bias_a_cap_smoothing_and_z_loss(options, cap, smoothing, z):
    def own(x, weight, bias):
        settings = {"softcap": cap, "label_smoothing": smoothing, "z_loss": z, "options": options}
        return nn.linear_cross_entropy(x, weight, LABELS, bias=bias, **settings)

    def formula(x, weight, bias):
        logits = x @ weight.T + bias
        logits = cap * jnp.tanh(logits / cap) if cap else logits
        target = (1 - smoothing) * jax.nn.one_hot(LABELS, 37) + smoothing / 37
        loss = -(target * jax.nn.log_softmax(logits)).sum(axis=-1) + z * jax.nn.logsumexp(logits, axis=-1) ** 2
        return jnp.where(LABELS == -100, 0, loss)

    assert_same_function(own, formula, *normal((2, 3, 6), (37, 6), (37,)))


def test_bias_of_minus_infinity_takes_words_out_of_the_vocabulary():
    x, weight = normal((2, 3, 6), (50, 6))
    bias = np.where(np.arange(50) < 37, 0, -np.inf).astype(np.float32)
    own = functools.partial(nn.linear_cross_entropy, labels=LABELS, bias=bias, options=REFERENCE)
    assert_same_function(own, lambda x, weight: with_logits(x, weight[:37]), x, weight)


@both
def test_ignored_token_may_hold_nan(options):
    x, weight = normal((2, 3, 6), (37, 6))
    own = functools.partial(nn.linear_cross_entropy, labels=LABELS, options=options)
    spoiled = np.where(LABELS[..., None] < 0, np.nan, x)
    assert_close(with_gradients(own, spoiled, weight), with_gradients(with_logits, x, weight))


def test_label_outside_the_vocabulary_gives_nan():
    losses = nn.linear_cross_entropy(*normal((4, 6), (37, 6)), [37, -1, 3, 2], ignore_index=3, options=REFERENCE)
    assert np.isnan(losses[:2]).all() and losses[2] == 0 and losses[3] > 0


def recurrence(q, k, v, log_decay, state):
    def step(state, token):
        q, k, v, gate = token
        state = jnp.exp(gate).reshape(*q.shape[:2], -1, 1) * state + k[..., None] * v[..., None, :]
        return state, jnp.einsum("bhd,bhde->bhe", q, state) * q.shape[-1] ** -0.5

    state, outputs = jax.lax.scan(step, state, [jnp.moveaxis(x, 2, 0) for x in (q, k, v, log_decay)])
    return jnp.moveaxis(outputs, 0, 2), state


@both
@pytest.mark.parametrize("channels", [(), (4,)], ids=["one gate", "a gate a channel"])
@pytest.mark.slow
def test_gated_linear_attention(options, channels):
    q, k, v, gates, state = normal((2, 2, 37, 4), (2, 2, 37, 4), (2, 2, 37, 3), (2, 2, 37, *channels), (2, 2, 4, 3))
    gates = -abs(gates) / 4
    gates[0, 0, 21] = -np.inf
    own = functools.partial(nn.gated_linear_attention, options=options)
    assert_same_function(own, recurrence, q, k, v, gates, state)


def test_linear_attention_without_gates_or_state_in_f16():
    q, k, v = normal(*[(1, 2, 9, 4)] * 3, dtype=np.float16)
    output, state = nn.gated_linear_attention(q, k, v)
    assert (output.dtype, state.dtype) == (np.float16, np.float32)
    wide = [x.astype(np.float32) for x in (q, k, v)]
    assert_close((output, state), recurrence(*wide, np.zeros((1, 2, 9)), np.zeros((1, 2, 4, 4))), 2e-3)


def squared_distances(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(axis=2)


@both
@pytest.mark.parametrize("metric, width", [("sqeuclidean", 3), ("sqeuclidean", 7), ("dot", 3)])
@pytest.mark.slow
def test_pairwise_logsumexp(options, metric, width):
    def formula(x, y, bias, scale):
        return jax.nn.logsumexp(bias + scale * (x @ y.T if metric == "dot" else -squared_distances(x, y)), axis=1)

    def own(x, y, bias, scale):
        return nn.pairwise_logsumexp(x, y, bias, scale=scale, metric=metric, options=options)

    x, y, bias = normal((19, width), (41, width), (41,))
    bias[:16] = -np.inf
    assert_same_function(own, formula, x, y, bias, np.float32(0.7))


@both
@pytest.mark.parametrize("count, width", [(1, 7), (5, 2)])
@pytest.mark.slow
def test_nearest_neighbors(options, count, width):
    x, y = (np.round(points * 2) for points in normal((19, width), (41, width)))
    expected = np.argsort(squared_distances(x, y), axis=1, kind="stable")[:, :count]
    np.testing.assert_array_equal(nn.nearest_neighbors(x, y, count, options=options)[1], expected)
    assert_same_function(
        lambda x, y: nn.nearest_neighbors(x, y, count, options=options)[0],
        lambda x, y: jnp.take_along_axis(squared_distances(x, y), expected, axis=1),
        *(x, y),
    )


def test_nearest_neighbors_keep_nan_and_infinity():
    y = np.float32([[np.inf], [1], [np.nan], [np.inf], [0]])
    distances, indices = nn.nearest_neighbors(np.zeros((1, 1)), y, 5, options=REFERENCE)
    np.testing.assert_array_equal(distances, [[np.nan, 0, 1, np.inf, np.inf]])
    np.testing.assert_array_equal(indices, [[2, 4, 1, 0, 3]])


points, sequence = np.ones((4, 3), np.float32), np.ones((1, 1, 4, 3), np.float32)


@pytest.mark.parametrize(
    "name, call",
    [
        ("labels", lambda: nn.linear_cross_entropy(points, points, [0, 1])),
        ("labels", lambda: nn.linear_cross_entropy(points, points, np.ones(4))),
        ("weight", lambda: nn.linear_cross_entropy(points, points.T, [0] * 4)),
        ("bias", lambda: nn.linear_cross_entropy(points, points, [0] * 4, bias=np.ones(3))),
        ("label_smoothing", lambda: nn.linear_cross_entropy(points, points, [0] * 4, label_smoothing=1.5)),
        ("z_loss", lambda: nn.linear_cross_entropy(points, points, [0] * 4, z_loss=np.nan)),
        ("softcap", lambda: nn.linear_cross_entropy(points, points, [0] * 4, softcap=0)),
        ("dropout_rng", lambda: nn.attention(sequence, sequence, sequence, dropout_rate=0.5)),
        ("log_decay", lambda: nn.gated_linear_attention(sequence, sequence, sequence, np.ones(4))),
        ("initial_state", lambda: nn.gated_linear_attention(sequence, sequence, sequence, None, sequence)),
        ("metric", lambda: nn.pairwise_logsumexp(points, points, metric="cosine")),
        ("bias", lambda: nn.pairwise_logsumexp(points, points, np.ones(3))),
        ("y", lambda: nn.nearest_neighbors(points, points.T)),
        ("k", lambda: nn.nearest_neighbors(points, points, 5)),
    ],
)
def test_bad_input_is_named(name, call):
    with pytest.raises(IntentError, match=f"'{name}'"):
        call()
