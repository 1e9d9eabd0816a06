"""What this machine can do at best, measured the way that kernels are run."""

from __future__ import annotations

import functools
import time

import jax
import numpy as np

from lowering.backends.native.functions import has_fma
from lowering.backends.native.launcher import launch
from lowering.backends.native.llvm import LlvmFunction, Register, constant
from lowering.backends.native.memory import buffer_pointer
from lowering.cpus import Cpu, host

_HEADER = "void @stage(ptr noalias %buffers, ptr noalias %scratch, i64 %item)"
_ITEM = Register("%item", "i64")
_ITEMS_PER_CORE = 16
_ROUNDS = 1 << 17
_STREAMS = 4
"""One core's prefetchers fetch more at once from several places than from one."""
_SECONDS = 0.2


def _load(f: LlvmFunction, base: Register, index: Register, lanes: int) -> Register:
    address = f.op(f"getelementptr float, {base}, {index}", "ptr")
    return f.op(f"load <{lanes} x float>, {address}, align 4", "float", lanes)


def _finish(f: LlvmFunction, sums: list[Register]) -> str:
    """Stores the total, so that none of the work is dead."""
    total = functools.reduce(functools.partial(f.binary, "fadd"), sums)
    f.line(f"store {total}, {f.op(f'getelementptr {total.type}, {buffer_pointer(f, 1)}, {_ITEM}', 'ptr')}, align 4")
    f.line("ret void")
    return f.text()


def _best_seconds(text: str, cpu: Cpu, name: str, items: int, floats: int) -> float:
    """The quickest of several runs over an input of `floats` ones."""
    totals = jax.ShapeDtypeStruct((items, cpu.vector_bytes // 4), np.float32)
    run = jax.jit(lambda x: launch(text, cpu, name, items, 0, [x], [totals])[0])
    with jax.default_device(jax.devices("cpu")[0]):
        ones = jax.numpy.ones(floats, np.float32)
        run(ones).block_until_ready()
        times: list[float] = []
        while len(times) < 3 or sum(times) < _SECONDS:
            start = time.perf_counter()
            run(ones).block_until_ready()
            times.append(time.perf_counter() - start)
    return min(times)


def fma_gflops() -> float:
    """Billions of f32 operations a second on all cores, counting a multiply-add as two."""
    cpu = host()
    lanes, items = cpu.vector_bytes // 4, cpu.cores * _ITEMS_PER_CORE
    chains = cpu.registers * 3 // 4  # more than any core has in flight, with registers to spare
    f = LlvmFunction(_HEADER)
    one, *starts = (_load(f, buffer_pointer(f, 0), constant(k * lanes), lanes) for k in range(chains + 1))

    def step(_: Register, sums: list[Register]) -> list[Register]:
        if has_fma(cpu):
            return [f.intrinsic("fma", one, one, x) for x in sums]
        return [f.binary("fadd", f.binary("fmul", x, one), one) for x in sums]

    text = _finish(f, f.count(0, _ROUNDS, 1, starts, step))
    seconds = _best_seconds(text, cpu, "fma_peak", items, (chains + 1) * lanes)
    return 2 * lanes * chains * _ROUNDS * items / seconds / 1e9


def bandwidth_gbs() -> float:
    """Gigabytes a second that all cores read from main memory."""
    cpu = host()
    lanes, items = cpu.vector_bytes // 4, cpu.cores * _ITEMS_PER_CORE
    # Last-level caches reach about 100 MB on a desktop, and some 12 MB a core on a server.
    size = max(384 << 20, cpu.cores * (32 << 20))
    length = size // (4 * items * _STREAMS * lanes) * lanes
    f = LlvmFunction(_HEADER)
    source, first = buffer_pointer(f, 0), f.binary("mul", _ITEM, _STREAMS * length)
    streams = [
        f.op(f"getelementptr float, {source}, {f.binary('add', first, k * length)}", "ptr") for k in range(_STREAMS)
    ]

    def step(index: Register, sums: list[Register]) -> list[Register]:
        return [f.binary("fadd", total, _load(f, stream, index, lanes)) for total, stream in zip(sums, streams)]

    text = _finish(f, f.count(0, length, lanes, [constant(0, "float", lanes)] * _STREAMS, step))
    floats = items * _STREAMS * length
    return 4 * floats / _best_seconds(text, cpu, "bandwidth_peak", items, floats) / 1e9
