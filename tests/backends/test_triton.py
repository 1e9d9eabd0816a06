"""The Triton source of a GPU's kernels: how it reads, how it is interpreted, and how it is compiled."""

import dataclasses
import re
import runpy
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.formulas import plain
from backends.kernels import CORNERS, flagged, normal, product
from backends.triton_faults import FAULTS, agree

import intent
import intent.language as I
from intent.doctor.workloads import SPOILED, difference, everything
from lowering.backends.gpu.triton import compiler, launch
from lowering.backends.gpu.triton.compiler import Processor, TritonSource
from lowering.backends.gpu.triton.interpreter import DeviceFault, interpret
from lowering.devices import GPUS
from lowering.errors import TooLarge

INTERPRETED = {"backend": "gpu", "interpret": True}
WORKLOADS = everything(200, 64, 2, jnp.bfloat16)
SHAPES = [jax.ShapeDtypeStruct((1024, 64), np.float16)] * 3


def first_source(target):
    plan = flagged.options(target=target).lower(*SHAPES).program
    return next(iter(launch.sources(plan).values()))


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.slow
@pytest.mark.one_jax
def test_a_workload_and_its_gradient_agree_by_default(name):
    """With the device's own blocks, rounding and approximations. The interpreter and the reference are NumPy's."""
    workload = WORKLOADS[name]
    found, expected = (
        jax.jit(workload.function(options, gradients=True))(*workload.arrays())
        for options in ({"target": "a100", "interpret": True}, {"backend": "reference"})
    )
    assert difference(found, expected) < (2e-2 if workload.inputs[0].dtype == jnp.bfloat16 else 2e-3)


@pytest.mark.parametrize("name", [name for name in WORKLOADS if SPOILED not in name])
@pytest.mark.slow
def test_the_reference_agrees_with_the_plain_formula(name):
    workload = everything(70, 8, 2)[name]
    found, expected = (
        jax.jit(own.function({"backend": "reference"}, gradients=True))(*workload.arrays())
        for own in (workload, plain(workload))
    )
    assert difference(found, expected) < 1e-4


def test_the_source_is_a_module_with_the_names_of_the_plan(tmp_path):
    plan = flagged.options(target="h100").lower(*SHAPES)
    for name in ("scores", "weights", "keys", "visible", "total"):
        assert f" {name}: " in str(plan) and f" {name} = " in plan.source
    (tmp_path / "kernels.py").write_text(plan.source)
    assert runpy.run_path(str(tmp_path / "kernels.py"))["intent_flagged_0"].arg_names[-1] in ("out", "probe_1")


def test_only_a_gpus_plan_has_source():
    with pytest.raises(intent.IntentError, match=r"only a GPU's kernels have source.*give a GPU as the target"):
        product.lower(normal(3, 5), normal(5, 7)).source  # noqa: B018


def test_names_that_python_or_triton_have_taken():
    @intent.kernel
    def awkward(tl: I.In[I.f32, (8,)], range: I.In[I.f32, (8,)], größe: I.Out[I.f32, (8,)]):
        float = tl * 2
        _exp2 = I.exp(float) + float
        größe[:] = I.maximum(_exp2 * range, _exp2)

    x = normal(8)
    np.testing.assert_allclose(awkward.options(**INTERPRETED)(x, x), awkward.options(backend="reference")(x, x), 1e-6)
    jax.jit(awkward).trace(x, x).lower(lowering_platforms=("cuda",))


def test_the_interpreter_shows_tf32():
    """Operands are rounded to 11 bits, and to the nearest, so the errors of a sum have no bias."""
    a, b = np.abs(normal(64, 256)), np.abs(normal(256, 64))
    exact = a.astype(float) @ b
    errors = np.asarray(product.options(**INTERPRETED)(a, b)) / exact - 1
    assert 1e-5 < np.abs(errors).max() < 2**-11 and abs(errors.mean()) < 1e-5
    np.testing.assert_allclose(product.options(**INTERPRETED, precision="highest")(a, b), exact, 2e-6)


def test_the_interpreter_shows_approximations():
    """Beside large products, an exponential whose result would be denormal is flushed."""

    @intent.kernel
    def raised(a: I.In[I.f16, (64, 64)], out: I.Out[I.f32, (64, 64)]):
        out[...] = I.exp2(a @ a - 130.0) * 2.0**100

    zeros = np.zeros((64, 64), np.float16)
    assert not raised.options(**INTERPRETED, tile=64)(zeros).any()
    assert (raised.options(**INTERPRETED, tile=64, precision="highest")(zeros) == 2.0**-30).all()


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("tl.store(y + at, tl.load(x + (at + 1)))", "leaves 'x'"),
        ("tl.store(y + (at - 1), tl.load(x + at))", "leaves 'y'"),
        ("tl.store(y + at, tl.load(x + at) + at)", "types of operands differ"),
        ("tl.store(y + at, tl.gather(tl.load(x + at), at + 1, 0))", "gather leaves"),
        ("at << at * 8", "shift passes"),
        ("at // at", "divided by zero"),
    ],
)
def test_the_interpreter_stops_at_what_a_gpu_leaves_undefined(line, fault):
    source = TritonSource("f", f"def f(x, y):\n    at = tl.arange(0, 8)\n    {line}\n", ("float32",) * 2, 1, 4, 1)
    memory = np.zeros(32, np.float32)  # a wrong address still lies in some array
    with pytest.raises(DeviceFault, match=fault):
        interpret(source, [memory[8:16], memory[16:24]])


def test_values_that_a_loop_swaps():
    @intent.kernel
    def fibonacci(n: I.i32, out: I.Out[I.i32, (2,)]):
        a, b = I.cast(0, I.i32), I.cast(1, I.i32)
        for _ in I.domain(0, n):
            a, b = b, a + b
        out[0], out[1] = a, b

    assert fibonacci.options(**INTERPRETED)(np.int32(10)).tolist() == [55, 89]


def code_of(kernel, *arguments):
    plan = kernel.options(backend="gpu", target="h100").lower(*arguments).program
    return "".join(own.code for own in launch.Kernels(plan).binaries.values())


def test_triton_carries_two_variables_that_start_as_one():
    """If it saw no change in `before`, it would drop the loop and its loads."""

    @intent.kernel
    def last_node(following: I.In[I.i32, (8,)], first: I.i32, out: I.Out[I.i32, (1,)]):
        before = node = first
        while node >= 0:
            before, node = node, following[node]
        out[0] = before

    arguments = np.array([1, 2, 3, 4, 5, 6, 7, -1], np.int32), np.int32(0)
    assert last_node.options(**INTERPRETED)(*arguments).tolist() == [7]
    assert code_of(last_node, *arguments).count("ld.global") >= 2


@pytest.mark.parametrize("number", [np.finfo("f").min, np.finfo("f").tiny, np.float32(1e-40)])
def test_the_extreme_literals_stay_f32(number):
    @intent.kernel
    def equal(x: I.In[I.f32, (128,)], out: I.Out[I.f32, (128,)]):
        out[...] = I.select(x[...] == float(number), 1.0, I.maximum(x[...], float(number)))

    x = np.full(128, number)
    assert equal.options(**INTERPRETED)(x).tolist() == [1] * 128
    assert "f64" not in code_of(equal, x)


def test_kernels_keep_clear_of_tritons_faults():
    """All agree in the interpreter. A few are compiled, and their code must be free of the fault's marks."""
    for name, (kernel, arguments) in FAULTS.items():
        found, expected = (kernel.options(**own)(*arguments) for own in (INTERPRETED, {"backend": "reference"}))
        assert agree(found, expected), name

    def code(name):
        kernel, arguments = FAULTS[name]
        return code_of(kernel, *arguments)

    assert "mma" not in code("sum of the last axis")
    assert code("falling edge").count("setp") >= 32  # one for each element of a thread
    assert set(re.findall(r"wgmma.wait_group.sync.aligned (\d)", code("operand that is also summed"))) == {"0"}
    accesses = re.findall(r"(ld|st)\.global\.v", code("load before a choice"))
    assert accesses.count("st") == 2 * accesses.count("ld")


def test_a_loop_that_triton_cannot_fetch_ahead_for():
    """Triton 3.6 fails on its backward pass at any depth but 1."""

    @intent.kernel
    def masked(
        q: I.In[I.bf16, (256, 64)], k: I.In[I.bf16, (256, 64)], m: I.In[I.bool, (256, 256)], y: I.Out[I.f32, (256, 64)]
    ):
        y[...] = I.softmax(I.select(m[...], q @ k.T / 8, -I.inf), 1) @ k

    x, mask = jax.ShapeDtypeStruct((256, 64), jnp.bfloat16), jax.ShapeDtypeStruct((256, 256), bool)
    gradient = jax.grad(lambda *arrays: masked.options(backend="gpu", target="h100")(*arrays).sum(), (0, 1))
    assert "masked_backward" in jax.jit(gradient).trace(x, x, mask).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("target", "architecture", "instruction"),
    [
        ("a100", 80, "mma.sync"),
        ("rtx4090", 89, "mma.sync"),
        ("h100", 90, "wgmma"),
        ("b200", 100, "tcgen05.mma"),
        ("rtx4090", 120, "mma.sync"),
        ("rocm", "gfx942", b"gfx942".hex()),
        ("rocm", "gfx1100", b"gfx1100".hex()),
    ],
)
@pytest.mark.slow
def test_attention_compiles_for_each_generation(target, architecture, instruction):
    (binary,) = launch.binaries([first_source(target)], Processor(architecture, GPUS[target].shared_memory))
    assert instruction in binary.code
    if instruction.startswith("wgmma"):  # a fence stands between a thread's copies and the products that read them
        waits = binary.code.split("cp.async.wait_group")[1:]
        assert any("fence.proxy.async" in after.partition("wgmma.mma_async")[0] for after in waits if "wgmma" in after)


@pytest.mark.parametrize("name", CORNERS)
@pytest.mark.slow
def test_corner_compiles_for_amd(name):
    kernel, arguments = CORNERS[name]
    plan = kernel.options(backend="gpu", target="rocm").lower(*arguments).program
    binaries = launch.Kernels(plan).binaries.values()
    assert binaries and all(bytes.fromhex(own.code).startswith(b"\x7fELF") for own in binaries)


def test_a_compiled_kernel_is_kept_on_disk(monkeypatch):
    plan = product.options(target="a100").lower(normal(3, 5), normal(5, 7)).program
    (source,), processor = launch.sources(plan).values(), Processor(80, 99 << 10)
    monkeypatch.setattr(compiler, "_compiled", compiler._compiled.__wrapped__)  # as in a new process
    first = compiler.compiled([source], processor)
    monkeypatch.setattr(subprocess, "run", None)
    assert compiler.compiled([source], processor) == first
    with pytest.raises(TypeError, match="not callable"):
        compiler.compiled([dataclasses.replace(source, warps=2 * source.warps)], processor)


def test_a_kernel_that_the_gpu_could_not_start_is_refused():
    with pytest.raises(TooLarge, match=r"intent_flagged_0 needs \d+ KiB of shared memory, and the GPU has 1 KiB"):
        launch.binaries([dataclasses.replace(first_source("a100"), stages=1)], Processor(80, 1 << 10))


@pytest.mark.parametrize(
    ("edits", "problem"),
    [({":+ 16": ":+ 12"}, "power of two"), ({"grid(0, 4)": "grid(0, 2147483648)"}, "a grid has at most")],
)
def test_an_edited_plan_is_held_to_the_gpus_rules(edits, problem):
    @intent.kernel
    def doubled(x: I.In[I.f32, (64,)], out: I.Out[I.f32, (64,)]):
        out[:] = x * 2

    text = str(doubled.options(target="h100", tile=16).lower(normal(64)))
    for old, new in edits.items():
        assert old in text
        text = text.replace(old, new)
    with pytest.raises(intent.IntentError, match=problem):
        intent.parse_plan(text)
