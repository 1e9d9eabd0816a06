"""For both back ends: values in their interpreters, and lowering for the real platform."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import kernels
from backends.kernels import CORNERS, flagged, normal

import intent
from intent.doctor.workloads import difference, workloads

PLATFORMS = {"gpu": "cuda", "tpu": "tpu"}
CALLS = {"gpu": ".visible .entry intent_", "tpu": "tpu_custom_call"}
SMALL, LARGE = workloads(37, 12, 2), workloads(1000, 48, 2, jnp.bfloat16)
TRAINED = ("examples/attention", "examples/cross_entropy")
both = pytest.mark.parametrize("backend", PLATFORMS)


def lowered(function, platform, *arrays):
    return jax.jit(function).trace(*arrays).lower(lowering_platforms=(platform,)).as_text()


@functools.cache
def on_reference(name):
    return jax.jit(SMALL[name].function({"backend": "reference"}, name in TRAINED))(*SMALL[name].arrays())


@both
@pytest.mark.parametrize("name", SMALL)
@pytest.mark.slow
def test_workload_agrees_with_the_reference(name, backend):
    """A GPU's interpreter shows TF32, which `test_gpu.py` holds to a limit of its own."""
    options = {"backend": backend, "interpret": True, "tile": 16, "chunk": 16}
    function = SMALL[name].function(options | ({"precision": "highest"} if backend == "gpu" else {}), name in TRAINED)
    assert difference(jax.jit(function)(*SMALL[name].arrays()), on_reference(name)) < 1e-4


@both
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.slow
def test_workload_lowers(name, backend):
    function = LARGE[name].function({"backend": backend}, name in TRAINED)
    assert CALLS[backend] in lowered(function, PLATFORMS[backend], *LARGE[name].shapes())


@both
@pytest.mark.parametrize("name", CORNERS)
@pytest.mark.slow
def test_corner(name, backend):
    kernel, arguments = CORNERS[name]
    found = kernel.options(backend=backend, interpret=True)(*arguments)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(kernel.options(backend="reference")(*arguments))):
        if x.dtype == np.float32:
            np.testing.assert_allclose(x, y, rtol=2e-6, atol=1e-6 * (name == "moves"))
        else:
            np.testing.assert_array_equal(x, y)
    text = lowered(lambda: kernel.options(backend=backend)(*arguments), PLATFORMS[backend])
    assert CALLS[backend] in text


@both
@pytest.mark.slow
def test_masked_garbage_stays_out(backend):
    q, k, v = (normal(length, 20, dtype=np.float16, seed=seed) for seed, length in enumerate((40, 50, 50)))
    expected = flagged.options(backend="reference")(q, k, v)
    k[40:], v[40:], v[30, 0] = np.inf, np.nan, np.inf
    found = np.asarray(flagged.options(backend=backend, interpret=True, tile=16, chunk=16)(q, k, v))
    np.testing.assert_allclose(found[:30], expected[:30], atol=3e-3)
    np.testing.assert_allclose(found[:, 1:], expected[:, 1:], atol=3e-3)
    assert np.isposinf(found[30:, 0]).all()


@both
@pytest.mark.slow
def test_out_of_bounds_reads_nan_and_drops_stores(backend):
    x, rows = normal(4, 3), np.array([1, -1, 4, 2**31 - 1], np.int32)
    gathered, _, summed, *_ = kernels.moves.options(backend=backend, interpret=True)(x, rows, 0, np.zeros(3, np.int32))
    np.testing.assert_array_equal(gathered, [x[1], *np.full((3, 3), np.nan)])
    np.testing.assert_array_equal(summed, np.eye(4)[1][:, None] * x[0])


@both
def test_the_default_follows_the_platform(backend):
    shapes = [jax.ShapeDtypeStruct((256, 64), np.float16)] * 3
    assert re.findall("|".join(map(re.escape, CALLS.values())), lowered(flagged, PLATFORMS[backend], *shapes)) == [
        CALLS[backend]
    ]


@both
def test_a_missing_device_is_explained(backend):
    with pytest.raises(intent.IntentError, match=f"needs a {backend.upper()}.*interpret=True"):
        kernels.product.options(backend=backend)(normal(2, 2), normal(2, 2))


@both
def test_a_parsed_plan_runs(backend):
    a, b = normal(20, 30), normal(30, 17)
    plan = intent.parse_plan(
        str(kernels.product.options(backend=backend, interpret=True, precision="highest").lower(a, b))
    )
    np.testing.assert_allclose(plan(a, b), a @ b, atol=1e-5)


@both
@pytest.mark.slow
def test_blocks_that_do_not_fit_are_refused_at_the_users_line(backend):
    shapes, sizes = [jax.ShapeDtypeStruct((8192, 128), np.float32)] * 3, {"tile": 4096, "chunk": 4096}
    with pytest.raises(intent.IntentError, match=r"kernels.py:\d+: blocks of shape .* (shared memory|VMEM)"):
        flagged.options(backend=backend, **sizes).lower(*shapes)
    plan = flagged.options(target=backend, **sizes).lower(*shapes)
    assert plan.backend == "xla" and f"the {backend} back end cannot run this" in plan.notes[0]


@both
def test_the_default_leaves_serial_accesses_to_xla(backend):
    kernel, arguments = CORNERS["moves"]
    plan = kernel.options(target=backend).lower(*arguments)
    if backend == "tpu":
        assert plan.backend == "xla" and "runs as a loop" in plan.notes[0]
    else:  # only the two scatters
        assert plan.backend == "gpu" and sum("XLA, since the store at kernels.py" in x for x in plan.notes) == 2


@pytest.mark.parametrize(
    ("backend", "a", "b", "precision", "note"),
    [
        ("gpu", np.float32, np.float32, None, "rounds its operands to tf32"),
        ("gpu", np.float32, np.float16, None, "rounds its operands to tf32"),
        ("gpu", np.float32, jnp.bfloat16, None, "rounds its operands to tf32"),
        ("gpu", np.float32, np.float32, "high", "rounds its operands to tf32"),
        ("tpu", np.float32, np.float32, "high", "as f32, without rounding"),
        ("tpu", np.float32, jnp.bfloat16, None, "rounds its operands to bf16"),
        ("gpu", np.float32, jnp.bfloat16, "highest", "as f32, without rounding"),
        ("tpu", np.float16, np.float16, None, "rounds its operands to bf16"),
        ("tpu", jnp.bfloat16, jnp.bfloat16, None, "as bf16, without rounding"),
    ],
)
def test_the_plan_shows_rounding(backend, a, b, precision, note):
    shapes = (jax.ShapeDtypeStruct((64, 64), dtype) for dtype in (a, b))
    assert note in str(kernels.product.options(backend=backend, precision=precision).lower(*shapes))
