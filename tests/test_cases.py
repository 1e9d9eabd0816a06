"""Faults that users have met in other attention kernels, each on a tiny input.

Unless a test says otherwise q = k = 0 and v[j] = j + 1, so a row's output is the mean of the values that it sees.
The case of a sharded batch needs several devices, and is in `tests/sharding`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import intent
import intent.language as I
from intent import nn
from intent.nn import masks, scores, softmax
from tests.nn import dense
from tests.nn.dense import assert_close, assert_same_function, normal

SMALL = {"tile": 4, "chunk": 4}


def inputs(Q, K, D=2, DV=1):
    values = np.broadcast_to(np.arange(1, K + 1, dtype=np.float32)[:, None], (1, 1, K, DV))
    return np.zeros((1, 1, Q, D), np.float32), np.zeros((1, 1, K, D), np.float32), values


def means(Q, K, mask_fn=None, **keywords):
    return nn.attention(*inputs(Q, K), mask_fn=mask_fn, options=SMALL, **keywords).ravel()


def gradients(function, *arrays):
    return jax.jit(jax.grad(lambda *arrays: function(*arrays).sum(), range(len(arrays))))(*arrays)


def test_empty_row_keeps_gradients_finite_and_training_works_on_a_cpu():
    def layer(q, k, v):
        return nn.attention(q, k, v, mask_fn=lambda b, h, i, j: i == 1)

    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(layer(*inputs(2, 2)).ravel(), np.float32([0, 1.5]))
        dq, dk, dv = gradients(layer, *inputs(2, 2))
    assert_close(dv.ravel(), np.float32([0.5, 0.5]))
    assert not dq.any() and not dk.any()


def test_no_keys_is_the_identity_of_merging():
    empty, other = (nn.attention(*inputs(1, K), return_lse=True) for K in (0, 4))
    assert (empty[0].item(), empty[1].item()) == (0, -math.inf)
    assert_close(nn.merge_attention(empty, other), other, 0)
    assert_close(nn.merge_attention(empty, empty), empty, 0)


def test_loss_with_one_finite_logit():
    weight = np.full((100_000, 1), -np.inf, np.float32)
    weight[50_000] = 3
    assert nn.linear_cross_entropy(np.ones((1, 1)), weight, [50_000]).item() == 0


def test_nan_in_unused_cache_stays_out():
    def layer(q, k, v):
        return nn.decode_attention(q, k, v, [2])

    cache = np.float32([1, 2, np.nan, np.nan]).reshape(1, 1, 4, 1)
    arrays = np.zeros((1, 1, 1, 1), np.float32), cache, cache
    assert layer(*arrays).item() == 1.5
    assert_close(
        [x.ravel() for x in gradients(layer, *arrays)], [np.float32([0.25]), np.zeros(4), np.r_[0.5, 0.5, 0, 0]]
    )


@pytest.mark.slow
def test_backward_pass_never_sees_padding():
    i, j = np.ogrid[:1025, :1025]
    assert_same_function(
        lambda *arrays: nn.attention(*arrays, mask_fn=masks.causal(), score_fn=lambda s, b, h, i, j: s + (i - j)),
        lambda *arrays: dense.attention(*arrays, j <= i, lambda s: s + (i - j))[0],
        *normal(*[(1, 1, 1025, 4)] * 3),
        tolerance=5e-4,
    )


def test_mask_never_sees_padding():
    found = means(5, 5, lambda b, h, i, j, keep: keep[j], operands=[np.bool_([1, 0, 0, 0, 1])])
    assert_close(found, np.full(5, 3.0))


def test_remainder_of_a_negative_number():
    def layer(q, k, v):
        return nn.attention(q, k, v, mask_fn=lambda b, h, i, j: (i - j) % 4 == 1, options=SMALL)[0, 0, 0]

    assert layer(*inputs(8, 8)).item() == 6
    assert_close(gradients(layer, *inputs(8, 8))[2].ravel(), np.r_[0, 0, 0, 0.5, 0, 0, 0, 0.5])


@pytest.mark.parametrize("D", [60, 192])
def test_odd_head_sizes(D):
    assert_close(nn.attention(*inputs(1, 4, D, 7)).ravel(), np.full(7, 2.5))


@pytest.mark.parametrize("offset", [2**31 - 1, np.full((), 2**31 - 1, np.int32)], ids=["constant", "runtime"])
def test_coordinates_do_not_overflow(offset):
    assert_close(means(4, 4, masks.causal(offset)), np.full(4, 2.5))


@pytest.mark.slow
def test_window_plan_is_linear_in_length():
    def plan(N):
        array = jax.ShapeDtypeStruct((1, 1, N, 16), jnp.float32)
        keywords = {"mask_fn": masks.window(127), "options": {"tile": 64, "chunk": 64}}
        compiled = jax.jit(lambda x: nn.attention(x, x, x, **keywords)).lower(array).compile()
        return nn.attention_plan(array, array, array, **keywords), compiled.memory_analysis().temp_size_in_bytes

    (short, _), (long, scratch) = plan(1 << 10), plan(1 << 20)
    assert long.blocks.full + long.blocks.mixed == 3 * (1 << 14) - 3
    assert len(str(long)) < 2 * len(str(short)) and scratch < 16 * (1 << 20)


def test_new_length_compiles_nothing(caplog):
    arrays = inputs(1, 8)
    found = [nn.decode_attention(*arrays, np.int32([1]))]
    with jax.log_compiles():
        found += [nn.decode_attention(*arrays, np.int32([length])) for length in range(2, 9)]
    assert not caplog.records
    assert_close(np.ravel(found), (np.arange(1, 9) + 1) / 2)


@pytest.mark.parametrize(
    "Q, K, offset, expected", [(2, 4, 0, [1, 1.5]), (2, 4, 2, [2, 2.5]), (4, 2, -2, [0, 0, 1, 1.5])]
)
def test_causal_corners(Q, K, offset, expected):
    assert_close(means(Q, K, masks.causal(offset)), np.float32(expected))


def test_window_alone():
    found = nn.dot_product_attention(*(x.swapaxes(1, 2) for x in inputs(4, 4)), local_window_size=(1, 0))
    assert_close(found.ravel(), np.float32([1, 1.5, 2.5, 3.5]))


def test_softcap_comes_before_the_mask():
    found = nn.dot_product_attention(*(x.swapaxes(1, 2) for x in inputs(2, 2)), is_causal=True, softcap=1.0)
    assert found[0, 0].item() == 1


def test_softcap_after_the_mask_is_not_skipped():
    def leaking(score, b, h, i, j):
        return I.tanh(I.select(j <= i, score, -I.inf))

    keywords = {"score_fn": leaking, "options": {"tile": 1, "chunk": 1}}
    assert_close(nn.attention(*inputs(2, 2), **keywords).ravel(), np.float32([(math.e + 2) / (math.e + 1), 1.5]))
    assert nn.attention_plan(*inputs(2, 2), **keywords).blocks.skipped == 0


def biased(bias):
    return nn.attention(*inputs(1, len(bias)), score_fn=scores.bias(bias), return_lse=True)


def test_log_sum_exp_is_natural_and_differentiable():
    assert_close(biased(jnp.zeros(4))[1].item(), math.log(4))
    assert_close(gradients(lambda bias: biased(bias)[1], jnp.zeros(4))[0], np.full(4, 0.25))


def test_forward_mode():
    _, tangent = jax.jvp(lambda bias: biased(bias)[0], (jnp.zeros(2),), (jnp.array([0.0, 1.0]),))
    assert_close(tangent.item(), 0.25)


@pytest.mark.slow
def test_dropout_does_not_depend_on_tiles():
    def weights(size):
        def layer(v):
            keywords = {"dropout_rate": 0.5, "dropout_rng": jax.random.key(1), "options": {"tile": size, "chunk": size}}
            return nn.dot_product_attention(0 * v, 0 * v, v, **keywords)

        unit = jnp.eye(8)[:, None]
        forward, pull_back = jax.vjp(layer, unit)
        return forward[:, 0], pull_back(unit)[0][:, 0].T

    first, *others = *weights(2), *weights(4)
    assert set(np.unique(first)) == {0, 0.25}
    assert_close(others, [first] * 3)


def decayed(log_decay, state=None, options=None):
    ones = jnp.ones((1, 1, len(log_decay), 1))
    return nn.gated_linear_attention(ones, ones, ones, log_decay[None, None], state, options=options)


def test_strong_decay_keeps_gradients_finite():
    def last(log_decay):
        return decayed(log_decay, options={"chunk": 64})[0][0, 0, -1]

    assert_close(last(jnp.full(64, -5.0)).item(), 1 / (1 - math.exp(-5)))
    (gradient,) = gradients(last, jnp.full(64, -5.0))
    assert_close(gradient, np.r_[0, np.exp(-5 * np.arange(63, 0, -1))] / (1 - math.exp(-5)))


@pytest.mark.parametrize("split", range(5))
@pytest.mark.slow
def test_split_run_equals_the_whole(split):
    halving = jnp.full(4, math.log(0.5))
    first, state = decayed(halving[:split])
    second, _ = decayed(halving[split:], state)
    assert_close(np.r_[first.ravel(), second.ravel()], np.float32([1, 1.5, 1.75, 1.875]))


def test_log_sum_exp_of_vectors():
    @intent.kernel
    def columns(x: I.In[I.f32, ("N", "C")], out: I.Out[I.f32, ("C",)]):
        identity = softmax.identity(x.shape[1])
        out[:] = softmax.logsumexp(
            I.region_fold(x, 0, lambda rows: softmax.summarize(rows.T), softmax.combine, identity)
        )

    assert_close(columns(jnp.zeros((4, 3))), np.full(3, math.log(4)))
