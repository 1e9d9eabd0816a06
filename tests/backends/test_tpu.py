"""What is particular to the TPU back end. Its own interpreter checks bounds, races and uninitialised memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.kernels import CORNERS, flagged, normal, product
from jax.experimental.pallas import tpu as pltpu

import intent
from intent.doctor.workloads import difference, workloads
from lowering.devices import TPUS

STRICT = pltpu.InterpretParams(
    detect_races=True, random_seed=1, out_of_bounds_reads="raise", uninitialized_memory="nan"
)
OPTIONS = {"backend": "tpu", "interpret": True, "tile": 16, "chunk": 16}
WORKLOADS = workloads(24, 8, 1)


@pytest.fixture
def strictly(capfd):
    def run(function, *arrays):
        with pltpu.force_tpu_interpret_mode(STRICT):
            # Eagerly: the interpreter's state is global, and XLA may interleave the kernels of one computation.
            found = jax.block_until_ready(function(*arrays))
        assert "RACE" not in capfd.readouterr().out
        return found

    yield run
    pltpu.reset_tpu_interpret_mode_state()


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name.startswith("examples")])
@pytest.mark.slow
def test_example_in_the_strict_interpreter(name, strictly):
    workload, gradients = WORKLOADS[name], name == "examples/attention"
    found = strictly(workload.function(OPTIONS, gradients), *workload.arrays())
    assert difference(found, jax.jit(workload.function({"backend": "reference"}, gradients))(*workload.arrays())) < 1e-4


def test_gathers_and_scatters_in_the_strict_interpreter(strictly):
    kernel, arguments = CORNERS["moves"]
    found = strictly(lambda: kernel.options(backend="tpu", interpret=True)(*arguments))
    assert difference(found, kernel.options(backend="reference")(*arguments)) < 1e-6


def test_the_strict_interpreter_is_the_one_that_runs():
    with pltpu.force_tpu_interpret_mode(STRICT):
        assert "callback" in jax.jit(product.options(**OPTIONS)).lower(normal(2, 2), normal(2, 2)).as_text()


def test_vmem_does_not_grow_with_the_sequence():
    short, long = (
        flagged.options(target="tpu").lower(*[jax.ShapeDtypeStruct((tokens, 128), jnp.bfloat16)] * 3)
        for tokens in (1 << 12, 1 << 17)
    )
    assert long.backend == "tpu" and 0 < short.scratch_bytes == long.scratch_bytes <= TPUS["tpu"].vmem


def test_64_bit_types_are_refused():
    with jax.enable_x64():
        a = normal(4, 4, dtype=np.float64)
        with pytest.raises(intent.IntentError, match=r"kernels.py:\d+: a TPU has no 64-bit types"):
            product.options(backend="tpu", interpret=True)(a, a)
        assert product.options(target="v5e").lower(a, a).backend == "xla"


@pytest.mark.slow
def test_pages_are_copied_whole(strictly):
    workload = workloads(80, 8, 1)["nn/pages"]
    (plan,) = workload.plans({"target": "v5e"})
    assert plan.settings["backend"] == "tpu" and "runs as a loop" not in " ".join(plan.notes)
    found = strictly(workload.function({**OPTIONS, "chunk": 32}), *workload.arrays())
    assert difference(found, jax.jit(workload.function({"backend": "reference"}))(*workload.arrays())) < 1e-4
