"""`lax.associative_scan` over pairs."""

import functools

import jax
import jax.numpy as jnp
import pytest
from fusing.agreement import assert_agrees, assert_same, normal, temporary_bytes
from jax import lax

import intent
from intent.fusing.rewritten import prepared


def linear(a, b):
    return a[0] * b[0], b[0] * a[1] + b[1]


def states(u, rates, b, combine=linear, **settings):
    steps = jax.nn.softplus(u)[..., None]
    return lax.associative_scan(combine, (jnp.exp(-steps * rates**2), u[..., None] * b[..., None, :]), **settings)


def mamba(u, rates, b, c, **settings):
    return jnp.einsum("...ldn,...ln->...ld", states(u, rates, b, **settings)[1], c)


def shapes(length, *batch):
    return (*batch, length, 64), (64, 16), (*batch, length, 16), (*batch, length, 16)


def scans(f, *shapes):
    equations = prepared(jax.make_jaxpr(f)(*normal(*shapes))).equations
    return sum(own.name == "scan" and own.params["length"] == shapes[0][0] for own in equations)


@pytest.mark.slow
@pytest.mark.parametrize(
    "f, batch", [(mamba, ()), (functools.partial(mamba, axis=1), (2,)), (jax.vmap(mamba, (0, None, 0, 0)), (2,))]
)
def test_it_is_one_kernel(f, batch):
    explanation = assert_agrees(f, *normal(*shapes(77, *batch)))
    assert len(explanation.plans) == 1 and not explanation.declined


@pytest.mark.slow
def test_its_gradient_stores_no_states():
    assert temporary_bytes(mamba, *shapes(4096)) < 4096 * 64 * 16 * 4 / 2


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: (a[0] * b[0], a[0] * a[1] + b[1]),
        lambda a, b: (a[0] * b[0], b[0] * a[1] + 2 * b[1]),
        lambda a, b: (a[0] * b[0], jnp.tanh(b[0] * a[1]) + b[1]),
    ],
)
def test_a_function_that_is_not_associative_keeps_its_tree(combine):
    assert not scans(functools.partial(mamba, combine=combine), *shapes(16))


def test_16_bits_keep_their_tree():
    def f(u, rates, b):
        return states(*(x.astype(jnp.bfloat16) for x in (u, rates, b)))[1].sum(2)

    assert not scans(f, *shapes(16)[:3])


def test_a_tree_whose_levels_differ_is_no_scan():
    def combine(a, b):
        return linear(a, b) if len(a[0]) > 2 else linear(b, a)

    assert scans(mamba, *shapes(16)) == 1 and not scans(functools.partial(mamba, combine=combine), *shapes(16))


@pytest.mark.slow
def test_xla_gets_the_tree_where_no_kernel_takes_the_scan():
    def f(u, rates, b):
        return states(u, rates, b, reverse=True), jax.nn.logsumexp(u.reshape(-1, 1) * b.reshape(-1), 1)

    arrays = normal(*shapes(9)[:3])
    assert_same(intent.fuse(f, prefer="memory"), f, *arrays)
    text = str(jax.make_jaxpr(intent.fuse(f, prefer="memory"))(*arrays))
    assert "intent_kernel" in text and "scan[" not in text
