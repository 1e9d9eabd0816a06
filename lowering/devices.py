"""The GPUs and TPUs that a plan can name as its target."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    kinds: tuple[str, ...]
    """Parts of JAX's `device_kind` that identify it."""
    capability: int
    cores: int
    shared_memory: int
    """The most bytes that one block of threads may have."""
    stages: int
    """How many iterations of a loop have their loads in flight, where memory allows."""
    registers: int = 128
    """Of a thread's 255, for values. Addresses, masks and, before Hopper, the operands of products take the rest."""


@dataclass(frozen=True)
class Tpu:
    kinds: tuple[str, ...]
    vmem: int
    """The bytes of vector memory that a kernel asks for."""
    lowered_as: str = "TPU v5 lite"
    """The kind that JAX is told of when no TPU is present."""


GPUS = {
    "h100": Gpu(("H100", "H200", "H800"), 90, 132, 227 << 10, 3, 168),
    "a100": Gpu(("A100", "A800", "A30"), 80, 108, 163 << 10, 3),
    "rtx4090": Gpu(("RTX 4090",), 89, 128, 99 << 10, 2),
    "gpu": Gpu((), 80, 108, 99 << 10, 2),
}
TPUS = {
    "v5e": Tpu(("v5 lite", "v5e"), 96 << 20),
    "v6e": Tpu(("v6 lite", "v6e"), 96 << 20, "TPU v6 lite"),
    "v5p": Tpu(("TPU v5",), 48 << 20, "TPU v5"),
    "tpu": Tpu((), 15 << 20),
}
"""The entries named after a platform fit every device of that platform."""


def named(platform: str, kind: str) -> str:
    """The description of a device of this kind."""
    known: dict[str, Gpu | Tpu] = {**GPUS} if platform == "gpu" else {**TPUS}
    return next((name for name, device in known.items() if any(part in kind for part in device.kinds)), platform)
