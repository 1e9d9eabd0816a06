"""What libraries write around pairs: counts, scatters, `top_k`, merged heads, solvers, custom rules and scans."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from fusing.agreement import assert_same, normal, temporary_bytes
from jax import lax
from jax.scipy.sparse.linalg import bicgstab, cg, gmres

import intent

fuse = functools.partial(intent.fuse, prefer="memory")
quick = functools.partial(intent.fuse, options={"backend": "reference"}, prefer="memory")


def rows(x):
    return jnp.arange(len(x))


def rbf(x):
    return jnp.exp(-((x[:, None] - x) ** 2).sum(-1)) / len(x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def doubled(s, axis):
    """Its rule gives another value, and twice the derivative."""
    return jax.nn.logsumexp(s, axis)


@doubled.defjvp
def _(axis, primals, tangents):
    y = doubled(*primals, axis)
    y = jnp.where(jnp.isfinite(y), y, 0)
    return y + 1, 2 * (jnp.exp(primals[0] - jnp.expand_dims(y, axis)) * tangents[0]).sum(axis)


@jax.custom_vjp
def halved(s, scale):
    return jax.nn.logsumexp(s * scale, 1)


halved.defvjp(lambda s, scale: (halved(s, scale), s), lambda s, g: (jax.nn.softmax(s) * g[:, None] / 2, None))


@jax.custom_jvp
def norm(x):
    return jnp.sqrt((x * x).sum(-1))


@norm.defjvp
def _(primals, tangents):
    y = jnp.sqrt((primals[0] ** 2).sum(-1) + 1e-3)
    return y, 3 * (primals[0] * tangents[0]).sum(-1) / jnp.where(y > 0, y, 1)


def sinkhorn(x, y):
    costs = ((x[:, None] - y) ** 2).sum(-1)
    return lax.scan(lambda g, _: (-doubled(-doubled(g - costs, 1)[:, None] - costs, 0) / 3, ()), y[:, 0], length=3)[0]


def root(x, y):
    def iterated(g, start, b=0):
        return lax.fori_loop(0, 20, lambda _, z: z - g(z) + b, start)

    def solved(g, b):
        return lax.custom_linear_solve(g, b, *[lambda g, b: iterated(g, b, b)] * 2)

    kernel = rbf(x)
    return lax.custom_root(lambda z: z - jnp.tanh(kernel @ z + y[:, 0]), y[:, 1], iterated, solved)


def neighbours(x, y):
    values, places = lax.top_k(-((x[:, None] - y) ** 2).sum(-1), 5)
    return values, y[places].sum(1)


KINDS = {
    "ntxent": lambda x, y: optax.losses.ntxent(x + y, rows(x) // 2),
    "count": lambda x, y: ((x[:, :1] < x[:, 0]) & (y[:, :1] < y[:, 0])).sum() * x / len(x) ** 2,
    "overflow": lambda x, y: (x[:, :1] < y[:, 0]).sum(1, dtype=jnp.int8) * x[:, 0],
    "diagonal": lambda x, y: jax.nn.logsumexp(jnp.fill_diagonal(x @ y.T, -jnp.inf, inplace=False), 1),
    "margin": lambda x, y: jax.nn.logsumexp((x @ y.T).at[rows(x), rows(x) * 3 - 700].add(x[:, 0]), 1),
    "clipped": lambda x, y: jnp.tanh((x @ y.T).at[rows(x) * 3, rows(x)].set(y[:, 0], mode="clip")).mean(1),
    "column": lambda x, y: jax.nn.logsumexp((x @ y.T).at[:, 3].set(x[:, 0]), 1),
    "mapped": lambda x, y: jax.vmap(lambda a, k: jnp.tanh((y @ a).at[k].set(2.0)).mean())(x, rows(x) // 2),
    "neighbours": neighbours,
    "nearest": lambda x, y: y[jnp.argsort(x @ y.T)[:, :3]] * x[:, None],
    "best columns": lambda x, y: lax.top_k(x @ y.T, 3, axis=0)[0],
    "cg": lambda x, y: cg(rbf(x) + jnp.eye(len(x)), y[:, 0])[0],
    "bicgstab": lambda x, y: bicgstab(rbf(x).at[jnp.diag_indices(len(x))].add(1), y[:, 0])[0],
    "gmres": lambda x, y: gmres(lambda v: rbf(x) @ v + v, y[:, 0], restart=5)[0],
    "root": root,
    "custom_jvp": lambda x, y: doubled(jnp.where(rows(x)[:, None] > rows(y) - 9, x @ y.T, -jnp.inf), 1),
    "custom_vjp": lambda x, y: halved(x @ y.T, jnp.sqrt(y[0, 0] - y[0, 0]) + 1),
    "custom pairs": lambda x, y: jax.nn.softmax(-norm(x[:, None] - x)) @ y,
    "custom of a call": lambda x, y: doubled(jax.jit(lambda a: jnp.sin(a) @ jnp.cos(a).T)(x), 0) * y[:, 0],
    "sinkhorn": sinkhorn,
}
SLOW = ("ntxent", "neighbours", "cg", "bicgstab", "gmres", "root", "sinkhorn", "custom pairs")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in KINDS])
def test_values_and_gradients(name):
    arrays = normal((300, 4), (300, 4))
    assert (explanation := fuse(KINDS[name]).explain(*arrays)).plans and not explanation.declined
    assert_same(fuse(KINDS[name]), KINDS[name], *arrays)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in KINDS if name not in ("overflow", "clipped", "column", "mapped")])
def test_memory_is_linear(name):
    assert temporary_bytes(KINDS[name], (16384, 4), (16384, 4)) < 16384**2 // 8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["best columns", "cg", "custom_jvp", "custom pairs"])
def test_later_derivatives_under_vmap(name):
    def changes(f):
        def gradient(x, y):
            return jax.grad(lambda x: jnp.sin(f(x, y)).sum())(x)

        return jax.jit(jax.vmap(lambda x, y: jax.jvp(gradient, [x, y], [y, x])))(*normal((2, 64, 4), (2, 64, 4)))

    for found, expected in zip(changes(quick(KINDS[name])), changes(KINDS[name])):
        np.testing.assert_allclose(found, expected, atol=2e-4 * np.abs(expected).max(), equal_nan=False)


@pytest.mark.parametrize(
    "rule",
    [
        lambda s, t: (s.max(1), jnp.clip(t, -1, 1).sum(1)),
        lambda s, t: jax.jvp(lambda own: own.max(1), [s], [t]),
        lambda s, t: (s.max(1) + t.sum(1), t[:, 0]),
    ],
    ids=["not linear", "compares the pairs with their maximum", "its value reads the tangent"],
)
def test_any_rule_is_followed(rule):
    greatest = jax.custom_jvp(lambda s: s.max(1))
    greatest.defjvp(lambda primals, tangents: rule(*primals, *tangents))
    x, y = normal((300, 32), (300, 32))

    def f(x):
        return greatest(x @ y.T)

    assert fuse(f).explain(x).plans
    np.testing.assert_allclose(*(jax.jvp(own, [x], [y]) for own in (fuse(f), f)), atol=1e-3, equal_nan=False)


def test_a_comparison_with_a_maximum_is_not_made_again_in_a_body():
    def f(x, y):
        s = x @ y.T
        return jax.checkpoint(lambda is_best: (is_best * y[:, 0]).sum(1))(s == s.max(1, keepdims=True))

    assert_same(fuse(f), f, *normal((300, 64), (300, 64)))


def test_top_k_breaks_ties_as_jax_does():
    def f(x, y):
        s = jnp.round(x[:, :1] * y[:, 0])
        masked = jnp.round(x[:, 1:] * y[:, 1]) * (x[:, :1] > y[:, 0])
        return *lax.top_k(s, 20), *lax.top_k(s.astype(jnp.int8), 3), *lax.top_k(masked, 20), jnp.argsort(s, 0)[1:40]

    x, y = normal((300, 2), (700, 2))
    y = y.at[5, 0].set(jnp.inf)
    assert len(fuse(f).explain(x, y).plans) == 3
    for found, expected in zip(fuse(f)(x, y), f(x, y)):
        np.testing.assert_array_equal(found, expected)


def test_a_threshold_from_top_k_keeps_its_own_score():
    def f(x, y):
        s = x @ y.T
        return (s >= lax.top_k(s, 4)[0][:, -1:]).sum(1)

    assert (fuse(f)(*normal((300, 64), (300, 64))) == 4).all()


def weights(s):
    return jax.nn.softmax(jnp.where(jnp.tri(s.shape[-1], dtype=bool), s, -jnp.inf))


def decays(x):
    total = jnp.cumsum(-(x**2), -1)
    return jnp.exp(jnp.where(jnp.tri(x.shape[-1], dtype=bool), total[..., None] - total[:, None], -jnp.inf))


def grouped(q, k, v):
    s = jnp.einsum("kgtd,ksd->kgts", q.reshape(2, 2, -1, 8), k[:2]).reshape(4, 512, 512)
    return jnp.einsum("kgts,ksd->kgtd", weights(s).reshape(2, 2, 512, 512), v[:2])


HEADS = {
    "merged": lambda q, k, v: weights((q @ k.mT).reshape(2, 2, 512, 512)).reshape(4, 512, 512) @ v,
    "split": lambda q, k, v: weights((q.reshape(2, 2, -1, 8) @ k.reshape(2, 2, -1, 8).mT).reshape(4, 512, 512)) @ v,
    "grouped": grouped,
    "in the rows": lambda q, k, v: weights((q.reshape(-1, 8) @ k[0].T).reshape(4, 512, 512)).reshape(-1, 512) @ v[0],
    "scaled": lambda q, k, v: jnp.einsum("hqk,h->hqk", weights(q @ k.mT), jnp.arange(4)) @ v,
    "decays": lambda q, k, v: jnp.einsum("hqd,hkd,hqk,hkv->hqv", q, k, decays(q[..., 0]), v),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HEADS)
def test_heads_keep_their_skipped_blocks(name):
    arrays = normal(*[(4, 512, 8)] * 3)
    (plan,) = fuse(HEADS[name]).explain(*arrays).plans
    assert plan.blocks.skipped == plan.blocks.full > 0
    assert_same(fuse(HEADS[name]), HEADS[name], *arrays)


def discretized(u, rates, b):
    return jnp.exp(jnp.einsum("ld,dn->ldn", jax.nn.softplus(u), -jnp.exp(rates))), jnp.einsum("ld,ln->ldn", u, b)


def selective(u, rates, b, c, reverse=False):
    def step(h, x):
        return (h := x[0] * h + x[1]), h @ x[2]

    return lax.scan(step, rates, (*discretized(u, rates, b), c), reverse=reverse)


def stacked(u, rates, b, c, read=lambda states: states):
    states = lax.scan(lambda h, x: (x[0] * h + x[1],) * 2, 0 * rates, discretized(u, rates, b))[1]
    return jnp.einsum("ldn,ln->ld", read(states), c)


def indexed(u, rates, b, c):
    decays, inputs = discretized(u, rates, b)
    return lax.scan(lambda h, t: (h := decays[t] * h + inputs[t], h @ c[t]), 0 * rates, rows(u))[1]


def inside(u, rates, b, c):
    def step(h, x):
        return (h := jax.nn.sigmoid(x[0][:, None] + rates) * h + jnp.outer(x[0], x[1])), (h * x[2]).sum(1)

    return lax.scan(step, 0 * rates, (u, b, c))[1]


@pytest.mark.slow
@pytest.mark.parametrize("f", [selective, functools.partial(selective, reverse=True), stacked, indexed, inside])
def test_a_scan_stores_no_states(f):
    arrays = normal((70, 192), (192, 16), (70, 16), (70, 16))
    assert_same(fuse(f), f, *arrays)
    assert temporary_bytes(f, (4096, 1024), (1024, 64), (4096, 64), (4096, 64)) < 4096 * 1024 * 64


@pytest.mark.parametrize("read", [jnp.flipud, lambda x: x - x.mean(0), lambda x: x * x[-1], lambda x: x.cumsum(0)])
def test_states_that_are_read_out_of_order(read):
    f = functools.partial(stacked, read=read)
    assert_same(quick(f), f, *normal((20, 16), (16, 16), (20, 16), (20, 16)))


def test_a_solver_is_weighed_against_a_matrix_that_is_made_once():
    def f(x, y):
        return cg(jnp.sin(rbf(x)) ** 1.5 + jnp.eye(len(x)), y)[0]

    shapes = jax.ShapeDtypeStruct((1024, 16), np.float32), jax.ShapeDtypeStruct((1024,), np.float32)
    assert intent.fuse(f).explain(*shapes).declined and not fuse(f).explain(*shapes).declined


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["xla", "gpu", "tpu"])
def test_other_back_ends(backend):
    options = {"backend": backend, "interpret": backend != "xla", "precision": "highest"}
    for f, shapes in (neighbours, [(300, 4)] * 2), (selective, [(70, 192), (192, 16), (70, 16), (70, 16)]):
        assert_same(fuse(f, options=options), f, *normal(*shapes))
