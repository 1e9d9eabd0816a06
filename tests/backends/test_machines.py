"""With no back end named, a call works on any machine. Those that are not here are simulated."""

import ctypes
import subprocess
import warnings
from types import SimpleNamespace

import jax
import joblib
import numpy as np
import pytest
from backends.kernels import normal, product

import intent
import intent.language as I
from lowering import devices, targets
from lowering.backends import dispatch
from lowering.backends.accelerator import stages
from lowering.backends.native import backend, engine, launcher
from lowering.backends.tpu import mosaic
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
    for module, name in ((engine, "_linker"), (launcher, "_runtime"), (backend, "obstacle")):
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


def test_a_kernel_that_the_devices_compiler_rejects_falls_back(monkeypatch):
    """The CPU plays the GPU, and its compiler really does reject a Triton kernel."""
    monkeypatch.setattr("lowering.backends.gpu.backend.gpu_described", lambda device: "a100")
    plan = plan_on(monkeypatch, jax.devices("cpu")[0])
    assert plan.settings["backend"] == "xla" and "compiler rejects product" in plan.notes[0]


def test_early_tpus_have_little_scalar_memory():
    @intent.kernel
    def picked(x: I.In[I.f32, (8, 128)], table: I.In[I.i32, (8192,)], out: I.Out[I.f32, (4, 128)]):
        for i in I.domain(0, 4):
            out[i] = x[table[i * 2000]]

    def tables(kind):
        name = devices.tpu_described(SimpleNamespace(device_kind=kind))
        plan = picked.options(backend="tpu", target=name).lower(normal(8, 128), np.zeros(8192, np.int32))
        return [buffer.name for buffer in mosaic.Homes(stages.launches(plan.program)[0], devices.TPUS[name]).tables]

    assert [tables(kind) for kind in ("TPU v2", "TPU v3", "TPU v4", "TPU v5 lite")] == [[], [], ["table"], ["table"]]


def test_a_containers_quota_sets_the_workers(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # joblib takes the least of this, the quota and the affinity mask
    assert targets.host.__wrapped__().cores == joblib.cpu_count() == 1


def test_a_mac_is_described(monkeypatch):
    report = (
        "hw.l1dcachesize: 65536\nhw.l2cachesize: 4194304\nhw.perflevel0.l1dcachesize: 131072\n"
        "hw.perflevel0.l2cachesize: 12582912\nhw.perflevel0.cpusperl2: 4\nhw.optional.arm.FEAT_DotProd: 1\n"
    )
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=report))
    assert targets._macos_facts() == (3 << 20, True)
