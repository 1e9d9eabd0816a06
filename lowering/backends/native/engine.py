"""Compiling LLVM text for a processor, and loading it into this process."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
import hashlib
import itertools
import threading
from collections.abc import Mapping
from importlib import resources

import llvmlite
import llvmlite.binding as llvm

from lowering.cache import remembered
from lowering.cpus import Cpu, host
from lowering.errors import Unsupported

_LOCK = threading.Lock()
_SERIALS = itertools.count()
_LOADED: dict[str, llvm.ResourceTracker] = {}
"""Nothing is ever unloaded: XLA keeps the addresses, and has no way to give them back."""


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


@functools.cache
def _machine(cpu: Cpu) -> llvm.TargetMachine:
    _initialize()
    here = runs_here(cpu)
    features = [f"-{name}" for name in (host().switched_off if here else ())] + [f"+{name}" for name in cpu.features]
    if cpu.has("avx512f"):
        features.append("-prefer-256-bit")
    # The small code model reaches a constant in one instruction; the JIT's default spends a register on each.
    return llvm.Target.from_triple(host().triple if here else cpu.triple).create_target_machine(
        cpu=cpu.model, features=",".join(features), opt=2, reloc="pic", codemodel="small"
    )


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
    builder.getModulePassManager().run(module, builder)
    return module


def _object_code(text: str, cpu: Cpu) -> bytes:
    machine = _machine(cpu)
    own_source = (resources.files(__package__) / "engine.py").read_text(encoding="utf-8")
    maker = [llvmlite.__version__, own_source, machine.triple, *host().switched_off]
    return remembered("\n".join([*maker, digest(text, cpu)]), lambda: machine.emit_object(_optimized(text, machine)))


def load(text: str, cpu: Cpu, symbol: str, imports: Mapping[str, int] | None = None) -> int:
    """The address of a function that `text` defines. It stays valid as long as the process lives.

    The text may call the C library, and the functions whose addresses are in `imports`.
    """
    if missing := _missing(cpu):
        raise Unsupported(f"code for {cpu.model} cannot run on this processor, which lacks {', '.join(missing)}")
    imports = imports or {}
    key = f"{symbol}.{digest(text, cpu)}.{sorted(imports.items())}"
    with _LOCK:
        if key not in _LOADED:
            library = llvm.JITLibraryBuilder().add_object_img(_object_code(text, cpu))
            for name, address in imports.items():
                library.import_symbol(name, address)
            library.add_current_process().export_symbol(symbol)
            _LOADED[key] = library.link(_linker(), f"intent{next(_SERIALS)}")
        return int(_LOADED[key][symbol])
