"""The GPUs and TPUs that a plan can name as its target, and which of them describes a device that is present."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from lowering.cpus import CPUS, Cpu
from lowering.errors import Unavailable
from lowering.machine import Machine, MatrixUnit

HOPPER = 90
"""The compute capability of an H100: the first whose products run beside the instructions that follow them."""
MATRIX_ROWS = 64
"""Of the product that four warps, a *warpgroup*, give to a GPU's tensor cores."""


@dataclass(frozen=True)
class Gpu:
    kind: str
    """The `device_kind` that JAX is told of when no GPU is present."""
    capability: int
    cores: int
    shared_memory: int
    """The most bytes that one block of threads may have."""
    stages: int
    """How many iterations of a loop have their loads in flight, where memory allows."""
    tensor_flops: int
    """Of one core in one clock, on 16-bit operands."""
    bandwidth: float
    """Of its memory, in bytes a second."""
    registers: int = 168
    """Of a thread's 255, for values. Addresses, masks and, before Hopper, the operands of products take the rest."""


@dataclass(frozen=True)
class Tpu:
    kinds: tuple[str, ...]
    """The values of JAX's `device_kind` for it. JAX is told of the first when no TPU is present."""
    vmem: int
    """The bytes of vector memory that a kernel asks for."""
    smem: int
    """The bytes of scalar memory that a kernel's tables may take."""
    clock: float
    matrix_flops: float
    """In a second, on bf16 operands."""
    bandwidth: float
    """Of its memory, in bytes a second."""


GPUS = {
    "b200": Gpu("NVIDIA B200", 100, 148, 227 << 10, 3, 8192, 8e12, 232),
    "h100": Gpu("NVIDIA H100", 90, 132, 227 << 10, 3, 4096, 3.3e12, 232),
    "a100": Gpu("NVIDIA A100", 80, 108, 163 << 10, 3, 2048, 2e12),
    "rtx4090": Gpu("NVIDIA GeForce RTX 4090", 89, 128, 99 << 10, 2, 512, 1e12),
    "gpu": Gpu("NVIDIA A100", 80, 108, 99 << 10, 2, 1024, 1e12),
    "rocm": Gpu("gfx942", 0, 104, 64 << 10, 1, 2048, 2e12, 128),
}
"""The most capable first. `gpu` fits every NVIDIA GPU that Triton compiles for, and `rocm` AMD's."""
TPUS = {
    "v5e": Tpu(("TPU v5 lite", "TPU v5e"), 96 << 20, 128 << 10, 1.5e9, 197e12, 8.2e11),
    "v6e": Tpu(("TPU v6 lite", "TPU v6e"), 96 << 20, 128 << 10, 1.75e9, 918e12, 1.6e12),
    "v5p": Tpu(("TPU v5", "TPU v5p"), 48 << 20, 128 << 10, 1.75e9, 229e12, 1.4e12),
    "v4": Tpu(("TPU v4", "TPU v4 lite"), 15 << 20, 128 << 10, 1.05e9, 137e12, 6e11),
    "tpu": Tpu(("TPU v5 lite",), 15 << 20, 12 << 10, 1.5e9, 197e12, 8.2e11),
}
"""`tpu` fits every TPU. Those before v4 have 16 KiB of scalar memory in all. Rates are of one core."""
PLATFORMS = {**dict.fromkeys(("cpu", *CPUS), "cpu"), **dict.fromkeys(GPUS, "gpu"), **dict.fromkeys(TPUS, "tpu")}
"""Every name that can be a target, and its platform."""
_LEAST_CAPABILITY = 80
_SHARED_MEMORY: dict[int | str, int] = {80: 163 << 10, 87: 163 << 10, 90: 227 << 10, 100: 227 << 10, 103: 227 << 10}
"""By compute capability, for a JAX that does not report it. The others have 99 KiB."""


def cpu_machine(cpu: Cpu, name: str) -> Machine:
    """All processors get one clock and one set of bandwidths: those that fit the timings in `docs/figures.md`."""
    has_int8_dot = any(map(cpu.has, ("avx512vnni", "avxvnni", "dotprod")))
    return Machine(
        name, cpu.cores, cpu.vector_bytes // 4, near_bytes=cpu.second_cache,
        bf16_terms=2 if cpu.has_bf16_dot else 1, int8_terms=4 if has_int8_dot else 2,
    )  # fmt: skip


def gpu_machine(gpu: Gpu, name: str, rounds: bool) -> Machine:
    """From data sheets and published timings. The shared cache is at least twice as fast as the memory behind it."""
    clock = 1.6e9
    matrix = MatrixUnit(MATRIX_ROWS, rounds, columns=256, takes_f16=True, terms=gpu.tensor_flops / 2)
    bandwidth = gpu.bandwidth / gpu.cores / clock
    return Machine(
        name, gpu.cores, 128, matrix, clock=clock, instructions=1, launch_seconds=3e-6, shared_bytes=0,
        shared_bandwidth=max(40, 2 * bandwidth), memory_bandwidth=bandwidth,
        keeps_denormals=True, blocks_in_registers=True, caches_stores=False,
    )  # fmt: skip


def tpu_machine(tpu: Tpu, name: str, rounds: bool) -> Machine:
    """From data sheets. No cache lies between its vector memory and its main memory."""
    matrix = MatrixUnit(128, rounds, terms=tpu.matrix_flops / tpu.clock / 2, shortest_side=128)
    bandwidth = tpu.bandwidth / tpu.clock
    return Machine(
        name, 1, 8 * 128, matrix, has_f64=False, clock=tpu.clock, instructions=4, launch_seconds=3e-6, shared_bytes=0,
        shared_bandwidth=bandwidth, memory_bandwidth=bandwidth, blocks_in_registers=True,
    )  # fmt: skip


def architecture_of(device: Any) -> int | str:
    """Of a `jax.Device`: NVIDIA's compute capability, such as 90, or AMD's name, such as "gfx942". 0 if unknown."""
    reported = str(getattr(device, "compute_capability", ""))
    if reported.startswith("gfx"):
        return reported.partition(":")[0]
    return int(reported.replace(".", "")) if reported.replace(".", "").isdigit() else 0


def shared_memory_of(device: Any) -> int:
    architecture = architecture_of(device)
    usual = GPUS["rocm" if isinstance(architecture, str) else "gpu"].shared_memory
    return getattr(device, "shared_memory_per_block_optin", None) or _SHARED_MEMORY.get(architecture, usual)


def gpu_described(device: Any) -> str:
    """The best description that asks for no more than a `jax.Device` reports. Its name says too little."""
    capability = architecture_of(device)
    if isinstance(capability, str):
        return "rocm"
    for name, gpu in GPUS.items():
        if _LEAST_CAPABILITY <= gpu.capability <= capability and gpu.shared_memory <= shared_memory_of(device):
            return name
    raise Unavailable(
        f"it needs compute capability 8.0 and 99 KiB of shared memory, and this {device.device_kind} "
        f"reports capability {getattr(device, 'compute_capability', '') or 'unknown'}"
    )


def gpu_named(kind: str) -> str:
    """For a GPU of which only the `device_kind` is known."""
    return next((name for name, gpu in GPUS.items() if re.search(rf"\b{gpu.kind.split()[-1]}\b", kind)), "gpu")


def tpu_described(device: Any) -> str:
    return next((name for name, tpu in TPUS.items() if device.device_kind in tpu.kinds), "tpu")
