"""The place of one vector in a value, and how a stored value is laid out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from lowering.backends.native.fusion import lane_of
from lowering.backends.native.llvm import Register, register_element
from lowering.backends.native.memory import SCRATCH
from lowering.ir.intervals import fits_32_bits
from lowering.ir.nodes import Node
from lowering.ir.types import INDEX


class Position(NamedTuple):
    """A loop's counter, if any, plus a number."""

    counter: Register | None = None
    offset: int = 0

    def plus(self, offset: int) -> Position:
        return Position(self.counter, self.offset + offset)


class Point(NamedTuple):
    """`live` neighbouring elements along the dimension `lane`, in a vector of `lanes`; or one element."""

    at: tuple[Position, ...] = ()
    lane: int | None = None
    lanes: int = 1
    live: int = 1

    def seen_by(self, node: Node, dims: Sequence[int | None] | None = None) -> Point:
        """The same place in a value whose dimensions are `dims` of these, or the same ones."""
        own = [None if n == 1 else d for n, d in zip(node.shape, range(node.rank) if dims is None else dims)]
        index = tuple([ORIGIN if d is None else self.at[d] for d in own])
        lane = lane_of(own, self.lane)
        return Point(index) if lane is None else Point(index, lane, self.lanes, self.live)

    def row(self) -> Point:
        """The first element of its row along the lanes."""
        return Point(tuple(ORIGIN if d == self.lane else own for d, own in enumerate(self.at)))

    def single(self, k: int) -> Point:
        """The element in one of its lanes."""
        return Point(tuple(own.plus(k * (d == self.lane)) for d, own in enumerate(self.at)))


ORIGIN = Position()
AddressTerms: TypeAlias = tuple[tuple[Register, int], ...]


@dataclass(frozen=True)
class Storage:
    """A tensor in scratch, which holds a 16-bit float as an f32. Rows along `lane` are padded to whole vectors."""

    start: int
    element: str
    strides: tuple[int, ...]
    lane: int | None
    base: Register = SCRATCH

    def viewed(self, dims: Sequence[int | None]) -> Storage:
        strides = tuple(0 if k is None else self.strides[k] for k in dims)
        return replace(self, strides=strides, lane=lane_of(dims, self.lane))

    @property
    def stored(self) -> str:
        return "i8" if self.element == "i1" else self.element


Allocate: TypeAlias = Callable[[Node, int | None], Storage]
"""Makes room for a value, given its lane."""


def element_of(node: Node) -> str:
    """Indices take half the lanes of a register if they fit."""
    return "i32" if node.dtype is INDEX and node.rank and fits_32_bits(node) else register_element(node.dtype)


def scaled(positions: Sequence[tuple[Position, int]]) -> tuple[AddressTerms, int]:
    """The sum of some positions, each times its factor."""
    terms = tuple((own.counter, factor) for own, factor in positions if own.counter and factor)
    return terms, sum(own.offset * factor for own, factor in positions)
