"""Lengths that each call gives, so that one program serves a whole bucket of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lowering.buckets import bucket
from lowering.errors import require
from lowering.ir.builder import emit
from lowering.ir.intervals import Interval, upper
from lowering.ir.nodes import Node
from lowering.ir.op import Args, Intrinsic
from lowering.ir.types import INDEX, Buffer, Dim, DType, Shape, Type


@dataclass(frozen=True)
class Length(Intrinsic):
    """The true length of a shape symbol, in the bucket that ends at `most`. The arrays of a call show it."""

    name = "length"
    arity = 0, 0
    symbol: str
    most: int

    def type_of(self, args: Args) -> Type:
        require(0 < self.most == bucket(self.most), f"no bucket ends at {self.most}: it must be a power of two")
        return Type(INDEX)

    def bounds(self, node: Node) -> Interval:
        return self.most // 2 + 1, self.most


def is_fixed(length: Dim) -> bool:
    """Whether it is known before a call starts: a number, or a function of dynamic lengths."""
    return isinstance(length, int) or length.is_shared


def symbol_of(length: Dim) -> str:
    return length.op.symbol if isinstance(length, Node) and isinstance(length.op, Length) else ""


def true_shape(buffer: Buffer) -> Shape:
    if not buffer.symbols:
        return buffer.shape
    return tuple(emit(Length(symbol, most)) if symbol else most for symbol, most in zip(buffer.symbols, buffer.shape))


def buffer_for(name: str, dtype: DType, shape: Shape, writable: bool = False, kind: type[Buffer] = Buffer) -> Buffer:
    """One with room for a value of this shape."""
    return kind(name, dtype, tuple(map(upper, shape)), writable, symbols=tuple(map(symbol_of, shape)))


def lengths_in(buffers: Iterable[Buffer], arrays: Sequence[Any]) -> dict[str, int]:
    """Of each symbol. An array may have more leading axes than its buffer, as under `vmap`."""
    pairs = (pair for buffer, x in zip(buffers, arrays) for pair in zip(buffer.symbols[::-1], x.shape[::-1]))
    return {symbol: length for symbol, length in pairs if symbol}
