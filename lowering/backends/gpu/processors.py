"""The processor for which a GPU's kernels are compiled."""

from __future__ import annotations

from lowering.backends.accelerator.stages import present
from lowering.backends.gpu.triton.compiler import Processor
from lowering.devices import Gpu, architecture_of, shared_memory_of


def processor(gpu: Gpu) -> Processor:
    """That of the GPU which is here, if it is the same maker's. A plan's description may suit several generations."""
    described = Processor(gpu.capability or gpu.kind, gpu.shared_memory)
    device = present("gpu")
    if device is None or type(architecture_of(device)) is not type(described.architecture):
        return described
    return Processor(architecture_of(device), shared_memory_of(device))
