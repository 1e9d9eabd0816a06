"""Walks a plan's stage, and computes each value once. XLA and the kernels of a GPU or a TPU share it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from lowering import ops
from lowering.analysis.placement import Block, Step
from lowering.ir.nodes import Node, Program
from lowering.ir.op import Array
from lowering.ir.types import INDEX, Buffer
from lowering.scoping import assigned


def is_product(node: Node) -> bool:
    """Whether a code generator may see a multiplication here. A division by a constant can become one."""
    while isinstance(node.op, ops.Movement) or node.op in (ops.NEG, ops.STOP_GRADIENT):
        node = node.args[0]
    return node.op in (ops.MUL, ops.DIV)


def rounded_alone(product: Array) -> Array:
    """Keeps a product out of a fused multiply-add, which would round it differently at each of its uses."""
    return jnp.where(product == product, product, jnp.asarray(np.nan, product.dtype))


def needs_guard(body: Block) -> bool:
    """Whether a loop must stand behind a test of its first step.

    XLA, which also runs Pallas's interpreter, moves a `while` out of a loop that does not change it. It would then run
    even if that loop has no steps.
    """
    return any(isinstance(step.node.op, ops.While) for step in body.walk())


def first_contents(plan: Program, arrays: Sequence[Array]) -> dict[Buffer, Array]:
    """Of every buffer, before the first stage."""
    memory = dict(zip(plan.inputs, map(jnp.asarray, arrays)))
    for buffer in plan.outputs + plan.temporaries:
        if buffer.writable:
            memory[buffer] = memory[buffer.initial] if buffer.initial else jnp.zeros(buffer.shape, buffer.dtype.numpy)
    return memory


class Evaluator(ABC):
    def __init__(self) -> None:
        self.values: ChainMap[Node, Any] = ChainMap()

    @abstractmethod
    def compute(self, node: Node) -> Array: ...
    @abstractmethod
    def control(self, step: Step) -> list[Array]: ...
    @abstractmethod
    def passed(self, node: Node) -> Array:
        """A value in the form in which it goes through control flow."""

    @abstractmethod
    def received(self, node: Node, x: Array) -> Array: ...

    def value(self, node: Node) -> Array:
        """A pure value is computed where it is first asked for, so an index that is only sliced by is never built."""
        if node not in self.values:
            self.values[node] = self.compute(node)
        return self.values[node]

    def run(self, block: Block, args: Sequence[Array]) -> list[Array]:
        known = {param: self.received(param, x) for param, x in zip(block.region.params, args)}
        with assigned(self, values=self.values.new_child(known)):
            for step in block.steps:
                if step.blocks:
                    self.values[step.node] = self.control(step)
                elif step.node.effect:
                    self.values[step.node] = self.compute(step.node)
            return list(map(self.passed, block.region.results))

    def hoist(self, step: Step) -> None:
        """Compute before a control node the values that the schedule leaves outside it."""
        blocks = [*step.blocks, *(inner for own in step.blocks for part in own.walk() for inner in part.blocks)]
        steps = [part.node for block in blocks for part in block.steps]
        inside = {*steps, *(param for block in blocks for param in block.region.params)}
        used = [*(x for node in steps for x in node.operands), *(x for block in blocks for x in block.region.results)]
        for node in dict.fromkeys(used):
            # Indices are left to their accesses, which rarely need them as tensors.
            if node not in inside and not node.regions and not (node.dtype is INDEX and node.rank):
                self.value(node)
