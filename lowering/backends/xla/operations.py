"""Runs a program as XLA loops over slices, with each buffer as one array."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from lowering import ops
from lowering.analysis.placement import Block, Step
from lowering.backends.evaluator import Evaluator, is_product, needs_guard, rounded_alone
from lowering.backends.xla.multiply_adds import free_to_fuse
from lowering.backends.xla.slices import Slices
from lowering.ir.intervals import fits_32_bits, lower
from lowering.ir.nodes import Node, Region, buffer_of, buffers, constant, postorder
from lowering.ir.op import Array
from lowering.ir.types import BF16, INDEX, Buffer
from lowering.ops import control
from lowering.ops.access import access, written
from lowering.ops.contraction import labels


def _if_it_runs(body: Block, runs: Callable[[Any], Array], loop: Callable[[Any], Any], start: Any) -> Any:
    return lax.cond(runs(start), loop, lambda same: same, start) if needs_guard(body) else loop(start)


def _array_type(node: Node) -> np.dtype[Any]:
    """An index that fits 32 bits is held in them."""
    return np.dtype(np.int32) if node.dtype is INDEX and fits_32_bits(node) else node.dtype.numpy


def _behind_a_branch(x: Array) -> Array:
    """Nothing fuses across a branch. A barrier alone would do, but JAX 0.10 drops it first on a CPU."""
    return lax.cond(lax.optimization_barrier(True), lambda: x, lambda: jnp.zeros_like(x))


def _reads_its_target(write: Node) -> bool:
    if isinstance(write.op, ops.Put):
        return any(isinstance(node.op, ops.Take) for node in postorder(write.args[1:]))
    target = buffer_of(write)
    return not {target, target.initial}.isdisjoint(buffers(write.args, ops.Load))


class Operations(Evaluator):
    def __init__(self, body: Region, memory: Mapping[Buffer, Array], exact: bool, is_for_cpu: bool) -> None:
        super().__init__()
        self.state = dict(memory)
        """Buffers are values, and so must be carried through the control flow that writes them."""
        self.precision = lax.Precision.HIGHEST if exact else None
        self.is_for_cpu = is_for_cpu
        self.free_to_fuse = set() if is_for_cpu else free_to_fuse(body)
        """The additions that may become multiply-adds."""

    def by_platform(self, on_cpu: Callable[[], Array], elsewhere: Callable[[], Array]) -> Array:
        """For the faults that XLA has only on a CPU. A plan for an accelerator can still be run on one."""
        return on_cpu() if self.is_for_cpu else lax.platform_dependent(cpu=on_cpu, default=elsewhere)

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

    def unfused(self, write: Node, value: Array) -> Array:
        """XLA would fuse a read into an update in place, and so read elements that it has just overwritten."""
        if not _reads_its_target(write):
            return value
        return self.by_platform(lambda: _behind_a_branch(value), lambda: lax.optimization_barrier(value))

    def access(self, node: Node) -> Array:
        buffer = buffer_of(node).home if isinstance(node.op, ops.Memory) else None
        array = self.state[buffer] if buffer else self.value(node.args[0])
        if isinstance(node.op, ops.Load | ops.Take):
            found, valid = Slices(node, array, self.value).elements(), access(node)[0]
            return found if constant(valid) is True else jnp.where(self.value(valid), found, jnp.zeros((), found.dtype))
        value, combine = written(node)
        target = Slices(node, array if buffer else array.astype(node.dtype.numpy), self.value)
        new = target.written(self.value(value), combine, functools.partial(self.unfused, node))
        if buffer:
            self.state[buffer] = new
        return new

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
        results = self.flow(step)
        if control.is_parallel(step.node) and not self.is_for_cpu:
            # XLA would interleave the copies of an unrolled loop, and hold the values of them all.
            self.state = dict(zip(self.state, lax.optimization_barrier(list(self.state.values()))))
        return results

    def flow(self, step: Step) -> list[Array]:
        node, (first, *others) = step.node, step.blocks
        if isinstance(node.op, ops.Loop) and [constant(arg) for arg in node.args[:2]] == [0, 1]:
            return self.run(first, [0, *map(self.value, node.args[2:])])
        self.hoist(step)
        stored = [buffer for buffer in buffers([node], ops.Store) if buffer in self.state]
        state = dict(self.state)

        def call(block: Block, args: Sequence[Array], memory: Sequence[Array]) -> tuple[list[Array], list[Array]]:
            self.state = state | dict(zip(stored, memory))
            return self.run(block, args), [self.state[buffer] for buffer in stored]

        args, memory = [self.value(arg) for arg in node.args], [state[buffer] for buffer in stored]
        start = list(map(self.passed, control.initial(node))), memory
        if isinstance(node.op, ops.If):
            results, memory = lax.cond(args[0], lambda m: call(first, (), m), lambda m: call(others[0], (), m), memory)
        elif isinstance(node.op, ops.While):

            def goes_on(carried: Any) -> Array:
                return call(first, *carried)[0][0]

            repeat = functools.partial(lax.while_loop, goes_on, lambda c: call(others[0], *c))
            results, memory = _if_it_runs(others[0], goes_on, repeat, start)
        else:
            wide = np.result_type(*map(_array_type, node.args[:2]))
            begin, end = (x.astype(wide) for x in args[:2])
            repeat = functools.partial(lax.fori_loop, begin, end, lambda i, c: call(first, [i, *c[0]], c[1]))
            is_sure = lower(control.length(node)) > 0
            results, memory = repeat(start) if is_sure else _if_it_runs(first, lambda _: begin < end, repeat, start)
        self.state = state | dict(zip(stored, memory))
        return list(results)
