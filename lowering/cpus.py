"""The processors that a plan can name as its target, and the one that is here."""

from __future__ import annotations

import contextlib
import functools
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cpu:
    """A processor, as LLVM names it and as the code generator sees it."""

    triple: str
    model: str
    features: tuple[str, ...]
    """Those that are on."""
    cores: int
    second_cache: int
    """Bytes of each core's second-level cache."""
    switched_off: tuple[str, ...] = ()
    """Features. A hypervisor may hide some that the name of a model implies."""

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_fma(self) -> bool:
        return self.has("fma") or self.is_arm

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def has_bf16_dot(self) -> bool:
        """The processors with AMX run that instruction more slowly than two multiply-adds."""
        return self.has("avx512bf16") and not self.has("amx-bf16")

    @property
    def block_elements(self) -> int:
        """The most f32 in one value of a block, four of which stay in the second cache."""
        return self.second_cache // 16

    @property
    def registers(self) -> int:
        return 32 if self.has("avx512f") or not self.triple.startswith("x86") else 16


_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "sse4.2")
_AVX512 = (*_AVX2, "avx512bw", "avx512dq", "avx512f", "avx512vl")
CPUS = {
    "sse4": Cpu(_X86, "x86-64-v2", ("sse4.2",), 2, 256 << 10),
    "avx2": Cpu(_X86, "haswell", _AVX2, 2, 512 << 10),
    "avx512": Cpu(_X86, "skylake-avx512", _AVX512, 2, 1 << 20),
    "avx512-bf16": Cpu(_X86, "cooperlake", (*_AVX512, "avx512bf16", "avx512vnni"), 2, 1 << 20),
    "neon": Cpu("aarch64-unknown-linux-gnu", "neoverse-n1", ("neon", "dotprod"), 2, 1 << 20),
}
"""Processors that a plan can name as its target. Code for one runs on any host that has its features."""


def _linux_facts() -> tuple[int, bool]:
    """Each core's bytes of second-level cache, or 0, and whether it has Arm's dot product."""
    second_cache, has_dot = 0, False
    with contextlib.suppress(OSError, ValueError):
        has_dot = " asimddp" in Path("/proc/cpuinfo").read_text()
        for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
            level, kind, size = ((cache / name).read_text().strip() for name in ("level", "type", "size"))
            if level == "2" and kind != "Instruction":
                second_cache = int(size.removesuffix("K")) << 10
    return second_cache, has_dot


def _macos_facts() -> tuple[int, bool]:
    """The same, of the performance cores. Several of those share one second-level cache."""
    lines = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, text=True, check=False).stdout
    facts = {name: int(value) for name, value in re.findall(r"^hw\.(\S+): (\d+)$", lines, re.MULTILINE)}
    shared = facts.get("perflevel0.l2cachesize", facts.get("l2cachesize", 0))
    return shared // facts.get("perflevel0.cpusperl2", 1), bool(facts.get("optional.arm.FEAT_DotProd"))


def cores() -> int:
    """Those that the affinity mask, and a container's quota, leave to this process."""
    import joblib

    return joblib.cpu_count()


@functools.cache
def host() -> Cpu:
    import llvmlite.binding as llvm

    try:
        known = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot read them on every system; the model's name then implies them
        known = {}
    second_cache, has_dot = _macos_facts() if sys.platform == "darwin" else _linux_facts()
    on = {name for name, is_on in known.items() if is_on} | ({"dotprod"} if has_dot else set())
    off = tuple(sorted(name for name, is_on in known.items() if not is_on))
    triple, model = llvm.get_process_triple(), llvm.get_host_cpu_name()
    return Cpu(triple, model, tuple(sorted(on)), cores(), second_cache or 512 << 10, off)
