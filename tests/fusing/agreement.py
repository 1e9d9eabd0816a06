import jax
import jax.numpy as jnp
import numpy as np
from fuzz.slow import QUICKLY

import intent


def normal(*shapes):
    generator = np.random.default_rng(0)
    return [jnp.asarray(generator.standard_normal(shape, np.float32)) for shape in shapes]


def with_gradients(f, *arrays, compiler_options=None):
    def total(*own):
        results = jax.tree.leaves(f(*own))
        return sum(jnp.sin(y).sum() for y in results), results

    gradient = jax.grad(total, range(len(arrays)), has_aux=True)
    return jax.tree.leaves(jax.jit(gradient, compiler_options=compiler_options)(*arrays))


def assert_same(f, g, *arrays, tolerance=2e-4, is_interpreted=False):
    """`g` only gives the answer, so XLA never optimises it. Nor does it optimise an interpreter."""
    ours = with_gradients(f, *arrays, compiler_options=QUICKLY if is_interpreted else None)
    for found, expected in zip(ours, with_gradients(g, *arrays, compiler_options=QUICKLY), strict=True):
        assert found.dtype == expected.dtype
        found, expected = np.float32(found), np.float32(expected)
        np.testing.assert_allclose(found, expected, atol=tolerance * max(np.abs(expected).max(), 1), equal_nan=False)


def assert_agrees(f, *arrays, options=None, tolerance=2e-4):
    fused = intent.fuse(f, options=options)
    assert_same(fused, f, *arrays, tolerance=tolerance, is_interpreted=bool(options and options.get("interpret")))
    return fused.explain(*arrays)


def temporary_bytes(f, *shapes):
    """Of the fused function with its gradient."""
    fused, arrays = intent.fuse(f), [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    gradient = jax.jit(jax.grad(lambda *x: sum(y.sum() for y in jax.tree.leaves(fused(*x))), range(len(shapes))))
    return gradient.lower(*arrays).compile().memory_analysis().temp_size_in_bytes
