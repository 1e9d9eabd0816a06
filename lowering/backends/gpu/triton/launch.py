"""Running stages as Triton kernels, on a GPU or in the interpreter."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from lowering.backends.accelerator.stages import TRITON, Launch, device_of, launches, struct
from lowering.backends.gpu import rules
from lowering.backends.gpu.triton import launchers
from lowering.backends.gpu.triton.compiler import Binary, Processor, TritonSource, compiled, processor_of
from lowering.backends.gpu.triton.interpreter import interpret
from lowering.backends.gpu.triton.writer import written
from lowering.backends.host import on_host
from lowering.devices import GPUS
from lowering.ir.nodes import Program
from lowering.ir.op import Array
from lowering.ir.types import BOOL, Buffer

_UNWRITTEN = 0xFF
"""Each byte of a result before the interpreter runs, which is NaN in every float."""


def sources(plan: Program) -> dict[str, TritonSource]:
    """Of the launches that are Triton's, by name."""
    return {own.name: written(own, device_of(plan, GPUS)) for own in launches(plan) if own.emitter == TRITON}


def binaries(sources: Sequence[TritonSource], processor: Processor) -> list[Binary]:
    """Raises `Unavailable` for a kernel that Triton rejects, or that the GPU could not start."""
    found = compiled(sources, processor)
    for binary in found:
        rules.check_launch(binary.name, binary.threads, binary.shared_memory, processor.shared_memory)
    return found


class Kernels:
    """Those of one plan. They are all compiled at once, unless they are interpreted."""

    def __init__(self, plan: Program) -> None:
        self.sources = sources(plan)
        if not plan.settings.get("interpret"):
            self.processor = processor_of(device_of(plan, GPUS))
            self.binaries = dict(zip(self.sources, binaries(list(self.sources.values()), self.processor)))

    def call(self, launch: Launch, contents: Mapping[Buffer, Array]) -> Sequence[Array]:
        source, needed = self.sources[launch.name], launch.needed
        operands = [contents[buffer].astype(buffer.dtype.numpy) for buffer in needed]
        if launch.interpret:
            return on_host(functools.partial(_interpreted, launch, source, _thread()), needed, launch.written, operands)
        aliases = tuple((needed.index(own), k) for k, own in enumerate(launch.written) if own in needed)
        results = tuple(map(struct, launch.written))
        call = launchers.KernelCall(self.binaries[launch.name], source.programs, results, aliases)
        return launchers.launch(call, self.processor, operands)


@functools.cache
def _thread() -> ThreadPoolExecutor:
    """XLA's own threads flush denormals, and so would one that they started. A GPU keeps them."""
    thread = ThreadPoolExecutor(1)
    thread.submit(int).result()
    return thread


def _interpreted(launch: Launch, source: TritonSource, thread: ThreadPoolExecutor, *given: Array) -> list[Array]:
    memory = {own: np.full(own.bytes, _UNWRITTEN, np.uint8) for own in launch.filled}
    memory |= {own: x.flatten() for own, x in zip(launch.needed, given)}
    buffers = [memory[own].view(dtype) for own, dtype in zip((*launch.needed, *launch.written), source.dtypes)]
    thread.submit(interpret, source, buffers).result()
    return [memory[own] > 0 if own.dtype is BOOL else memory[own] for own in launch.written]
