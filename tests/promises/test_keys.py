"""A compiled program is used again exactly where tracing again would give the same one."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import intent
import intent.language as I
from intent import nn, ops
from intent.runtime.call import Call

ZEROS, VALUES = np.zeros((1, 1, 4, 2), np.float32), np.arange(1, 5, dtype=np.float32).reshape(1, 1, 4, 1)


class Layer:
    reach = 0

    def sees(self, b, h, i, j):
        return (j <= i) & (i - j <= self.reach)


@pytest.mark.parametrize("through_jit", [False, True])
def test_a_mask_follows_the_state_that_it_reads(through_jit):
    def attend(mask):
        return nn.attention(ZEROS, ZEROS, VALUES, mask_fn=mask).ravel()

    layer, attend = Layer(), jax.jit(attend) if through_jit else attend
    mask = nn.masks.causal() & layer.sees if through_jit else layer.sees
    assert_allclose(attend(mask), [1, 2, 3, 4])
    layer.reach = 3
    assert_allclose(attend(mask), [1, 1.5, 2, 2.5], rtol=1e-6)


def test_masks_that_trace_alike_compile_once(monkeypatch):
    made, make = [], Call.__init__
    monkeypatch.setattr(Call, "__init__", lambda *args: made.append(make(*args)))
    layer, settings = Layer(), {"reach": 2}
    layer.reach = 2
    for mask in (layer.sees, lambda b, h, i, j: (j <= i) & (i - j <= settings["reach"])):
        nn.attention(ZEROS, ZEROS, VALUES, mask_fn=mask)
    assert len(made) == 1


def test_clear_caches_traces_again():
    gain = 2.0

    @intent.kernel
    def amplified(x: I.In[I.f32, ("N",)], y: I.Out[I.f32, ("N",)]):
        y[:] = x * gain

    variant = amplified.options(backend="xla")
    assert amplified(jnp.ones(1))[0] == variant(jnp.ones(1))[0] == 2
    gain = 3.0
    jax.clear_caches()
    assert amplified(jnp.ones(1))[0] == variant(jnp.ones(1))[0] == 3


@dataclasses.dataclass(frozen=True)
class Settings:
    factor: object


class Slotted:
    __slots__ = ("factor",)

    def __init__(self, factor):
        self.factor = factor

    def __eq__(self, other):
        return self.factor == other.factor

    def __hash__(self):
        return hash(self.factor)


@pytest.mark.parametrize("holder", [Settings, Slotted, collections.namedtuple("Pair", "factor")])
def test_constants_that_are_equal_but_not_the_same(holder):
    @intent.kernel
    def scaled(x: I.In[I.i32, (1,)], y: I.Out[I.f32, (1,)], settings: I.Constexpr):
        y[:] = I.cast(x * settings[0].factor, I.f32)

    x, run = np.int32([1 << 30]), scaled.options(backend="reference")
    assert (run(x, (holder(4),))[0], run(x, (holder(4.0),))[0]) == (0, 2.0**32)


def test_jaxs_precision_setting_is_followed():
    def precision(**options):
        x = jax.ShapeDtypeStruct((256, 256), jnp.float32)
        return ops.matmul.lower(x, x, options={"target": "gpu", **options}).settings["precision"]

    assert precision() == "default"
    with jax.default_matmul_precision("highest"):
        assert (precision(), precision(precision="default")) == ("highest", "default")
    assert precision() == "default"


@pytest.mark.parametrize(
    ("name", "exact_on"),
    [
        *((name, "") for name in ("bfloat16", "default", "BF16_BF16_F32", "ANY_F8_ANY_F8_F32")),
        *((name, "cpu tpu") for name in ("tensorfloat32", "high", "TF32_TF32_F32", "F16_F16_F32")),
        *((name, "cpu gpu tpu") for name in ("float32", "BF16_BF16_F32_X3", "TF32_TF32_F32_X3", "F32_F32_F32")),
    ],
)
def test_each_of_jaxs_precisions_has_its_meaning_on_each_platform(name, exact_on):
    x, narrow = (jax.ShapeDtypeStruct((256, 256), dtype) for dtype in (jnp.float32, jnp.bfloat16))

    @intent.kernel
    def weighted(s: I.In[I.f32, (256, 256)], v: I.In[I.bf16, (256, 256)], y: I.Out[I.bf16, (256, 256)]):
        y[...] = I.cast(I.exp(s[...] - s[...].max(1, keepdims=True)) @ v, I.bf16)

    with jax.default_matmul_precision(name):
        plans = {own: ops.matmul.lower(x, x, options={"target": own}) for own in ("gpu", "tpu")}
        rounds_on_cpu = "rounds its weights" in str(weighted.options(target="avx512-bf16").lower(x, narrow))
    exact = [own for own, plan in plans.items() if plan.settings["precision"] == "highest"]
    assert ["cpu"] * (not rounds_on_cpu) + exact == exact_on.split()
