"""The code of the two kinds of warpgroup. Both go through the same loops, so they agree on the order of the slots."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu

from lowering import ops
from lowering.analysis.placement import Block, Step
from lowering.backends.accelerator.kernel import unfused_products
from lowering.backends.evaluator import Array
from lowering.backends.gpu.hopper.design import Design, Product, Ring
from lowering.backends.gpu.hopper.rings import Slots
from lowering.backends.gpu.hopper.values import ROWS, Values, squeezed
from lowering.ir.nodes import Node, buffer_of, count_uses
from lowering.ir.shapes import varying
from lowering.ir.types import Buffer
from lowering.ops import control
from lowering.ops.access import access_shape, adds

plgpu: Any = mosaic_gpu  # the JAX against which types are checked has an earlier form of it
Turns = list[Array]
"""For each ring, how many slots a warpgroup has had."""
READS_PLAINLY = jax.__version_info__ < (0, 12)
"""Whether the interpreter multiplies what threads read, in place of wgmma. Before JAX 0.12 it has too little of that.

Its race detector does not see what wgmma reads, so this is also how the barriers are tested.
"""


class _Warpgroup(Values):
    def __init__(
        self, design: Design, slots: Mapping[Ring, Slots], memory: Mapping[Buffer, Any], known: Mapping[Node, Array]
    ) -> None:
        super().__init__(memory, known)
        self.design, self.slots = design, slots

    @contextmanager
    def scope(self, known: Mapping[Node, Array]) -> Iterator[None]:
        outer, self.known = self.known, self.known.new_child({(node, ROWS): x for node, x in known.items()})
        yield
        self.known = outer

    def first_turns(self) -> Turns:
        return [jnp.zeros((), np.int32) for _ in self.design.rings]

    def next_turn(self, block: Block, turns: Turns) -> tuple[Slots, Array, Turns]:
        ring = self.design.ring_of[block]
        position = self.design.rings.index(ring)
        return self.slots[ring], turns[position], [turn + 1 if k == position else turn for k, turn in enumerate(turns)]


class Copier(_Warpgroup):
    def start(self) -> None:
        for ring, turns in zip(self.design.rings, self.run(self.design.block, self.first_turns())):
            self.slots[ring].drain(turns)

    def run(self, block: Block, turns: Turns) -> Turns:
        if block in self.design.cells:
            slots, turn, turns = self.next_turn(block, turns)
            cells = self.design.cells[block].items()
            slots.fill(
                turn, [(self.source(x, group), cell, group) for x, cell in cells for group in range(cell.copies)]
            )
        for step in block.steps:
            if step.blocks:
                turns = self.loop(step, turns)
        return turns

    def source(self, load: Node, group: int) -> Any:
        with self.scope({self.design.group: jnp.full((), group, np.int32)}):
            return self.memory[buffer_of(load).home].at[self.window(load)]

    def loop(self, step: Step, turns: Turns) -> Turns:
        (body,) = step.blocks

        def once(counter: Array, turns: Turns) -> Turns:
            with self.scope({body.region.params[0]: counter}):
                return self.run(body, turns)

        begin, end = map(self.value, control.head(step.node))
        return lax.fori_loop(begin, end, once, turns)


class Multiplier(_Warpgroup):
    def start(self, interpret: bool) -> None:
        design = self.design
        self.interpret, self.reads_plainly = interpret, interpret and READS_PLAINLY
        self.unfused_products = unfused_products(design.nodes, interpret)
        self.cells: dict[Node, Any] = {}
        self.uses = count_uses(design.block.region)
        self.run(design.block, self.first_turns())

    def run(self, block: Block, turns: Turns) -> tuple[list[Array], Turns]:
        if block not in self.design.cells:
            return self.steps(block, turns)
        slots, turn, turns = self.next_turn(block, turns)
        cells = self.design.cells[block]
        operands = Counter(load for product in self.design.products.values() for load in product.loads)
        by_threads = self.reads_plainly or any(self.uses[load] > operands[load] for load in cells)
        with slots.reading(turn, by_threads) as slot:
            self.cells |= {load: slots.cell(cell, slot, self.value(self.design.group)) for load, cell in cells.items()}
            return self.steps(block, turns)

    def steps(self, block: Block, turns: Turns) -> tuple[list[Array], Turns]:
        for step in block.steps:
            if step.blocks:
                self.hoist(block, step)
                self.known[step.node, ROWS], turns = self.loop(step, turns)
            elif isinstance(step.node.op, ops.Store):
                self.store(step.node)
        return list(map(self.value, block.region.results)), turns

    def hoist(self, block: Block, loop: Step) -> None:
        """Computes the floats that the loop uses and does not change. Operands stay in shared memory."""
        before = {step.node for step in block.steps}
        for node in (step.node for step in loop.blocks[0].walk()):
            if isinstance(node.op, ops.Contract):
                if self.design.products[node].loads[0] is None and node.args[0] in before:
                    self.value(node.args[0])
            elif isinstance(node.op, ops.Elementwise):
                for arg in (arg for arg in node.args if arg in before and arg.dtype.is_float):
                    is_column = len(varying(node.shape)) == 2 and varying(arg.shape) == varying(node.shape)[1:]
                    if len(varying(node.shape)) == 2 or not varying(arg.shape):
                        self.value(arg, int(is_column))

    def loop(self, step: Step, turns: Turns) -> tuple[list[Array], Turns]:
        (body,) = step.blocks

        def once(counter: Array, state: tuple[list[Array], Turns]) -> tuple[list[Array], Turns]:
            with self.scope(dict(zip(body.region.params, (counter, *state[0])))):
                return self.run(body, state[1])

        begin, end, *first = map(self.value, step.node.args)
        return lax.fori_loop(begin, end, once, (first, turns))

    def compute(self, node: Node, axis: int) -> Array:
        if isinstance(node.op, ops.Contract):
            return self.product(node, None)
        for product, total in (node.args[::-1], node.args) if node.op is ops.ADD else ():
            if isinstance(product.op, ops.Contract) and self.uses[product] == 1 and total.shape == product.shape:
                return self.product(product, self.value(total))
        return super().compute(node, axis)

    def read(self, load: Node) -> Array:
        return self.cells[load][...]

    def reciprocal(self, x: Array) -> Array:
        """Of a matrix, by one instruction. A division takes five."""
        if self.interpret or x.ndim < 2:
            return 1 / x
        layout = plgpu.Layout.WGMMA

        @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout))
        def instruction(_: Any, registers: Any) -> Any:
            return registers._pointwise(registers._lift_fast_instr("rcp.approx.ftz.f32"))

        return instruction(x)

    def operand(self, node: Node, product: Product, side: int) -> Any:
        load, is_transposed = product.loads[side], product.transposes[side]
        if load is None:
            return self.value(node.args[side]).astype(product.dtype.numpy)
        if self.reads_plainly:
            return self.read(load).T if is_transposed else self.read(load)
        return self.cells[load].transpose((1, 0)) if is_transposed else self.cells[load]

    def product(self, node: Node, total: Array | None) -> Array:
        """It has ended when this returns."""
        a, b = (self.operand(node, self.design.products[node], side) for side in (0, 1))
        if self.reads_plainly:
            found = jnp.dot(a.astype(np.float32), b.astype(np.float32))
            return found if total is None else total + found
        if total is not None:
            return pl.run_state(lambda sums: plgpu.wgmma(sums, a, b))(plgpu.ACC.init(total))

        def from_zero(sums: Any) -> Array:
            plgpu.wgmma(sums, a, b)
            return sums[...]

        return pl.run_scoped(from_zero, plgpu.ACC(squeezed(node.shape), np.float32))

    def store(self, node: Node) -> None:
        """Straight from registers. The buffer has been padded to whole boxes."""
        shape, target = access_shape(node), self.memory[buffer_of(node)].at[self.window(node)]
        value = self.masked(self.stretched(node.args[0], shape), node, shape)
        if adds(node):
            value += target[...] if self.interpret else plgpu.load(target, optimized=False)
        if self.interpret or jax.__version_info__ < (0, 12):
            target[...] = value
        else:  # it would otherwise refuse rows that are no whole lines of the cache
            plgpu.store(target, value, optimized=False)
