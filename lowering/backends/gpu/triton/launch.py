"""Running a stage as a Triton kernel, on a GPU or in the interpreter."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from lowering.backends.accelerator.stages import Launch
from lowering.backends.gpu import rules
from lowering.backends.gpu.triton import launchers
from lowering.backends.gpu.triton.compiler import Binary, Processor, compiled
from lowering.backends.gpu.triton.interpreter import interpret
from lowering.backends.gpu.triton.memory import stored_as
from lowering.backends.gpu.triton.source import TritonSource
from lowering.ir.op import Array
from lowering.ir.types import BOOL, Buffer

_UNWRITTEN = 0xFF
"""Each byte of a result before the interpreter runs, which is NaN in every float."""


def binaries(sources: Sequence[TritonSource], processor: Processor) -> list[Binary]:
    """Raises `Unavailable` for a kernel that Triton rejects, or that the GPU could not start."""
    found = compiled(sources, processor)
    for binary in found:
        rules.check_launch(binary.name, binary.threads, binary.shared_memory, processor.shared_memory)
    return found


def _aliases(launch: Launch) -> tuple[tuple[int, int], ...]:
    return tuple((launch.needed.index(own), k) for k, own in enumerate(launch.written) if own in launch.needed)


def on_a_gpu(
    launch: Launch, source: TritonSource, binary: Binary, processor: Processor, contents: Mapping[Buffer, Array]
) -> Sequence[Array]:
    results = tuple(jax.ShapeDtypeStruct(buffer.shape, buffer.dtype.numpy) for buffer in launch.written)
    call = launchers.KernelCall(binary, source.programs, results, _aliases(launch))
    return launchers.launch(call, processor, [contents[buffer] for buffer in launch.needed])


@functools.cache
def _thread() -> ThreadPoolExecutor:
    """XLA's own threads flush denormals, and so would one that they started. A GPU keeps them."""
    thread = ThreadPoolExecutor(1)
    thread.submit(int).result()
    return thread


def interpreted(launch: Launch, source: TritonSource, contents: Mapping[Buffer, Array]) -> Sequence[Array]:
    """Buffers reach the host as bytes, since a callback would narrow 64-bit types outside JAX's x64 mode."""
    thread = _thread()

    def callback(*given: Any) -> list[Any]:
        operands = [np.array(x) for x in given]
        results = [np.full(buffer.bytes, _UNWRITTEN, np.uint8) for buffer in launch.written]
        for operand, result in _aliases(launch):
            results[result] = operands[operand]
        buffers = [x.view(dtype) for x, dtype in zip((*operands, *results), source.dtypes)]
        thread.submit(interpret, source, buffers).result()
        return results

    operands = (contents[own].reshape(-1).astype(stored_as(own.dtype).numpy).view(np.uint8) for own in launch.needed)
    results = jax.pure_callback(
        callback, [jax.ShapeDtypeStruct((own.bytes,), np.uint8) for own in launch.written], *operands
    )
    found = (x > 0 if own.dtype is BOOL else x.view(own.dtype.numpy) for x, own in zip(results, launch.written))
    return [x.reshape(buffer.shape) for x, buffer in zip(found, launch.written)]
