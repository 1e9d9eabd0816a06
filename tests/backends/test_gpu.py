"""What is particular to the GPU back end."""

import sys
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.kernels import flagged, normal, product
from jax.extend.core import jaxprs_in_params

from intent.tools.peers import pallas_attention
from lowering.backends import dispatch
from lowering.backends.pallas import gpu
from lowering.devices import GPUS, named


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def first_loop(function, *shapes):
    loop = next(x for x in equations(jax.make_jaxpr(function)(*shapes).jaxpr) if x.primitive.name == "while")
    return list(equations(loop.params["body_jaxpr"].jaxpr))


def test_the_inner_loop_does_no_more_than_jaxs_own():
    shapes = [jax.ShapeDtypeStruct((1024, 64), np.float16)] * 3
    plan = flagged.options(backend="gpu").lower(*shapes).program
    ours = first_loop(dispatch.executable(plan, "gpu"), *shapes)
    theirs = first_loop(pallas_attention("gpu"), *[jax.ShapeDtypeStruct((1, 1024, 1, 64), np.float16)] * 3)
    a, b = (Counter(x.primitive.name for x in loop) for loop in (ours, theirs))
    for names in (["dot_general"], ["exp", "exp2"], ["get", "masked_load"]):
        assert 0 < sum(a[name] for name in names) <= sum(b[name] for name in names)
    assert {str(x.aval.dtype) for own in ours if own.primitive.name == "dot_general" for x in own.invars} == {"float16"}


def test_an_unbounded_operand_is_not_rounded_to_f16():
    a, b = normal(16, 16) * 1e6, normal(16, 16, dtype=np.float16)
    np.testing.assert_allclose(product.options(backend="gpu", interpret=True)(a, b), a @ b, atol=10)


@pytest.mark.parametrize("device", GPUS)
def test_blocks_fit_the_device(device):
    plan = flagged.options(target=device).lower(*[jax.ShapeDtypeStruct((1 << 16, 256), jnp.bfloat16)] * 3)
    assert plan.backend == "gpu"
    assert all(0 < own.shared_memory <= GPUS[device].shared_memory for own in gpu.resources(plan.program))


def test_devices_are_recognised():
    kinds = ("NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB", "NVIDIA L4")
    assert [named("gpu", kind) for kind in kinds] == ["h100", "a100", "gpu"]
    assert [named("tpu", kind) for kind in ("TPU v5 lite", "TPU v5", "TPU v4")] == ["v5e", "v5p", "tpu"]


def test_a_jax_without_triton_falls_back(monkeypatch):
    import jax.experimental.pallas

    import lowering.backends.pallas

    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    monkeypatch.delattr(jax.experimental.pallas, "triton")
    for name in ("gpu", "triton"):
        monkeypatch.delitem(sys.modules, f"lowering.backends.pallas.{name}")
        monkeypatch.delattr(lowering.backends.pallas, name)
    plan = product.options(target="a100").lower(normal(3, 5), normal(5, 7))
    assert plan.backend == "xla" and "cannot be loaded" in plan.notes[0]
