"""The reference with every float in f64, so that a broken law stands out from rounding at any dtype."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowering import ops
from lowering.backends import reference
from lowering.backends.reference import Chunking
from lowering.ir.nodes import Node, Program
from lowering.ir.op import Intrinsic
from lowering.ir.types import F64, NumpyArray

_KEPT_BITS = 42


def _settled(x: NumpyArray) -> NumpyArray:
    """Drops the bits that depend on the order of a sum: equal rows must tie, whichever chunk they fall in."""
    fraction, exponent = np.frexp(x)
    return np.asarray(np.ldexp(np.rint(np.ldexp(fraction, _KEPT_BITS)), exponent - _KEPT_BITS))


class Quiet(reference.Interpreter):
    """The reference as it is, without `I.print`."""

    def __init__(self, program: Program, arrays: Sequence[Any], cutter: Chunking) -> None:
        super().__init__(reference.initial_memory(program, arrays), cutter)
        self.program = program

    def compute(self, node: Node) -> Any:
        return None if isinstance(node.op, ops.Print) else super().compute(node)

    def outputs(self) -> list[NumpyArray]:
        with np.errstate(all="ignore"):
            self.call(self.program.body, ())
        return [self.memory[buffer] for buffer in self.program.outputs]


class Exact(Quiet):
    def __init__(self, program: Program, arrays: Sequence[Any], cutter: Chunking) -> None:
        super().__init__(program, arrays, cutter)
        self.memory.update({buffer: x.astype(np.float64) for buffer, x in self.memory.items() if buffer.dtype.is_float})

    def compute(self, node: Node) -> Any:
        if isinstance(node.op, ops.Const) and node.dtype.is_float:
            return np.asarray(node.op.value, np.float64)
        if isinstance(node.op, ops.Bitcast):
            bits = self.value(node.args[0]).astype(node.args[0].dtype.numpy).view(node.dtype.numpy)
            return bits.astype(np.float64) if node.dtype.is_float else bits
        op = node.op
        if isinstance(op, Intrinsic) or not node.dtype.is_float:
            return super().compute(node)
        if isinstance(op, ops.Shaped):
            op = op.with_shape(self.shape(node.shape))
        elif isinstance(op, ops.Cast | ops.Contract):
            op = dataclasses.replace(op, dtype=F64)
        result = np.asarray(op.evaluate(np, *[self.value(arg) for arg in node.args]), np.float64)
        return _settled(result) if isinstance(op, ops.Combining) and op.function is ops.ADD else result
