"""What the passes know of the machine that a plan is for."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from lowering.devices import GPUS, TPUS
from lowering.ir.types import LONGEST_CHAIN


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

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def has_bf16_dot(self) -> bool:
        """The processors with AMX run that instruction more slowly than two multiply-adds."""
        return self.has("avx512bf16") and not self.has("amx-bf16")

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
PLATFORMS = {**dict.fromkeys(("cpu", *CPUS), "cpu"), **dict.fromkeys(GPUS, "gpu"), **dict.fromkeys(TPUS, "tpu")}
"""Every name that can be a target, and its platform."""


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


@functools.cache
def host() -> Cpu:
    import joblib
    import llvmlite.binding as llvm

    try:
        features = {name for name, on in llvm.get_host_cpu_features().items() if on}
    except RuntimeError:  # LLVM cannot read them on every system; the model's name then implies them
        features = set()
    second_cache, has_dot = _macos_facts() if sys.platform == "darwin" else _linux_facts()
    features |= {"dotprod"} if has_dot else set()
    cores = joblib.cpu_count()  # which heeds the affinity mask, and a container's quota
    triple, model = llvm.get_process_triple(), llvm.get_host_cpu_name()
    return Cpu(triple, model, tuple(sorted(features)), cores, second_cache or 512 << 10)


@dataclass(frozen=True)
class Machine:
    """What the cost model knows of one worker. Bandwidths are in bytes a cycle."""

    lanes: int
    """32-bit elements in a vector."""
    near_bytes: int
    """Of the cache that a worker has to itself."""
    shared_bytes: int = 8 << 20
    """An array of this size or less is likely to be in the cache that workers share."""
    near_bandwidth: float = 32
    shared_bandwidth: float = 14
    memory_bandwidth: float = 6
    launch_cycles: int = 30_000


@dataclass(frozen=True)
class Target:
    """The numbers that shape a plan. No pass asks which back end it works for."""

    backend: str
    name: str
    workers: int
    """Grid iterations that run at once."""
    rows: int
    chunk: int
    """The tile and the chunk of a fold whose block has both axes."""
    square: int
    """The side of a tile of a contraction that is cut along both of its free axes."""
    elements: int
    """The most that one value of a block should hold."""
    longest_sum: int
    longest_row: int
    """A longer contraction, or a longer reduction, becomes a fold."""
    product: tuple[int, int, int] | None = None
    """The rows, columns and depth of a block of a product whose rows are read in place, if that is a gain."""
    scan: int = 128
    """The longest chunk of a scan that holds contractions."""
    longest_chain: int = LONGEST_CHAIN
    """The most terms that one float accumulator takes, one after another. Rounding grows with their number."""
    rounds_products: bool = False
    """Whether contractions round their operands by default, which outweighs the rounding of any sum of them."""
    has_f64: bool = True
    gathers: bool = True
    """Whether values lie in memory, so that reading one at computed places costs as much as reading it in order."""
    cached: int = 0
    """How many elements of a fold's sources stay near a worker from one tile to the next; 0 if that is no concern."""
    alignment: int = 1
    """No tile is cut shorter, unless it is cut to 1."""
    powers_of_two: bool = False
    """Whether every length in a block must be one."""
    fuses_reductions: bool = False
    """Whether the operand of a reduction costs no memory."""
    small_branches: bool = False
    """Whether a kernel pays for its largest branch, however rarely that runs."""
    shares_accumulators: bool = True
    """Whether one worker may add into the same memory again and again. If not, work is repeated to avoid it."""
    multiplies_bf16: bool = False
    """Whether a product of two bf16 operands is faster than one of f32, and the back end rounds none by itself."""
    repeats_stages: bool = False
    """Whether an ordered loop may hold stages, which are then launched again in each of its steps."""
    fills_in_parts: bool = False
    """Whether a buffer that starts without zeros keeps what one store wrote while another writes the rest."""
    matrix_rows: int = 0
    """The rows from which a matrix unit runs at its full speed; 0 if the target has none. Its loops must not branch."""
    speculates_from: float = math.inf
    """The operations of a stage from which its shortcuts save more than the launch of a second attempt costs."""
    multiplies_f16: bool = False
    """Whether that unit takes f16, into whose narrow range other operands must first be scaled."""
    multiplies_tf32: bool = False
    """Whether it takes f32 operands with more digits than bf16 has."""
    widest_sum: int = 0
    """The most columns of a product that a worker can sum over a loop; 0 if that is no concern."""
    loads_anywhere: bool = True
    """Whether one load may take its elements from any places in memory."""
    stores_tapes: bool = False
    """Whether a backward pass's long tapes must go to memory, since values are held in registers."""
    stages_scans: bool = False
    """Whether workers are so many that the chunks of a scan must run in parallel."""
    lengthens_scans: bool = False
    """Whether those chunks are `scan` long even if a block is shorter."""
    batches: bool = False
    """Whether the iterations of any parallel loop run side by side, and each step of an ordered one costs launches."""
    machine: Machine | None = None
    """Without one, the choosers' preferences stand."""


def native(cpu: Cpu, name: str) -> Target:
    return Target(
        "native", name, cpu.cores, rows=64, chunk=64, square=128, elements=cpu.second_cache // 16,
        longest_sum=1024, longest_row=1 << 15, alignment=cpu.vector_bytes // 4, fuses_reductions=True,
        product=(512, 64, 2048 if cpu.second_cache >= 1 << 20 else 1024), scan=32, cached=cpu.second_cache,
        multiplies_bf16=cpu.has_bf16_dot, fills_in_parts=True,
        repeats_stages=True, machine=Machine(cpu.vector_bytes // 4, cpu.second_cache),
    )  # fmt: skip


ELEMENTS_ON_XLA = 1 << 26
"""The most that one value should hold where XLA runs a plan on a GPU or a TPU."""


def portable(platform: str) -> Target:
    """XLA spreads each op over the device, so its blocks are large. Off a CPU, only memory limits them."""
    if platform == "cpu":
        return Target(
            "xla", platform, 1, rows=512, chunk=512, square=4096, elements=1 << 22, longest_sum=1 << 14,
            longest_row=1 << 20,
        )  # fmt: skip
    most = ELEMENTS_ON_XLA
    return Target(
        "xla", platform, 1, rows=2048, chunk=2048, square=most, elements=most, longest_sum=most, longest_row=most,
        alignment=16, has_f64=platform != "tpu", stores_tapes=True, stages_scans=True, batches=True,
    )  # fmt: skip
