"""Compiling Triton source, in processes of their own.

Several kernels then compile at once, and Triton's settings and its LLVM stay out of the user's process. Where it
aborts, only the plan is lost.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import importlib.metadata
import importlib.util
import io
import json
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowering.backends.gpu.triton.source import IMPORTS, Source
from lowering.cache import remembered
from lowering.errors import Unavailable

_OLDEST = (3, 6)
_MOST_WORKERS, _IDLE_SECONDS = 8, 60
_ENVIRONMENT = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
ALIGNMENT = 16
"""Of every buffer, in bytes. XLA keeps to more."""
_FIRST_PTX = {103: 88, 110: 90, 121: 88}
_PTX = 87
"""That of CUDA 12.8, unless the processor needs a later one. Triton would write what few drivers can read yet."""
_POINTEES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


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

    def __repr__(self) -> str:
        return self.name


@functools.cache
def _version() -> str:
    """AMD's builds of PyTorch bring Triton under other names."""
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


def _by_triton(source: Source, processor: Processor, folder: Path) -> Binary:
    triton, backends = importlib.import_module("triton"), importlib.import_module("triton.backends.compiler")
    triton.knobs.cache.dir = str(folder)
    path = folder / "kernel.py"  # Triton reads a function's text from its file
    path.write_text(f"{IMPORTS}\n\n{source.text}")
    spec: Any = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function, architecture = getattr(module, source.name), processor.architecture

    pointees = (_POINTEES.get(name) or name[0] + name.partition("int")[2] for name in source.dtypes)
    signature = {name: "*" + pointee for name, pointee in zip(function.arg_names, pointees)}
    aligned = {(k,): [["tt.divisibility", ALIGNMENT]] for k in range(len(signature))}
    options: dict[str, Any] = {"num_warps": source.warps, "enable_fp_fusion": False, "sanitize_overflow": False}
    if isinstance(architecture, int):
        target = backends.GPUTarget("cuda", architecture, 32)
        options |= {"ptx_version": _FIRST_PTX.get(architecture, _PTX), "enable_reflect_ftz": False}
    else:
        target = backends.GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)
    for stages in range(source.stages, 0, -1):
        tree = triton.compiler.ASTSource(function, signature, {}, aligned)
        kernel = triton.compile(tree, target, options | {"num_stages": stages})
        if kernel.metadata.shared <= processor.shared_memory:
            break
    code = kernel.asm["ptx"] if isinstance(architecture, int) else kernel.asm["hsaco"].hex()
    threads = kernel.metadata.num_warps * target.warp_size
    return Binary(kernel.metadata.name, code, architecture, threads, kernel.metadata.shared)


def _in_a_worker(source: Source, processor: Processor) -> Binary | str:
    """Or what went wrong. Triton's errors cannot all be pickled, and it prints the whole kernel with some."""
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            return _by_triton(source, processor, Path(folder))
    except Exception as error:  # whatever Triton raises
        return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"


@functools.cache
def _workers() -> Any:
    import joblib
    from joblib.externals.loky import ProcessPoolExecutor

    return ProcessPoolExecutor(min(joblib.cpu_count(), _MOST_WORKERS), timeout=_IDLE_SECONDS, env=_ENVIRONMENT)


_lock = threading.Lock()


@functools.lru_cache(maxsize=256)
def _compiled(source: Source, processor: Processor) -> Binary:
    from joblib.externals.loky import BrokenProcessPool

    def make() -> bytes:
        try:
            with _lock:
                job = _workers().submit(_in_a_worker, source, processor)
            found = job.result()
        except BrokenProcessPool:
            _workers.cache_clear()
            found = "its process ended"
        if isinstance(found, str):
            raise Unavailable(f"Triton {_version()} cannot compile {source.name}: {found}")
        return json.dumps(dataclasses.asdict(found)).encode()

    key = json.dumps(
        [dataclasses.astuple(source), dataclasses.astuple(processor), _version(), Path(__file__).read_text()]
    )
    return Binary(**json.loads(remembered(key, make)))


def compiled(sources: Sequence[Source], processor: Processor) -> list[Binary]:
    if sources and (reason := why_missing()):
        raise Unavailable(reason)
    with ThreadPoolExecutor(_MOST_WORKERS) as threads:
        return list(threads.map(lambda source: _compiled(source, processor), sources))
