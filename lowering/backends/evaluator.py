"""Runs a plan's stage as `jax.numpy` code. XLA and Pallas share it; each supplies memory, and may restate any op."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from lowering import ops
from lowering.analysis.placement import Block, Step
from lowering.ir.intervals import fits_32_bits
from lowering.ir.nodes import Node, buffers
from lowering.ir.types import INDEX, Buffer
from lowering.ops.contraction import labels

Array = Any


def array_type(node: Node) -> np.dtype[Any]:
    """An index that fits 32 bits is held in them."""
    return np.dtype(np.int32) if node.dtype is INDEX and fits_32_bits(node) else node.dtype.numpy


def is_product(node: Node) -> bool:
    """Whether a code generator may see a multiplication here. A division by a constant can become one."""
    while isinstance(node.op, ops.Movement) or node.op in (ops.NEG, ops.STOP_GRADIENT):
        node = node.args[0]
    return node.op in (ops.MUL, ops.DIV)


def rounded_alone(product: Array) -> Array:
    """Keeps a product out of a fused multiply-add, which would round it differently at each of its uses."""
    return jnp.where(product == product, product, jnp.asarray(np.nan, product.dtype))


class Evaluator:
    def __init__(self, precision: lax.Precision | None) -> None:
        self.precision = precision
        self.values: ChainMap[Node, Any] = ChainMap()
        self.state: dict[Buffer, Array] = {}
        """Buffers that are values, and so must be carried through the control flow that writes them."""

    def access(self, node: Node) -> Array:
        """A `load`, `store`, `take` or `put`."""
        raise NotImplementedError

    def value(self, node: Node) -> Array:
        """A pure value is computed where it is first asked for, so an index that is only sliced by is never built."""
        if node not in self.values:
            self.values[node] = self.compute(node)
        return self.values[node]

    def passed(self, node: Node) -> Array:
        """A value in the form in which it goes through control flow."""
        return self.value(node).astype(node.dtype.numpy)

    def received(self, node: Node, x: Array) -> Array:
        return jnp.asarray(x).astype(array_type(node))

    def run(self, block: Block, args: Sequence[Array]) -> list[Array]:
        region, outer = block.region, self.values
        self.values = outer.new_child({param: self.received(param, x) for param, x in zip(region.params, args)})
        try:
            for step in block.steps:
                if step.blocks:
                    self.values[step.node] = self.control(step)
                elif step.node.effect:
                    self.values[step.node] = self.compute(step.node)
            return list(map(self.passed, region.results))
        finally:
            self.values = outer

    def compute(self, node: Node) -> Array:
        match node.op:
            case ops.Const():
                return jnp.asarray(node.op.value, array_type(node))
            case ops.Result():
                return self.values[node.args[0]][node.op.index]
            case ops.Access():
                return self.access(node)
            case ops.Contract():
                return self.contract(node, *map(self.value, node.args[:2]))
        args = [self.value(arg) for arg in node.args]
        if any(arg.dtype is INDEX for arg in node.args):
            wide = np.result_type(*(array_type(own) for own in (node, *node.args) if own.dtype is INDEX))
            args = [x.astype(wide) if arg.dtype is INDEX else x for arg, x in zip(node.args, args)]
        if isinstance(node.op, ops.Cast) and node.dtype is INDEX and not node.args[0].dtype.is_float:
            return args[0].astype(array_type(node))
        if not isinstance(node.op, ops.Movement | ops.Indexing) and (
            not isinstance(node.op, ops.Bitcast) and node.op is not ops.SELECT
        ):
            args = [x.astype(np.float32) if arg.dtype.is_narrow_float else x for arg, x in zip(node.args, args)]
        return self.narrowed(node, self.apply(node, args))

    def narrowed(self, node: Node, x: Array) -> Array:
        return x.astype(array_type(node))

    def apply(self, node: Node, args: Sequence[Array]) -> Array:
        return node.op.evaluate(jnp, *args)

    def contract(self, node: Node, a: Array, b: Array) -> Array:
        left, right, out = labels(node)
        if a.dtype != b.dtype or not node.dtype.is_float:
            a, b = a.astype(node.dtype.numpy), b.astype(node.dtype.numpy)
        return jnp.einsum(
            f"{left},{right}->{out}", a, b, precision=self.precision, preferred_element_type=node.dtype.numpy
        )

    def hoist(self, step: Step) -> None:
        """Compute before a control node the values that the schedule leaves outside it."""
        blocks = [*step.blocks, *(inner for own in step.blocks for part in own.walk() for inner in part.blocks)]
        steps = [part.node for block in blocks for part in block.steps]
        inside = {*steps, *(param for block in blocks for param in block.region.params)}
        used = [*(x for node in steps for x in node.operands), *(x for block in blocks for x in block.region.results)]
        for node in dict.fromkeys(used):
            if node not in inside and not node.regions and self.is_worth_hoisting(node):
                self.value(node)

    def is_worth_hoisting(self, node: Node) -> bool:
        """Indices are left to their accesses, which rarely need them as tensors."""
        return not (node.dtype is INDEX and node.rank)

    def control(self, step: Step) -> list[Array]:
        node, (first, *others) = step.node, step.blocks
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
            wide = np.result_type(*map(array_type, node.args[:2]))
            start = [x.astype(arg.dtype.numpy) for x, arg in zip(args[2:], node.args[2:])], memory
            begin, end = (x.astype(wide) for x in args[:2])
            results, memory = lax.fori_loop(begin, end, lambda i, c: call(first, [i, *c[0]], c[1]), start)
        self.state = state | dict(zip(written, memory))
        return list(results)
