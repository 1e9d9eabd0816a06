"""With no back end named, a call works on any machine. Those that are not here are simulated."""

import ctypes
import functools
import subprocess
import warnings
from dataclasses import replace
from types import SimpleNamespace

import jax
import joblib
import numpy as np
import pytest
from backends.kernels import normal, product

import intent
import intent.language as I
from lowering import cpus, devices
from lowering.backends import dispatch
from lowering.backends.accelerator import stages
from lowering.backends.gpu import resources
from lowering.backends.gpu.triton import launch, launchers
from lowering.backends.gpu.triton.compiler import Processor
from lowering.backends.native import backend, engine, launcher
from lowering.backends.tpu import pallas
from lowering.options import Options

A, B = normal(3, 5), normal(5, 7)


@pytest.fixture(autouse=True)
def forgetful():
    dispatch._warn_once.cache_clear()


def test_windows_falls_back_with_one_warning(monkeypatch):
    def no_process_library(name, *_):
        raise TypeError("argument of type 'NoneType' is not iterable")

    monkeypatch.setattr(ctypes, "CDLL", no_process_library)
    monkeypatch.setattr(engine, "_LOADED", {})
    for module, name in ((engine, "_linker"), (launcher, "_runtime"), (launcher, "obstacle"), (backend, "obstacle")):
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)  # uncached, as in a new process
    kernel = intent.kernel(product._function)
    with warnings.catch_warnings(record=True, action="always") as caught:
        np.testing.assert_allclose(kernel(A, B), A @ B, atol=1e-5)
        plan = kernel.lower(B.T, A.T)
    assert ["native code cannot be loaded" in str(own.message) for own in caught] == [True]
    assert plan.backend == "xla" and "native code cannot be loaded" in plan.notes[0]
    with pytest.raises(intent.IntentError, match="native code cannot be loaded"):
        kernel.options(backend="native")(A, B)


def gpu(kind, capability, **reported):
    return SimpleNamespace(device_kind=kind, compute_capability=capability, **reported)


@pytest.mark.parametrize(
    ("device", "name"),
    [
        (gpu("NVIDIA H200", "9.0"), "h100"),
        (gpu("NVIDIA A30", "8.0"), "a100"),
        (gpu("NVIDIA RTX A3000 Laptop GPU", "8.6"), "gpu"),
        (gpu("NVIDIA L4", "8.9"), "rtx4090"),
        (gpu("NVIDIA GeForce RTX 5090", "12.0"), "rtx4090"),
        (gpu("NVIDIA A100 as a slice", "8.0", shared_memory_per_block_optin=101376), "gpu"),
        (gpu("AMD Instinct MI300X", "gfx942"), "rocm"),
    ],
    ids=lambda own: getattr(own, "device_kind", own),
)
def test_a_gpu_is_described_by_what_it_reports(device, name):
    assert devices.gpu_described(device) == name


def plan_on(monkeypatch, device):
    monkeypatch.setattr(stages, "present", lambda platform: device)
    with pytest.warns(RuntimeWarning, match="falls back to XLA"):
        return dispatch.make_plan(product._trace([A, B]), Options(), "cuda")


def test_an_old_gpu_falls_back(monkeypatch):
    plan = plan_on(monkeypatch, gpu("Tesla T4", "7.5"))
    assert plan.settings["backend"] == "xla" and "Tesla T4 reports capability 7.5" in plan.notes[0]


@pytest.fixture
def pretended(monkeypatch):
    """The CPU plays a GPU, and really does fail to launch a kernel."""
    for module in (stages, launchers):
        monkeypatch.setattr(module, "present", lambda platform: jax.devices("cpu")[0])
    monkeypatch.setattr("lowering.backends.gpu.backend.gpu_described", lambda device: "a100")
    monkeypatch.setattr(launchers, "fault_of", functools.cache(launchers.fault_of.__wrapped__))


def test_a_gpu_that_fails_the_known_kernel_falls_back_with_one_warning(pretended):
    with warnings.catch_warnings(record=True, action="always") as caught:
        plans = [dispatch.make_plan(product._trace(own), Options(), "cuda") for own in ([A, B], [B.T, A.T])]
    assert ["no kernel can be launched" in str(own.message) for own in caught] == [True]
    assert [plan.settings["backend"] for plan in plans] == ["xla"] * 2
    assert launchers.fault_of.cache_info().misses == len(launchers.candidates(Processor(80, 0)))


def test_a_launcher_that_fails_gives_way_to_the_next(pretended, monkeypatch):
    def only_jaxlib(launcher, binary, device):
        if launcher is not launchers.by_jaxlib:
            raise ValueError("wrong results")

    monkeypatch.setattr(launchers, "_run_known", only_jaxlib)
    assert launchers.working(Processor(80, 99 << 10)) is launchers.by_jaxlib


def lowered_for_cuda(kernel, *arguments):
    return jax.jit(kernel).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def test_a_kernel_that_triton_rejects_falls_back(monkeypatch):
    written = launch.written
    monkeypatch.setattr(
        launch, "written", lambda *args: replace(own := written(*args), text=own.text + "    tl.oops()")
    )
    kernel = intent.kernel(product._function).options(target="a100")
    with pytest.warns(RuntimeWarning, match=r"falls back to XLA.*cannot compile intent_product_0.*oops"):
        assert "dot_general" in lowered_for_cuda(kernel, A, B)
    assert kernel.lower(A, B).backend == "xla"


def test_amds_kernels_fall_back_without_its_plugin():
    with pytest.warns(RuntimeWarning, match="no rocm plugin"):
        text = jax.jit(intent.kernel(product._function)).trace(A, B).lower(lowering_platforms=("rocm",)).as_text()
    assert "dot_general" in text


def test_blocks_shrink_until_the_compiled_kernel_fits(monkeypatch):
    """The estimate is made to promise that anything does."""
    monkeypatch.setattr(resources._ResourceCount, "shared_bytes", lambda *_: 0)
    monkeypatch.setattr(launch, "processor_of", lambda gpu: Processor(80, 20 << 10))
    kernel, x = intent.kernel(product._function).options(target="a100"), jax.ShapeDtypeStruct((4096, 4096), np.float16)
    hoped = kernel.lower(x, x)
    assert ".visible .entry" in lowered_for_cuda(kernel, x, x)
    assert kernel.lower(x, x).settings["tile"] < hoped.settings["tile"]


@pytest.mark.parametrize(
    ("kind", "name"), [("NVIDIA A100-SXM4-80GB", "a100"), ("NVIDIA B200", "b200"), ("NVIDIA RTX A1000", "gpu")]
)
def test_an_abstract_mesh_names_the_gpu(kind, name):
    absent = jax.sharding.AbstractDevice(device_kind=kind, num_cores=None, platform="gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=absent)):
        assert dispatch.make_plan(product._trace([A, B]), Options(), "cuda").settings["target"] == name


def test_early_tpus_have_little_scalar_memory():
    @intent.kernel
    def picked(x: I.In[I.f32, (8, 128)], table: I.In[I.i32, (8192,)], out: I.Out[I.f32, (4, 128)]):
        for i in I.domain(0, 4):
            out[i] = x[table[i * 2000]]

    def tables(kind):
        name = devices.tpu_described(SimpleNamespace(device_kind=kind))
        plan = picked.options(backend="tpu", target=name).lower(normal(8, 128), np.zeros(8192, np.int32))
        return [buffer.name for buffer in pallas.Homes(stages.launches(plan.program)[0], devices.TPUS[name]).tables]

    assert [tables(kind) for kind in ("TPU v2", "TPU v3", "TPU v4", "TPU v5 lite")] == [[], [], ["table"], ["table"]]


def test_a_containers_quota_sets_the_workers(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # joblib takes the least of this, the quota and the affinity mask
    assert cpus.host.__wrapped__().cores == joblib.cpu_count() == 1


def test_a_mac_is_described(monkeypatch):
    report = (
        "hw.l1dcachesize: 65536\nhw.l2cachesize: 4194304\nhw.perflevel0.l1dcachesize: 131072\n"
        "hw.perflevel0.l2cachesize: 12582912\nhw.perflevel0.cpusperl2: 4\nhw.optional.arm.FEAT_DotProd: 1\n"
    )
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=report))
    assert cpus._macos_facts() == (3 << 20, True)
