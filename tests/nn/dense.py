"""Dense formulas in plain JAX, which share nothing with the kernels, and ways to compare against them."""

import jax
import jax.numpy as jnp
import numpy as np

REFERENCE = {"backend": "reference", "chunk": 4}
SMALL_BLOCKS = {"tile": 16, "chunk": 16}
BACKENDS = ("reference", "xla", "native")


def normal(*shapes, dtype=np.float32, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.standard_normal(shape).astype(dtype) for shape in shapes]


def attention(q, k, v, visible=True, change=lambda scores: scores, scale=None):
    """The output and the log-sum-exp, on [B, H, N, D]."""
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = change(jnp.einsum("bhid,bhjd->bhij", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale))
    scores = jnp.where(visible, scores, -jnp.inf)
    seen = (scores != -jnp.inf).any(axis=-1, keepdims=True)
    scores = jnp.where(seen, scores, 0)
    output = jnp.where(seen, jax.nn.softmax(scores) @ v, 0)
    return output, jnp.where(seen[..., 0], jax.nn.logsumexp(scores, axis=-1), -jnp.inf)


def assert_close(found, expected, tolerance=2e-5):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for own, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert np.shape(own) == np.shape(other)
        own, other = np.asarray(own, np.float64), np.asarray(other, np.float64)
        size = np.abs(other[np.isfinite(other)]).max(initial=1)
        np.testing.assert_allclose(own, other, rtol=tolerance, atol=tolerance * size, equal_nan=False)


def _cotangents(outputs):
    return jax.tree.map(lambda x: normal(x.shape, seed=x.size)[0].astype(x.dtype), outputs)


def with_gradients(function, *arrays):
    """The outputs, and the gradients of a fixed random sum of them."""

    def run(*arrays):
        outputs, pull_back = jax.vjp(function, *arrays)
        return outputs, pull_back(_cotangents(outputs))

    # At these sizes, compiling takes all the time.
    return jax.jit(run, compiler_options={"xla_backend_optimization_level": 0})(*arrays)


def assert_same_function(function, formula, *arrays, tolerance=5e-5):
    """Values and gradients agree. Returns the function's."""
    found = with_gradients(function, *arrays)
    assert_close(found, with_gradients(formula, *arrays), tolerance)
    return found


def assert_finite_differences(found, formula, *arrays):
    """The gradients from `with_gradients` give the formula's slope in f64, along a random direction for each array."""
    outputs, gradients = found
    weights = jax.tree.leaves(_cotangents(outputs))
    with jax.enable_x64():
        wide, compiled = [np.asarray(x, np.float64) for x in arrays], jax.jit(formula)
        for n, gradient in enumerate(gradients):
            (direction,) = normal(wide[n].shape, dtype=np.float64, seed=100 + n)

            def moved(step):
                results = jax.tree.leaves(compiled(*wide[:n], wide[n] + step * direction, *wide[n + 1 :]))
                return sum(np.vdot(np.asarray(x), weight.astype(np.float64)) for x, weight in zip(results, weights))

            slope = (moved(1e-6) - moved(-1e-6)) / 2e-6
            gradient = np.asarray(gradient, np.float64)
            np.testing.assert_allclose(np.vdot(gradient, direction), slope, atol=1e-4 * np.linalg.norm(gradient) + 1e-7)
