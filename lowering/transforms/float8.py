"""8-bit floats as bytes, so that no back end needs code for them, and all of them round as `ml_dtypes` does.

    y: f8e4m3fn = a * b      ->      y: u8 = encoded(decoded(a) * decoded(b))

A plan's arrays are then `u8`. Its setting `float8` lists their true types, as in "x:f8e5m2 out:f8e4m3fn".
"""

from __future__ import annotations

import dataclasses
import math

import ml_dtypes
import numpy as np

from lowering.ir import build
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.shapes import access, indexed_shape
from lowering.ir.table import Kind
from lowering.ir.types import BF16, F32, F64, I32, I64, U8, Buffer, DType
from lowering.transforms.scatters import one_by_one

_F32_FRACTION, _F32_BIAS, _F64_FRACTION = 23, 127, 52


def _code(value: float, dtype: DType) -> int:
    with np.errstate(invalid="ignore", over="ignore"):
        return int(np.array(value, np.float32).astype(dtype.numpy).view(np.uint8))


def _format(dtype: DType) -> tuple[int, int]:
    """The bits of the fraction, and the exponent's bias."""
    info = ml_dtypes.finfo(dtype.numpy)
    return int(info.nmant), 1 - int(info.minexp)


def _encoded(x: Node, dtype: DType) -> Node:
    """The byte nearest to an f32, ties to even. What overflows is infinity, or NaN where the type has none."""
    fraction, bias = _format(dtype)
    dropped = _F32_FRACTION - fraction
    bits = build.emit("bitcast", x, dtype=I32)
    size, magnitude = bits & I32.limits[1], build.apply("abs", x)
    rebiased = size - ((_F32_BIAS - bias) << _F32_FRACTION)
    normal = (rebiased + ((1 << dropped - 1) - 1) + ((size >> dropped) & 1)) >> dropped
    least_normal = 2.0 ** (1 - bias)
    subnormal = build.cast(build.apply("round", magnitude * ((1 << fraction) / least_normal)), I32)
    code = build.select(magnitude < least_normal, subnormal, build.minimum(normal, _code(math.inf, dtype)))
    code = build.select(build.equal(x, x), code, _code(math.nan, dtype))
    return build.cast(code | ((bits >> 24) & 0x80), U8)


def _as_f32(x: Node) -> Node:
    """An f32 that rounds to 8 bits as `x` does. An f64 is cut short, with the last bit set if anything was lost."""
    if x.dtype is F64:
        bits, dropped = build.emit("bitcast", x, dtype=I64), (1 << _F64_FRACTION - _F32_FRACTION) - 1
        x = build.emit("bitcast", (bits | ((bits & dropped) + dropped)) & ~dropped, dtype=F64)
    return build.cast(x, F32)


def _decoded(byte: Node, dtype: DType) -> Node:
    fraction, bias = _format(dtype)
    code = build.cast(byte, I32)
    size = code & 0x7F
    moved = (size << (_F32_FRACTION - fraction)) + ((_F32_BIAS - bias) << _F32_FRACTION)
    subnormal = build.cast(size, F32) * 2.0 ** (1 - bias - fraction)
    value = build.select(size < 1 << fraction, subnormal, build.emit("bitcast", moved, dtype=F32))
    value = build.select(size < _code(math.inf, dtype), value, math.nan)
    if dtype.has_infinity:
        value = build.select(build.equal(size, _code(math.inf, dtype)), math.inf, value)
    return build.emit("bitcast", build.emit("bitcast", value, dtype=I32) | ((code & 0x80) << 24), dtype=F32)


class _AsBytes(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.buffers: dict[Buffer, Buffer] = {}

    def buffer(self, old: Buffer) -> Buffer:
        if old.dtype.is_float8 and old not in self.buffers:
            self.buffers[old] = dataclasses.replace(old, dtype=U8, initial=old.initial and self.buffer(old.initial))
        return self.buffers.get(old, old)

    def number(self, node: Node) -> Node:
        return _decoded(self(node), node.dtype) if node.dtype.is_float8 else self(node)

    def visit(self, node: Node) -> Node:
        gives_float8 = bool(node.types) and node.dtype.is_float8
        if node.op in ("param", "result", "print") or not (gives_float8 or any(x.dtype.is_float8 for x in node.args)):
            return super().visit(node)
        match node.op:
            case "const":
                return build.const(_code(node.attrs["value"], node.dtype), U8)
            case "store":
                return self.remake(node, self.all(node.args), buffer=self.buffer(node.attrs["buffer"]))
            case "load" | "take":
                return self.read(node)
            case "bitcast":
                return build.cast(self(node.args[0]), U8 if gives_float8 else node.dtype)
            case "contract":
                # Every 8-bit float is exact in each wider one, and matrix units take 16 bits.
                wide = next((x.dtype for x in node.args[:2] if not x.dtype.is_float8), BF16)
                operands = [build.cast(self.number(x), wide) for x in node.args[:2]]
                return self.remake(node, [*operands, *self.all(node.args[2:])])
            case "cast":
                number = self.number(node.args[0])
                found = _as_f32(number) if gives_float8 else build.cast(number, node.dtype)
            case "select" | "stop_gradient" | "ordinary":
                return super().visit(node)
            case _ if node.kind is Kind.SHAPE and node.op != "put":
                return super().visit(node)
            case _:
                found = self.remake(node, [self.number(x) for x in node.args])
        return _encoded(found, node.dtype) if gives_float8 else found

    def read(self, node: Node) -> Node:
        """Out of bounds a float reads as NaN, where a byte would be 0."""
        changes = {"buffer": self.buffer(node.attrs["buffer"])} if node.op == "load" else {}
        found, (valid, indices) = self.remake(node, self.all(node.args), **changes), access(node)
        if node.attrs.get("inside"):
            return found
        for index, length in zip(self.all(indices), self.shape(indexed_shape(node))):
            found = build.select(self(valid) & ((index < 0) | (index >= length)), _code(math.nan, node.dtype), found)
        return found


def as_bytes(program: Program) -> tuple[Program, dict[str, str]]:
    """The program without 8-bit floats, and the settings that its plan needs."""
    arrays = [buffer for buffer in (*program.inputs, *program.outputs) if buffer.dtype.is_float8]
    if not arrays and not any(type.dtype.is_float8 for node in postorder(program.body.roots) for type in node.types):
        return program, {}
    program = one_by_one(program, lambda store: store.attrs["buffer"].dtype.is_float8)
    rewriter = _AsBytes()
    inputs, outputs = (tuple(map(rewriter.buffer, own)) for own in (program.inputs, program.outputs))
    listed = " ".join(dict.fromkeys(f"{buffer.name}:{buffer.dtype}" for buffer in arrays))
    return rewriter.program(program, inputs=inputs, outputs=outputs), {"float8": listed} if arrays else {}
