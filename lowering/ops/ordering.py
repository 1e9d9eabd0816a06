"""The ops that put integer keys in order: `argsort` and `sort` for all of them, and `least` for the first few."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowering.errors import require
from lowering.ir.builder import emit
from lowering.ir.intervals import Interval, upper
from lowering.ir.nodes import Node
from lowering.ir.op import Args, Array, AxisFlow, Op, Padding, Primal, Shares
from lowering.ir.shapes import joint_shape
from lowering.ir.types import I32, I64, Shape, Type

INFINITY_BITS = 0x7F800000


class Ordering(Op):
    """An op that orders each line along the last axis by itself."""

    is_heavy = True
    is_flat = True

    def check(self, keys: Node) -> None:
        require(keys.dtype in (I32, I64) and keys.rank > 0, f"{self} takes a tensor of i32 or i64, not {keys.type}")

    def flow(self, node: Node, axis: int) -> AxisFlow:
        return None if axis == node.rank - 1 else [axis] * len(node.args)

    def batched(self, args: Args, batch: Shape, domain: Shape) -> Node:
        return emit(self, *args)

    def tangent(self, args: Args, result: Node, changes: Sequence[Node | None]) -> Node | None:
        return None

    def transposed(self, node: Node, cotangent: Node, wanted: Sequence[bool], primal: Primal) -> Shares:
        return iter(())


@dataclass(frozen=True)
class Argsort(Ordering):
    """The places of the keys, from the least key to the greatest. Equal keys keep their order."""

    name = "argsort"
    arity = 1, 1
    cost = 512

    def type_of(self, args: Args) -> Type:
        self.check(args[0])
        return Type(I32, args[0].shape)

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        (keys,) = arrays
        if xp is np:
            return np.argsort(keys, kind="stable").astype(np.int32)
        from jax import lax

        places = lax.broadcasted_iota(np.int32, keys.shape, keys.ndim - 1)
        return lax.sort((keys, places), num_keys=1, is_stable=True)[1]

    def padding(self, node: Node) -> Sequence[Padding]:
        return [Padding([node.rank - 1], node.args[0].dtype.limits[1])]

    def bounds(self, node: Node) -> Interval:
        return 0, min(max(upper(node.shape[-1]) - 1, 0), I32.limits[1])


@dataclass(frozen=True)
class Sort(Ordering):
    """Words of 32 bits in order. As floats, the two zeros are equal, and so are all NaNs, which are the greatest."""

    name = "sort"
    arity = 1, 1
    cost = 256
    descending: bool
    floats: bool
    """Whether the words are the bits of `f32`."""

    def type_of(self, args: Args) -> Type:
        require(args[0].dtype is I32 and args[0].rank > 0, f"{self} takes a tensor of i32, not {args[0].type}")
        return args[0].type

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        (words,) = arrays
        keys, size = words, words & I32.limits[1]
        if self.floats:
            keys = xp.where(size > INFINITY_BITS, I32.limits[1], xp.where(words < 0, -size, size))
        return xp.take_along_axis(words, Argsort().evaluate(xp, ~keys if self.descending else keys), -1)

    def padding(self, node: Node) -> Sequence[Padding]:
        least = I32.limits[0] + INFINITY_BITS * self.floats
        return [Padding([node.rank - 1], least if self.descending else I32.limits[1])]


@dataclass(frozen=True)
class Least(Ordering):
    """`least(keys, places, more_keys, more_places)`: the first of all those entries, as many as `keys` has.

    An entry is a key with its place, which breaks ties. The entries of `keys` must be in order already.
    """

    name = "least"
    arity = 4, 4
    cost = 2
    places: bool
    """Whether it gives their places, and not their keys."""
    merges: bool = False
    """Whether the further entries are as many, and in order too."""

    def type_of(self, args: Args) -> Type:
        keys, places, more_keys, more_places = args
        self.check(keys)
        require(all(x.rank == keys.rank for x in args), "the arguments of least must have one rank")
        is_typed = more_keys.dtype is keys.dtype and places.dtype is more_places.dtype is I32
        require(is_typed, "least takes keys of one type, and places of i32")
        count, more = keys.shape[-1], more_keys.shape[-1]
        require(isinstance(count, int) and count > 1, "least keeps a fixed number of entries, and at least two")
        is_paired = (places.shape[-1], more_places.shape[-1]) == (count, more) and (more == count or not self.merges)
        require(is_paired, "the last axes of the arguments of least do not match")
        return Type(I32 if self.places else keys.dtype, (*joint_shape(x.shape[:-1] for x in args), count))

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        lines = np.broadcast_shapes(*(x.shape[:-1] for x in arrays))
        whole = [xp.broadcast_to(x, (*lines, x.shape[-1])) for x in arrays]
        keys, places = xp.concatenate(whole[::2], -1), xp.concatenate(whole[1::2], -1)
        first = xp.lexsort((places, keys))[..., : arrays[0].shape[-1]]
        return xp.take_along_axis(places if self.places else keys, first, -1)

    def padding(self, node: Node) -> Sequence[Padding]:
        return [Padding([node.rank - 1], x.dtype.limits[1]) for x in node.args]

    def domain(self, node: Node) -> Shape:
        return (*node.shape[:-1], node.args[2].shape[-1])

    def twin(self, node: Node) -> Node:
        """The places of these keys, or the keys of these places."""
        return emit(dataclasses.replace(self, places=not self.places), *node.args)
