"""Compiling LLVM text for a processor, and loading it into this process."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
import hashlib
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from importlib import resources
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from lowering import cache
from lowering.cpus import Cpu, host
from lowering.errors import Unsupported

_LOCK, _FINISHING = threading.Lock(), threading.Lock()
_SERIALS = itertools.count()
_LINKED: list[llvm.ResourceTracker] = []
"""Nothing is ever unloaded: XLA keeps the addresses, and has no way to give them back."""
_LOADED: dict[tuple[str, str], int] = {}
_STARTED: list[tuple[threading.Thread, str, list[bytes]]] = []
"""Each thread that compiles, with the key and the code for the disk."""


def digest(text: str, cpu: Cpu) -> str:
    """Names the machine code for `text`, alike in every process."""
    return hashlib.sha256("\n".join([cpu.triple, cpu.model, *cpu.features, text]).encode()).hexdigest()[:24]


def _architecture(cpu: Cpu) -> str:
    return cpu.triple.split("-")[0].replace("arm64", "aarch64")


def _missing(cpu: Cpu) -> list[str]:
    """What code for `cpu` needs and the host lacks."""
    if _architecture(cpu) != _architecture(host()):
        return [_architecture(cpu)]
    # NEON is part of AArch64, whether or not the system lists it.
    return [feature for feature in cpu.features if feature != "neon" and not host().has(feature)]


def runs_here(cpu: Cpu) -> bool:
    return not _missing(cpu)


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    if llvm.llvm_version_info >= (22,):
        # LLVM looks for a checksum in any loop that carries a `select`, as a maximum does. It walks every path to that
        # value, and a hash or any other chain that uses each step twice has exponentially many.
        llvm.set_option("intent", "-disable-loop-idiom-hashrecognize")


@functools.cache
def _linker() -> llvm.LLJIT:
    """JITLink keeps an object's code and constants together, as the small code model needs. MCJIT does not."""
    if not hasattr(ctypes.CDLL(None), "erf"):
        ctypes.CDLL(ctypes.util.find_library("m"), ctypes.RTLD_GLOBAL)
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=False)


def _machine(cpu: Cpu) -> llvm.TargetMachine:
    with _LOCK:
        _initialize()
    here = runs_here(cpu)
    features = [f"-{name}" for name in (host().switched_off if here else ())] + [f"+{name}" for name in cpu.features]
    if cpu.has("avx512f"):
        features.append("-prefer-256-bit")
    # The small code model reaches a constant in one instruction; the JIT's default spends a register on each.
    return llvm.Target.from_triple(host().triple if here else cpu.triple).create_target_machine(
        cpu=cpu.model, features=",".join(features), opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _unlocked(name: str) -> Callable[..., Any]:
    """One of llvmlite's C functions, without the one lock behind which it puts them all.

    LLVM itself lets threads work side by side, as long as each has its own context and its own target machine.
    """
    locked, function = getattr(ffi.lib, name), getattr(ctypes.CDLL(ffi.lib._name), name)
    function.argtypes, function.restype = locked.argtypes, locked.restype
    return function


@functools.cache
def _cores() -> threading.Semaphore:
    return threading.Semaphore(host().cores)


def _optimized(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """The text already has its vectors and its register blocking, so it needs only tidying.

    LLVM's first level does that. A shorter list would lose more than time: llvmlite offers hoisting out of loops
    only as part of a level, and by itself only an experimental pass for common subexpressions.
    """
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_interleaving = tuning.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, tuning)
    passes = builder.getModulePassManager()
    with _cores():
        _unlocked("LLVMPY_RunNewModulePassManager")(passes, module, builder)
    ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)  # llvmlite never does
    passes.detach()
    return module


def _object_code(text: str, cpu: Cpu) -> bytes:
    machine = _machine(cpu)
    module = _optimized(text, machine)
    with ffi.OutputString() as error, _cores():
        if not (buffer := _unlocked("LLVMPY_TargetMachineEmitToMemory")(machine, module, 1, error)):
            raise RuntimeError(str(error))
    content = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return content


@functools.cache
def _maker() -> str:
    own_source = (resources.files(__package__) / "engine.py").read_text(encoding="utf-8")
    return "\n".join([llvmlite.__version__, own_source, host().triple, *host().switched_off])


def _key(text: str, cpu: Cpu) -> str:
    if missing := _missing(cpu):
        raise Unsupported(f"code for {cpu.model} cannot run on this processor, which lacks {', '.join(missing)}")
    return f"{_maker()}\n{digest(text, cpu)}"


def object_code(text: str, cpu: Cpu) -> bytes:
    return cache.remembered(_key(text, cpu), lambda: _object_code(text, cpu))


def link(code: bytes, symbols: Sequence[str], imports: Mapping[str, int]) -> list[int]:
    """Loads a new copy of some object code, and gives the addresses of its symbols."""
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        library.import_symbol(name, address)
    for symbol in symbols:
        library.export_symbol(symbol)
    with _LOCK:
        _initialize()
        _LINKED.append(linked := library.link(_linker(), f"intent{next(_SERIALS)}"))
    return [int(linked[symbol]) for symbol in symbols]


def load(text: str, cpu: Cpu, symbol: str) -> int:
    """The address of a function that `text` defines, and which may call the C library."""
    if (name := (symbol, digest(text, cpu))) not in _LOADED:
        _LOADED.setdefault(name, link(object_code(text, cpu), [symbol], {})[0])
    return _LOADED[name]


def load_later(text: str, cpu: Cpu, symbol: str, imports: Mapping[str, int]) -> Future[int]:
    """The same, with more functions to call. Unless the code is on disk, a thread compiles it."""
    key, address = _key(text, cpu), Future[int]()
    if (code := cache.recalled(key)) is not None:
        address.set_result(link(code, [symbol], imports)[0])
        return address
    made: list[bytes] = []

    def work() -> None:
        try:
            made.append(_object_code(text, cpu))
            address.set_result(link(made[0], [symbol], imports)[0])
        except Exception as error:
            address.set_exception(error)

    (thread := threading.Thread(target=work, name="intent-llvm")).start()
    _STARTED.append((thread, key, made))
    return address


def finish() -> None:
    """Waits for the threads, and keeps their code. They cannot do that, since the store changes the warnings filter."""
    with _FINISHING:
        while _STARTED:
            thread, key, made = _STARTED.pop(0)
            thread.join()
            for code in made:
                cache.keep(key, code)
