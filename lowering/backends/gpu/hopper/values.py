"""Values in the registers of a warpgroup: scalars, vectors and matrices, without their dimensions of 1.

A vector is laid out for the axis of a matrix along which it will stretch, and cannot be turned. So it is computed
once for each axis that asks for it.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from lowering import ops
from lowering.backends.accelerator.arrays import Lengths, squeezed
from lowering.backends.evaluator import rounded_alone
from lowering.backends.gpu.hopper.boxes import box_of
from lowering.backends.gpu.hopper.functions import BY_RECIPROCAL, TABLE
from lowering.ir.nodes import Node, buffer_of, constant
from lowering.ir.op import Array
from lowering.ir.shapes import varying
from lowering.ir.types import BOOL, INDEX, Buffer, DType, Shape
from lowering.ops.reductions import reduces_by

ROWS = 0
"""The axis along which sums by row, and all carried vectors, lie."""
_REDUCTIONS: dict[ops.Op, Any] = {ops.ADD: jnp.sum, ops.MAXIMUM: jnp.max, ops.MINIMUM: jnp.min}


def array_type(dtype: DType) -> np.dtype[Any]:
    return np.dtype(np.int32) if dtype is INDEX else dtype.numpy


class Values:
    """By itself it has no blocks to read, which is enough for the warpgroup that copies."""

    def __init__(self, memory: Mapping[Buffer, Any], known: Mapping[Node, Array]) -> None:
        self.memory = memory
        self.known: ChainMap[tuple[Node, int], Any] = ChainMap({(node, ROWS): x for node, x in known.items()})
        self.flags: dict[Node, Array] = {}
        """The booleans that the open loops carry, as numbers."""
        self.unfused_products: set[Node] = set()

    def value(self, node: Node, axis: int = ROWS) -> Array:
        key = node, axis if not node.regions and len(varying(node.shape)) == 1 else ROWS
        if key not in self.known:
            self.known[key] = self.compute(*key)
        return self.known[key]

    def compute(self, node: Node, axis: int) -> Array:
        lengths = squeezed(node.shape)
        match node.op:
            case ops.Const():
                return jnp.full((), node.op.value, array_type(node.dtype))
            case ops.Result() | ops.Param() | ops.Reduce() if node.dtype is BOOL:
                return self.as_numbers(node) > 0
            case ops.Result():
                return self.value(node.args[0])[node.op.index]
            case ops.View():
                return self.value(node.args[0], axis)
            case ops.Broadcast():
                return self.stretched(node.args[0], node.shape, axis)
            case ops.Span():
                return self.value(node.args[0]) + lax.broadcasted_iota(np.int32, lengths, 0)
            case ops.Reduce():
                return _REDUCTIONS[node.op.combine](self.value(node.args[0]), axis=1)
            case ops.Load():
                return self.loaded(node, axis) != 0 if node.dtype is BOOL else self.loaded(node, axis)
        return self.apply(node, [self.stretched(arg, node.shape, axis) for arg in node.args])

    def loaded(self, load: Node, axis: int) -> Array:
        found = self.read(load) if varying(load.shape) else self.memory[buffer_of(load).home][self.window(load)]
        return self.masked(found, load, load.shape, axis)

    def as_numbers(self, flag: Node) -> Array:
        """Booleans as 0 and 1. A vector of them is reduced, carried and stretched only in that form."""
        if isinstance(flag.op, ops.Param):
            return self.flags[flag]
        if isinstance(flag.op, ops.Result):
            return self.value(flag.args[0])[flag.op.index]
        if isinstance(flag.op, ops.Reduce):
            return (jnp.max if reduces_by(flag, ops.OR) else jnp.min)(self.as_numbers(flag.args[0]), axis=1)
        if (fill := constant(flag)) is not None:
            return jnp.full(squeezed(flag.shape), fill, np.float32)
        mask = self.value(flag)
        return lax.select(mask, jnp.ones(mask.shape, np.float32), jnp.zeros(mask.shape, np.float32))

    def carried(self, node: Node) -> Array:
        return self.as_numbers(node) if node.dtype is BOOL else self.value(node)

    def read(self, load: Node) -> Array:
        raise NotImplementedError

    def reciprocal(self, x: Array) -> Array:
        return 1 / x

    def window(self, node: Node) -> tuple[Any, ...]:
        """The index of an access's box. A buffer of rank 0 is passed as a vector."""
        box = box_of(node)
        lengths, found = dict(zip(box.axes, box.lengths)), []
        for dim, index in enumerate(box.indices):
            start = self.value(index.base) if constant(index.base) is None else constant(index.base)
            if isinstance(start, int) and start + lengths.get(dim, 1) > buffer_of(node).shape[dim]:
                start = lax.add(start, 0)  # Pallas lets a box overhang only from a start that is computed
            found.append(pl.ds(start, lengths[dim]) if dim in lengths else start)
        return tuple(found) or (0,)

    def masked(self, x: Array, node: Node, shape: Shape, axis: int = ROWS) -> Array:
        for condition in box_of(node).mask:
            x = lax.select(self.stretched(condition, shape, axis), x, jnp.zeros(x.shape, x.dtype))
        return x

    def stretched(self, node: Node, shape: Shape, axis: int = ROWS) -> Array:
        """An operand, at the shape of the result."""
        lengths, own = squeezed(shape), varying(node.shape)
        if len(own) == len(lengths):
            return self.value(node, axis)
        if not own:
            return jnp.full(lengths, self.value(node))
        return self.across(node, lengths, varying(shape).index(own[0]))

    def across(self, vector: Node, lengths: Lengths, axis: int) -> Array:
        """Coordinates and masks are computed at the shape of the matrix. Equal elements then share their code."""
        if not varying(vector.shape):
            return jnp.full(lengths, self.value(vector))
        if isinstance(vector.op, ops.View | ops.Broadcast):
            return self.across(vector.args[0], lengths, axis)
        if isinstance(vector.op, ops.Span):
            return self.value(vector.args[0]) + lax.broadcasted_iota(np.int32, lengths, axis)
        if isinstance(vector.op, ops.Elementwise) and vector.dtype in (BOOL, INDEX):
            return self.apply(vector, [self.across(arg, lengths, axis) for arg in vector.args])
        if isinstance(vector.op, ops.Load) and vector.dtype is BOOL:
            return lax.broadcast_in_dim(self.loaded(vector, axis), lengths, [axis]) != 0
        if isinstance(vector.op, ops.Reduce | ops.Result | ops.Param) and vector.dtype is BOOL:
            return lax.broadcast_in_dim(self.as_numbers(vector), lengths, [axis]) > 0
        return lax.broadcast_in_dim(self.value(vector, axis), lengths, [axis])

    def apply(self, node: Node, args: list[Array]) -> Array:
        dtype = array_type(node.dtype)
        match node.op:
            case ops.Bitcast():
                return lax.bitcast_convert_type(args[0], dtype)
            case ops.Extent():
                return lax.min(lax.max(args[0], 1), node.op.capacity)
            case ops.Cast() if node.args[0].dtype is BOOL:
                return lax.select(args[0], jnp.ones(args[0].shape, dtype), jnp.zeros(args[0].shape, dtype))
            case ops.Cast():
                return args[0].astype(np.float32 if node.dtype.is_float else dtype).astype(dtype)
            case ops.SELECT:
                return lax.select(*args)
            case ops.STOP_GRADIENT | ops.OPAQUE | ops.HINT:
                return args[0]
        wide = [x.astype(np.float32) if arg.dtype.is_narrow_float else x for x, arg in zip(args, node.args)]
        if node.op is ops.DIV and constant(node.args[0]) == 1:
            found = self.reciprocal(wide[1])
        else:
            found = TABLE.rules(node.args[-1].dtype)[node.op](*wide, *[self.reciprocal] * (node.op in BY_RECIPROCAL))
        return (rounded_alone(found) if node in self.unfused_products else found).astype(dtype)
