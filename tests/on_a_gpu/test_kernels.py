"""Compiled kernels against the reference, and against the interpreter that stands in for them elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.kernels import CORNERS, flagged, normal, product
from ops import support
from ops.table import ROWS
from ops.test_parity import assert_close, on_reference

from intent.doctor.workloads import difference, everything
from lowering.backends.gpu.triton import compiler, launchers
from lowering.devices import GPUS, gpu_described

SIZES = {"bf16": (712, 64, 2, jnp.bfloat16), "f16": (1000, 80, 3, jnp.float16), "f32": (37, 24, 2, jnp.float32)}
emitters = pytest.mark.parametrize("emitter", ["triton", "mosaic"])


def test_every_launcher_runs_the_known_kernel(gpu):
    here = compiler.processor_of(GPUS[gpu_described(gpu)])
    assert {launchers.fault_of(launcher, here) for launcher in launchers.candidates(here)} == {None}


@pytest.mark.parametrize(
    ("size", "emitter"), [*((size, "triton") for size in SIZES), ("bf16", "mosaic"), ("f16", "mosaic")]
)
@pytest.mark.parametrize("name", everything(*SIZES["f32"]))
def test_workload(name, size, emitter):
    workload = everything(*SIZES[size])[name]
    found, expected = (
        jax.jit(workload.function(options, gradients=True))(*workload.arrays())
        for options in ({"backend": "gpu", "emitter": emitter}, {"backend": "reference"})
    )
    assert difference(found, expected) < (2e-2 if size == "bf16" else 4e-3)


@pytest.mark.parametrize("name", CORNERS)
def test_corner(name):
    kernel, arguments = CORNERS[name]
    found, expected = (jax.tree.leaves(kernel.options(backend=own)(*arguments)) for own in ("gpu", "reference"))
    for x, y in zip(found, expected):
        if x.dtype == np.float32:
            np.testing.assert_allclose(x, y, rtol=2e-6, atol=1e-6 * (name == "moves"))
        else:
            np.testing.assert_array_equal(x, y)


@pytest.mark.parametrize("name", ROWS)
def test_operator(name):
    options = ROWS[name], "gpu"
    assert_close(support.lowered(*options)[1].compile()(*ROWS[name].arrays), on_reference(name), exact_f32=False)


@pytest.mark.parametrize("shape", [(4, 8, 2), (8, 64, 200), (200, 24, 4), (300, 520, 130)], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_the_interpreter_rounds_products_as_the_device_does(shape, dtype):
    a, b = normal(*shape[:2], dtype=dtype), normal(*shape[1:], dtype=dtype)
    found, expected = (product.options(backend="gpu", interpret=own)(a, b) for own in (False, True))
    assert difference([found], [expected]) < 1e-5


@emitters
def test_a_second_attempt_keeps_masked_garbage_out(emitter):
    q, k, v = (normal(2048, 64, dtype=np.float16, seed=seed) for seed in range(3))
    expected = np.asarray(flagged.options(backend="reference")(q, k, v))
    v[1500], k[1700] = np.nan, np.inf
    kernel = flagged.options(backend="gpu", emitter=emitter)
    assert "spoiled" in str(kernel.lower(q, k, v))
    found = np.asarray(kernel(q, k, v))
    np.testing.assert_allclose(found[:1500], expected[:1500], atol=3e-3)
    assert np.isnan(found[1500:]).all()
