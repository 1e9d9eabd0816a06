"""An op with no row in an emitter's table runs elsewhere, and the plan says why."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from proofs.test_ops import samples

import intent
import intent.language as I
from intent.tracing.tensor import elementwise
from lowering import ops
from lowering.backends import dispatch
from lowering.backends.accelerator import stages
from lowering.backends.gpu.hopper.design import Design
from lowering.backends.gpu.triton import arithmetic as triton
from lowering.backends.native import arithmetic as native
from lowering.backends.tpu import pairs, registers
from lowering.devices import GPUS
from lowering.errors import Unsupported
from lowering.ir.nodes import OPERATORS

X = np.linspace(1, 9, 300, dtype=np.float32)
AT_THE_LINE = r"test_missing_rules.py:\d+: the {} back end has no rule for cbrt of f32\s+y\[:\] = elementwise\("


@pytest.fixture
def cbrt():
    yield ops.Function("cbrt", 1, ("float",), lambda xp, x: xp.cbrt(x), derivative=lambda y, x: (y / (3 * x),))
    del ops.FUNCTIONS["cbrt"], OPERATORS["cbrt"]


@pytest.fixture
def roots(cbrt):
    @intent.kernel
    def roots(x: I.In[I.f32, ("N",)], y: I.Out[I.f32, ("N",)]):
        y[:] = elementwise(cbrt, x[:])

    return roots


@pytest.mark.parametrize(("target", "backend"), [("cpu", "native"), ("h100", "gpu"), ("v5e", "tpu")])
def test_it_falls_back_with_a_note_or_is_refused_by_name(roots, target, backend):
    plan = roots.options(target=target).lower(X)
    assert plan.backend == "xla" and re.search(AT_THE_LINE.format(backend), plan.notes[0])
    with pytest.raises(intent.IntentError, match=AT_THE_LINE.format(backend)):
        roots.options(target=target, backend=backend).lower(X)


def test_the_fallback_has_the_value_and_the_gradient(roots):
    np.testing.assert_allclose(roots(X), np.cbrt(X), rtol=1e-6)
    np.testing.assert_allclose(jax.grad(lambda x: roots(x).sum())(X), np.cbrt(X) / (3 * X), rtol=1e-5)


def test_a_stage_that_mosaic_gpu_lacks_a_rule_for_is_tritons(cbrt, monkeypatch):
    @intent.kernel
    def mixed(x: I.In[I.bf16, ("N", "D")], y: I.Out[I.bf16, ("N", "D")]):
        def summarize(keys):
            return elementwise(cbrt, I.matmul(x[...], keys, transpose_rhs=True, acc_dtype=I.f32)) @ keys

        y[...] = I.cast(I.region_fold(x[...], 0, summarize, I.add, 0.0), I.bf16)

    monkeypatch.setitem(triton.TABLE.of_floats, cbrt, triton._libdevice("cbrt"))
    plan = mixed.options(target="h100", emitter="mosaic").lower(jax.ShapeDtypeStruct((2048, 64), jnp.bfloat16))
    assert plan.backend == "gpu" and "libdevice.cbrt(" in plan.source
    with pytest.raises(Unsupported, match=r"test_missing_rules.py:\d+: it has no form for this cbrt"):
        Design(stages.launches(plan.program)[0], GPUS["h100"])


def test_a_stored_plan_is_checked_too(monkeypatch):
    @intent.kernel
    def waves(x: I.In[I.f32, ("N",)], y: I.Out[I.f32, ("N",)]):
        y[:] = I.sin(x[:])

    text = str(waves.options(backend="native").lower(X))
    monkeypatch.delitem(native.TABLE.of_floats, ops.SIN)
    with pytest.raises(intent.IntentError, match="the native back end has no rule for sin of f32"):
        intent.parse_plan(text)


@pytest.mark.parametrize("backend", dispatch.BACKENDS)
def test_every_op_of_the_language_has_its_rows(backend):
    """A GPU or a TPU gets the ops that order spelt in others, or leaves them to XLA."""
    supports = dispatch.backend(backend).supports
    lacking = {name for name, nodes in samples().items() if not all(map(supports, nodes))}
    assert lacking == ({"argsort", "least", "sort"} if backend in ("gpu", "tpu") else set())


def test_a_tpu_has_each_integer_rule_in_both_widths():
    assert set(registers.TABLE.of_integers) == set(pairs.OPS)
