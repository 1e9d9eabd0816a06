"""Launching a plan's stages with no XLA, on the caller's own memory and threads. Nothing is made for a new length."""

from __future__ import annotations

import array
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from lowering import cpus
from lowering.analysis.placement import stages
from lowering.backends.native import backend, engine
from lowering.backends.native.denormals import flushing
from lowering.backends.native.llvm import LlvmFunction, Register
from lowering.backends.native.stage import StageCode
from lowering.errors import Unsupported
from lowering.ir.nodes import Program
from lowering.machine import LINE

Job = array.array
"""A row of 64-bit words. The first is the address of a `void (ptr job)`, which any number of threads may call at once,
and the second counts the items that they have taken."""


def word(f: LlvmFunction, position: int) -> Register:
    return f.op(f"getelementptr i64, ptr %job, i64 {position}", "ptr")


def take(f: LlvmFunction, position: int, amount: Register) -> Register:
    """Adds to a word of the job, and gives what it held."""
    return f.op(f"atomicrmw add {word(f, position)}, {amount} monotonic", "i64")


def loaded(plan: Program) -> list[int]:
    """The address of each stage. They are compiled side by side."""
    if plan.settings["backend"] != "native" or any(stage.repeat is not None for stage in stages(plan)):
        raise Unsupported(f"{plan.name} needs XLA to run")
    backend.check(plan)
    addresses = [engine.load_later(stage.text, cpus.host(), "stage", {}) for _, stage in backend.code(plan)]
    engine.finish()
    return [address.result() for address in addresses]


@functools.cache
def _worker() -> int:
    f, cpu = LlvmFunction("void @intent_worker(ptr %job)"), cpus.host()
    stride, address, items, batch = (f.op(f"load i64, {word(f, position)}", "i64") for position in range(3, 7))
    scratch, stage = (f.convert("inttoptr", own, "ptr") for own in (take(f, 2, stride), address))
    table = word(f, 7)

    def run(taken: list[Register]) -> list[Register]:
        end = f.intrinsic("smin", f.binary("add", taken[0], batch), items)
        f.count(taken[0], end, 1, [], lambda item, _: f.line(f"call void {stage.text}({table}, {scratch}, {item})"))
        return [take(f, 1, batch)]

    with flushing(f, cpu, True):  # as on XLA's threads
        f.repeat([take(f, 1, batch)], lambda taken: f.binary("icmp slt", taken[0], items), run)
    f.line("ret void")
    return engine.load(f.text(), cpu, "intent_worker")


@dataclass(frozen=True)
class Launch:
    items: int
    code: StageCode
    address: int

    def scratch_bytes(self, threads: int) -> int:
        return threads * (self.code.scratch_bytes + LINE) + LINE

    def job(self, threads: int, scratch: int, buffers: Sequence[int]) -> Job[int]:
        """`buffers` has the addresses of the dynamic lengths, each of 64 bits, of the reads and of the writes."""
        stride = -(-self.code.scratch_bytes // LINE) * LINE
        batch = max(1, self.items // (threads * (16 if self.code.is_even else 256)))
        return Job("q", (_worker(), 0, -(-scratch // LINE) * LINE, stride, self.address, self.items, batch, *buffers))


def launches(plan: Program) -> list[Launch]:
    """In their order, without those that do nothing."""
    found = (Launch(*own, address) for address, own in zip(loaded(plan), backend.code(plan)))
    return [own for own in found if own.items and own.code.writes]
