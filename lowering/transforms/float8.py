"""8-bit floats as bytes, so that no back end needs code for them, and all of them round as `ml_dtypes` does.

    y: f8e4m3fn = a * b      ->      y: u8 = encoded(decoded(a) * decoded(b))

A plan's arrays are then `u8`. Its setting `float8` lists their true types, as in "x:f8e5m2 out:f8e4m3fn".
"""

from __future__ import annotations

import dataclasses
import math

import ml_dtypes
import numpy as np

from lowering import build, ops
from lowering.ir.nodes import Node, Program, buffer_of
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import BF16, F32, F64, I32, I64, U8, Buffer, DType
from lowering.ops.access import access, indexed_shape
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
    bits = build.bitcast(x, I32)
    size, magnitude = bits & I32.limits[1], ops.ABS(x)
    rebiased = size - ((_F32_BIAS - bias) << _F32_FRACTION)
    normal = (rebiased + ((1 << dropped - 1) - 1) + ((size >> dropped) & 1)) >> dropped
    least_normal = 2.0 ** (1 - bias)
    subnormal = build.cast(ops.ROUND(magnitude * ((1 << fraction) / least_normal)), I32)
    code = build.select(magnitude < least_normal, subnormal, build.minimum(normal, _code(math.inf, dtype)))
    code = build.select(build.equal(x, x), code, _code(math.nan, dtype))
    return build.cast(code | ((bits >> 24) & 0x80), U8)


def _as_f32(x: Node) -> Node:
    """An f32 that rounds to 8 bits as `x` does. An f64 is cut short, with the last bit set if anything was lost."""
    if x.dtype is F64:
        bits, dropped = build.bitcast(x, I64), (1 << _F64_FRACTION - _F32_FRACTION) - 1
        x = build.bitcast((bits | ((bits & dropped) + dropped)) & ~dropped, F64)
    return build.cast(x, F32)


def _decoded(byte: Node, dtype: DType) -> Node:
    fraction, bias = _format(dtype)
    code = build.cast(byte, I32)
    size = code & 0x7F
    moved = (size << (_F32_FRACTION - fraction)) + ((_F32_BIAS - bias) << _F32_FRACTION)
    subnormal = build.cast(size, F32) * 2.0 ** (1 - bias - fraction)
    value = build.select(size < 1 << fraction, subnormal, build.bitcast(moved, F32))
    value = build.select(size < _code(math.inf, dtype), value, math.nan)
    if dtype.has_infinity:
        value = build.select(build.equal(size, _code(math.inf, dtype)), math.inf, value)
    return build.bitcast(build.bitcast(value, I32) | ((code & 0x80) << 24), F32)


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
        has_float8 = gives_float8 or any(x.dtype.is_float8 for x in node.args if not x.regions)
        if not has_float8 or isinstance(node.op, ops.Param | ops.Result | ops.Aside):
            return super().visit(node)
        match node.op:
            case ops.Const():
                return build.const(_code(node.op.value, node.dtype), U8)
            case ops.Store():
                return self.remake(node, self.all(node.args), node.op.moved_to(self.buffer(node.op.buffer)))
            case ops.Load() | ops.Take():
                return self.read(node)
            case ops.Bitcast():
                return build.cast(self(node.args[0]), U8 if gives_float8 else node.dtype)
            case ops.Contract():
                # Every 8-bit float is exact in each wider one, and matrix units take 16 bits.
                wide = next((x.dtype for x in node.args[:2] if not x.dtype.is_float8), BF16)
                operands = [build.cast(self.number(x), wide) for x in node.args[:2]]
                return self.remake(node, [*operands, *self.all(node.args[2:])])
            case ops.Cast():
                number = self.number(node.args[0])
                found = _as_f32(number) if gives_float8 else build.cast(number, node.dtype)
            case ops.SELECT | ops.STOP_GRADIENT | ops.OPAQUE | ops.Movement():
                return super().visit(node)
            case _:
                found = self.remake(node, [self.number(x) for x in node.args])
        return _encoded(found, node.dtype) if gives_float8 else found

    def read(self, node: Node) -> Node:
        """Out of bounds a float reads as NaN, where a byte would be 0."""
        op = ops.Load(self.buffer(node.op.buffer)) if isinstance(node.op, ops.Load) else node.op
        found, (valid, indices) = self.remake(node, self.all(node.args), op), access(node)
        if isinstance(op, ops.Take) and op.inside:
            return found
        for index, length in zip(self.all(indices), self.shape(indexed_shape(node))):
            found = build.select(self(valid) & ((index < 0) | (index >= length)), _code(math.nan, node.dtype), found)
        return found


def as_bytes(program: Program) -> tuple[Program, dict[str, str]]:
    """The program without 8-bit floats, and the settings that its plan needs."""
    arrays = [buffer for buffer in (*program.inputs, *program.outputs) if buffer.dtype.is_float8]
    if not arrays and not any(type.dtype.is_float8 for node in program.body.reached for type in node.types):
        return program, {}
    program = one_by_one(program, lambda store: buffer_of(store).dtype.is_float8)
    rewriter = _AsBytes()
    inputs, outputs = (tuple(map(rewriter.buffer, own)) for own in (program.inputs, program.outputs))
    listed = " ".join(dict.fromkeys(f"{buffer.name}:{buffer.dtype}" for buffer in arrays))
    return rewriter.program(program, inputs=inputs, outputs=outputs), {"float8": listed} if arrays else {}
