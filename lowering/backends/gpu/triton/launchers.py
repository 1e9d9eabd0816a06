"""Launching a compiled kernel from an XLA program. Whatever of that is private to JAX or XLA stands in this file.

There are three *launchers*. No compiler checks what they are given, so before the first of them is used on a device, it
must run a small known kernel there.
"""

from __future__ import annotations

import functools
import importlib
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from lowering.backends.accelerator.stages import failure_of, present
from lowering.backends.gpu import rules
from lowering.backends.gpu.triton.compiler import ALIGNMENT, Binary, Processor, TritonSource, compiled
from lowering.errors import IntentError, Unavailable
from lowering.jax_internals import Primitive, ShapedArray, mlir

_HIDDEN = (jax.ShapeDtypeStruct((ALIGNMENT,), np.uint8),) * 2
"""Triton appends two pointers to a kernel's own, for scratch memory and for profiling. Neither is used."""
_AMD_WAVE = 64


@dataclass(frozen=True)
class KernelCall:
    """The kernel takes pointers to the operands, and then to the results."""

    binary: Binary
    programs: int
    results: tuple[jax.ShapeDtypeStruct, ...]
    aliases: tuple[tuple[int, int], ...]
    """Pairs of an operand and the result that starts as it."""


Launcher = Callable[..., Sequence[Any]]
"""A rule for lowering: `(context, call, *operands)`."""


def by_executor(context: Any, call: KernelCall, *operands: Any) -> Sequence[Any]:
    """JAX's public way, from version 0.12.2."""
    executor, binary = importlib.import_module("jax.executor"), call.binary

    def launch(*arrays: Any) -> list[Any]:
        given = {result: arrays[operand] for operand, result in call.aliases}
        shapes = enumerate((*call.results, *_HIDDEN))
        results = [jax.new_ref(given[k] if k in given else jax.lax.empty(x.shape, x.dtype)) for k, x in shapes]
        aliased = {operand: results[result] for operand, result in call.aliases}
        kernel = functools.partial(
            executor.ptx_kernel, written=[False] * len(arrays) + [True] * len(results), kernel_name=binary.name,
            ptx=binary.code, grid_dim=(call.programs, 1, 1), block_dim=(binary.threads, 1, 1),
            shmem_bytes=binary.shared_memory,
        )  # fmt: skip
        executor.jit(lambda *refs: kernel(*refs))(*(aliased.get(k, x) for k, x in enumerate(arrays)), *results)
        return [jax.freeze(ref) for ref in results[: len(call.results)]]

    return mlir.lower_fun(launch, multiple_results=True)(context, *operands)


def by_xla(context: Any, call: KernelCall, *operands: Any) -> Sequence[Any]:
    """XLA's own call. The driver assembles the PTX."""
    binary = call.binary
    sizes = {"grid_x": call.programs, "block_x": binary.threads, "shared_mem_bytes": binary.shared_memory}
    sizes |= dict.fromkeys(("grid_y", "grid_z", "block_y", "block_z"), 1)
    hidden = [ShapedArray(x.shape, x.dtype) for x in _HIDDEN]
    found = jax.ffi.ffi_lowering("__gpu$xla.gpu.ptx", operand_output_aliases=dict(call.aliases))(
        context.replace(avals_out=[*context.avals_out, *hidden]), *operands, name=binary.name, kernel_type="ptx",
        kernel_data=binary.code, **{name: np.int32(size) for name, size in sizes.items()},
    )  # fmt: skip
    return found[: len(call.results)]


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="intent-")


def _plugin(platform: str) -> Any:
    module = importlib.import_module("jaxlib.gpu_triton")
    if not getattr(module, "_hip_triton" if platform == "rocm" else "_cuda_triton", None):
        raise Unavailable(f"jaxlib has no {platform} plugin of its own version")
    return module


def by_jaxlib(context: Any, call: KernelCall, *operands: Any) -> Sequence[Any]:
    """That of jaxlib's plugin for CUDA or ROCm, which must have jaxlib's own version."""
    plugin, binary = _plugin(call.binary.platform), call.binary
    if isinstance(binary.architecture, int):
        code, capability, warps = binary.code, binary.architecture, binary.threads // rules.WARP
    else:  # it reads the code from a file, which it then deletes
        handle, code = tempfile.mkstemp(dir=_folder().name)
        with os.fdopen(handle, "wb") as file:
            file.write(bytes.fromhex(binary.code))
        capability, warps = 0, binary.threads // _AMD_WAVE
    kernel = plugin.TritonKernel(binary.name, warps, 1, binary.shared_memory, code, "", capability)
    pointers = [plugin.create_array_parameter(0, ALIGNMENT) for _ in (*operands, *call.results)]
    message = zlib.compress(plugin.TritonKernelCall(kernel, call.programs, 1, 1, pointers).to_proto(binary.name, b""))
    aliases = dict(call.aliases)
    lowering: Any = jax.ffi.ffi_lowering
    if jax.__version_info__ >= (0, 11):
        return lowering("triton_kernel_call_ffi", operand_output_aliases=aliases)(context, *operands, opaque=message)
    rule = lowering("triton_kernel_call", operand_output_aliases=aliases, api_version=2, backend_config=message)
    return rule(context, *operands)


_KNOWN = TritonSource(
    "intent_known",
    """@triton.jit
def intent_known(x, total_before, x_again, total, square):
    at = tl.program_id(0) * 16384 + tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
    block = tl.load(x + at)
    tl.store(square + at, tl.dot(block, tl.trans(tl.load(x_again + at))))
    tl.store(total + at, tl.load(total + at) + block.to(tl.float32))
""",
    ("float16", "float32", "float16", "float32", "float32"),
    programs=3,
    warps=8,
    stages=1,
)
"""It has several programs and warps, shared memory, a buffer that is changed in place, and one that is passed twice."""


def _run_known(launcher: Launcher, binary: Binary, device: Any) -> None:
    x = (np.arange(_KNOWN.programs << 14) % 7).reshape(-1, 128, 128).astype(np.float32)
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    call = KernelCall(binary, _KNOWN.programs, (shape, shape), ((1, 0),))
    arrays = jax.device_put((x.astype(np.float16), x + 1), device)
    total, square = jax.jit(lambda x, total: _launch_p.bind(x, total, x, call=call, launcher=launcher))(*arrays)
    if not (np.array_equal(total, 2 * x + 1) and np.array_equal(square, x @ x.swapaxes(1, 2))):
        raise Unavailable("a known kernel gave wrong results")


@functools.cache
def fault_of(launcher: Launcher, processor: Processor) -> str | None:
    """What went wrong when it ran the known kernel, if a GPU is here."""
    if (device := present("gpu")) is None:
        return None
    (binary,) = compiled([_KNOWN], processor)
    return failure_of(lambda: _run_known(launcher, binary, device))


def candidates(processor: Processor, is_alone: bool = True) -> list[Launcher]:
    """The preferred one first. The executor's call has side effects, which XLA cannot partition or export."""
    if isinstance(processor.architecture, str):
        return [by_jaxlib]
    has_executor = is_alone and jax.__version_info__ >= (0, 12, 2)
    return [by_executor, by_xla, by_jaxlib][not has_executor :]


def working(processor: Processor, is_alone: bool = True) -> Launcher:
    tried = candidates(processor, is_alone)
    for launcher in tried:
        if fault_of(launcher, processor) is None:
            return launcher
    raise Unavailable(f"no kernel can be launched on this GPU: {fault_of(tried[0], processor)}")


def _lower(context: Any, *operands: Any, call: KernelCall, launcher: Launcher | Processor) -> Sequence[Any]:
    module = context.module_context
    if call.binary.platform not in module.platforms:
        raise IntentError(f"{call.binary.name} is planned for a GPU of another maker than JAX is compiling for")
    if isinstance(launcher, Processor):
        is_alone = getattr(module.axis_context, "num_devices", None) == 1 and jax.sharding.get_abstract_mesh().empty
        launcher = working(launcher, is_alone and not module.lowering_parameters.for_export)
    return launcher(context, call, *operands)


_launch_p = Primitive("intent_launch")
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(lambda *_, call, **__: [ShapedArray(x.shape, x.dtype) for x in call.results])
mlir.register_lowering(_launch_p, _lower, platform="gpu")


def check_lowers(binaries: Iterable[Binary]) -> None:
    """With no GPU here no launcher has been tried, and AMD's cannot even be lowered without its plugin."""
    if any(binary.platform == "rocm" for binary in binaries):
        _plugin("rocm")


def launch(call: KernelCall, processor: Processor, operands: Sequence[Any]) -> Sequence[Any]:
    return _launch_p.bind(*operands, call=call, launcher=processor)
