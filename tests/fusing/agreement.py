import jax
import jax.numpy as jnp
import numpy as np

import intent


def normal(*shapes):
    generator = np.random.default_rng(0)
    return [jnp.asarray(generator.standard_normal(shape, np.float32)) for shape in shapes]


def with_gradients(f, *arrays):
    def total(*own):
        results = jax.tree.leaves(f(*own))
        return sum(jnp.sin(y).sum() for y in results), results

    return jax.tree.leaves(jax.jit(jax.grad(total, range(len(arrays)), has_aux=True))(*arrays))


def assert_same(f, g, *arrays, tolerance=2e-4):
    for found, expected in zip(with_gradients(f, *arrays), with_gradients(g, *arrays), strict=True):
        assert found.dtype == expected.dtype
        found, expected = np.float32(found), np.float32(expected)
        np.testing.assert_allclose(found, expected, atol=tolerance * max(np.abs(expected).max(), 1), equal_nan=False)


def assert_agrees(f, *arrays, options=None, tolerance=2e-4):
    fused = intent.fuse(f, options=options)
    assert_same(fused, f, *arrays, tolerance=tolerance)
    return fused.explain(*arrays)


def temporary_bytes(f, *shapes):
    """Of the fused function with its gradient."""
    fused, arrays = intent.fuse(f), [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    gradient = jax.jit(jax.grad(lambda *x: sum(y.sum() for y in jax.tree.leaves(fused(*x))), range(len(shapes))))
    return gradient.lower(*arrays).compile().memory_analysis().temp_size_in_bytes
