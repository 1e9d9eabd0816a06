"""Keeping denormal numbers, which XLA's threads flush to zero.

Flushing spares some processors a slow path, and loses only what is under 1e-38. But code that unpacks a narrow format
puts its bits where a denormal has them, and then scales the result up. A plan that could do so runs without flushing.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import ml_dtypes

from lowering import ops
from lowering.backends.native.llvm import STAGE_PARAMETERS, LlvmFunction, Register
from lowering.cpus import Cpu
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, Program, constant, postorder
from lowering.ir.types import BF16, F32, F64
from lowering.ops.movement import unviewed

_MXCSR_FLUSHES, _FPCR_FLUSHES = 1 << 15 | 1 << 6, 1 << 24


def _ones(bits: Node) -> int:
    """The bits that are set in every element."""
    if bits.op is ops.OR or bits.op is ops.STOP_GRADIENT:
        return _ones(bits.args[0]) | (constant(bits.args[-1]) or 0)
    return constant(bits) or 0


def _bitcast_from(node: Node) -> tuple[Node, ...]:
    return unviewed(node).args if isinstance(unviewed(node).op, ops.Bitcast) else ()


def _may_be_denormal(node: Node) -> bool:
    """An f16 is held as an f32, in which none is denormal."""
    if not isinstance(node.op, ops.Bitcast) or node.dtype not in (BF16, F32, F64):
        return False
    bits = unviewed(node.args[0])
    if isinstance(bits.op, ops.Sort) and any(x.dtype is node.dtype for x in _bitcast_from(bits.args[0])):
        return False  # they were floats before they were sorted
    least_normal, sign = 1 << ml_dtypes.finfo(node.dtype.numpy).nmant, 1 << node.dtype.bits - 1
    low, high = bounds(node.args[0])
    return not (_ones(node.args[0]) & sign - least_normal or least_normal <= low <= high < sign)


def makes_denormals(plan: Program) -> bool:
    """Whether some float that the plan makes from bits may be denormal. It may reach any later stage."""
    return any(map(_may_be_denormal, postorder(plan.body.roots)))


@contextmanager
def flushing(f: LlvmFunction, cpu: Cpu, flushes: bool) -> Iterator[None]:
    """Sets the mode for the calls inside. LLVM would move arithmetic across the change, but not a call."""
    if cpu.is_arm:
        saved = f.call("llvm.aarch64.get.fpcr", [], "i64")
    else:
        slot = f.op("alloca i32", "ptr")
        f.call("llvm.x86.sse.stmxcsr", [slot])
        saved = f.op(f"load i32, {slot}", "i32")

    def set_mode(mode: Register) -> None:
        if cpu.is_arm:
            f.call("llvm.aarch64.set.fpcr", [mode])
        else:
            f.line(f"store {mode}, {slot}")
            f.call("llvm.x86.sse.ldmxcsr", [slot])

    bits = _FPCR_FLUSHES if cpu.is_arm else _MXCSR_FLUSHES
    set_mode(f.binary("or", saved, bits) if flushes else f.binary("and", saved, ~bits))
    yield
    set_mode(saved)


def call_without_flushing(f: LlvmFunction, callee: str, cpu: Cpu) -> None:
    with flushing(f, cpu, False):
        f.line(f"call void {callee}{STAGE_PARAMETERS}")
