"""Native code for programs that work on bits: denormals, and long chains of hashing."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.instructions import assembly
from numpy.testing import assert_array_equal

import intent
import intent.language as I
from lowering.backends.native import backend
from lowering.backends.native.denormals import makes_denormals
from lowering.cpus import CPUS

FP4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
CODES = np.arange(64 * 64).reshape(64, 64) % 7


@intent.kernel
def decode(bits: I.In["T", ("N", "M")], y: I.Out[I.f32, ("N", "M")], FLOAT: I.Constexpr):
    y[...] = I.cast(I.bitcast(bits[...], FLOAT), I.f32) * 2.0**126


@pytest.mark.parametrize(("word", "dtype", "shift"), [(np.uint16, I.bf16, 6), (np.int32, I.f32, 22)])
def test_floats_made_from_bits_may_be_denormal(word, dtype, shift):
    def both(bits, tiny):
        decoded = decode(bits, dtype)
        return decoded, (decoded[0, 2] * tiny) * tiny

    decoded, flushed = jax.jit(both)(CODES.astype(word) << shift, np.float32(1e-20))
    assert_array_equal(decoded, FP4[CODES])
    assert flushed == 0  # XLA's own code has its mode back


def test_a_denormal_operand_of_a_product_counts():
    @intent.kernel
    def product(x: I.In[I.bf16, (64, 64)], bits: I.In[I.u16, (64, 64)], y: I.Out[I.f32, (64, 64)]):
        y[...] = (x @ I.bitcast(bits[...], I.bf16)) * 2.0**100

    x = jnp.asarray(np.eye(64) * 2.0**26, jnp.bfloat16)
    assert_array_equal(product(x, CODES.astype(np.uint16) << 6), FP4[CODES])


def test_a_mantissa_under_a_fixed_exponent_needs_no_change_of_mode():
    @intent.kernel
    def uniform(bits: I.In[I.u32, (64,)], y: I.Out[I.f32, (64,)]):
        y[:] = I.bitcast(bits[:] >> 9 | 0x3F800000, I.f32) - 1

    assert not makes_denormals(uniform.lower(np.zeros(64, np.uint32)).program)


def test_a_sort_changes_the_mode_only_for_floats_that_were_made_from_bits():
    @intent.kernel
    def ordered(x: I.In["T", ("N", "M")], y: I.Out[I.f32, ("N", "M")]):
        y[...] = I.sort(I.bitcast(x[...], I.f32), axis=1) * 2.0**126

    codes = CODES.reshape(4, -1)
    assert_array_equal(ordered(codes.astype(np.int32) << 22), np.sort(FP4[codes]))
    assert not makes_denormals(ordered.lower(FP4[codes]).program)


@pytest.mark.parametrize("target", CPUS)
def test_every_processor_changes_its_mode(target):
    ((_, code),) = backend.code(decode.options(target=target).lower(CODES.astype(np.int32), I.f32).program)
    text = assembly(code.text, CPUS[target]).lower()
    assert text.count("ldmxcsr") + text.count("msr\tfpcr") == 2


_EXTREMES_OF_HASHES = """
import jax, numpy as np, intent, intent.language as I

def hashed(a, b):
    for k in range(40):
        a = a + b
        b = (b << 13 | b >> 19) ^ a
    return b

@intent.kernel
def extremes(a: I.In[I.u32, (48,)], b: I.In[I.u32, (64,)], out: I.Out[I.f32, (5, 48)]):
    def noise(seed):
        return I.cast(hashed(a[:][:, None] + seed, b[:][None, :]) >> 8, I.f32)

    out[0], out[1] = noise(0).max(1), noise(1).min(1)
    out[2], out[3] = I.cast(noise(2).argmax(1), I.f32), I.cast(noise(3).argmin(1), I.f32)
    for i in I.parallel(2):
        state = a[i]
        for j in I.domain(0, 64):
            state = I.select(b[j] % 2 == 0, hashed(state, b[j]), state + 1)
        out[4, i] = I.cast(state >> 8, I.f32)

a, b = np.arange(48, dtype=np.uint32), np.arange(64, dtype=np.uint32) * 77
np.testing.assert_array_equal(extremes(a, b), extremes.options(backend="reference")(a, b))

def best(q, k, key):
    return (q @ k.T + jax.random.gumbel(key, (256, 512))).max(1)

arrays = np.ones((256, 16), np.float32), np.ones((512, 16), np.float32), jax.random.key(1)
np.testing.assert_allclose(intent.fuse(best)(*arrays), best(*arrays), rtol=1e-5)
"""


@pytest.mark.slow
def test_extremes_of_hashes_compile(tmp_path):
    """In a process of its own, since nothing can interrupt LLVM. The fault would take years."""
    (tmp_path / "hashes.py").write_text(_EXTREMES_OF_HASHES)
    subprocess.run([sys.executable, tmp_path / "hashes.py"], check=True, timeout=300)
