"""64-bit scalar parameters outside JAX's x64 mode."""

import pickle

import jax
import numpy as np
import pytest

import intent
import intent.language as I


def words(out: I.Out[I.u32, (3, 2)], a: I.u64, b: I.i64, c: I.f64):
    bits = I.stack([a, I.bitcast(b, I.u64), I.bitcast(c, I.u64)])
    out[...] = I.join(I.cast(bits, I.u32), I.cast(bits >> 32, I.u32))


def expected(a, b, c):
    return np.stack([np.array([x], dtype).view(np.uint32) for x, dtype in ((a, "u8"), (b, "i8"), (c, "f8"))])


@pytest.mark.parametrize("numbers", [(2**64 - 1, -(2**63), 1e300), (2**40 + 3, -1, 0.1), (np.uint8(7), True, 3)])
def test_every_bit_arrives(run, numbers):
    np.testing.assert_array_equal(run(words, *numbers), expected(*numbers))


def test_traced_scalars_are_widened():
    kernel, a, b, c = intent.kernel(words), np.uint32([2**32 - 1, 1]), np.int32([-5, 5]), np.float32([0.5, 0.1])
    np.testing.assert_array_equal(jax.jit(jax.vmap(kernel))(a, b, c), list(map(expected, a, b, c)))
    np.testing.assert_array_equal(jax.jit(kernel)(3, a[0], 2), expected(3, a[0], 2))


def test_a_traced_f64_has_a_gradient():
    @intent.kernel
    def squared(out: I.Out[I.f32, ()], x: I.f64):
        out[()] = I.cast(x * x, I.f32)

    assert jax.grad(squared)(3.0) == 6


def test_a_plan_takes_the_numbers_too():
    plan = intent.kernel(words).lower(jax.ShapeDtypeStruct((), np.uint64), 0, 0.0)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(plan))(2**50, -3, 0.1), expected(2**50, -3, 0.1))


@pytest.mark.parametrize("numbers", [(-1, 0, 0), (2**64, 0, 0), (0.5, 0, 0), (np.zeros(2, np.uint32), 0, 0)])
def test_what_does_not_fit_is_refused(numbers):
    with pytest.raises(intent.IntentError, match="'a' must be a scalar u64"):
        intent.kernel(words)(*numbers)
