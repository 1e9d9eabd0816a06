"""Compiles a JAX function for a GPU that is not here, and says what each of its kernels is made of."""

from __future__ import annotations

import functools
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import sass
from jax.experimental.topologies import get_topology_desc

from lowering.backends.gpu.triton import launchers
from lowering.devices import GPUS

_MOSAIC_LAUNCH = r"call \w+ @mosaic_gpu_(?:launch_kernel|build_kernel_spec)\((.*)"
_WARP, _WARPGROUP = 32, 128


@dataclass(frozen=True)
class Kernel:
    name: str
    programs: int
    threads: int
    shared_memory: int
    registers: int
    spills: int
    """In bytes, for each thread."""
    is_serialised: bool
    """Whether the assembler had to wait for each wgmma before it started the next."""
    code: sass.Code

    @functools.cached_property
    def loops(self) -> list[sass.HotLoop]:
        return list(sass.hot_loops(self.code))

    @property
    def is_mosaic(self) -> bool:
        return self.name.endswith("_mosaic_gpu_kernel")

    @property
    def multiplying_warps(self) -> int:
        """One warpgroup of a Mosaic GPU kernel only copies."""
        return (self.threads - _WARPGROUP * self.is_mosaic) // _WARP


def _description(device: str) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    gpu = GPUS[device]
    capability = f"major: {gpu.capability // 10} minor: {gpu.capability % 10}"
    capability += " feature_extension: ACCELERATED_FEATURES" if gpu.capability >= 90 else ""
    fields = {
        "core_count": gpu.cores,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": gpu.shared_memory,
        "shared_memory_per_core": gpu.shared_memory + 1024,
        "registers_per_block_limit": 1 << 16,
        "registers_per_core_limit": 1 << 16,
        "threads_per_warp": _WARP,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "block_dim_limit_x": (1 << 31) - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "device_memory_size": 80 << 30,
        # These only steer XLA's own fusions.
        "fpus_per_core": 128,
        "memory_bandwidth": 2 << 40,
        "l2_cache_size": 40 << 20,
        "clock_rate_ghz": 1.5,
    }
    info = " ".join(f"{field}: {value}" for field, value in fields.items())
    return (
        f"gpu_device_info {{ {info} cuda_compute_capability {{ {capability} }} }} platform_name: 'CUDA' "
        f"dnn_version_info {{ major: 9 minor: 10 }} device_description_str: '{gpu.kind}'"
    )


@functools.cache
def _sharding(device: str) -> Any:
    topology = get_topology_desc(device, "cuda", target_config=_description(device), topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def _tool(name: str, *arguments: Any) -> str:
    path = next(found for folder in sys.path for found in Path(folder).glob(f"nvidia/*/bin/{name}"))
    environment = {**os.environ, "NVDISASM_PATH": str(path.parent)}
    done = subprocess.run([path, *map(str, arguments)], capture_output=True, text=True, check=True, env=environment)
    return done.stdout + done.stderr


def _assembled(ptx: Path, name: str, programs: int, threads: int, shared_memory: int, device: str) -> Kernel:
    capability, binary = GPUS[device].capability, ptx.with_suffix(".cubin")
    log = _tool("ptxas", "-v", f"-arch=sm_{capability}{'a' * (capability >= 90)}", "-e", name, ptx, "-o", binary)
    return Kernel(
        name,
        programs,
        threads,
        shared_memory + sum(map(int, re.findall(r"(\d+) bytes smem", log))),
        registers=max(map(int, re.findall(r"Used (\d+) registers", log))),
        spills=max(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        is_serialised="serialized" in log,
        code=sass.parse(_tool("cuobjdump", "-sass", binary)),
    )


def _triton_kernel(call: launchers.KernelCall, folder: Path, device: str) -> Kernel:
    binary, ptx = call.binary, folder / "triton.ptx"
    ptx.write_text(binary.code)
    return _assembled(ptx, binary.name, call.programs, binary.threads, binary.shared_memory, device)


def _mosaic_kernels(dumps: Path, device: str) -> Iterator[Kernel]:
    for ptx in sorted(dumps.glob("*.ptx")):
        (name,) = re.findall(r"\.entry (\w+)", ptx.read_text())
        launch = re.findall(_MOSAIC_LAUNCH, ptx.with_suffix(".ll").read_text())[0]
        numbers = [int(number) for number in re.findall(r"i32 (\d+)", launch)]
        grid, block, shared_memory = numbers[:3], numbers[6:9], numbers[9]
        yield _assembled(ptx, name, math.prod(grid), math.prod(block), shared_memory, device)


def described(device: str) -> AbstractContextManager[Any]:
    """Inside it, default options plan for that device."""
    absent = jax.sharding.AbstractDevice(device_kind=GPUS[device].kind, num_cores=None, platform="gpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=absent))


def lowered(function: Callable[..., Any], shapes: Sequence[Any], device: str) -> Any:
    placed = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_sharding(device)) for x in shapes]
    with described(device):
        return jax.jit(function).lower(*placed)


def kernels(function: Callable[..., Any], shapes: Sequence[Any], device: str) -> list[Kernel]:
    """Mosaic GPU compiles each kernel once in a process, so one that it has met before is missing."""
    jax.clear_caches()
    with mock.patch.object(launchers, "launch", wraps=launchers.launch) as launched:
        program = lowered(function, shapes, device)
    with tempfile.TemporaryDirectory() as triton, tempfile.TemporaryDirectory() as mosaic:
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=mosaic, MOSAIC_GPU_DUMP_HOST_LLVM="1"):
            program.compile()
        calls = dict.fromkeys(own.args[0] for own in launched.call_args_list)
        return [*(_triton_kernel(own, Path(triton), device) for own in calls), *_mosaic_kernels(Path(mosaic), device)]
