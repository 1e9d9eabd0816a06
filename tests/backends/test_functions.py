"""Functions of floats on every back end, against formulas in f64, on hostile numbers past one tile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.everywhere import BACKENDS, on

import intent
import intent.language as I

SIZES = [0, 1e-30, 1e-4, 0.3, 0.99, 1, 1.01, 2.5, 7, 1e4, 1e30, np.inf]
NUMBERS = np.array([*SIZES, *(-float(size) for size in SIZES), np.nan], np.float32)
A, B = (own.ravel() for own in np.meshgrid(NUMBERS, NUMBERS))


def shares(wins, a, b):
    first = np.where(a == b, 0.5, wins | np.isnan(b))
    return first, 1 - first


FORMULAS = {
    "fmax": (I.fmax, np.fmax, lambda a, b: shares(a > b, a, b)),
    "fmin": (I.fmin, np.fmin, lambda a, b: shares(a < b, a, b)),
    "atan": (lambda a, b: I.atan(a), lambda a, b: np.arctan(a), lambda a, b: (1 / (1 + a * a), np.zeros_like(b))),
    "atan2": (I.atan2, np.arctan2, lambda a, b: (b / (a * a + b * b), -a / (a * a + b * b))),
}


def kernel_of(function, dtype=I.f32):
    @intent.kernel
    def applied(a: I.In[dtype, ("N",)], b: I.In[dtype, ("N",)], y: I.Out[dtype, ("N",)]):
        y[:] = function(a[:], b[:])

    return applied


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", FORMULAS)
def test_values_and_derivatives(name, backend):
    function, value, partials = FORMULAS[name]
    found, pull = jax.vjp(on(backend, kernel_of(function), tile=128), A, B)
    with np.errstate(all="ignore"):
        expected, slopes = (own(A.astype(float), B.astype(float)) for own in (value, partials))
    np.testing.assert_allclose(found, expected, 4e-7, 1e-37)
    if name.startswith("atan"):  # of two zeros, fmax may give either
        assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()
    for own, slope in zip(pull(jnp.ones_like(found)), slopes):
        is_defined = ~np.isnan(slope) & ~np.isnan(expected)
        np.testing.assert_allclose(own[is_defined], slope[is_defined], 1e-6, 1e-37)


@pytest.mark.parametrize("backend", BACKENDS)
def test_16_bit_floats_and_constants(backend):
    a, b = A.astype(jnp.bfloat16), B.astype(jnp.bfloat16)
    found = on(backend, kernel_of(lambda a, b: I.atan2(I.fmax(a, 0.5), I.fmin(I.nan, b)), I.bf16))(a, b)
    expected = np.arctan2(np.fmax(a.astype(float), 0.5), b.astype(float))
    np.testing.assert_allclose(np.asarray(found, float), expected, 2**-8, 1e-37)


def test_integers_keep_their_type():
    a, b = np.int32([-3, 2**31 - 1]), np.int32([4, 2**31 - 2])
    assert kernel_of(I.fmax, I.i32)(a, b).tolist() == [4, 2**31 - 1]


@pytest.mark.slow
@pytest.mark.parametrize("emitter", ["triton", "mosaic"])
def test_beside_products_on_a_gpu(emitter):
    """A shortcut there trusts a NaN to reach the result, and `fmax` drops one."""

    @intent.kernel
    def mixed(x: I.In[I.bf16, ("N", "D")], bias: I.In[I.f32, ("N",)], y: I.Out[I.bf16, ("N", "D")]):
        def summarize(keys, own):
            scores = I.matmul(x[...], keys, transpose_rhs=True, acc_dtype=I.f32)
            floored = I.fmin(I.fmax(scores + own[None, :], -1.0), scores + 2)
            return (I.atan(floored) + I.atan2(scores, floored - 9) * 0.1) @ keys

        y[...] = I.cast(I.region_fold((x[...], bias[:]), 0, summarize, I.add, 0.0), I.bf16)

    rng = np.random.default_rng(0)
    x, bias = (rng.integers(-4, 5, (192, 64)) / 8 + 1 / 32).astype(jnp.bfloat16), rng.choice(NUMBERS, 192)
    kernel = mixed.options(backend="gpu", target="h100", emitter=emitter, tile=64, chunk=64)
    expected = np.asarray(mixed.options(backend="reference")(x, bias), float)
    np.testing.assert_allclose(np.asarray(kernel.options(interpret=True)(x, bias), float), expected, 0.02, 0.1)
    is_mosaic = emitter == "mosaic" and jax.__version_info__ >= (0, 11)
    assert np.isfinite(expected).all()
    assert ("mosaic" in kernel.lower(x, bias).settings.get("emitters", "")) == is_mosaic
