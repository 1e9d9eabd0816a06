"""The ops that the builder and the rewriter themselves need: constants, parameters, and results of control flow."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lowering.errors import require
from lowering.ir.op import Args, Intrinsic, Shaped
from lowering.ir.types import DType, Type

if TYPE_CHECKING:
    from lowering.ir.nodes import Node


@dataclass(frozen=True, eq=False)
class Const(Intrinsic):
    """A scalar."""

    name = "const"
    arity = 0, 0
    value: Any
    dtype: DType

    # repr tells -0.0 from 0.0, and makes NaN equal to itself.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and self.dtype is other.dtype and repr(self.value) == repr(other.value)

    def __hash__(self) -> int:
        return hash(repr(self.value))

    def type_of(self, args: Args) -> Type:
        return Type(self.dtype)

    def bounds(self, node: Node) -> tuple[Any, Any]:
        return self.value, self.value


@dataclass(frozen=True)
class Param(Shaped, Intrinsic):
    """A region's parameter. One that counts a loop's steps has `limits`."""

    name = "param"
    arity = 0, 0
    dtype: DType
    limits: tuple[int, int] | None = None

    def type_of(self, args: Args) -> Type:
        return Type(self.dtype, self.shape)

    def bounds(self, node: Node) -> tuple[int, int] | None:
        return self.limits


@dataclass(frozen=True)
class Result(Intrinsic):
    """One result of its argument, which is control flow."""

    name = "result"
    arity = 1, 1
    is_heavy = True
    index: int

    def type_of(self, args: Args) -> Type:
        require(bool(args[0].regions) and 0 <= self.index < len(args[0].types), "no such result")
        return args[0].types[self.index]
