"""The portable back end: a plan as XLA loops over slices. It runs every plan on every device."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lowering import build, ops, targets
from lowering.analysis.placement import Step, place, placement
from lowering.analysis.work import Work
from lowering.backends.evaluator import Array, Evaluator, is_product, rounded_alone
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, Program, Region, buffer_of, buffers, constant, postorder
from lowering.ir.shapes import varying
from lowering.ir.types import BF16, Buffer
from lowering.ops.access import access, access_shape
from lowering.options import Options
from lowering.passes.pipeline import lower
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


def _in_memory(x: Array) -> Array:
    """Nothing fuses across a branch. A barrier alone would do, but JAX 0.10 drops it first on a CPU."""
    return lax.cond(lax.optimization_barrier(True), lambda: x, lambda: jnp.zeros_like(x))


def _reads_its_target(write: Node) -> bool:
    if isinstance(write.op, ops.Put):
        return any(isinstance(node.op, ops.Take) for node in postorder(write.args[1:]))
    target = buffer_of(write)
    return not {target, target.initial}.isdisjoint(buffers(write.args, ops.Load))


class _Xla(Evaluator):
    def __init__(self, plan: Program) -> None:
        super().__init__(lax.Precision.HIGHEST if plan.settings.get("precision") == "highest" else None)
        self.is_cpu = plan.settings.get("target") == "cpu"

    def window(self, node: Node, array: Array) -> _Window:
        (valid, indices), shape = access(node), access_shape(node)
        indices += tuple(build.coordinate(array.shape[len(indices) :], k) for k in range(array.ndim - len(indices)))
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
            if _reads_its_target(node):
                # XLA would fuse the read into an update in place, and so read elements that it has just overwritten.
                value = _in_memory(value)
            starts = [x.reshape(()) for x in window.starts]
            return lax.dynamic_update_slice(
                array, value.transpose(order).reshape(window.sizes), starts, allow_negative_indices=False
            )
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

    def access(self, node: Node) -> Array:
        buffer = buffer_of(node).home if isinstance(node.op, ops.Memory) else None
        array = self.state[buffer] if buffer else self.value(node.args[0])
        if isinstance(node.op, ops.Put):
            return self.write(node, array.astype(node.dtype.numpy), self.value(node.args[1]), ops.ADD)
        if isinstance(node.op, ops.Store):
            assert buffer is not None
            self.state[buffer] = self.write(node, array, self.value(node.args[0]), node.op.function)
            return None
        window, valid = self.window(node, array), access(node)[0]
        found = self.read(array, window, node.shape)  # type: ignore[arg-type]
        if window.inside is not None:
            found = jnp.where(window.inside, found, jnp.asarray(math.nan if node.dtype.is_float else 0, found.dtype))
        return found if constant(valid) is True else jnp.where(self.value(valid), found, jnp.zeros((), found.dtype))

    def apply(self, node: Node, args: Sequence[Array]) -> Array:
        if node.op is ops.DIV and args[1].size < args[0].size:
            # XLA would multiply by the reciprocal of a broadcast divisor, which rounds twice.
            args = [args[0], jnp.where(args[0] == args[0], args[1], args[0])]
        if node.op in (ops.ADD, ops.SUB) and node.dtype.is_float:
            args = [rounded_alone(x) if is_product(arg) else x for arg, x in zip(node.args, args)]
        found = super().apply(node, args)
        if isinstance(node.op, ops.Reduce) and node.dtype.is_float and node.op.combine in (ops.MAXIMUM, ops.MINIMUM):
            # On a CPU, a long maximum goes to a library that drops NaN.
            return jnp.where(jnp.isnan(args[0]).any(node.op.axes), jnp.nan, found)
        return found

    def contract(self, node: Node, a: Array, b: Array) -> Array:
        if self.is_cpu and node.dtype.is_float:  # XLA has a product of 16-bit operands there only for some layouts
            a, b = a.astype(node.dtype.numpy), b.astype(node.dtype.numpy)
        return super().contract(node, a, b)

    def narrowed(self, node: Node, x: Array) -> Array:
        if node.dtype is BF16 and x.dtype == np.float32:
            x = lax.reduce_precision(x, 8, 7)  # XLA may otherwise drop a round trip through 16 bits
        return super().narrowed(node, x)

    def control(self, step: Step) -> list[Array]:
        node = step.node
        if isinstance(node.op, ops.Loop) and [constant(arg) for arg in node.args[:2]] == [0, 1]:
            return self.run(step.blocks[0], [0, *map(self.value, node.args[2:])])
        return super().control(step)


def run(plan: Program, arrays: Sequence[Array]) -> list[Array]:
    """Call this with 64-bit types enabled."""
    evaluator = _Xla(plan)
    state = evaluator.state = dict(zip(plan.inputs, map(jnp.asarray, arrays)))
    for buffer in plan.outputs + plan.temporaries:
        if buffer.writable:
            state[buffer] = state[buffer.initial] if buffer.initial else jnp.zeros(buffer.shape, buffer.dtype.numpy)
    evaluator.run(placement(plan), ())
    return [evaluator.state[buffer] for buffer in plan.outputs]


def scalars(nodes: Sequence[Node], memory: Mapping[Buffer, Array]) -> list[Array]:
    """Some scalars that need no loop, in their full width."""
    evaluator = _Xla(Program("", (), (), Region((), (), ())))
    evaluator.state = dict(memory)
    return list(map(evaluator.passed, nodes))


def values(
    nodes: Sequence[Node], known: Mapping[Node, Array], memory: Mapping[Buffer, Array], exact: bool
) -> list[Array]:
    """Some pure values of a plan, given those of the loops' counters."""
    settings = {"precision": "highest" if exact else "default", "target": jax.default_backend()}
    evaluator = _Xla(Program("", (), (), Region((), (), ()), settings=settings))
    evaluator.state = dict(memory)
    return evaluator.run(place(Region(tuple(known), (), tuple(nodes))), list(known.values()))


def plan(program: Program, options: Options, device: str, after: str | None) -> Program:
    lowered = lower(program, targets.portable(targets.PLATFORMS.get(device, device)), options, after)
    is_exact = options.precision == "highest" or lowered.settings["target"] == "cpu"
    return dataclasses.replace(
        lowered, settings={**lowered.settings, "precision": "highest" if is_exact else "default"}
    )


def scratch_bytes(plan: Program) -> int:
    """A bound: every value that a block computes in full."""
    kept = [node for node in postorder(plan.body.roots) if node.op.is_heavy]
    return sum(Work(()).elements(node.shape) * node.dtype.bytes for node in kept)
