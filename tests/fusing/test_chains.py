"""Long chains, in which each step uses its value twice. No walk may follow every path, or overflow the stack."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from fusing.agreement import normal
from jax import lax

import intent

(X,) = normal((256, 4))
fuse = functools.partial(intent.fuse, options={"backend": "reference"})


def chain(x, steps, step=lambda x: lax.max(x, lax.neg(x))):
    return functools.reduce(lambda own, _: step(own), range(steps), x)


CHAINS = {
    "pairs": lambda x, n: chain(x @ x.T, n).sum(1),
    "rows": lambda x, n: chain((x @ x.T).max(1), n),
    "diagonal": lambda x, n: chain(x @ x.T, n).diagonal(),
    "reversed": lambda x, n: chain(x @ x.T, n)[::-1].sum(1),
    "reshaped": lambda x, n: chain(x @ x.T, n).reshape(256, 2, 128).sum((1, 2)),
    "concatenated": lambda x, n: chain(jnp.concatenate([x @ x.T, x @ -x.T], 1), n // 2).sum(1),
    "watched": lambda x, n: jnp.nanmean(chain(x @ x.T * jnp.tri(256), n), 1),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_long_chain_is_fused(name):
    assert fuse(lambda x: CHAINS[name](x, 200)).explain(X).plans


@pytest.mark.parametrize("name", CHAINS)
def test_a_longer_one_stays_with_xla(name):
    explanation = fuse(lambda x: CHAINS[name](x, 1500)).explain(X)
    assert not explanation.plans and "more than the 500 steps" in str(explanation)


def test_a_chain_of_costly_functions_stays_sooner():
    explanation = fuse(lambda x: chain(x @ x.T, 30, lambda s: s + jnp.sin(s)).sum(1)).explain(X)
    assert not explanation.plans and "more than the 1,000 instructions" in str(explanation)


def test_a_long_chain_of_positions_is_stored():
    def f(x):
        return jnp.where(chain(jnp.arange(256) - 9, 1500) > 5, x @ x.T, 0).sum(1)

    (plan,) = fuse(f).explain(X).plans
    assert len(plan.program.inputs) == 2


def test_parts_of_parts_stay_with_xla():
    def f(x):
        return chain(x @ x.T, 40, lambda s: (s + s[::-1].T) / 2).sum(1)

    assert "parts of parts" in str(fuse(f).explain(X))
    np.testing.assert_allclose(fuse(f)(X), f(X), atol=1e-3)
