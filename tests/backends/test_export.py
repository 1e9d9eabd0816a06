"""`jax.export`, as docs/accelerators.md describes it."""

import jax
import numpy as np
import pytest
from backends.kernels import normal, product

import intent
import intent.language as I

A, B = normal(40, 24), normal(24, 33)


def test_on_a_cpu_with_the_xla_back_end():
    exported = jax.export.export(jax.jit(product.options(backend="xla")))(A, B)
    np.testing.assert_allclose(exported.call(A, B), A @ B, atol=1e-5)
    assert "custom_call" not in exported.mlir_module()


def test_native_code_does_not_leave_its_process():
    with pytest.raises(ValueError, match="custom call"):
        jax.export.export(jax.jit(product.options(backend="native")))(A, B)


def test_for_a_gpu():
    unchecked = [jax.export.DisabledSafetyCheck.custom_call("__gpu$xla.gpu.ptx")]
    exported = jax.export.export(jax.jit(product), platforms=["cuda"], disabled_checks=unchecked)(A, B)
    assert ".visible .entry intent_product" in exported.mlir_module()


def test_for_a_tpu():
    assert "tpu_custom_call" in jax.export.export(jax.jit(product), platforms=["tpu"])(A, B).mlir_module()


@pytest.mark.parametrize("other", ["cuda", "tpu"])
def test_for_several_platforms(other):
    @intent.kernel
    def weights(a: I.In[I.f32, ("M", "K")], b: I.In[I.f32, ("K", "N")], out: I.Out[I.f32, ("M", "N")]):
        out[...] = I.softmax(a @ b, 1)

    exported = jax.export.export(jax.jit(weights.options(backend="xla")), platforms=[other, "cpu"])(A, B)
    np.testing.assert_allclose(exported.call(A, B), jax.nn.softmax(A @ B), atol=1e-5)
