"""What is particular to the GPU back end."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.kernels import flagged, normal, product

import intent
import intent.language as I
from intent.doctor.workloads import difference, workloads
from lowering.backends import dispatch
from lowering.backends.gpu import backend as gpu
from lowering.devices import GPUS


def first_loop(function, *shapes):
    loop = next(x for x in equations(jax.make_jaxpr(function)(*shapes).jaxpr) if x.primitive.name == "while")
    return list(equations(loop.params["body_jaxpr"].jaxpr))


def test_the_inner_loop_does_each_thing_once():
    shapes = [jax.ShapeDtypeStruct((1024, 64), np.float16)] * 3
    plan = flagged.options(backend="gpu").lower(*shapes).program
    ours = first_loop(dispatch.executable(plan, "gpu"), *shapes)
    counts = Counter(x.params.get("asm", x.primitive.name).split(".")[0] for x in ours)
    # As in a kernel written by hand: scores and values; weights and one rescale; keys and values.
    for names in (["dot_general"], ["ex2"], ["get", "masked_load"]):
        assert sum(counts[name] for name in names) == 2
    assert {str(x.aval.dtype) for own in ours if own.primitive.name == "dot_general" for x in own.invars} == {"float16"}


def test_an_unbounded_operand_is_not_rounded_to_f16():
    a, b = normal(16, 16) * 1e6, normal(16, 16, dtype=np.float16)
    np.testing.assert_allclose(product.options(backend="gpu", interpret=True)(a, b), a @ b, atol=10)


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.sampled(3)
def test_blocks_fit_the_device(device):
    plan = flagged.options(target=device).lower(*[jax.ShapeDtypeStruct((1 << 16, 256), jnp.bfloat16)] * 3)
    assert plan.backend == "gpu"
    assert all(0 < own.shared_memory <= GPUS[device].shared_memory for own in gpu.resources(plan.program))


def test_gradients_are_stored_in_their_final_type():
    _, backward = workloads(256, 64, 2, jnp.bfloat16)["nn/causal"].plans({"target": "h100"}, gradients=True)
    assert [buffer.dtype.name for buffer in backward.outputs] == ["bf16"] * 3


def triton_text(kernel, *arguments):
    """Lowers for CUDA, which the interpreter does not, and gives what the kernel is traced to."""
    traced = jax.jit(kernel.options(backend="gpu")).trace(*arguments)
    assert "triton" in traced.lower(lowering_platforms=("cuda",)).as_text()
    plan = kernel.options(backend="gpu").lower(*arguments).program
    return str(jax.make_jaxpr(dispatch.executable(plan, "gpu"))(*arguments))


def test_a_branch_that_yields_a_constant_lowers():
    @intent.kernel
    def branch(x: I.In[I.f32, ("N",)], n: I.i32, out: I.Out[I.f32, ("N",)]):
        total = 1.0
        if n > 0:
            for i in I.domain(0, n):
                total = total + x[i]
        out[...] = x * total

    assert "cond" in triton_text(branch, normal(16), np.int32(3))


def test_a_huge_unsigned_constant_lowers():
    @intent.kernel
    def hashed(x: I.In[I.u32, ("N",)], out: I.Out[I.u32, ("N",)]):
        out[:] = I.cast(I.cast(x, I.u64) * 0x9E3779B97F4A7C15 >> 32, I.u32)

    x = np.arange(16, dtype=np.uint32)
    triton_text(hashed, x)
    expected = [k * 0x9E3779B97F4A7C15 % 2**64 >> 32 for k in range(16)]
    assert hashed.options(backend="gpu", interpret=True)(x).tolist() == expected


def test_negation_keeps_the_sign_of_zero():
    """Triton's lowering turns `neg` into a subtraction from zero, so the kernel must not use it."""

    @intent.kernel
    def negated(x: I.In[I.f32, ("N",)], out: I.Out[I.f32, ("N",)]):
        out[:] = -x

    zeros = np.zeros(16, np.float32)
    assert " neg " not in triton_text(negated, zeros)
    assert np.signbit(negated.options(backend="gpu", interpret=True)(zeros)).all()


@pytest.mark.parametrize(
    ("length", "backend"), [(1 << 31, "gpu"), (3 << 30, "xla"), (1 << 32, "xla"), (5 << 30, "gpu")]
)
def test_bytes_that_signed_offsets_cannot_reach_go_to_xla(length, backend):
    @intent.kernel
    def inverted(x: I.In[I.u8, ("N",)], out: I.Out[I.u8, ("N",)]):
        out[:] = ~x

    assert inverted.options(target="h100").lower(jax.ShapeDtypeStruct((length,), np.uint8)).backend == backend


def test_a_jax_without_triton_falls_back(monkeypatch):
    import jax.experimental.pallas

    import lowering.backends.pallas

    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    monkeypatch.delattr(jax.experimental.pallas, "triton")
    for name in ("gpu", "triton"):
        monkeypatch.delitem(sys.modules, f"lowering.backends.pallas.{name}")
        monkeypatch.delattr(lowering.backends.pallas, name)
    with pytest.warns(RuntimeWarning, match="falls back to XLA"):
        plan = product.options(target="a100").lower(normal(3, 5), normal(5, 7))
    assert plan.backend == "xla" and "cannot be loaded" in plan.notes[0]


def test_a_float_saturates_as_a_u64():
    @intent.kernel
    def converted(x: I.In[I.f32, ("N",)], out: I.Out[I.u32, ("N",)]):
        out[:] = I.cast(I.cast(x, I.u64) >> 32, I.u32)

    x = np.array([-3, np.nan, 2.0**40, 2.0**63, 2.0**64, np.inf], np.float32)
    triton_text(converted, x)
    assert converted.options(backend="gpu", interpret=True)(x).tolist() == [0, 0, 256, 2**31, 2**32 - 1, 2**32 - 1]
