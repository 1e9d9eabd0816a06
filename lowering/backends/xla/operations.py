"""Runs a program as XLA loops over slices, with each buffer as one array."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from lowering import build, ops
from lowering.analysis.placement import Block, Step
from lowering.backends.evaluator import Evaluator, is_product, rounded_alone
from lowering.ir.intervals import bounds, fits_32_bits
from lowering.ir.nodes import Node, buffer_of, buffers, constant, postorder
from lowering.ir.op import Array
from lowering.ir.shapes import varying
from lowering.ir.types import BF16, INDEX, Buffer
from lowering.ops.access import access, access_shape
from lowering.ops.contraction import labels
from lowering.simplify.linear import affine

_SCATTERS = {
    ops.ADD: lax.scatter_add,
    ops.MUL: lax.scatter_mul,
    ops.MAXIMUM: lax.scatter_max,
    ops.MINIMUM: lax.scatter_min,
}


@dataclass(frozen=True)
class _RepeatedSlice:
    """An access as a slice of the array, repeated at each of some starting points."""

    starts: list[Array]
    sizes: tuple[int, ...]
    landing: dict[int, int]
    """For each sliced dimension of the array, its dimension of the access."""
    batch: list[int]
    """The other dimensions of the access, along which the start changes."""
    inside: Array | None


def _array_type(node: Node) -> np.dtype[Any]:
    """An index that fits 32 bits is held in them."""
    return np.dtype(np.int32) if node.dtype is INDEX and fits_32_bits(node) else node.dtype.numpy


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
    def __init__(self, memory: Mapping[Buffer, Array], exact: bool = False, free_to_fuse: Container[Node] = ()) -> None:
        super().__init__()
        self.state = dict(memory)
        """Buffers are values, and so must be carried through the control flow that writes them."""
        self.precision = lax.Precision.HIGHEST if exact else None
        self.free_to_fuse = free_to_fuse
        """The additions that may become multiply-adds."""

    def by_platform(self, on_cpu: Callable[[], Array], elsewhere: Callable[[], Array]) -> Array:
        """For the faults that XLA has only on a CPU."""
        return on_cpu()

    def passed(self, node: Node) -> Array:
        return self.value(node).astype(node.dtype.numpy)

    def received(self, node: Node, x: Array) -> Array:
        return jnp.asarray(x).astype(_array_type(node))

    def compute(self, node: Node) -> Array:
        match node.op:
            case ops.Const():
                return jnp.asarray(node.op.value, _array_type(node))
            case ops.Result():
                return self.values[node.args[0]][node.op.index]
            case ops.Access():
                return self.access(node)
            case ops.Contract():
                return self.contract(node, *map(self.value, node.args[:2]))
        args = [self.value(arg) for arg in node.args]
        if any(arg.dtype is INDEX for arg in node.args):
            wide = np.result_type(*(_array_type(own) for own in (node, *node.args) if own.dtype is INDEX))
            args = [x.astype(wide) if arg.dtype is INDEX else x for arg, x in zip(node.args, args)]
        if isinstance(node.op, ops.Cast) and node.dtype is INDEX and not node.args[0].dtype.is_float:
            return args[0].astype(_array_type(node))
        if not isinstance(node.op, ops.Movement | ops.Bitcast) and node.op is not ops.SELECT:
            args = [x.astype(np.float32) if arg.dtype.is_narrow_float else x for arg, x in zip(node.args, args)]
        found = self.apply(node, args)
        if node.dtype is BF16 and found.dtype == np.float32:
            found = lax.reduce_precision(found, 8, 7)  # XLA may otherwise drop a round trip through 16 bits
        return found.astype(_array_type(node))

    def window(self, node: Node, array: Array) -> _RepeatedSlice:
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
        return _RepeatedSlice([start.astype(wide) for start in starts], sizes, landing, batch, inside)

    def points(self, window: _RepeatedSlice, shape: Sequence[int]) -> Array:
        full = [1 if k in window.landing.values() else n for k, n in enumerate(shape)]
        return jnp.stack(
            [jnp.broadcast_to(x, full).reshape([shape[k] for k in window.batch]) for x in window.starts], -1
        )

    def read(self, array: Array, window: _RepeatedSlice, shape: Sequence[int]) -> Array:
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
        gated = _RepeatedSlice([gate, *window.starts], window.sizes, window.landing, window.batch, None)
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
        found = node.op.evaluate(jnp, *args)
        if isinstance(node.op, ops.Reduce) and node.dtype.is_float and node.op.combine in (ops.MAXIMUM, ops.MINIMUM):
            # On a CPU, a long maximum goes to a library that drops NaN.
            axes = node.op.axes
            return self.by_platform(lambda: jnp.where(jnp.isnan(args[0]).any(axes), jnp.nan, found), lambda: found)
        return found

    def contract(self, node: Node, a: Array, b: Array) -> Array:
        spec, wide = "{},{}->{}".format(*labels(node)), node.dtype.numpy
        einsum = functools.partial(jnp.einsum, spec, precision=self.precision, preferred_element_type=wide)

        def widened() -> Array:
            return einsum(a.astype(wide), b.astype(wide))

        if a.dtype != b.dtype or a.dtype == wide or not node.dtype.is_float:
            return widened()
        # On a CPU, XLA has a product of 16-bit operands only for some layouts.
        return self.by_platform(widened, lambda: einsum(a, b))

    def control(self, step: Step) -> list[Array]:
        node, (first, *others) = step.node, step.blocks
        if isinstance(node.op, ops.Loop) and [constant(arg) for arg in node.args[:2]] == [0, 1]:
            return self.run(first, [0, *map(self.value, node.args[2:])])
        self.hoist(step)
        written = [buffer for buffer in buffers([node], ops.Store) if buffer in self.state]
        state = dict(self.state)

        def call(block: Block, args: Sequence[Array], memory: Sequence[Array]) -> tuple[list[Array], list[Array]]:
            self.state = state | dict(zip(written, memory))
            return self.run(block, args), [self.state[buffer] for buffer in written]

        args, memory = [self.value(arg) for arg in node.args], [state[buffer] for buffer in written]
        if isinstance(node.op, ops.If):
            results, memory = lax.cond(args[0], lambda m: call(first, (), m), lambda m: call(others[0], (), m), memory)
        elif isinstance(node.op, ops.While):
            start = [x.astype(arg.dtype.numpy) for x, arg in zip(args, node.args)], memory
            results, memory = lax.while_loop(lambda c: call(first, *c)[0][0], lambda c: call(others[0], *c), start)
        else:
            wide = np.result_type(*map(_array_type, node.args[:2]))
            start = [x.astype(arg.dtype.numpy) for x, arg in zip(args[2:], node.args[2:])], memory
            begin, end = (x.astype(wide) for x in args[:2])
            results, memory = lax.fori_loop(begin, end, lambda i, c: call(first, [i, *c[0]], c[1]), start)
        self.state = state | dict(zip(written, memory))
        return list(results)
