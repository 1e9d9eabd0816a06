"""Masks, scores and helpers in `jax.numpy`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing.agreement import assert_same, normal
from jax import lax

import intent
import intent.language as I
from intent import nn

Q, K, V, SLOPES = normal(*[(1, 2, 200, 8)] * 3, (2,))
I_, J_ = jnp.arange(200)[:, None], jnp.arange(200)
X, Y = jnp.linspace(-3, 3, 13), jnp.linspace(2, -1, 13)
A, B = jnp.arange(-6, 7), jnp.array([3, -2, 0, 1, -1, 5, 0, 2, -3, 4, 7, -5, 20])


def through_a_kernel(f):
    @intent.kernel
    def kernel(x: I.In["T", ("N",)], y: I.In["U", ("N",)], z: I.Out[I.f32, ("N",)]):
        z[:] = I.cast(I.from_jax(f)(x[:], y[:]), I.f32)

    return kernel


@pytest.mark.parametrize("module", [np, jnp])
@pytest.mark.slow
def test_a_mask_captures_an_array(module):
    doc = module.arange(200) // 70
    mask = lambda b, h, i, j: doc[i] == doc[j]  # noqa: E731
    expected = jax.nn.softmax(Q @ K.mT * 8**-0.5, where=doc[:, None] == doc) @ V
    np.testing.assert_allclose(nn.attention(Q, K, V, mask_fn=mask), expected, atol=1e-5)
    assert nn.attention_plan(Q, K, V, mask_fn=mask, options={"tile": 32, "chunk": 32}).blocks.skipped


@pytest.mark.slow
def test_a_captured_tracer_gets_its_gradient():
    def fused(slopes):
        rules = {"mask_fn": lambda b, h, i, j: jnp.abs(i - j) < 50, "score_fn": lambda s, b, h, i, j: s * slopes[h]}
        return nn.attention(Q, K, V, scale=1.0, **rules)

    def dense(slopes):
        return jax.nn.softmax(Q @ K.mT * slopes[:, None, None], where=jnp.abs(I_ - J_) < 50) @ V

    assert_same(fused, dense, SLOPES)


def test_a_floor_division_is_solved_for_ranges():
    plan = nn.attention_plan(Q, K, V, mask_fn=lambda b, h, i, j: jnp.floor_divide(i, 64) >= jnp.floor_divide(j, 64))
    assert any("is solved for ranges" in note for note in plan.notes)


@pytest.mark.parametrize(
    "f",
    [
        lambda a, b: lax.div(a, b) + 100 * lax.rem(a, b) + 1000 * jnp.sign(a),
        lambda a, b: a // b + 100 * (a % b) + lax.shift_right_logical(a, b) % 7,
        lambda a, b: a[b] + 100 * jnp.take(a, b, fill_value=9) + lax.dynamic_slice(a, [b[-1]], [2])[0],
        lambda a, b: jnp.concatenate([a[::-2], b[1:7]]) + jnp.argmax(b) + jnp.cumsum(a),
    ],
)
@pytest.mark.slow
def test_integers_keep_their_meaning(f):
    np.testing.assert_array_equal(through_a_kernel(f)(A, B), f(A, B).astype(np.float32))


@pytest.mark.slow
@pytest.mark.parametrize(
    "f",
    [
        lambda x, y: lax.clamp(-1.0, x, y) + jnp.clip(x, -1, 1) + jax.nn.relu(x) + jnp.abs(x),
        lambda x, y: jax.nn.gelu(x) * jax.nn.softplus(y) + jnp.logaddexp(x, y) + lax.round(x) + lax.rem(x, y + 4),
        lambda x, y: jax.nn.softmax(x) * jnp.var(y) + x[jnp.arange(13) * 3 - 16] + jnp.outer(x, y).max(0),
    ],
)
def test_floats_keep_their_derivatives(f):
    assert_same(through_a_kernel(f), f, X, Y)


def test_a_helper_on_a_chunk():
    @intent.kernel
    def total(x: I.In[I.f32, ("N",)], y: I.Out[I.f32, ()]):
        y[...] = I.region_fold(x, 0, I.from_jax(lambda x: jnp.mean(jnp.cos(x)) * x.shape[0]), lambda a, b: a + b, 0.0)

    np.testing.assert_allclose(total.options(chunk=4)(X), jnp.cos(X).sum(), atol=1e-5)


@pytest.mark.parametrize(
    "f, message",
    [
        (lambda x, y: jnp.sort(x), "no rule for the primitive 'sort'"),
        (lambda x, y: x + X, "captures an array"),
        (lambda x, y: x if y[0] else y, "JAX cannot trace"),
    ],
)
def test_errors_name_the_line(f, message):
    with pytest.raises(intent.IntentError, match=rf"test_importing.py:\d+: .*{message}"):
        through_a_kernel(f)(X, Y)
