"""What is particular to the GPU back end."""

import re
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.kernels import flagged, normal, product

import intent
import intent.language as I
from intent.doctor.workloads import workloads
from lowering.backends import dispatch
from lowering.backends.gpu import backend as gpu
from lowering.devices import GPUS


def test_the_inner_loop_does_each_thing_once():
    source = flagged.options(backend="gpu").lower(*[jax.ShapeDtypeStruct((1024, 64), np.float16)] * 3).source
    loop = re.search(r"( +)for chunk .*\n((\1 .*\n)+)", source)[2]
    # As in a kernel written by hand: scores and values; weights and one rescale; keys and values.
    assert [loop.count(call) for call in ("tl.dot(", "_exp2(", "tl.load(")] == [2, 2, 2]
    assert "input_precision" not in loop and "tl.float16" in loop


def test_an_unbounded_operand_is_not_rounded_to_f16():
    a, b = normal(16, 16) * 1e6, normal(16, 16, dtype=np.float16)
    np.testing.assert_allclose(
        product.options(backend="gpu", interpret=True)(a, b), a @ b, atol=2**-10 * np.abs(a @ b).max()
    )


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.slow
def test_blocks_fit_the_device(device):
    plan = flagged.options(target=device).lower(*[jax.ShapeDtypeStruct((1 << 16, 256), jnp.bfloat16)] * 3)
    assert plan.backend == "gpu"
    assert all(0 < own.resources.shared_memory <= GPUS[device].shared_memory for own in gpu.kernels_of(plan.program))


def test_gradients_are_stored_in_their_final_type():
    _, backward = workloads(256, 64, 2, jnp.bfloat16)["nn/causal"].plans({"target": "h100"}, gradients=True)
    assert [buffer.dtype.name for buffer in backward.outputs] == ["bf16"] * 3


def triton_text(kernel, *arguments):
    """Compiles for CUDA, which the interpreter does not, and gives the source."""
    traced = jax.jit(kernel.options(backend="gpu")).trace(*arguments)
    assert ".visible .entry intent_" in traced.lower(lowering_platforms=("cuda",)).as_text()
    return kernel.options(backend="gpu").lower(*arguments).source


def test_a_branch_that_yields_a_constant_lowers():
    @intent.kernel
    def branch(x: I.In[I.f32, ("N",)], n: I.i32, out: I.Out[I.f32, ("N",)]):
        total = 1.0
        if n > 0:
            for i in I.domain(0, n):
                total = total + x[i]
        out[...] = x * total

    assert "else:" in triton_text(branch, normal(16), np.int32(3))


def test_a_huge_unsigned_constant_lowers():
    @intent.kernel
    def hashed(x: I.In[I.u32, ("N",)], out: I.Out[I.u32, ("N",)]):
        out[:] = I.cast(I.cast(x, I.u64) * 0x9E3779B97F4A7C15 >> 32, I.u32)

    x = np.arange(16, dtype=np.uint32)
    triton_text(hashed, x)
    expected = [k * 0x9E3779B97F4A7C15 % 2**64 >> 32 for k in range(16)]
    assert hashed.options(backend="gpu", interpret=True)(x).tolist() == expected


def test_negation_keeps_the_sign_of_zero():
    """Triton turns `-x` into a subtraction from zero, so the kernel must not use it."""

    @intent.kernel
    def negated(x: I.In[I.f32, ("N",)], out: I.Out[I.f32, ("N",)]):
        out[:] = -x

    zeros = np.zeros(16, np.float32)
    assert "* -1.0" in triton_text(negated, zeros)
    assert np.signbit(negated.options(backend="gpu", interpret=True)(zeros)).all()


@pytest.mark.parametrize("length", [(1 << 31) - 1, 1 << 31, 3 << 30, 1 << 32, 5 << 30])
def test_offsets_that_may_pass_31_bits_are_wide(length):
    @intent.kernel
    def inverted(x: I.In[I.u8, ("N",)], out: I.Out[I.u8, ("N",)]):
        out[:] = ~x

    source = inverted.options(target="h100").lower(jax.ShapeDtypeStruct((length,), np.uint8)).source
    assert "tl.int64" in source or length < 1 << 31


@pytest.mark.parametrize("target", [None, "a100"])
def test_without_the_extra_one_warning_names_it(target, monkeypatch):
    def lowered(kernel, rows):
        return jax.jit(kernel).trace(normal(rows, 5), normal(5, 7)).lower(lowering_platforms=("cuda",)).as_text()

    monkeypatch.setitem(sys.modules, "triton", None)
    dispatch._warn_once.cache_clear()
    kernel = intent.kernel(product._function).options(target=target)
    with warnings.catch_warnings(record=True, action="always") as caught:
        texts = [lowered(kernel, rows) for rows in (3, 4)]
    assert ["falls back to XLA" in str(own.message) and "[gpu]" in str(own.message) for own in caught] == [True]
    assert all("dot_general" in text and "custom_call" not in text for text in texts)
    with pytest.raises(intent.IntentError, match=r"need Triton.*\[gpu\]"):
        lowered(kernel.options(backend="gpu"), 3)


def test_without_the_extra_the_kernels_for_a_target_can_be_read(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    plan = intent.kernel(product._function).options(target="a100").lower(normal(300, 64), normal(64, 200))
    assert plan.backend == "gpu" and "tl.dot(" in plan.source


def test_a_float_saturates_as_a_u64():
    @intent.kernel
    def converted(x: I.In[I.f32, ("N",)], out: I.Out[I.u32, ("N",)]):
        out[:] = I.cast(I.cast(x, I.u64) >> 32, I.u32)

    x = np.array([-3, np.nan, 2.0**40, 2.0**63, 2.0**64, np.inf], np.float32)
    triton_text(converted, x)
    assert converted.options(backend="gpu", interpret=True)(x).tolist() == [0, 0, 256, 2**31, 2**32 - 1, 2**32 - 1]
