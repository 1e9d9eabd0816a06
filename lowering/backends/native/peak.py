"""What this machine can do at best, measured the way that kernels are run."""

from __future__ import annotations

import functools
import time

import jax
import numpy as np

from lowering.backends.native import dots
from lowering.backends.native.launcher import launch
from lowering.backends.native.llvm import LlvmFunction, Register, constant
from lowering.backends.native.memory import VectorAddress, buffer_pointer
from lowering.cpus import host
from lowering.ir.types import BF16, DType

_ITEM = Register("%item", "i64")
_ITEMS_PER_CORE = 16
_ROUNDS = 1 << 17
_STREAMS = 4
"""One core's prefetchers fetch more at once from several places than from one."""
_SECONDS = 0.2


def _load(f: LlvmFunction, base: Register, index: Register, lanes: int) -> Register:
    return VectorAddress(f.op(f"getelementptr float, {base}, {index}", "ptr"), "float", lanes).read(f, None)


def _best_seconds(f: LlvmFunction, sums: list[Register], name: str, items: int, floats: int) -> float:
    """The quickest of several runs over an input of `floats` ones. It stores the `sums`, so that no work is dead."""
    total = functools.reduce(functools.partial(f.binary, "fadd"), sums)
    f.line(f"store {total}, {f.op(f'getelementptr {total.type}, {buffer_pointer(f, 1)}, {_ITEM}', 'ptr')}, align 4")
    f.line("ret void")
    totals = jax.ShapeDtypeStruct((items, total.lanes), np.float32)
    run = jax.jit(lambda x: launch(f.text(), host(), name, items, 0, [x], [totals])[0])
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
    f = LlvmFunction()
    one, *starts = (_load(f, buffer_pointer(f, 0), constant(k * lanes), lanes) for k in range(chains + 1))

    def step(_: Register, sums: list[Register]) -> list[Register]:
        if cpu.has_fma:
            return [f.intrinsic("fma", one, one, x) for x in sums]
        return [f.binary("fadd", f.binary("fmul", x, one), one) for x in sums]

    totals = f.count(0, _ROUNDS, 1, starts, step)
    seconds = _best_seconds(f, totals, "fma_peak", items, (chains + 1) * lanes)
    return 2 * lanes * chains * _ROUNDS * items / seconds / 1e9


def dot_gflops(dtype: DType) -> float:
    """The same for products of bf16 or of int8, on dot-product instructions if the processor has them."""
    cpu, lanes = host(), host().vector_bytes // 4
    if (kind := dots._kind(cpu, dtype)) is None:
        return fma_gflops()
    items, chains, element = cpu.cores * _ITEMS_PER_CORE, cpu.registers * 3 // 4, "float" if dtype == BF16 else "i32"
    f = LlvmFunction()
    loaded = [_load(f, buffer_pointer(f, 0), constant(k * lanes), lanes) for k in range(chains + 1)]
    words = f.convert("bitcast", loaded[0], "i32")

    def step(_: Register, sums: list[Register]) -> list[Register]:
        # An instruction that only multiplies would be hoisted out of the loop, unless an operand changes.
        return [dots.accumulate(f, cpu, kind, x, x if kind == "i16" else words, words) for x in sums]

    totals = f.count(0, _ROUNDS, 1, [f.convert("bitcast", x, element) for x in loaded[1:]], step)
    floats = [f.convert("bitcast", x, "float") for x in totals]
    seconds = _best_seconds(f, floats, f"{kind}_dot_peak", items, (chains + 1) * lanes)
    return 2 * (4 if kind.endswith("8") else 2) * lanes * chains * _ROUNDS * items / seconds / 1e9


def bandwidth_gbs() -> float:
    """Gigabytes a second that all cores read from main memory."""
    cpu = host()
    lanes, items = cpu.vector_bytes // 4, cpu.cores * _ITEMS_PER_CORE
    # Last-level caches reach about 100 MB on a desktop, and some 12 MB a core on a server.
    size = max(384 << 20, cpu.cores * (32 << 20))
    length = size // (4 * items * _STREAMS * lanes) * lanes
    f = LlvmFunction()
    source, first = buffer_pointer(f, 0), f.binary("mul", _ITEM, _STREAMS * length)
    starts = [f.binary("add", first, k * length) for k in range(_STREAMS)]

    def step(index: Register, sums: list[Register]) -> list[Register]:
        places = (f.binary("add", start, index) for start in starts)
        return [f.binary("fadd", total, _load(f, source, place, lanes)) for total, place in zip(sums, places)]

    totals = f.count(0, length, lanes, [constant(0, "float", lanes)] * _STREAMS, step)
    floats = items * _STREAMS * length
    return 4 * floats / _best_seconds(f, totals, "bandwidth_peak", items, floats) / 1e9
