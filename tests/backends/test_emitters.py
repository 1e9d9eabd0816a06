"""The choice of an emitter for each stage, Mosaic GPU in its interpreter, and stages that are left to XLA.

Before JAX 0.11 there is no Mosaic GPU to speak of. The same calls must then run on Triton, and say why.
"""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.kernels import flagged, product
from passes.products import MIXES, arguments, in_documents, mixed

import intent
import intent.language as I
from intent.doctor.workloads import Input, Workload, difference, workloads
from lowering.backends.accelerator import stages
from lowering.backends.gpu import backend as gpu
from lowering.backends.gpu.hopper import interpreter, trust
from lowering.backends.gpu.hopper.design import Cell, Design
from lowering.backends.gpu.passes import speculate
from lowering.devices import GPUS
from lowering.errors import Unsupported

HAS_MOSAIC = jax.__version_info__ >= (0, 11)
MOSAIC = {"backend": "gpu", "target": "h100", "emitter": "mosaic"}
SHAPES = [jax.ShapeDtypeStruct((4, 2048, 128), jnp.bfloat16)] * 3


def mixing(mix, tokens, width, dtype):
    inputs = [Input((1, tokens, width), dtype)] * 3
    return Workload(mix, lambda options, *arrays: mixed.options(**options)(*arrays, mix), inputs)


def assert_agrees(workload, options, gradients=True, tolerance=2e-2):
    found, expected = (
        jax.jit(workload.function(own, gradients))(*workload.arrays())
        for own in ({**options, "interpret": True}, {"backend": "reference"})
    )
    assert difference(found, expected) < tolerance


def uses_mosaic(plan):
    return "mosaic" in plan.settings.get("emitters", "")


@pytest.mark.parametrize(
    ("workload", "tile"),
    [
        (mixing("softmax", 330, 64, jnp.bfloat16), 128),
        (mixing("sigmoid", 201, 80, np.float16), 64),
        (mixing("scaled first", 264, 64, jnp.bfloat16), 128),
        (mixing("capped", 200, 64, np.float16), 64),
        (workloads(328, 64, 1, np.float16)["nn/documents"], 128),
        (workloads(136, 320, 1, jnp.bfloat16)["nn/cross-entropy"], 64),
    ],
    ids=lambda own: getattr(own, "name", own),
)
@pytest.mark.slow
def test_mosaic_agrees_with_the_reference(workload, tile, monkeypatch):
    """Without the second attempt, which would hide a kernel that gives NaN."""
    monkeypatch.setattr(speculate._Speculation, "second", lambda *_: None)
    options = {**MOSAIC, "tile": tile, "chunk": 64}
    assert [uses_mosaic(plan) for plan in workload.plans({**options, "interpret": True}, True)] == [HAS_MOSAIC] * 2
    assert_agrees(workload, options)


@pytest.mark.parametrize("mix", [mix for mix in MIXES if mix != "scan"])
@pytest.mark.slow
def test_every_loop_over_products_suits_mosaic_both_ways(mix):
    """On any JAX, since it takes no Mosaic GPU to say so."""
    for plan in mixing(mix, 2048, 128, jnp.bfloat16).plans(
        {**MOSAIC, "tile": 128, "chunk": 64, "interpret": True}, True
    ):
        hot = [launch for launch in stages.launches(plan) if "retry" not in launch.name]
        designs = [Design(own, GPUS["h100"]) for own in hot if any(str(node.op) == "contract" for node in own.nodes)]
        assert designs and all(design.groups == 2 and design.depth >= 2 for design in designs)


def test_a_refusal_names_its_reason_and_its_line():
    shapes = [jax.ShapeDtypeStruct((2, 1024, 64), np.float32)] * 3
    launch = stages.launches(mixed.options(**MOSAIC).lower(*shapes, "sigmoid").program)[0]
    with pytest.raises(Unsupported, match=r"products.py:\d+: this contraction does not take 16-bit floats"):
        Design(launch, GPUS["h100"])


def test_mosaic_is_the_default_only_where_the_doctor_has_passed_it():
    def plan(**options):
        return (
            intent.kernel(mixed._function).options(interpret=True, backend="gpu", **options).lower(*SHAPES, "sigmoid")
        )

    before = plan(target="h100")
    assert not uses_mosaic(before) and ("intent doctor" if HAS_MOSAIC else "JAX 0.11") in " ".join(before.notes)
    trust.record(True)
    assert uses_mosaic(plan(target="h100")) == HAS_MOSAIC
    assert not uses_mosaic(plan(target="h100", emitter="triton"))
    for other in ("a100", "b200"):
        assert "compute capability 9.0" in " ".join(plan(target=other, emitter="mosaic").notes)


def test_a_plan_that_prefers_mosaic_lowers_for_cuda():
    traced = jax.jit(lambda *arrays: mixed.options(**MOSAIC)(*arrays, "sigmoid")).trace(*SHAPES)
    assert ("mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()) == HAS_MOSAIC


def test_mosaic_takes_a_width_that_is_no_power_of_two():
    shapes = [jax.ShapeDtypeStruct((4, 2048, 96), jnp.bfloat16)] * 3
    assert uses_mosaic(mixed.options(**MOSAIC).lower(*shapes, "softmax")) == HAS_MOSAIC


def test_bad_emitters_are_named():
    with pytest.raises(intent.IntentError, match="emitter must be 'mosaic' or 'triton'"):
        product.options(emitter="cuda")
    a = np.ones((4, 4), np.float32)
    text = str(product.options(backend="gpu", interpret=True).lower(a, a))
    with pytest.raises(intent.IntentError, match="'emitters' must name one of triton, mosaic, xla for each of its 1"):
        intent.parse_plan(text.replace('backend="gpu"', 'backend="gpu", emitters="xla xla"'))(a, a)


def test_every_stage_that_triton_runs_can_run_on_xla():
    """The tables of runs, the kernel, and its second attempt for the NaN."""
    x, ids = arguments(1, 200, 64, jnp.bfloat16)[0][0], np.arange(200, dtype=np.int32) // 70
    x[100] = np.nan
    plan = in_documents.options(**MOSAIC, interpret=True, tile=64, chunk=64).lower(x, ids).program
    edited = stages.with_emitters(plan, ["xla"] * 4)
    found = intent.parse_plan(str(intent.Plan(edited)))(x, ids).astype(np.float32)
    np.testing.assert_allclose(found, in_documents.options(backend="reference")(x, ids).astype(np.float32), atol=3e-2)


def test_mosaic_carries_and_stores_booleans():
    """The summary of `flagged` says which rows have seen anything, and its gradient needs that."""
    workload = Workload("", lambda options, *x: flagged.options(**options)(*x), [Input((200, 64), np.float16)] * 3)
    options = {**MOSAIC, "tile": 128, "chunk": 64}
    assert uses_mosaic(workload.plans(options, gradients=True)[0]) == HAS_MOSAIC
    assert_agrees(workload, options, gradients=False)


@pytest.mark.slow
def test_the_process_of_mosaics_interpreter_gets_and_gives_all_64_bits():
    @intent.kernel
    def doubled(x: I.In[I.i64, (8,)], out: I.Out[I.i64, (8,)]):
        out[:] = x * 2

    x = np.arange(8) << 40
    with jax.enable_x64(True):
        plan = doubled.options(backend="gpu", interpret=True).lower(x).program
        (found,) = jax.jit(lambda x: interpreter.interpreted(gpu.run_here, plan, [x]))(x)
    np.testing.assert_array_equal(found, 2 * x)


def test_second_attempts_and_small_stages_are_tritons():
    _, backward = workloads(2048, 128, 4, jnp.bfloat16)["nn/causal"].plans({**MOSAIC, "interpret": True}, True)
    assert {own.emitter for own in stages.launches(backward)} == ({"mosaic", "triton"} if HAS_MOSAIC else {"triton"})


def test_a_short_vector_is_copied_to_where_the_copy_engine_may_write(monkeypatch):
    """A chunk of this bias has 64 bytes, and each copy must start at a multiple of 128."""

    @intent.kernel
    def biased(x: I.In[I.bf16, ("N", "D")], bias: I.In[I.bf16, ("N",)], out: I.Out[I.bf16, ("N", "D")]):
        def summarize(keys, own):
            return I.sigmoid(I.matmul(x[...], keys, transpose_rhs=True) + I.cast(own, I.f32)[None, :]) @ keys

        out[...] = I.cast(I.region_fold((x[...], bias[:]), 0, summarize, I.add, 0.0), I.bf16)

    inputs = [Input((192, 32), jnp.bfloat16), Input((192,), jnp.bfloat16)]
    workload, options = (
        Workload("", lambda own, *x: biased.options(**own)(*x), inputs),
        {**MOSAIC, "tile": 64, "chunk": 32},
    )
    (plan,) = workload.plans(options)
    assert uses_mosaic(plan) == HAS_MOSAIC
    assert_agrees(workload, options, gradients=False)
    launch = stages.launches(plan)[0]
    assert {cell.stride for ring in Design(launch, GPUS["h100"]).rings for cell in ring.cells} == {128, 2048, 4096}
    monkeypatch.setattr(Cell, "room", property(lambda cell: cell.lengths))
    with pytest.raises(Unsupported, match="a copy of 'bias' would start at 64 bytes, which is no multiple of 128"):
        Design(launch, GPUS["h100"])


@pytest.mark.parametrize("target", ["h100", "v5e"])
@pytest.mark.slow
def test_only_the_stages_of_labels_go_to_xla(target):
    workload = workloads(136, 16, 1)["examples/cross_entropy"]
    backward = workload.plans({"target": target, "interpret": True}, gradients=True)[-1]
    assert backward.settings["backend"] != "xla" and "xla" in backward.settings["emitters"]
    assert_agrees(workload, {"target": target, "precision": "highest"}, tolerance=1e-4)


def test_the_default_leaves_a_slow_kernel_to_xla():
    """One worker would go through the whole matrix in every step."""

    @intent.kernel
    def repeated(a: I.In[I.f32, ("N", "N")], x: I.In[I.f32, ("N",)], y: I.Out[I.f32, ("N",)]):
        vector = x[:]
        for _ in I.domain(0, 20):
            vector = I.tanh(I.matvec(a[:, :], vector))
        y[:] = vector

    shapes = jax.ShapeDtypeStruct((2048, 2048), np.float32), jax.ShapeDtypeStruct((2048,), np.float32)
    assert repeated.options(target="h100").lower(*shapes).backend == "xla"


BARRIERS = """
import contextlib, sys
import jax, jax.numpy as jnp
from jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call import get_races
from passes.products import arguments, mixed
from lowering.backends.gpu import backend as gpu
from lowering.backends.gpu.hopper import rings, warpgroups

warpgroups.READS_PLAINLY = True
arrays = arguments(1, 640, 64, jnp.bfloat16)
options = dict(backend="gpu", target="h100", emitter="mosaic", interpret=True, tile=128, chunk=64)
plan = mixed.options(**options).lower(*arrays, "sigmoid").program

def races():
    try:
        jax.block_until_ready(jax.jit(lambda: gpu.run_here(plan, arrays))())
    except Exception as error:  # as JAX does from 0.12
        return "RACE DETECTED" in str(error) or error
    return get_races().races_found

@contextlib.contextmanager
def freed_early(self, turn, by_threads):
    with reading(self, turn, by_threads) as slot:
        pass
    yield slot

sound, reading = races(), rings.Slots.reading
rings.Slots.reading = freed_early
print("races:", sound, races())
"""


def test_the_template_of_barriers_has_no_race_and_a_broken_one_has():
    """Threads read the slots in place of wgmma, whose reads the detector does not see."""
    environment = {**os.environ, **interpreter.ENVIRONMENT, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", BARRIERS], env=environment, capture_output=True, text=True)
    assert done.stdout.endswith("races: False True\n") if HAS_MOSAIC else done.returncode, done.stderr[-2000:]
