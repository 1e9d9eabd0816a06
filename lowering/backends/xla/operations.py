"""Runs a program as XLA loops over slices, with each buffer as one array."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax

from lowering import build, ops
from lowering.analysis.placement import Step
from lowering.backends.evaluator import Array, Evaluator, is_product, rounded_alone
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, buffer_of, buffers, constant, postorder
from lowering.ir.shapes import varying
from lowering.ir.types import BF16
from lowering.ops.access import access, access_shape
from lowering.simplify.linear import affine

_SCATTERS = {
    ops.ADD: lax.scatter_add,
    ops.MUL: lax.scatter_mul,
    ops.MAXIMUM: lax.scatter_max,
    ops.MINIMUM: lax.scatter_min,
}


@dataclass(frozen=True)
class _Window:
    """An access as a slice of the array, repeated at each of some starting points."""

    starts: list[Array]
    sizes: tuple[int, ...]
    landing: dict[int, int]
    """For each sliced dimension of the array, its dimension of the access."""
    batch: list[int]
    """The other dimensions of the access, along which the start changes."""
    inside: Array | None


def _behind_a_branch(x: Array) -> Array:
    """Nothing fuses across a branch. A barrier alone would do, but JAX 0.10 drops it first on a CPU."""
    return lax.cond(lax.optimization_barrier(True), lambda: x, lambda: jnp.zeros_like(x))


def all_indices(node: Node, array: Array) -> tuple[Node, ...]:
    """With those of the dimensions that a `take` or a `put` leaves whole."""
    indices = access(node)[1]
    return indices + tuple(build.coordinate(array.shape[len(indices) :], k) for k in range(array.ndim - len(indices)))


def out_of_bounds(node: Node) -> Array:
    """What a read gives there."""
    return math.nan if node.dtype.is_float else 0


def _reads_its_target(write: Node) -> bool:
    if isinstance(write.op, ops.Put):
        return any(isinstance(node.op, ops.Take) for node in postorder(write.args[1:]))
    target = buffer_of(write)
    return not {target, target.initial}.isdisjoint(buffers(write.args, ops.Load))


class Operations(Evaluator):
    def __init__(self, exact: bool, free_to_fuse: Container[Node] = ()) -> None:
        super().__init__(lax.Precision.HIGHEST if exact else None)
        self.free_to_fuse = free_to_fuse
        """The additions that may become multiply-adds."""

    def by_platform(self, on_cpu: Callable[[], Array], elsewhere: Callable[[], Array]) -> Array:
        """For the faults that XLA has only on a CPU."""
        return on_cpu()

    def window(self, node: Node, array: Array) -> _Window:
        valid, indices, shape = access(node)[0], all_indices(node, array), access_shape(node)
        is_write = isinstance(node.op, ops.Store | ops.Put)
        starts, landing, inside = [], {}, None
        for dim, (index, length) in enumerate(zip(indices, array.shape)):
            pattern, (low, high), axes = affine(index), bounds(index), varying(index.shape)
            others = [*indices[:dim], *indices[dim + 1 :], *([valid] if is_write else ())]
            alone = len(axes) == 1 and all(axes[0] not in varying(other.shape) for other in others)
            if pattern and alone and pattern.steps == {axes[0]: 1} and low >= 0 and high < length:
                landing[dim], index = axes[0], pattern.base.node()
            starts.append(self.value(index))
            if low < 0 or high >= length:
                within = (starts[-1] >= 0) & (starts[-1] < length)
                inside = within if inside is None else inside & within
                starts[-1] = jnp.clip(starts[-1], 0, length - 1)
        wide = np.int32 if max(array.shape, default=0) < 1 << 31 else np.int64
        sizes = tuple(int(shape[landing[dim]]) if dim in landing else 1 for dim in range(array.ndim))  # type: ignore[arg-type]
        batch = [k for k in range(len(shape)) if k not in landing.values()]
        return _Window([start.astype(wide) for start in starts], sizes, landing, batch, inside)

    def points(self, window: _Window, shape: Sequence[int]) -> Array:
        full = [1 if k in window.landing.values() else n for k, n in enumerate(shape)]
        return jnp.stack(
            [jnp.broadcast_to(x, full).reshape([shape[k] for k in window.batch]) for x in window.starts], -1
        )

    def read(self, array: Array, window: _Window, shape: Sequence[int]) -> Array:
        order = window.batch + list(window.landing.values())
        if all(shape[k] == 1 for k in window.batch):
            found = lax.dynamic_slice(
                array, [x.reshape(()) for x in window.starts], window.sizes, allow_negative_indices=False
            )
        else:
            dropped = tuple(dim for dim in range(array.ndim) if dim not in window.landing)
            numbers = lax.GatherDimensionNumbers(
                tuple(range(len(window.batch), len(shape))), dropped, tuple(range(array.ndim))
            )
            found = (
                lax.gather(array, self.points(window, shape), numbers, window.sizes, mode="clip")
                if array.ndim
                else jnp.broadcast_to(array, shape)
            )
        return found.reshape([shape[k] for k in order]).transpose(np.argsort(order).tolist())

    def unfused(self, write: Node, value: Array) -> Array:
        """XLA would fuse a read into an update in place, and so read elements that it has just overwritten."""
        if not _reads_its_target(write):
            return value
        return self.by_platform(lambda: _behind_a_branch(value), lambda: lax.optimization_barrier(value))

    def write(self, node: Node, array: Array, value: Array, combine: ops.Function | None) -> Array:
        window, valid = self.window(node, array), access(node)[0]
        shape: Sequence[int] = access_shape(node)  # type: ignore[assignment]
        live = None if constant(valid) is True else self.value(valid)
        live = live if window.inside is None else window.inside if live is None else live & window.inside
        value = jnp.broadcast_to(value.astype(array.dtype), shape)
        order = window.batch + list(window.landing.values())
        if all(shape[k] == 1 for k in window.batch):
            if combine is not None or live is not None:
                old = self.read(array, window, shape)
                value = value if combine is None else combine.evaluate(jnp, old, value)
                value = value if live is None else jnp.where(live, value, old)
            starts = [x.reshape(()) for x in window.starts]
            block = self.unfused(node, value).transpose(order).reshape(window.sizes)
            return lax.dynamic_update_slice(array, block, starts, allow_negative_indices=False)
        # One more leading dimension gives every array an index that can be sent out of bounds, and so dropped.
        gate = jnp.where(True if live is None else live, 0, 1).astype(
            window.starts[0].dtype if window.starts else np.int32
        )
        gated = _Window([gate, *window.starts], window.sizes, window.landing, window.batch, None)
        dropped = (0, *(dim + 1 for dim in range(array.ndim) if dim not in window.landing))
        numbers = lax.ScatterDimensionNumbers(
            tuple(range(len(window.batch), len(shape))), dropped, tuple(range(array.ndim + 1))
        )
        scatter = lax.scatter if combine is None else _SCATTERS[combine]
        return scatter(array[None], self.points(gated, shape), value.transpose(order), numbers, mode="drop")[0]

    def elements(self, node: Node, array: Array) -> Array:
        """Those that a read would give without its mask."""
        window = self.window(node, array)
        found = self.read(array, window, node.shape)  # type: ignore[arg-type]
        if window.inside is None:
            return found
        return jnp.where(window.inside, found, jnp.asarray(out_of_bounds(node), found.dtype))

    def access(self, node: Node) -> Array:
        buffer = buffer_of(node).home if isinstance(node.op, ops.Memory) else None
        array = self.state[buffer] if buffer else self.value(node.args[0])
        if isinstance(node.op, ops.Put):
            return self.write(node, array.astype(node.dtype.numpy), self.value(node.args[1]), ops.ADD)
        if isinstance(node.op, ops.Store):
            assert buffer is not None
            self.state[buffer] = self.write(node, array, self.value(node.args[0]), node.op.function)
            return None
        found, valid = self.elements(node, array), access(node)[0]
        return found if constant(valid) is True else jnp.where(self.value(valid), found, jnp.zeros((), found.dtype))

    def apply(self, node: Node, args: Sequence[Array]) -> Array:
        if node.op is ops.DIV and args[1].size < args[0].size:
            # XLA would multiply by the reciprocal of a broadcast divisor, which rounds twice.
            # The division of a GPU or a TPU is approximate anyway.
            a, b = args
            return self.by_platform(lambda: a / jnp.where(a == a, b, a), lambda: a / b)
        if node.op in (ops.ADD, ops.SUB) and node.dtype.is_float and node not in self.free_to_fuse:
            args = [rounded_alone(x) if is_product(arg) else x for arg, x in zip(node.args, args)]
        found = super().apply(node, args)
        if isinstance(node.op, ops.Reduce) and node.dtype.is_float and node.op.combine in (ops.MAXIMUM, ops.MINIMUM):
            # On a CPU, a long maximum goes to a library that drops NaN.
            axes = node.op.axes
            return self.by_platform(lambda: jnp.where(jnp.isnan(args[0]).any(axes), jnp.nan, found), lambda: found)
        return found

    def contract(self, node: Node, a: Array, b: Array) -> Array:
        plain, wide = super().contract, node.dtype.numpy
        if a.dtype == b.dtype == wide:
            return plain(node, a, b)
        # On a CPU, XLA has a product of 16-bit operands only for some layouts.
        return self.by_platform(lambda: plain(node, a.astype(wide), b.astype(wide)), lambda: plain(node, a, b))

    def narrowed(self, node: Node, x: Array) -> Array:
        if node.dtype is BF16 and x.dtype == np.float32:
            x = lax.reduce_precision(x, 8, 7)  # XLA may otherwise drop a round trip through 16 bits
        return super().narrowed(node, x)

    def control(self, step: Step) -> list[Array]:
        node = step.node
        if isinstance(node.op, ops.Loop) and [constant(arg) for arg in node.args[:2]] == [0, 1]:
            return self.run(step.blocks[0], [0, *map(self.value, node.args[2:])])
        return super().control(step)
