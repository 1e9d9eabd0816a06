"""Contractions of bytes and of bf16 on the processor's dot-product instructions.

Those multiply several neighbours along the summed axis at once, so both operands are first packed into 32-bit words.
"""

from __future__ import annotations

from lowering import build, ops
from lowering.backends.native.denormals import makes_denormals
from lowering.backends.native.llvm import LlvmFunction, Register
from lowering.cpus import Cpu
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.ir.types import BF16, F32, I8, I16, I32, DType
from lowering.ops.contraction import label_sizes, labels, summed_labels
from lowering.thresholds import MANY_USES

_KINDS = {I8: ("u8", "i8", "i16"), BF16: ("bf16",)}


def _instruction(cpu: Cpu, kind: str, lanes: int) -> str | None:
    if lanes < 4 or 4 * lanes > cpu.vector_bytes:
        return None
    match kind:
        case "u8" if cpu.has("avx512vnni") or cpu.has("avxvnni"):
            return f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
        case "i8" if cpu.has("dotprod"):
            return "llvm.aarch64.neon.sdot.v4i32.v16i8"
        case "i16" if cpu.has("sse4.2") and cpu.has({4: "sse4.2", 8: "avx2", 16: "avx512bw"}[lanes]):
            return "llvm.x86." + {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
        case "bf16" if cpu.has_bf16_dot:
            return f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}"
    return None


def _kind(cpu: Cpu, dtype: DType) -> str | None:
    """The best way that the processor has to multiply operands of this type."""
    return next((kind for kind in _KINDS.get(dtype, ()) if _instruction(cpu, kind, 4)), None)


def accumulate(f: LlvmFunction, cpu: Cpu, kind: str, total: Register, a: Register, b: Register) -> Register:
    """`total` plus the dot product of each pair of words."""
    lanes, bits = total.lanes, 8 if kind.endswith("8") else 16
    if name := _instruction(cpu, kind, lanes):
        if kind != "u8":
            element, count = "bfloat" if kind == "bf16" else kind, lanes * 32 // bits
            a, b = (f.convert("bitcast", x, element, count) for x in (a, b))
        if kind == "i16":
            return f.binary("add", total, f.call(name, [a, b], "i32", lanes))
        return f.call(name, [total, a, b], total.element, lanes)
    if kind == "bf16":
        for instruction, operand in (("shl", 16), ("and", 0xFFFF0000)):
            halves = [f.convert("bitcast", f.binary(instruction, x, operand), "float") for x in (a, b)]
            total = f.intrinsic("fmuladd", *halves, total)
        return total
    ways = (("lshr" if kind == "u8" else "ashr", a), ("ashr", b))
    for shift in range(0, 32, bits):
        x, y = (f.binary(way, f.binary("shl", own, shift), 32 - bits) for way, own in ways)
        total = f.binary("add", total, f.binary("mul", x, y))
    return total


def _as_dot(product: Node, kind: str) -> Node:
    (a, b, *live), (*own, out), summed = product.args, labels(product), summed_labels(product)
    sizes = label_sizes(product)
    is_reused = all(any(sizes[k] >= MANY_USES for k in out if k not in names) for names in own)
    if len(summed) != 1 or not is_reused or sizes[summed[0]] % 4 or sizes[summed[0]] < 8:
        return product
    axes = [names.index(summed[0]) for names in own]
    operands = (build.cast(x, I16) if kind == "i16" else x for x in (a, b))
    left, right = (build.emit(ops.Pack(axis), x) for x, axis in zip(operands, axes))
    op = ops.Dot(product.op_as(ops.Contract).spec, product.dtype, ops.Packing(kind))
    if kind != "u8":
        return build.emit(op, left, right, *live)
    # One side must be unsigned: add 128 to it, and take 128 times the other's sum away again.
    shifted = build.emit(op, left ^ 0x80808080, right, *live)
    kept = own[1].replace(summed[0], "")
    excess = build.reduce(build.cast(b, I32), ops.ADD, axes[1:]) * 128
    return shifted - build.view(excess, (kept.index(k) if k in kept else None for k in out))


def packed(plan: Program, cpu: Cpu) -> Program:
    if not any(_kind(cpu, buffer.dtype) for buffer in plan.inputs):
        return plan
    # The bf16 instruction flushes denormals in any mode.
    dtypes = [(I8, I8, I32)] if makes_denormals(plan) else [(I8, I8, I32), (BF16, BF16, F32)]

    def pack(new: Rewriter, node: Node) -> Node | None:
        if not isinstance(node.op, ops.Contract):
            return None
        own = new.remake(node, new.all(node.args))
        fits = isinstance(own.op, ops.Contract) and (own.args[0].dtype, own.args[1].dtype, own.dtype) in dtypes
        return _as_dot(own, kind) if fits and (kind := _kind(cpu, own.args[0].dtype)) else own

    return ByRule(pack).program(plan)
