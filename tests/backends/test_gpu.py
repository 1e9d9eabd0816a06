"""What is particular to the GPU back end."""

import sys
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.kernels import flagged, normal, product
from jax.extend.core import jaxprs_in_params

from lowering.backends import dispatch
from lowering.backends.pallas import gpu
from lowering.devices import GPUS


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def first_loop(function, *shapes):
    loop = next(x for x in equations(jax.make_jaxpr(function)(*shapes).jaxpr) if x.primitive.name == "while")
    return list(equations(loop.params["body_jaxpr"].jaxpr))


def test_the_inner_loop_does_each_thing_once():
    shapes = [jax.ShapeDtypeStruct((1024, 64), np.float16)] * 3
    plan = flagged.options(backend="gpu").lower(*shapes).program
    ours = first_loop(dispatch.executable(plan, "gpu"), *shapes)
    counts = Counter(x.primitive.name for x in ours)
    # As in a kernel written by hand: scores and values; weights and one rescale; keys and values.
    for names in (["dot_general"], ["exp", "exp2"], ["get", "masked_load"]):
        assert sum(counts[name] for name in names) == 2
    assert {str(x.aval.dtype) for own in ours if own.primitive.name == "dot_general" for x in own.invars} == {"float16"}


def test_an_unbounded_operand_is_not_rounded_to_f16():
    a, b = normal(16, 16) * 1e6, normal(16, 16, dtype=np.float16)
    np.testing.assert_allclose(product.options(backend="gpu", interpret=True)(a, b), a @ b, atol=10)


@pytest.mark.parametrize("device", GPUS)
def test_blocks_fit_the_device(device):
    plan = flagged.options(target=device).lower(*[jax.ShapeDtypeStruct((1 << 16, 256), jnp.bfloat16)] * 3)
    assert plan.backend == "gpu"
    assert all(0 < own.shared_memory <= GPUS[device].shared_memory for own in gpu.resources(plan.program))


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
