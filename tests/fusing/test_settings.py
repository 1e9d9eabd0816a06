"""`intent.fuse` among JAX's rarer types and settings."""

import jax
import jax.numpy as jnp
import numpy as np
from fusing.agreement import normal
from jax import lax

import intent

X, Y = normal((24, 2), (16, 2))


def fused(f):
    return intent.fuse(f, prefer="memory", options={"backend": "xla"})


def test_a_weak_type_stays_weak():
    f = fused(lambda x, y: lax.reduce_max(jnp.where(x @ y.T > 1, 1.0, 0.0), (1,)))
    assert f.explain(X, Y).plans
    assert (f(X, Y) * jnp.ones(1, jnp.bfloat16)).dtype == jnp.bfloat16


def test_a_symbolic_length_stays_with_xla():
    def f(x, y):
        looped = lax.scan(lambda total, row: (total + ((y * row) @ y.T).max(), None), 0.0, x)[0]
        return looped + jnp.einsum("i,j->ij", x[:, 0], y[:, 0]).sum()

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), np.float32)
    expected = np.einsum("nd,id,jd->nij", X, Y, Y).max((1, 2)).sum() + X[:, 0].sum() * Y[:, 0].sum()
    np.testing.assert_allclose(jax.export.export(jax.jit(fused(f)))(rows, Y).call(X, Y), expected, rtol=1e-4)


def test_no_tracer_leaks():
    total = jax.custom_jvp(lambda s: jnp.sin(s).sum(1))
    total.defjvp(lambda s, t: (total(*s), 2 * t[0].sum(1)))
    f = fused(lambda x, y: total(x @ y.T).sum())
    with jax.checking_leaks():
        assert f.explain(X, Y).plans
        gradient = jax.jit(jax.grad(f))(X, Y)
    np.testing.assert_allclose(gradient, np.broadcast_to(2 * Y.sum(0), X.shape), rtol=1e-4)


def test_two_scans_of_the_same_pairs_are_weighed():
    def f(x, y):
        pairs = x[:, None, 0] * y[None, :, 0]
        steps = (lambda h, a: (h + a, h + a)), (lambda h, a: (jnp.maximum(h, a), h))
        return [lax.scan(step, jnp.zeros(16), pairs)[1].sum(1) for step in steps]

    assert "saves" in str(fused(f).explain(X, Y))


def test_compare_takes_a_reference():
    def f(total, x):
        total[...] = x.sum()
        return x

    assert not fused(f).compare(jax.new_ref(jnp.zeros(())), X).has_gradients
