"""The compiler assumes nothing of a program's numbers that it has not proved."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import intent
import intent.language as I
from intent import nn, ops
from intent.runtime.call import Call
from lowering.options import Options


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@intent.kernel
def nearest(x: I.In[I.f32, ("N", "D")], y: I.In[I.f32, ("M", "D")], out: I.Out[I.f32, ("N",)]):
    out[:] = I.reduce.min(I.reduce.sum((x[:, None, :] - y[None, :, :]) ** 2, axis=2), axis=1)


@pytest.mark.parametrize(("count", "way"), [(1025, "computed once and stored"), (2100, "added in a fixed order")])
def test_gradient_of_a_minimum_of_computed_values(count, way):
    x, y = normal(2, count, 3)
    winners = ((x[:, None] - y) ** 2).sum(2).argmin(1)
    guessed = nearest._prepare((x, y), {})[0].derivative((True, True)).backward((True,))
    guessed = Call(guessed.program, Options(is_strict=True))  # a search may find a cut that needs neither way
    assert way in " ".join(guessed.plan().notes)
    expected = np.zeros_like(y)
    np.add.at(expected, winners, 2 * (y[winners] - x))
    for dx, dy in (jax.grad(lambda x, y: nearest(x, y).sum(), (0, 1))(x, y), guessed(x, y, np.ones(count, np.float32))):
        assert_allclose(dx, 2 * (x - y[winners]), atol=1e-4)
        assert_allclose(dy, expected, atol=1e-4)


def test_a_sum_equals_its_own_minimum_along_a_long_axis():
    @intent.kernel
    def lowest(x: I.In[I.f32, ("N", "D")], hits: I.Out[I.bool, ("N",)], place: I.Out[I.i32, ()]):
        sums = I.reduce.sum(x * x, axis=1)
        hits[:] = sums == sums.min()
        place[...] = I.argmin(sums)

    x = normal(70_000, 19)
    hits, place = lowest(x)
    assert np.flatnonzero(hits).tolist() == [place] == [(x * x).sum(1).argmin()]


def softmax_mean(finish, hide_before_maximum):
    @intent.kernel
    def kernel(s: I.In[I.f32, ("N",)], keep: I.In[I.bool, ("N",)], out: I.Out[I.f32, ()]):
        def summarize(s, keep):
            top = (I.select(keep, s, -1e30) if hide_before_maximum else s).max()
            weights = I.select(keep, I.exp(s - top), 0.0)
            return top, weights.sum(), (weights * s).sum()

        def combine(x, y):
            top = I.maximum(x[0], y[0])
            p, q = I.exp(x[0] - top), I.exp(y[0] - top)
            return top, p * x[1] + q * y[1], p * x[2] + q * y[2]

        out[...] = finish(I, *I.region_fold((s, keep), 0, summarize, combine, (-1e30, 0.0, 0.0)))

    def plain(s, keep):
        top = (jnp.where(keep, s, -1e30) if hide_before_maximum else s).max()
        weights = jnp.where(keep, jnp.exp(s - top), 0)
        return finish(jnp, top, weights.sum(), (weights * s).sum())

    return kernel, plain


def stopped(xp, x):
    return (I if xp is I else jax.lax).stop_gradient(x)


FINISHES = {
    "a floor": lambda xp, top, total, weighted: weighted / xp.maximum(total, 1e-6),
    "a threshold": lambda xp, top, total, weighted: weighted / xp.where(total > 1e-6, total, 1.0),
    "a stopped maximum": lambda xp, top, total, weighted: stopped(xp, top) + xp.log(total),
}
SCORES = jnp.array([16.0, 1, 0, 0.5]), jnp.array([False, True, True, True])


@pytest.mark.parametrize("finish", FINISHES)
def test_gradient_where_the_maximum_matters(finish):
    kernel, plain = softmax_mean(FINISHES[finish], hide_before_maximum=False)
    assert_allclose(jax.grad(kernel)(*SCORES), jax.grad(plain)(*SCORES), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("hidden", [False, True])
def test_a_floor_costs_nothing_where_it_is_proved_not_to_bind(hidden):
    kernel, _ = softmax_mean(FINISHES["a floor"], hide_before_maximum=hidden)
    notes = " ".join(kernel._prepare(SCORES, {})[0].gradient()[1].program.notes)
    assert ("the general way" in notes) != hidden


def test_a_clamped_maximum_stays_clamped():
    """Scores below the clamp have weight 0, as the program says, though a maximum without it would give them 1."""

    @intent.kernel
    def total(s: I.In[I.f32, ("N",)], out: I.Out[I.f32, ()]):
        def summarize(s):
            return s.max(), I.exp(s - I.maximum(s.max(), -1e30)).sum()

        def combine(x, y):
            top = I.maximum(x[0], y[0])
            return top, sum(I.exp(own - I.maximum(top, -1e30)) * part for own, part in (x, y))

        out[...] = I.region_fold(s, 0, summarize, combine, (-I.inf, 0.0))[1]

    assert total(np.full(300, np.finfo(np.float32).min)) == 0


@pytest.mark.parametrize("product", [lambda x: ops.cumprod(x)[-1], lambda x: prod(x)], ids=["running", "whole"])
def test_second_derivative_of_a_product_at_zero(product):
    assert_allclose(jax.hessian(product)(jnp.array([2.0, 0, 3])), [[0, 3, 0], [3, 0, 2], [0, 2, 0]], atol=1e-6)


@intent.kernel
def prod(x: I.In[I.f32, ("N",)], out: I.Out[I.f32, ()]):
    out[...] = x.prod()


def test_gradient_of_a_product_that_underflows():
    assert_allclose(jax.grad(prod)(jnp.array([1e-30, 1e-20, 2.0])), [2e-20, 2e-30, 0], rtol=1e-6)


def test_a_masked_read_does_not_bound_its_length():
    @intent.kernel
    def padded(x: I.In[I.f32, (8,)], n: I.i32, out: I.Out[I.f32, ()]):
        out[...] = I.cumsum(I.pad(x[0:n], 2, 1.0)).max()

    assert padded(np.ones(8, np.float32), 8) == 12


def test_a_guarded_read_does_not_bound_its_loop():
    @intent.kernel
    def decayed(x: I.In[I.f32, (4,)], n: I.i32, out: I.Out[I.f32, ()]):
        h = 0.0
        for i in I.domain(0, n):
            h = I.tanh(h)
            if i < 4:
                h = h + x[i]
        out[...] = h

    def plain(x):
        h = 0.0
        for i in range(7):
            h = jnp.tanh(h) + (x[i] if i < 4 else 0)
        return h

    x = normal(4)
    assert_allclose(jax.grad(decayed)(x, 7), jax.grad(plain)(x), rtol=1e-4)


@pytest.mark.parametrize("options", [{"backend": "xla"}, {"backend": "gpu", "interpret": True}, {}], ids=str)
def test_huge_scores(options):
    """A product that is fused into one of its uses has other bits there."""
    x, v = jnp.full((1, 1, 2, 48), 123456.0), jnp.array([1.0, 3]).reshape(1, 1, 2, 1)
    assert_allclose(nn.attention(x, x, v, options=options).ravel(), [2, 2], rtol=1e-6)


@pytest.mark.parametrize("operator", [ops.max, ops.min, ops.cummax], ids=lambda own: own.__name__)
def test_a_long_extreme_keeps_nan_on_xla(operator):
    x = np.ones((5, 1000), np.float32)
    x[0, 3] = np.nan
    found = operator(x, 1, options={"backend": "xla"}).reshape(5, -1)[:, -1]
    assert_array_equal(found, [np.nan, 1, 1, 1, 1])


def test_points_far_from_the_origin():
    y = 1000 + np.arange(16, dtype=np.float32)[:, None] / 64 * np.ones(5, np.float32)
    assert_array_equal(nn.nearest_neighbors(y, y)[1].ravel(), np.arange(16))
    expected = jax.nn.logsumexp(-((y[:, None] - y) ** 2).sum(2), axis=1)
    assert_allclose(nn.pairwise_logsumexp(y, y), expected, rtol=1e-5)


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("poisoned", ["state", "k", "v", "gates"])
def test_a_closed_gate_clears_anything(poisoned, channels):
    """The second document starts inside a chunk, and goes on through others."""
    given = {name: np.ones((1, 1, 90, 2), np.float32) for name in "qkv"}
    given |= {"gates": np.zeros((1, 1, 90, channels), np.float32), "state": np.ones((1, 1, 2, 2), np.float32)}
    given["gates"][:, :, 5] = -np.inf
    given[poisoned][:, :, 1] = np.nan
    output, state = nn.gated_linear_attention(*given.values(), scale=0.5)
    assert_allclose(output[0, 0, 5:, 0], np.arange(1, 86))
    assert_allclose(state, 85)


def test_an_uneven_bf16_product_on_xla():
    @intent.kernel
    def split(x: I.In[I.bf16, ("T", "K")], w: I.In[I.bf16, ("K", "N")], y: I.Out[I.f32, (4, "T", "N")]):
        for p in I.parallel(4):
            part = I.domain(p * 76, I.minimum(p * 76 + 76, x.shape[1]))
            y[p] = x[:, part] @ w[part]

    x, w = jnp.ones((50, 301), jnp.bfloat16), jnp.ones((301, 24), jnp.bfloat16)
    assert_array_equal(split.options(backend="xla")(x, w).sum(0), 301)


def test_a_quotient_of_tiny_numbers_has_a_second_derivative():
    """One over the divisor's square is past f32's range, and the derivative is not."""

    @intent.kernel
    def share(x: I.In[I.f32, (2,)], y: I.Out[I.f32, ()]):
        weights = I.exp(x[:] - 55)
        y[...] = weights[0] / weights.sum()

    x = jnp.array([0.5, 0.0])
    expected = jax.hessian(lambda x: jax.nn.softmax(x)[0])(x)
    assert_allclose(jax.hessian(share)(x), expected, rtol=1e-4)
