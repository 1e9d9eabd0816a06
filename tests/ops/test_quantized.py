import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.everywhere import BACKENDS

from intent import IntentError, ops
from tests.nn.dense import assert_close, assert_same_function, normal

WEIGHTS, X = normal((130, 100), (2, 3, 100))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.slow
def test_each_weight_is_near_its_level(bits):
    weights = WEIGHTS * np.logspace(-25, 25, 130, dtype=np.float32)[:, None]
    weights[5] = 0
    packed = ops.quantize_weights(weights, bits, group_size=16)
    steps = np.abs(np.pad(weights, [(0, 0), (0, 12)])).reshape(130, -1, 16).max(2).repeat(16, 1)[:, :100] / 2 ** (
        bits - 1
    )
    errors = np.abs(packed.dequantized() - weights)
    assert (errors <= steps * (1.01 if bits == 8 else 2.5)).all() and errors.mean() < 0.3 * steps.mean()
    assert packed.levels.nbytes == 192 * 112 * bits // 8
    np.testing.assert_array_equal(packed.dequantized(np.array([[129, 3]])), packed.dequantized()[np.array([[129, 3]])])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.slow
def test_the_product_and_its_gradients(bits, backend):
    packed = ops.quantize_weights(WEIGHTS, bits)
    options = {"backend": backend, "interpret": backend in ("gpu", "tpu"), "precision": "highest"}
    assert_same_function(
        lambda x, scales: ops.quantized_linear(x, dataclasses.replace(packed, scales=scales), options=options),
        lambda x, scales: x @ dataclasses.replace(packed, scales=scales).dequantized().T,
        *(X, packed.scales),
    )


def test_one_row_no_rows_many_rows_and_f16():
    packed = ops.quantize_weights(WEIGHTS, 4)
    for x in (X[0, 0], X[:0], normal((300, 100))[0]):
        assert_close(ops.quantized_linear(x, packed), x @ packed.dequantized().T)
    found = jax.vmap(ops.quantized_linear, (0, None))(X.astype(jnp.float16), packed)
    assert found.dtype == jnp.float16
    assert_close(found, X @ packed.dequantized().T, 2e-3)


def test_a_weight_that_is_not_finite_shows_in_its_output():
    weights = WEIGHTS.copy()
    weights[3, 7], weights[9, 0] = np.nan, np.inf
    for bits in (4, 8):
        found = ops.quantized_linear(X[0, 0], ops.quantize_weights(weights, bits))
        assert np.flatnonzero(~np.isfinite(found)).tolist() == [3, 9]


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda: ops.quantize_weights(X), r"'weights' must be floats of the shape \[outputs, inputs\]"),
        (lambda: ops.quantize_weights(WEIGHTS, 3), "'bits' must be 4 or 8"),
        (lambda: ops.quantize_weights(WEIGHTS, 4, 12), "'group_size' must be a positive multiple of 8"),
        (lambda: ops.quantized_linear(X, WEIGHTS), "'weights' must come from quantize_weights"),
        (lambda: ops.quantized_linear(X.mT, ops.quantize_weights(WEIGHTS)), r"'x' must be floats \[\.\.\., 100\]"),
    ],
)
def test_bad_arguments(call, match):
    with pytest.raises(IntentError, match=match):
        call()


@pytest.mark.slow
def test_rows_count_from_the_end_and_must_exist():
    packed = ops.quantize_weights(WEIGHTS)
    whole, rows = np.asarray(packed.dequantized()), np.int8([-1, -128, 5])
    np.testing.assert_array_equal(packed.dequantized(rows), whole[rows])
    found = jax.jit(packed.dequantized)(np.int32([-130, 129, -131, 130, 500]))
    np.testing.assert_array_equal(found, [whole[0], whole[129], *np.full((3, 100), np.nan)])
    for wrong in (130, [0, -131], np.array([2**32]), [0.5]):
        with pytest.raises(IntentError, match="'rows'"):
            packed.dequantized(wrong)


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_a_channel_of_zeros_has_the_scale_zero(backend):
    x, options = np.float32([[127, 0, 254], [-5, 0, 2]]), {"backend": backend}
    scale = np.abs(x).max(0) / 127
    np.testing.assert_array_equal(ops.fake_quantize(x, scale, options=options), x)
    np.testing.assert_array_equal(ops.quantize(x, scale, -3, options=options), [[124, -3, 124], [-8, -3, -2]])


@pytest.mark.slow
def test_tiny_inputs_count_with_four_bits():
    packed, sizes = ops.quantize_weights(WEIGHTS, 4), np.float32([1, 1e-18, 1e-20, 1e-33])[:, None]
    assert_close(ops.quantized_linear(X[0, 0] * sizes, packed) / sizes, np.tile(packed.dequantized() @ X[0, 0], (4, 1)))
