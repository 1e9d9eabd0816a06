"""A library's own primitive, whose rules and evaluation call JAX, as those of Lineax's linear solve do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing.agreement import normal
from jax import lax

import intent
from lowering.jax_internals import Primitive, ad, batching, mlir

(X,) = normal((24, 2))


def iterated(a, b):
    """Solves x + a @ x = b, as a solver would: from zeros, until every residual is small. No rule can transpose it."""

    def step(state):
        x = state[0] + state[1]
        return x, lax.cond(x[0] > 0, lambda: b - x - a @ x, lambda: -a @ state[1])

    zeros = jnp.zeros_like(b)
    return lax.while_loop(lambda state: (abs(state[1]) > 1e-6 * abs(b).max()).any(), step, (zeros, b - a @ zeros))[0]


def solver(impl):
    def jvp(primals, tangents):
        x, (da, db) = solve.bind(*primals), map(ad.instantiate_zeros, tangents)
        return x, solve.bind(primals[0], db - da @ x)

    solve = Primitive("solve")
    solve.def_impl(impl)
    solve.def_abstract_eval(lambda a, b: b)
    mlir.register_lowering(solve, mlir.lower_fun(iterated, multiple_results=False))
    ad.primitive_jvps[solve] = jvp
    ad.primitive_transposes[solve] = lambda change, a, b: [None, solve.bind(a.T, change)]
    batching.primitive_batchers[solve] = lambda arrays, dims: (jax.vmap(iterated, dims)(*arrays), 0)
    return solve.bind


def fit(solve):
    return lambda scale, x: jnp.sin(solve(jnp.tanh(scale * x @ (x + 1).T) / (2 * len(x)), x[:, 0] * scale)).sum()


@pytest.mark.parametrize(
    "transform",
    [
        jax.value_and_grad,
        lambda f: jax.jacfwd(jax.jacfwd(f)),
        lambda f: lambda s, x: jax.vmap(f, (0, None))(s[None], x),
    ],
    ids=["gradient", "second derivative", "mapped"],
)
def test_it_is_entered_and_keeps_its_rules(transform):
    fused = intent.fuse(fit(solver(iterated)), prefer="memory", options={"backend": "xla"})
    exact = fit(lambda a, b: jnp.linalg.solve(a + jnp.eye(len(a)), b))
    found, expected = (jax.jit(transform(f))(jnp.float32(0.7), X) for f in (fused, exact))
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_its_gradient_takes_linear_memory():
    gradient = jax.jit(jax.grad(intent.fuse(fit(solver(iterated)), prefer="memory"), (0, 1)))
    compiled = gradient.lower(0.7, jax.ShapeDtypeStruct((4096, 2), np.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 << 20


def test_one_that_evaluates_itself_in_numpy_stays_with_xla():
    fused = intent.fuse(fit(solver(lambda a, b: np.linalg.solve(a + np.eye(len(a)), b))), prefer="memory")
    (declined,) = fused.explain(0.7, jax.ShapeDtypeStruct((1024, 2), np.float32)).declined
    assert "'solve'" in declined.reason


def test_explain_says_that_a_matrix_is_stored_for_speed():
    fused = intent.fuse(fit(solver(iterated)), options={"target": "avx512"})
    (declined,) = fused.explain(0.7, jax.ShapeDtypeStruct((512, 32), np.float32)).declined
    assert "prefer='memory'" in declined.advice
