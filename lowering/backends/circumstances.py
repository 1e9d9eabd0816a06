"""All that planning reads besides a program and its options: the machine, and what works on it."""

from __future__ import annotations

from typing import Any

import jax

from lowering import cpus
from lowering.backends import dispatch
from lowering.devices import GPUS, PLATFORMS, architecture_of, gpu_described, shared_memory_of
from lowering.errors import Unsupported
from lowering.options import Options


def _of_cpu() -> tuple[Any, ...]:
    from lowering.backends.native.launcher import obstacle

    return cpus.host(), obstacle()


def _of_gpu(device: str, options: Options) -> tuple[Any, ...]:
    from lowering.backends.accelerator.stages import device_name
    from lowering.backends.gpu.backend import check_available
    from lowering.backends.gpu.emitters import why_not_tried
    from lowering.backends.gpu.triton.compiler import version, why_missing

    gpu = GPUS[device_name(device, options, gpu_described)]
    if not (options.interpret or options.target):
        check_available(gpu)
    return why_missing() or version(), why_not_tried(options, gpu)


def _of_present_device() -> tuple[Any, ...]:
    first = jax.local_devices()[0]
    return first.device_kind, first.client.platform_version, architecture_of(first), shared_memory_of(first)


def circumstances(options: Options, platform: str) -> tuple[Any, ...]:
    device = options.target or dispatch.device_for(platform)
    kind = PLATFORMS.get(device)
    found: list[Any] = [device, jax.default_backend(), _of_present_device()]
    try:
        if kind == "cpu":
            found += _of_cpu() if options.backend in (None, "native") else [cpus.host()]
        if (options.backend or kind) == "gpu":
            found += _of_gpu(device if kind == "gpu" else "gpu", options)
    except (ImportError, Unsupported) as error:
        found.append(str(error))
    return tuple(found)
