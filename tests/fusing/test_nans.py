"""A mask's zero hides no NaN from a later step that can tell."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing.agreement import normal
from jax import lax

import intent

N = 256
Q, K, V = normal(*[(N, 4)] * 3)
POISONED = V.at[100, 0].set(np.nan).at[200, 1].set(np.inf)


def mask():
    """The first row sees nothing."""
    return jnp.arange(N)[:, None] > jnp.arange(N)


def softmax(s):
    return jax.nn.softmax(jnp.where(jnp.tri(N, dtype=bool), s, -jnp.inf))


def normalised(s, v):
    weights = jnp.where(mask(), jax.nn.sigmoid(s), 0)
    return weights / weights.sum(1, keepdims=True) @ v


@jax.custom_jvp
def ratio(a, b):
    return a / b


ratio.defjvp(lambda x, t: (ratio(*x), t[0] / x[1]))


def in_a_loop(s, v):
    def step(last, _):
        return normalised(s, v), jnp.isnan(last)

    return lax.scan(step, v, length=2)[1]


WATCHING = {
    "nanmean": lambda s, v: jnp.nanmean(s * mask() / mask(), 1),
    "comparison": lambda s, v: (jnp.where(mask(), s, 0) / mask() < 1).sum(1),
    "select": lambda s, v: jnp.where(jnp.log(s) * mask() <= 0, 1.0, 2.0).sum(1),
    "missing data": lambda s, v: jnp.nanmean((s + v[:, 0]) * mask(), 1),
    "power": lambda s, v: jnp.nansum((1.0 * mask()) ** (jnp.sqrt(s) * mask()), 1),
    "argmax": lambda s, v: (jnp.sqrt(s + 3) * mask()).argmax(1),
    "after a sum": lambda s, v: jnp.isnan((jnp.log(s + 5) * mask()).sum(1)),
    "empty row": lambda s, v: jnp.nan_to_num(normalised(s, v[:, 2:]), nan=7),
    "entropy": lambda s, v: jnp.nanmean(softmax(s) * jnp.log(softmax(s)), 1),
    "entropy's sum": lambda s, v: jnp.isnan((softmax(s) * jnp.log(softmax(s))).sum(1)),
    "weights": lambda s, v: jnp.isnan(softmax(s + v[:, 0])).sum(1),
    "addend": lambda s, v: jnp.isnan(jax.nn.softmax(jnp.log(s + 5) + jnp.where(mask(), 0, -jnp.inf)) @ v[:, 2:]),
    "values": lambda s, v: jnp.nan_to_num(softmax(s) @ v, nan=7, posinf=8),
    "values by a sum": lambda s, v: jnp.isnan((softmax(s) * v[:, 0]).sum(1)),
    "custom": lambda s, v: jnp.nanmean(ratio(softmax(s), softmax(s)) * s, 1),
    "loop": in_a_loop,
}


@pytest.mark.parametrize("backend", ["reference", pytest.param("native", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", WATCHING)
def test_a_later_step_sees_jaxs_nan(name, backend):
    def f(q, k, v):
        return WATCHING[name](q @ k.T, v)

    fused = intent.fuse(f, options={"backend": backend})
    assert fused.explain(Q, K, POISONED).plans
    as_written = jax.jit(f, compiler_options={"xla_disable_hlo_passes": "algsimp"})
    np.testing.assert_allclose(fused(Q, K, POISONED), as_written(Q, K, POISONED), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "weights",
    [
        softmax,
        lambda s: jax.nn.softmax(s / 4 + jnp.where(mask(), 0, -jnp.inf)),
        lambda s: jax.nn.softmax(s, where=mask()),
        lambda s: jax.nn.softmax(jnp.where(mask(), s, -1e9)) * 0.5,
    ],
)
def test_masked_attention_skips_the_same_blocks_before_a_test_for_nan(weights):
    def skipped(after):
        fused = intent.fuse(lambda q, k, v: after(weights(q @ k.T) @ v), options={"tile": 64, "chunk": 64})
        return fused.explain(Q, K, V).plans[0].blocks.skipped

    assert skipped(jnp.nan_to_num) == skipped(jnp.sin) > 0
