"""Contractions of bytes and of bf16 on the processor's dot-product instructions.

Those multiply several neighbours along the summed axis at once, so both operands are first packed into 32-bit `words`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lowering.backends.native.llvm import Function, Value
from lowering.ir import build
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import Rewriter
from lowering.ir.shapes import label_sizes, labels, summed_labels
from lowering.ir.table import Kind, define
from lowering.ir.types import BF16, F32, I8, I32, Type
from lowering.targets import Cpu

_LEAST_REUSE = 16


def _words_type(args: Sequence[Node], attrs: Mapping[str, Any]) -> Type:
    (x,), axis = args, attrs["axis"]
    return Type(I32, (*x.shape[:axis], x.shape[axis] // (4 // x.dtype.bytes), *x.shape[axis + 1 :]))


define("words", Kind.SHAPE, _words_type, cost=6)


def _instruction(cpu: Cpu, kind: str, lanes: int) -> str | None:
    if lanes < 4 or 4 * lanes > cpu.vector_bytes:
        return None
    if kind == "i8":
        return f"llvm.x86.avx512.vpdpbusd.{32 * lanes}" if cpu.has("avx512vnni") or cpu.has("avxvnni") else None
    # The processors with AMX run this instruction more slowly than two multiply-adds.
    return f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}" if cpu.has("avx512bf16") and not cpu.has("amx-bf16") else None


def is_available(cpu: Cpu, kind: str) -> bool:
    return _instruction(cpu, kind, 4) is not None


def accumulate(f: Function, cpu: Cpu, kind: str, total: Value, a: Value, b: Value) -> Value:
    """`total` plus the dot product of each pair of words. The bytes of `a` are unsigned."""
    lanes = total.lanes
    if name := _instruction(cpu, kind, lanes):
        if kind == "bf16":
            a, b = (f.op(f"bitcast {x} to <{2 * lanes} x bfloat>", "bfloat", 2 * lanes) for x in (a, b))
        return f.call(name, [total, a, b], total.element, lanes)
    if kind == "bf16":
        for instruction, operand in (("shl", 16), ("and", 0xFFFF0000)):
            halves = [f.convert("bitcast", f.binary(instruction, x, operand), "float") for x in (a, b)]
            total = f.intrinsic("fmuladd", *halves, total)
        return total
    for shift in range(0, 32, 8):
        x, y = (f.binary(way, f.binary("shl", own, shift), 24) for way, own in (("lshr", a), ("ashr", b)))
        total = f.binary("add", total, f.binary("mul", x, y))
    return total


class _Packer(Rewriter):
    def __init__(self, cpu: Cpu) -> None:
        super().__init__()
        self.cpu = cpu

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        if new.op != "contract" or node.op != "contract" or len(summed := summed_labels(new)) != 1:
            return new
        (a, b, *live), (*own, out), sizes = new.args, labels(new), label_sizes(new)
        fits = (a.dtype, b.dtype, new.dtype) in ((I8, I8, I32), (BF16, BF16, F32)) and is_available(
            self.cpu, a.dtype.name
        )
        reused = all(any(sizes[k] >= _LEAST_REUSE for k in out if k not in names) for names in own)
        if not fits or not reused or sizes[summed[0]] % 4 or sizes[summed[0]] < 8:
            return new
        axes = [names.index(summed[0]) for names in own]
        left, right = (build.emit("words", x, axis=axis) for x, axis in zip((a, b), axes))
        if a.dtype is BF16:
            return build.emit("contract", left, right, *live, packed="bf16", **new.attrs)
        # One side must be unsigned: add 128 to it, and take 128 times the other's sum away again.
        product = build.emit("contract", left ^ 0x80808080, right, *live, packed="i8", **new.attrs)
        kept = own[1].replace(summed[0], "")
        excess = build.reduce(build.cast(b, I32), "add", axes[1:]) * 128
        return product - build.view(excess, (kept.index(k) if k in kept else None for k in out))


def packed(plan: Program, cpu: Cpu) -> Program:
    narrow = any(buffer.dtype in (I8, BF16) and is_available(cpu, buffer.dtype.name) for buffer in plan.inputs)
    return _Packer(cpu).program(plan) if narrow else plan
