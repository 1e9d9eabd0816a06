"""Ranks, empty arrays and wrong arguments."""

import jax
import numpy as np
import pytest

import intent
import intent.language as I
from intent import ops

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4) / 8


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3), (2, 1, 2, 1, 3, 2)], ids=str)
def test_any_rank(shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    np.testing.assert_array_equal(ops.relu(x), np.maximum(x, 0))
    np.testing.assert_allclose(ops.sum(x), x.sum(), atol=1e-5)
    if shape:
        np.testing.assert_allclose(ops.softmax(x), np.exp(x) / np.exp(x).sum(-1, keepdims=True), 1e-5)


def test_numbers_are_weak_and_do_not_recompile():
    half = X.astype(np.float16)
    assert ops.add(half, 0.5).dtype == jax.jit(ops.add)(half, 0.5).dtype == np.float16
    assert str(ops.add.lower(half, 0.5)) == str(ops.add.lower(half, 2.5))


def test_operators_inline_into_kernels():
    @intent.kernel
    def kernel(x: I.In[I.f32, (2, 3, 4)], out: I.Out[I.f32, (2, 3, 4)]):
        out[...] = ops.softmax(ops.gelu(x))

    np.testing.assert_allclose(kernel(X), jax.nn.softmax(jax.nn.gelu(X)), 1e-5)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ops.relu([1.0]), "relu: 'x' must be a JAX or NumPy array"),
        (lambda: ops.relu(X, 1), "relu: too many"),
        (lambda: ops.relu(X, options="xla"), "'options' must be a mapping"),
        (lambda: ops.add(X, X[..., :3]), "add: shapes .* do not broadcast"),
        (lambda: ops.add(X, 2**70), "'b' is .* too large"),
        (lambda: ops.softmax(X, 3), "softmax: axis 3 does not exist"),
        (lambda: ops.softmax(X, X), "'axis' must be a Python value"),
        (lambda: ops.compare(X, X, "lt"), "'relation' must be one of"),
        (lambda: ops.layer_norm(X, X[0, :, 0]), r"'weight' must have shape \(4,\)"),
        (lambda: ops.group_norm(X, 3), "'groups' must divide the 4 channels"),
        (lambda: ops.argmax(X[:0], 0), "'x' is empty"),
        (lambda: ops.narrow(X, 1, 2, 2), "leave an axis of 3"),
        (lambda: ops.concatenate([]), "'xs' must be a list"),
        (lambda: ops.rotary(X, channels=3), "'channels' must be even"),
        (lambda: ops.rotary(X[0], np.zeros((5, 3), np.int32)), "'positions' has shape"),
        (lambda: ops.matmul(X, X), "matmul: cannot contract"),
        (lambda: ops.grouped_matmul(X[0], X, np.ones(2, np.int32)), r"\[M, K\], \[G, K, N\] and \[G\]"),
        (lambda: ops.quantize(X, X[0, 0], axis=1), r"'scale' must be a scalar or of shape \(3,\)"),
        (lambda: ops.int8_matmul(X, X), "'a' must be i8"),
        (lambda: ops.max_pool(X, (2, 2)), "'window' must be"),
        (lambda: ops.convolution(X, np.ones((2, 4, 1), np.float32), padding="full"), "'padding' must be"),
    ],
)
def test_wrong_arguments(call, words):
    with pytest.raises(intent.IntentError, match=words):
        call()
