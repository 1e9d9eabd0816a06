"""Programs at the edges of what `fuse` takes: scans beside other folds, rules that save a maximum, meshes, closures."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing.agreement import assert_same, normal
from jax import P, lax
from jax.sharding import AxisType

import intent

fuse = functools.partial(intent.fuse, options={"backend": "xla"}, prefer="memory")
ROWS = np.arange(48)
FACTOR = 1.0


def test_top_k_of_a_scans_last_state():
    def f(x, y):
        return lax.top_k(lax.scan(lambda h, own: (h / 2 + jnp.outer(*own), None), jnp.zeros((48, 48)), (x, y))[0], 3)

    arrays = normal((3, 48), (3, 48))
    assert fuse(f).explain(*arrays).plans
    np.testing.assert_allclose(fuse(f)(*arrays), f(*arrays), atol=1e-5)


def test_a_state_that_is_not_differentiated_may_have_no_slope():
    def f(x, y):
        def step(states, own):
            h = states[0] / 2 + jnp.outer(*own)
            return (h, jnp.sqrt(states[1] * h * h)), h.sum(1)

        last, sums = lax.scan(step, (jnp.zeros((16, 16)),) * 2, (x, y))
        return sums.sum(), last

    gradients = (jax.grad(own, has_aux=True)(*normal((20, 16), (20, 16)))[0] for own in (fuse(f), f))
    np.testing.assert_allclose(*gradients, atol=1e-4, equal_nan=False)
    assert fuse(f).explain(*normal((20, 16), (20, 16))).plans


def test_a_rule_finds_the_maximum_that_it_saved():
    def backward(saved, change):
        x, y, top = saved
        weights = change[:, None] * (x @ y.T == top[:, None])
        return weights @ y, weights.T @ x

    best = jax.custom_vjp(lambda x, y: (x @ y.T).max(1))
    best.defvjp(lambda x, y: (top := best(x, y), (x, y, top)), backward)
    assert_same(intent.fuse(best, prefer="memory"), best, *(x / 5 for x in normal((700, 600), (700, 600))))


def test_a_rule_sees_a_nan_that_it_saved():
    def forward(x, y):
        total = jnp.where(jnp.tri(512, dtype=bool), jnp.tanh(x @ y.T), 0) @ y
        return total, total

    f = jax.custom_vjp(lambda x, y: forward(x, y)[0])
    f.defvjp(forward, lambda total, change: (jnp.isnan(total) * change, None))
    x, y = normal((512, 3), (512, 3))
    gradient = jax.grad(lambda x: intent.fuse(f, prefer="memory")(x, y.at[500, 1].set(jnp.nan)).sum())(x)
    np.testing.assert_array_equal(gradient, jax.grad(lambda x: f(x, y.at[500, 1].set(jnp.nan)).sum())(x))


def margin(x, y):
    return jax.nn.logsumexp((x @ y.T).at[jnp.arange(48), jnp.arange(48) + lax.axis_index("d")].set(-9), 1)


def states(x, y):
    return lax.scan(lambda h, v: (h := h / 2 + v[:, None] * y[:, 0], h.sum(1)), x[:, :1] * y[:, 0], x.T)[1].T


@pytest.mark.parametrize("body", [margin, states])
def test_under_shard_map(body):
    mesh = jax.make_mesh((1,), ("d",), (AxisType.Auto,))
    f, arrays = jax.shard_map(body, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d")), normal((48, 3), (48, 3))
    assert fuse(f).explain(*arrays).plans
    np.testing.assert_allclose(fuse(f)(*arrays), jax.jit(f)(*arrays), atol=1e-4)


SPREAD = {
    "product": lambda x, y: jnp.tanh(jnp.einsum("i,j->ij", y[:, 0], y[:, 1], out_sharding=P("d", None))).sum(1),
    "scatter": lambda x, y: jnp.tanh((y @ x.T).at[:, 3].set(0)).sum(1),
    "one-hot": lambda x, y: (jax.nn.one_hot(ROWS, 48) * jax.nn.log_softmax(x @ y.T)).sum(1),
}


@pytest.mark.parametrize("name", SPREAD)
def test_with_explicit_shardings(name):
    with jax.set_mesh(jax.make_mesh((1,), ("d",), (AxisType.Explicit,))):
        x, y = map(jax.device_put, normal((48, 3), (48, 3)), [P(), P("d")])
        np.testing.assert_allclose(fuse(SPREAD[name])(x, y), jax.jit(SPREAD[name])(x, y), atol=1e-4)


def test_a_global_that_only_an_inner_function_reads(monkeypatch):
    fused, function = intent.fuse(lambda f, x: f(x)), lambda x: sum(x * FACTOR for _ in range(2))
    for factor in (1.0, 3.0):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        assert fused(function, 1.0) == 2 * factor


@dataclasses.dataclass(frozen=True)
class Scale:
    read: object

    def __call__(self, x):
        return x * self.read[0]


class Box:
    def __getitem__(self, _):
        return self.factor

    def __setitem__(self, _, factor):
        self.factor = factor


@pytest.mark.parametrize("held", [[0], np.zeros(2), Box()], ids=["list", "array", "instance"])
def test_a_frozen_dataclass_whose_field_has_changed(held):
    fused = intent.fuse(lambda f, x: f(x))
    for held[0] in (2.0, 3.0):
        assert fused(Scale(held), 1.0) == held[0]


def test_a_backward_pass_finds_a_maximum_that_it_was_given():
    route = jax.custom_vjp(lambda x, y, top: top)
    route.defvjp(lambda *own: (own[2], own), lambda r, g: ((r[0] @ r[1].T == r[2][:, None]) @ r[1], None, None))

    def f(x, y):
        return route(x, y, lax.stop_gradient((x @ y.T).max(1))).sum()

    arrays = normal((700, 600), (700, 600))
    np.testing.assert_allclose(jax.grad(intent.fuse(f, prefer="memory"))(*arrays), jax.grad(f)(*arrays), atol=1e-5)
