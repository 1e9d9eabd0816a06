"""The ops of a processor's dot-product instructions, which multiply several neighbours along the summed axis at once.

Only plans for native code have them. They are made after the last pass, so no pass or transform meets them.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np

from lowering.errors import require
from lowering.ir.op import Args, Array, Intrinsic
from lowering.ir.types import BF16, F32, I8, I16, I32, U8, DType, Type
from lowering.ops.contraction import Contract

_WORD = 4
"""Bytes."""


class Packing(StrEnum):
    """What the words of a left operand hold. Those of the right one hold the same, but signed bytes beside `u8`."""

    U8 = "u8"
    I8 = "i8"
    I16 = "i16"
    BF16 = "bf16"

    @property
    def dtypes(self) -> tuple[DType, DType]:
        return {"u8": (U8, I8), "i8": (I8, I8), "i16": (I16, I16), "bf16": (BF16, BF16)}[self.value]

    @property
    def neighbours(self) -> int:
        return _WORD // self.dtypes[0].bytes


def _reread(x: Array, axis: int, dtype: DType) -> Array:
    """The bytes along one axis, as elements of another width."""
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, axis, -1)).view(dtype.numpy), -1, axis)


@dataclass(frozen=True)
class Pack(Intrinsic):
    """Neighbours along an axis, side by side in 32 bits, the first of them lowest."""

    name = "pack"
    arity = 1, 1
    cost = 6
    axis: int

    def type_of(self, args: Args) -> Type:
        (x,), axis = args, self.axis
        require(x.dtype in (I8, I16, BF16), f"pack takes i8, i16 or bf16, not {x.dtype}")
        require(0 <= axis < x.rank, f"{x.type} has no axis {axis}")
        length, neighbours = x.shape[axis], _WORD // x.dtype.bytes
        require(isinstance(length, int) and length % neighbours == 0, f"axis {axis} of {x.type} fills no whole words")
        return Type(I32, (*x.shape[:axis], length // neighbours, *x.shape[axis + 1 :]))

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        return _reread(arrays[0], self.axis, I32)


@dataclass(frozen=True)
class Dot(Contract):
    """The contraction of what two packed operands hold."""

    name = "dot"
    packing: Packing

    def type_of(self, args: Args) -> Type:
        result = super().type_of(args)
        total = F32 if self.packing is Packing.BF16 else I32
        require(args[0].dtype is I32 and args[1].dtype is I32, "dot takes packed operands, of dtype i32")
        require(len(self.summed) == 1, "dot sums along one axis")
        require(self.dtype is total, f"a dot of {self.packing} gives {total}, not {self.dtype}")
        return result

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        sides = zip(arrays, self.labels, self.packing.dtypes)
        a, b = (_reread(x, labels.index(self.summed[0]), dtype) for x, labels, dtype in sides)
        return super().evaluate(xp, a, b, np.True_, np.True_)
