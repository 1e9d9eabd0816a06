"""Fused functions beside a matrix unit."""

import functools

import jax
import jax.numpy as jnp
import pytest
from backends.test_emitters import HAS_MOSAIC
from fusing.agreement import assert_agrees, assert_same, normal
from fusing.spellings import SPELLINGS, window

import intent
from intent.doctor.workloads import Input, Workload
from lowering.backends.accelerator import stages
from lowering.backends.gpu.hopper.design import Design
from lowering.backends.gpu.passes import speculate
from lowering.devices import GPUS

MOSAIC = {"backend": "gpu", "target": "h100", "emitter": "mosaic", "interpret": True}


def plans(f, options):
    inputs = [Input((2, 2048, 4, 128), jnp.bfloat16)] * 3
    return Workload("", lambda own, *arrays: intent.fuse(f, options=own)(*arrays), inputs).plans(options, True)


def over_products(plan):
    hot = (launch for launch in stages.launches(plan) if "retry" not in launch.name)
    return [launch for launch in hot if any(str(node.op) == "contract" for node in launch.nodes)]


@pytest.mark.parametrize("f", SPELLINGS)
@pytest.mark.slow
def test_the_kernels_are_those_of_a_written_fold(f):
    """One forward and two backward, all of which suit Mosaic GPU."""
    launches = [over_products(plan) for plan in plans(f, {**MOSAIC, "tile": 128, "chunk": 64})]
    assert list(map(len, launches)) == [1, 2]
    assert all(Design(launch, GPUS["h100"]).depth >= 2 for own in launches for launch in own)


@pytest.mark.parametrize("f", SPELLINGS)
@pytest.mark.slow
def test_mosaic_agrees(f, monkeypatch):
    """Without the second attempt, which would hide a kernel that gives NaN."""
    monkeypatch.setattr(speculate._Speculation, "second", lambda *_: None)
    arrays = [x.astype(jnp.bfloat16) for x in normal(*[(1, 264, 2, 32)] * 3)]
    (plan,) = assert_agrees(f, *arrays, options={**MOSAIC, "tile": 64, "chunk": 64}, tolerance=4e-2).plans
    assert ("mosaic" in plan.settings.get("emitters", "")) == HAS_MOSAIC


@pytest.mark.parametrize("target", [pytest.param("a100", marks=pytest.mark.one_jax), "v5e"])
@pytest.mark.parametrize("f", SPELLINGS)
@pytest.mark.slow
def test_triton_and_the_tpu_agree(f, target):
    backend = "gpu" if target in GPUS else "tpu"
    options = {"backend": backend, "target": target, "interpret": True, "precision": "highest"}
    assert assert_agrees(f, *normal(*[(2, 300, 2, 16)] * 3), options={**options, "tile": 128, "chunk": 128}).plans


@pytest.mark.slow
def test_heads_share_the_tests_of_a_mask():
    """Only the exposed rows differ between heads."""
    (plan, _) = plans(window, {**MOSAIC, "tile": 128, "chunk": 64})
    assert {buffer.shape for buffer in plan.temporaries if buffer.name.startswith(("tests", "kinds"))} == {(16, 32)}


@pytest.mark.parametrize("repeated", ["scores", "mask", "weights", "draw"])
@pytest.mark.slow
def test_a_chain_that_uses_each_value_twice_is_planned(repeated):
    """A pass that walked it as a tree would take 2^30 steps."""

    def chain(name, step, x):
        return functools.reduce(lambda own, _: step(own), range(30 if name == repeated else 0), x)

    def f(q, k, v):
        i, j = jnp.ogrid[:2048, :2048]
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
        mask = chain("mask", lambda x: (x & (j > 3)) | (~x & (i == j)), j <= i)
        weights = jax.nn.softmax(jnp.where(mask, chain("scores", lambda x: x * x * 0.1 + x * 0.5, scores), -1e30))
        weights = chain("weights", lambda x: x * x, weights)
        if repeated == "draw":
            weights *= jax.random.bernoulli(jax.random.key(0), 0.9, weights.shape)
        return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)

    assert all(map(over_products, plans(f, {"backend": "gpu", "target": "h100"})))


def divergence(x, y, u, w):
    return (jax.nn.softmax(u @ w.T) * jax.nn.log_softmax(x @ y.T)).sum(1)


def weighted_columns(x, y, u, w):
    return (jnp.exp(u[:, :1] + w[:, 0] - x @ jax.lax.stop_gradient(y).T / 16) * u[:, 1:2]).sum(0)


def picked_scores(x, y, u, w):
    return jnp.take_along_axis(x @ y.T, jnp.int32(abs(u) * 500) % len(y), 1)


@pytest.mark.parametrize(
    ("f", "columns", "width", "way"),
    [(divergence, 8192, 256, "kept"), (weighted_columns, 1024, 16, "kernel"), (picked_scores, 4096, 64, "kernel")],
)
@pytest.mark.slow
def test_a_gradient_of_long_rows_is_not_left_to_xla(f, columns, width, way):
    def fused(options, rows, columns):
        return intent.fuse(f, options={**options, "schedule": {f"region:{f.__name__}[{rows},{columns}]": way}})

    options = {"target": "h100", "interpret": True}
    inputs = [Input((n, width), jnp.float32) for n in (1024, columns) * 2]
    found = Workload("", lambda own, *arrays: fused(own, 1024, columns)(*arrays), inputs).plans(options, True)
    assert [plan.settings["backend"] for plan in found] == ["gpu", "gpu"]
    small = fused({**options, "backend": "gpu", "precision": "highest"}, 40, 2100)
    assert_same(small, f, *normal(*[(40, 16), (2100, 16)] * 2))
