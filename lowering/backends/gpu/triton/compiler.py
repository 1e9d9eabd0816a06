"""Compiling Triton source, each kernel in a process of its own.

Several kernels then compile at once, and Triton's settings and its LLVM stay out of the user's process. Where it
aborts, only the plan is lost.
"""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from lowering.backends.accelerator.stages import present
from lowering.cache import remembered
from lowering.devices import Gpu, architecture_of, shared_memory_of
from lowering.errors import Unavailable

IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
_OLDEST = (3, 6)
_WORKER = resources.files(__package__) / "worker.py"
_ENVIRONMENT = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
ALIGNMENT = 16
"""Of every buffer, in bytes. XLA keeps to more."""


@dataclass(frozen=True)
class TritonSource:
    name: str
    text: str
    """Functions, of which the last is the kernel. They need the `IMPORTS`."""
    dtypes: tuple[str, ...]
    """NumPy's name for what each parameter points to."""
    programs: int
    warps: int
    stages: int
    """How many iterations of a loop have their loads in flight, if shared memory allows."""

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Processor:
    architecture: int | str
    """NVIDIA's compute capability, such as 90, or AMD's name, such as "gfx942"."""
    shared_memory: int


@dataclass(frozen=True)
class Binary:
    name: str
    code: str
    """PTX, or AMD's code object in hexadecimal."""
    architecture: int | str
    threads: int
    shared_memory: int

    @property
    def platform(self) -> str:
        return "cuda" if isinstance(self.architecture, int) else "rocm"

    def __repr__(self) -> str:
        return self.name


def processor_of(gpu: Gpu) -> Processor:
    """That of the GPU which is here, if it is the same maker's. A plan's description may suit several generations."""
    described, device = Processor(gpu.capability or gpu.kind, gpu.shared_memory), present("gpu")
    if device is None or type(architecture_of(device)) is not type(described.architecture):
        return described
    return Processor(architecture_of(device), shared_memory_of(device))


@functools.cache
def version() -> str:
    """AMD's builds of PyTorch bring Triton under other names."""
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return importlib.metadata.version(importlib.metadata.packages_distributions()["triton"][0])


def why_missing() -> str | None:
    advice = "install Intent with its extra, as in pip install '.[gpu]'"
    try:
        found = importlib.util.find_spec("triton") and version()
    except (ImportError, KeyError, ValueError):
        found = None
    if not found:
        return f"GPU kernels need Triton: {advice}"
    if tuple(map(int, found.split(".")[:2])) < _OLDEST:
        return f"GPU kernels need Triton {'.'.join(map(str, _OLDEST))} or later, not {found}: {advice}"
    return None


def _by_worker(text: str, request: str, name: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="intent-") as folder, resources.as_file(_WORKER) as worker:
        Path(folder, "kernel.py").write_text(text)
        Path(folder, "request.json").write_text(request)
        own = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "TRITON_CACHE_DIR": folder}
        done = subprocess.run(
            [sys.executable, "-P", worker, folder], env=os.environ | _ENVIRONMENT | own, capture_output=True, text=True
        )
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line.lower()]
            why = " ".join(" ".join(errors[:1] + errors[1:][-1:] or [done.stderr]).split())[-400:]
            ending = f"it ended with the code {done.returncode}"
            raise Unavailable(f"Triton {version()} cannot compile {name}: {why or ending}")
        return Path(folder, "binary.json").read_bytes()


@functools.lru_cache(maxsize=256)
def _compiled(source: TritonSource, processor: Processor) -> Binary:
    launch = {"name": source.name, "dtypes": source.dtypes, "warps": source.warps, "stages": source.stages}
    machine = {"architecture": processor.architecture, "room": processor.shared_memory, "alignment": ALIGNMENT}
    text, request = f"{IMPORTS}\n\n{source.text}", json.dumps(launch | machine)
    key = "\n".join([text, request, version(), _WORKER.read_text()])
    return Binary(**json.loads(remembered(key, functools.partial(_by_worker, text, request, source.name))))


def compiled(sources: Sequence[TritonSource], processor: Processor) -> list[Binary]:
    import joblib

    if sources and (reason := why_missing()):
        raise Unavailable(reason)
    with ThreadPoolExecutor(joblib.cpu_count()) as threads:
        return list(threads.map(lambda source: _compiled(source, processor), sources))
