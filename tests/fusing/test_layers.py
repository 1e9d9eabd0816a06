"""Layers that differ in a number share a kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing.agreement import assert_agrees, normal

import intent

(X,) = normal((320, 8))
OPTIONS = {"tile": 64, "chunk": 64}


def layer(x, width, scale):
    age = jnp.arange(len(x))[:, None] - jnp.arange(len(x))
    return jax.nn.softmax(jnp.where((age >= 0) & (age < width), x @ x.T * scale, -jnp.inf)) @ x


def model(x, widths, scales, around=lambda f: f):
    for width, scale in zip(widths, scales):
        x = around(functools.partial(layer, width=width, scale=scale))(x)
    return x


def explained(f):
    return intent.fuse(f, options=OPTIONS).explain(jax.ShapeDtypeStruct(X.shape, X.dtype))


@pytest.mark.parametrize("around", [lambda f: f, jax.checkpoint])
def test_windows_share_a_kernel_and_each_skips_its_own_blocks(around):
    explanation = explained(lambda x: model(x, (20, 100, 400), [0.5] * 3, around))
    assert "3 regions in 1 kernel" in str(explanation) and "16 skipped" in str(explanation)
    assert [plan.blocks.skipped for plan in explanation.plans] == [16, 13, 10]


@pytest.mark.slow
@pytest.mark.parametrize("is_wide", [False, True])
def test_each_layer_gets_its_own_numbers(is_wide):
    with jax.enable_x64(is_wide):
        explanation = assert_agrees(lambda x: model(x, (2, 100, 400), (0.5, -0.25, 0.125)), X, options=OPTIONS)
    assert "3 regions in 1 kernel" in str(explanation)


def test_two_kinds_keep_their_numbers():
    assert "4 regions in 2 kernels" in str(explained(lambda x: model(x, (20, 100) * 2, [0.5] * 4)))


def test_numbers_that_vary_within_a_region_stay_constants():
    (plan,) = explained(lambda x: functools.reduce(lambda s, c: jnp.tanh(s + c), (1, 2, 3), x @ x.T).sum(1)).plans
    assert all(buffer.shape for buffer in plan.program.inputs)


def test_a_body_that_holds_an_array():
    table = np.arange(8.0)
    inner = jax.custom_jvp(jax.jit(lambda x: jnp.sort(x @ x.T)[:, :8] + table))
    inner.defjvp(lambda primals, tangents: (inner(*primals), tangents[0]))
    assert explained(lambda x: jax.lax.scan(lambda x, _: (inner(x) + table, None), x, length=2)[0]).declined
