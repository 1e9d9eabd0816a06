"""Compiling Triton source, each kernel in a process of its own.

Several kernels then compile at once, and Triton's settings and its LLVM stay out of the user's process. Where it
aborts, only the plan is lost.
"""

from __future__ import annotations

import functools
import importlib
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

from lowering.backends.gpu.triton.source import IMPORTS, TritonSource
from lowering.cache import remembered
from lowering.errors import Unavailable

_OLDEST = (3, 6)
_WORKER = resources.files(__package__) / "worker.py"
_ENVIRONMENT = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
ALIGNMENT = 16
"""Of every buffer, in bytes. XLA keeps to more."""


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


@functools.cache
def _version() -> str:
    """AMD's builds of PyTorch bring Triton under other names."""
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return importlib.metadata.version(importlib.metadata.packages_distributions()["triton"][0])


def why_missing() -> str | None:
    advice = "install Intent with its extra, as in pip install '.[gpu]'"
    try:
        version = importlib.util.find_spec("triton") and _version()
    except (ImportError, KeyError, ValueError):
        version = None
    if not version:
        return f"GPU kernels need Triton: {advice}"
    is_old = tuple(map(int, version.split(".")[:2])) < _OLDEST
    return (
        f"GPU kernels need Triton {'.'.join(map(str, _OLDEST))} or later, not {version}: {advice}" if is_old else None
    )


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
            why = (
                " ".join(" ".join(errors[:1] + errors[1:][-1:] or [done.stderr]).split())[-400:]
                or f"it ended with the code {done.returncode}"
            )
            raise Unavailable(f"Triton {_version()} cannot compile {name}: {why}")
        return Path(folder, "binary.json").read_bytes()


@functools.lru_cache(maxsize=256)
def _compiled(source: TritonSource, processor: Processor) -> Binary:
    launch = {"name": source.name, "dtypes": source.dtypes, "warps": source.warps, "stages": source.stages}
    machine = {"architecture": processor.architecture, "room": processor.shared_memory, "alignment": ALIGNMENT}
    text, request = f"{IMPORTS}\n\n{source.text}", json.dumps(launch | machine)
    key = "\n".join([text, request, _version(), _WORKER.read_text()])
    return Binary(**json.loads(remembered(key, functools.partial(_by_worker, text, request, source.name))))


def compiled(sources: Sequence[TritonSource], processor: Processor) -> list[Binary]:
    import joblib

    if sources and (reason := why_missing()):
        raise Unavailable(reason)
    with ThreadPoolExecutor(joblib.cpu_count()) as threads:
        return list(threads.map(lambda source: _compiled(source, processor), sources))
