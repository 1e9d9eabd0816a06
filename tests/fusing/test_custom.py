"""Functions with a derivative of their own, on pairs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing.agreement import assert_same, normal, temporary_bytes

import intent
import intent.language as I

Q, K, T = normal(*[(256, 4)] * 3)
fuse = functools.partial(intent.fuse, options={"backend": "reference"})


def custom(function, rule):
    """The rule takes the custom function, its operands and their tangents."""
    made = jax.custom_jvp(function)
    made.defjvp(lambda primals, tangents: rule(made, *primals, *tangents))
    return made


def on_pairs(function):
    return lambda q: jnp.sin(function(q @ K.T)).sum(1)


def derivative(f, order):
    return f if not order else derivative(lambda x: jax.jvp(f, [x], [jnp.ones_like(x)])[1], order - 1)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


def scaled_by(factor):
    """Each order of its rule is another function, and the fifth alone has the factor."""

    def function(order):
        return custom(jnp.exp, lambda f, x, t: (f(x), t * function(order + 1)(x) * (factor if order == 5 else 1)))

    return function(1)


@pytest.mark.slow
@pytest.mark.parametrize("function, order", [(jax.nn.softplus, 4), (scaled_by(3), 5)])
def test_any_order(function, order):
    def f(x):
        return function(x[:, None] - K[:, 0]).sum(1)

    assert fuse(f).explain(Q[:, 0]).plans
    assert_close(*(jax.jit(derivative(own, order))(Q[:, 0]) for own in (fuse(f), f)))


def test_any_order_in_a_kernel():
    @intent.kernel
    def kernel(x: I.In[I.f32, ("N",)], y: I.Out[I.f32, ("N",)]):
        y[:] = I.from_jax(jax.nn.softplus)(x[:])

    functions = kernel.options(backend="reference"), jax.nn.softplus
    assert_close(*(jax.jit(derivative(own, 4))(Q[:, 0]) for own in functions))


@pytest.mark.slow
@pytest.mark.parametrize("calls_itself", [True, False])
@pytest.mark.parametrize("first", [lambda f: derivative(f, 1), lambda f: jax.grad(lambda q: f(q).sum())])
def test_a_second_derivative_sees_the_value_as_the_rule_computed_it(first, calls_itself):
    f = on_pairs(custom(jnp.tanh, lambda f, x, t: (f(x) if calls_itself else jnp.tanh(x), t * x)))
    assert fuse(f).explain(Q).plans
    assert_same(first(fuse(f)), first(f), Q)


@pytest.mark.parametrize(
    "rule, reason",
    [
        (lambda f, x, t: (x, jnp.clip(t, -0.1, 0.1)), "not linear"),
        (lambda f, x, t: (x, t + 1), "not linear"),
        (lambda f, x, t: (x, t * t), "not linear"),
        (lambda f, x, t: (x, x / t), "not linear"),
        (lambda f, x, t: (x, jnp.where(x > 0, t, 1)), "not linear"),
        (lambda f, x, t: (x, x), "not linear"),
        (lambda f, x, t: jax.jvp(jax.nn.sigmoid, [x], [t]), "the value in another way"),
        (lambda f, x, t: (x, t - t.mean()), "not elementwise"),
    ],
)
def test_a_rule_that_cannot_be_followed_stays_with_xla(rule, reason):
    f = on_pairs(custom(lambda x: x, rule))
    assert reason in fuse(f).explain(Q).declined[0].reason
    for found, expected in zip(*(jax.jit(functools.partial(jax.jvp, own))([Q], [T]) for own in (fuse(f), f))):
        assert_close(found, expected)


def test_equal_values_with_other_rules_share_no_kernel():
    for factor in (2, 3):
        f = on_pairs(custom(lambda x: x, lambda f, x, t: (f(x), t * factor)))
        assert_same(fuse(f), f, Q)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def counting(order, factor, x):
    return jnp.exp(x)


@counting.defjvp
def _(order, factor, x, t):
    return counting(order, factor, *x), t[0] * counting(order + 1, factor, *x) * (factor if order == 4 else 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, order",
    [
        (scaled_by, 5),
        (lambda factor: functools.partial(counting, 1, factor), 4),
        (lambda factor: jax.vmap(jax.jit(functools.partial(counting, 1, factor))), 4),
    ],
    ids=["closure", "argument", "mapped"],
)
def test_rules_that_differ_only_in_a_late_order_share_no_kernel(family, order):
    def f(x):
        return jnp.stack([family(factor)(x[:, None] - K[:, k]).sum(1) for k, factor in enumerate((2, 3))])

    assert "2 regions in 2 kernels" in str(fuse(f).explain(Q[:, 0]))
    assert_close(*(jax.jit(derivative(own, order))(Q[:, 0]) for own in (fuse(f), f)))


@pytest.mark.parametrize(
    "function",
    [jax.nn.relu, jax.nn.softplus, jax.vmap(jax.nn.softplus), lambda x: scaled_by(2)(x), lambda x: counting(1, 2, x)],
)
def test_equal_rules_share_a_kernel(function):
    f = on_pairs(function)
    assert "2 regions in 1 kernel" in str(fuse(lambda q, t: (f(q), f(t))).explain(Q, T))


def test_an_infinite_slope_stays_with_its_own_operand():
    product = custom(jnp.multiply, lambda f, x, y, s, t: (f(x, y), s * y + t / y))

    def f(q):
        return product(q @ K.T, jnp.arange(256.0)).sum()

    assert fuse(f).explain(Q).plans
    assert_close(jax.grad(fuse(f))(Q), jax.grad(lambda q: (q @ K.T * jnp.arange(256.0)).sum())(Q))


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [custom(lambda x, w: jnp.tanh(x) * w, lambda f, x, w, s, t: (f(x, w), s * w)), jnp.logaddexp]
)
def test_concatenated_pairs_beside_a_vector(function):
    def f(q, w):
        return jax.nn.relu(function(jnp.concatenate([q @ K.T, q @ q.T], 1), w)).mean(1)

    assert_same(fuse(f), f, Q, *normal((512,)))


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (jnp.clip(cotangent, -0.1, 0.1),))


@pytest.mark.parametrize(
    "f",
    [
        on_pairs(clipped),
        lambda q: clipped(on_pairs(jnp.tanh)(clipped(q))),
        lambda q: jax.nn.softmax(clipped(jnp.concatenate([q @ K.T, q @ q.T], 1))) @ jnp.tile(T, (2, 1)),
        lambda q: on_pairs(lambda s: s - clipped(s.max(1, keepdims=True)))(q),
        on_pairs(custom(clipped, lambda f, x, t: (f(x), t))),
    ],
)
def test_a_custom_vjp_keeps_its_value_and_its_cotangent(f):
    assert_same(fuse(f), f, Q)


@pytest.mark.slow
def test_a_later_step_sees_the_value_as_the_rule_computed_it():
    function = custom(jnp.tanh, lambda f, x, t: (jnp.tanh(x), t * x))

    def f(q):
        return function(q @ K.T).mean(1)

    def gradient(f):
        return jax.grad(lambda q: jnp.sin(f(q)).sum())

    assert_same(gradient(fuse(f)), gradient(f), Q)


def settled(pulls):
    """Its loop finds each row's best score, by which its backward pass finds the column again."""

    def forward(x, y):
        first = jnp.zeros(len(x))
        before, top = jax.lax.fori_loop(0, 3, lambda _, v: (v[1], (x @ y.T - v[1] / 2).max(1)), (first, first))
        return top, (x, y, before, top)

    def backward(saved, change):
        pulls.append(change)
        x, y, before, top = saved
        weights = change[:, None] * (x @ y.T - before / 2 == top[:, None])
        return weights @ y, weights.T @ x

    function = jax.custom_vjp(lambda x, y: forward(x, y)[0])
    function.defvjp(forward, backward)
    return function


def test_a_forward_pass_that_only_xla_may_compute_runs_once():
    f = settled([])
    fused = intent.fuse(f, prefer="memory")
    assert_same(fused, f, Q, K)
    steps = (jax.jit(jax.value_and_grad(lambda q: own(q, K).sum())).lower(Q).as_text() for own in (fused, f))
    assert [text.count("stablehlo.while") for text in steps] == [1, 1]


def test_a_backward_pass_that_no_cotangent_reaches_is_not_traced():
    solve = settled(pulls := [])

    def f(q, k):
        return jax.lax.stop_gradient(solve(q, k)) @ q

    assert_same(intent.fuse(f, prefer="memory"), f, Q, K)
    assert temporary_bytes(f, (4096, 4), (4096, 4)) < 4096**2 and not pulls
