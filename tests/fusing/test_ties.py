"""A sum that a function compares with itself is equal to itself, however it gets to the comparison."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing.agreement import normal
from jax import lax

import intent
import intent.language as I

N = 300
X, NOISE, V = normal((N, 32), (N, 32), (N, 4))
Y = X + 0.1 * NOISE
OWN = np.arange(N)


def is_top(s):
    return s == s.max(1, keepdims=True)


def rank(s, own):
    return (s > own[:, None]).sum(1) + (s >= own[:, None]).sum(1)


COMPARISONS = {
    "diagonal": lambda s: rank(s, jnp.diagonal(s)),
    "gather": lambda s: rank(s, jnp.take_along_axis(s, OWN[::-1, None], 1)[:, 0]),
    "column": lambda s: rank(s, s[:, 7]),
    "row": lambda s: (s == s[5]).sum(1),
    "element": lambda s: (s == s[3, 9]).sum(1),
    "dynamic slice": lambda s: (s == lax.dynamic_slice_in_dim(s, (V[0, 0] > 0).astype(int), 1, 1)).sum(1),
    "masked sum": lambda s: rank(s, jnp.where(jnp.eye(N, dtype=bool), s, 0).sum(1)),
    "one hot": lambda s: rank(s, jnp.einsum("ij,ij->i", s, jax.nn.one_hot(OWN, N))),
    "difference": lambda s: jnp.sign(s - jnp.diagonal(s)[:, None]).sum(1),
    "two results": lambda s: jnp.diagonal(s) == s.max(1),
    "both axes": lambda s: (is_top(s) & (s == s.max(0))).sum(1),
    "reversed": lambda s: (jax.nn.softmax(s) * is_top(s))[:, ::-1] @ V,
    "reversed maximum": lambda s: (s == s[:, ::-1].max(1, keepdims=True)) @ V,
    "strided": lambda s: is_top(s)[:, 1::2] @ V[1::2],
    "rolled": lambda s: jnp.roll(is_top(s) * 1.0, 5, 1) @ V,
    "concatenated": lambda s: jnp.concatenate([jnp.diagonal(s)[:, None], s], 1).argmax(1),
    "beside a softmax": lambda s: jax.nn.softmax(s) @ V + is_top(s) @ V,
    "beside a total": lambda s: jnp.exp(s - s.max(1, keepdims=True)).sum(1) + is_top(s).sum(1),
    "in a loop": lambda s: lax.scan(lambda top, _: (top, (s == top).sum(1)), s.max(0), length=2)[1],
}
SCORES = {
    "product": lambda x, y: x @ y.T / 32,
    "distance": lambda x, y: -((x[:, None, :24] - y[:, :24]) ** 2).sum(-1),
}


@pytest.mark.slow
@pytest.mark.parametrize("scores", SCORES)
@pytest.mark.parametrize("name", COMPARISONS)
def test_a_sum_equals_itself(name, scores):
    def f(x, y):
        return COMPARISONS[name](SCORES[scores](x, y))

    np.testing.assert_allclose(np.float32(intent.fuse(f)(X, Y)), np.float32(f(X, Y)), atol=1e-4)


@pytest.mark.slow
def test_a_fold_does_not_find_the_maximum_that_its_scores_meet():
    x, y, v = normal((700, 20), (300, 20), (300, 4))

    def f(x, y):
        s = -((x[:, None] - y) ** 2).sum(-1)
        return jax.nn.softmax(s) @ v + is_top(s) @ v

    np.testing.assert_allclose(intent.fuse(f)(x, y), f(x, y), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("part", [np.s_[::-1], np.s_[1::2]], ids=["backwards", "odd"])
def test_the_nearest_point_in_a_band(part):
    x, y, v = normal((203, 8), (645, 8), (645, 8))

    def f(x, y):
        near = abs(np.arange(203)[:, None] - np.arange(645)) < 33
        s = jnp.where(near, -((x[:, None] - y) ** 2).sum(-1), -1e30)
        return (jax.nn.softmax(s) * is_top(s))[:, part] @ v[part]

    assert intent.fuse(f).explain(x, y).plans
    np.testing.assert_allclose(intent.fuse(f)(x, y), f(x, y), atol=1e-3)


def test_a_product_that_is_written_twice_is_one_sum():
    fused = intent.fuse(lambda x, y: rank(x @ y.T, jnp.diagonal(x @ y.T)))
    assert not (explanation := fused.explain(X, Y)).plans
    assert "compares a sum with itself" in explanation.declined[0].reason


@pytest.mark.parametrize(
    "f",
    [
        lambda s: (jax.nn.logsumexp(s, 0) + jax.nn.logsumexp(s, 1) - 2 * jnp.diagonal(s), s.argmax(1) == OWN),
        lambda s: jax.nn.softplus(s - jnp.diagonal(s)[:, None]).sum(1),
        lambda s: (s - jax.nn.logsumexp(s, 0)).argmax(1),
    ],
)
def test_sums_that_meet_in_no_comparison_stay_fused(f):
    assert not intent.fuse(lambda x, y: f(x @ y.T), options={"backend": "reference"}).explain(X, Y).declined


@jax.custom_vjp
def opaque_top(x, y):
    return (x @ y.T).max(1)


opaque_top.defvjp(lambda x, y: (opaque_top(x, y), None), lambda *_: (None, None))
BODIES = {
    "cond": lambda f, x, *rest: lax.cond(x[0, 0] < 99, f, lambda *own: -f(*own), x, *rest),
    "checkpoint": lambda f, *xs: jax.checkpoint(f)(*xs),
    "scan": lambda f, *xs: lax.scan(lambda _, __: (None, f(*xs)), None, length=2)[1][1],
    "while": lambda f, *xs: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(*xs)), (0, jnp.zeros(N)))[1],
    "two deep": lambda f, *xs: BODIES["scan"](jax.checkpoint(f), *xs),
}


def top_of(x, y):
    return (x @ y.T).max(1)


def hits(x, y, top):
    return (x @ y.T == top[:, None]).sum(1, np.float32)


def stays_with_xla(f):
    fused = intent.fuse(f)
    assert not fused.explain(X, Y).plans
    np.testing.assert_array_equal(fused(X, Y), jax.jit(f)(X, Y))


@pytest.mark.parametrize("inside", ["top", "hits", "both"])
@pytest.mark.parametrize("body", BODIES)
def test_a_product_inside_a_body_and_outside_it_is_one_sum(body, inside):
    def f(x, y):
        top = top_of(x, y) if inside == "hits" else BODIES[body](top_of, x, y)
        return hits(x, y, top) if inside == "top" else BODIES[body](hits, x, y, top)

    stays_with_xla(f)


def in_two_maps(x, y):
    xs = jnp.stack([x, -x])
    return lax.map(lambda own: hits(own[0], y, own[1]), (xs, lax.map(lambda x: top_of(x, y), xs)))


def from_the_last_step(scores):
    return lax.scan(lambda top, _: (scores().max(1), (scores() == top[:, None]).sum(1)), jnp.zeros(N), length=2)[1]


@pytest.mark.parametrize(
    "f",
    [
        in_two_maps,
        lambda x, y: from_the_last_step(lambda: x @ y.T),
        lambda x, y: from_the_last_step(lambda s=x @ y.T: s),
        lambda x, y: hits(x, y, opaque_top(x, y)),
        lambda x, y: hits(jax.nn.relu(x), y, jax.checkpoint(top_of)(jax.nn.relu(x), y)),
        lambda x, y: jnp.equal(*jax.checkpoint(lambda: (top_of(x, y), jnp.diagonal(x @ y.T)))()),
        lambda x, y: jax.checkpoint(lambda top: jnp.sqrt(top[:, None] - x @ y.T).min(1))(top_of(x, y)),
    ],
)
def test_a_sum_meets_itself_by_other_ways_through_bodies(f):
    stays_with_xla(f)


def unit(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def in_chunks(x, y):
    x = jnp.tile(x, (2, 1))
    return hits(unit(x), y, lax.map(lambda part: top_of(unit(part), y), x.reshape(2, N, -1)).ravel())


SPELLINGS = {
    "swapped": lambda x, y: hits(x, y, jax.checkpoint(lambda: (y @ x.T).max(0))()),
    "einsum": lambda x, y: hits(x, y, jnp.einsum("id,jd->ij", x, y).max(1)),
    "detached": lambda x, y: hits(x, y, top_of(lax.stop_gradient(x), y)),
    "some rows": lambda x, y: hits(x[:256], y, top_of(x, y)[:256]),
    "in chunks": in_chunks,
    "mapped cond": lambda x, y: jax.vmap(lambda x: hits(x, y, BODIES["cond"](top_of, x, y)))(jnp.stack([x, y])),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_product_that_is_spelt_in_two_ways_is_one_sum(name):
    x, y = normal((N, 100), (N, 100))
    fused = intent.fuse(SPELLINGS[name])
    assert not fused.explain(x, y).plans
    np.testing.assert_array_equal(fused(x, y), jax.jit(SPELLINGS[name])(x, y))


def best_chunk(x, y):
    def step(best, part):
        return jnp.maximum(best, top := top_of(x, part)), top > best

    return lax.scan(step, jnp.zeros(N), jnp.stack([y, -y]))


def settled(x, y):
    """An iteration that compares each step with the last."""
    k = jnp.exp(x @ y.T / 32)

    def step(state):
        u = 1 + k @ state[0] / 999
        return u, abs(u - state[0]).max() > 1e-3

    return lax.while_loop(lambda state: state[1], step, (jnp.ones(N), True))[0]


@pytest.mark.parametrize(
    "f",
    [
        settled,
        best_chunk,
        lambda x, y: jax.checkpoint(lambda s: is_top(s) @ V)(x @ y.T),
        lambda x, y: is_top(jax.checkpoint(lambda: jax.nn.softmax(x @ y.T) @ V)()),
        lambda x, y: jax.checkpoint(hits)(x, y, top_of(x, 2 * y)),
        lambda x, y: lax.scan(lambda h, _: (h + jax.nn.softmax(h @ y.T) @ y, is_top(h)), x, length=3),
    ],
)
def test_bodies_that_part_no_sum_stay_fused(f):
    explanation = intent.fuse(f, options={"backend": "reference"}).explain(X, Y)
    assert explanation.plans and not explanation.declined


def in_a_kernel(body, dtype, *arrays):
    @intent.kernel
    def kernel(x: I.In[I.f32, ("N", "D")], y: I.In[I.f32, ("M", "D")], z: I.Out[dtype, ("N",)]):
        z[:] = body(x[:, :], y[:, :])

    return kernel(*arrays)


def test_a_diagonal_that_a_kernel_imports_equals_itself():
    def f(x, y):
        s = x @ y.T
        return rank(s, jnp.diagonal(s))

    np.testing.assert_array_equal(in_a_kernel(I.from_jax(f), I.i32, X, Y), f(X, Y))


@pytest.mark.slow
def test_a_kernel_derives_no_fold_for_scores_that_meet_their_maximum():
    def f(xp, x, y):
        s = -((x[:, None] - y) ** 2).sum(-1)
        e = xp.exp(s - s.max(1, keepdims=True))
        return (e / e.sum(1, keepdims=True) + xp.where(s == s.max(1, keepdims=True), 1.0, 0.0)) @ y[:, 0]

    x, y = normal((700, 20), (300, 20))
    np.testing.assert_allclose(in_a_kernel(lambda *xs: f(I, *xs), I.f32, x, y), f(jnp, x, y), atol=1e-3)


def test_a_nan_that_a_kernel_imports_is_seen():
    def f(x, y):
        return jnp.nanmean(x * (y > 0) / (y > 0), 1)

    np.testing.assert_allclose(in_a_kernel(I.from_jax(f), I.f32, X, Y), f(X, Y), atol=1e-5)
