"""The code of the two kinds of warpgroup. Both go through the same loops, so they agree on the order of the slots."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu
from jaxlib.mlir.dialects import llvm

from lowering import ops
from lowering.analysis.placement import Block, Step
from lowering.backends.accelerator.arrays import squeezed
from lowering.backends.accelerator.kernel import unfused_products
from lowering.backends.gpu.hopper.design import Accumulation, Design, Product, Ring, sum_of
from lowering.backends.gpu.hopper.rings import Slots, attend
from lowering.backends.gpu.hopper.values import ROWS, Values
from lowering.ir.nodes import Node, buffer_of
from lowering.ir.op import Array
from lowering.ir.shapes import varying
from lowering.ir.types import BOOL, Buffer
from lowering.ops import control
from lowering.ops.access import access_shape, adds
from lowering.scoping import assigned

plgpu: Any = mosaic_gpu  # the JAX against which types are checked has an earlier form of it
RingTurns = list[Array]
"""For each ring, how many slots a warpgroup has had."""
_Operands = tuple[Any, Any, Array | None]
"""Those of a product, and the total to which it is added."""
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

    def scope(self, known: Mapping[Node, Array]) -> AbstractContextManager[None]:
        return assigned(self, known=self.known.new_child({(node, ROWS): x for node, x in known.items()}))

    def first_turns(self) -> RingTurns:
        return [jnp.zeros((), np.int32) for _ in self.design.rings]

    def next_turn(self, block: Block, turns: RingTurns) -> tuple[Slots, Array, RingTurns]:
        ring = self.design.ring_of[block]
        position = self.design.rings.index(ring)
        return self.slots[ring], turns[position], [turn + 1 if k == position else turn for k, turn in enumerate(turns)]


class Producer(_Warpgroup):
    def start(self) -> None:
        for ring, turns in zip(self.design.rings, self.run(self.design.block, self.first_turns())):
            self.slots[ring].drain(turns)

    def run(self, block: Block, turns: RingTurns) -> RingTurns:
        if block in self.design.cells:
            slots, turn, turns = self.next_turn(block, turns)
            cells = self.design.cells[block].items()
            copies = [(self.source(x, group), cell, group) for x, cell in cells for group in range(cell.copies)]
            slots.fill(turn, copies)
        for step in block.steps:
            if step.blocks:
                turns = self.loop(step, turns)
        return turns

    def source(self, load: Node, group: int) -> Any:
        with self.scope({self.design.group: jnp.full((), group, np.int32)}):
            return self.memory[buffer_of(load).home].at[self.window(load)]

    def loop(self, step: Step, turns: RingTurns) -> RingTurns:
        (body,) = step.blocks

        def once(counter: Array, turns: RingTurns) -> RingTurns:
            with self.scope({body.region.params[0]: counter}):
                return self.run(body, turns)

        begin, end = map(self.value, control.head(step.node))
        return lax.fori_loop(begin, end, once, turns)


class Multiplier(_Warpgroup):
    def start(self, interpret: bool, meeting: Any = None) -> None:
        design = self.design
        self.interpret, self.reads_plainly = interpret, interpret and READS_PLAINLY
        self.unfused_products = unfused_products(design.nodes, interpret)
        self.cells: dict[Node, Any] = {}
        self.uses, self.meeting = design.uses, meeting
        if design.takes_turns:  # the second warpgroup stays half a step behind the first
            pl.when(self.value(design.group) == 1)(lambda: attend(self.meeting))
        self.run(design.block, self.first_turns())

    def run(self, block: Block, turns: RingTurns) -> tuple[list[Array], RingTurns]:
        if block not in self.design.cells:
            return self.steps(block, turns)
        slots, turn, turns = self.next_turn(block, turns)
        cells = self.design.cells[block]
        operands = Counter(load for product in self.design.products.values() for load in product.loads)
        by_threads = self.reads_plainly or any(self.uses[load] > operands[load] for load in cells)
        with slots.reading(turn, by_threads) as slot:
            self.cells |= {load: slots.cell(cell, slot, self.value(self.design.group)) for load, cell in cells.items()}
            return self.steps(block, turns)

    def steps(self, block: Block, turns: RingTurns) -> tuple[list[Array], RingTurns]:
        self.in_waves(block)
        last_loop = next((step for step in reversed(block.steps) if step.blocks), None)
        for step in block.steps:
            if step.blocks:
                self.hoist(block, step)
                self.known[step.node, ROWS], turns = self.loop(step, turns)
                if self.design.takes_turns and block is self.design.block and step is last_loop:
                    pl.when(self.value(self.design.group) == 0)(lambda: attend(self.meeting))
            elif isinstance(step.node.op, ops.Store):
                self.store(step.node)
        return list(map(self.carried, block.region.results)), turns

    def in_waves(self, body: Block) -> None:
        """One warpgroup works between its first and its last wave, while the other has the tensor cores."""
        waves = self.design.waves.get(body, [])
        meets = self.design.takes_turns and len(waves) > 1
        for wave in waves:
            operands = list(map(self.operands, wave))
            if meets and wave is waves[-1]:
                operands = list(map(self.finished, wave, operands))
                attend(self.meeting)
            found = self.multiplied(operands, wave, meets and wave is waves[0])
            self.known.update({(own.result, ROWS): x for own, x in zip(wave, found)})

    def finished(self, own: Accumulation, operands: _Operands) -> _Operands:
        """The compiler would sink an operand's arithmetic past a wait, and spill all that goes into it."""
        (a, b, total), is_computed = operands, self.design.products[own.product].loads[0] is None
        return lax.optimization_barrier(a) if is_computed else a, b, total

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

    def loop(self, step: Step, turns: RingTurns) -> tuple[list[Array], RingTurns]:
        (body,) = step.blocks

        def once(counter: Array, state: tuple[list[Array], RingTurns]) -> tuple[list[Array], RingTurns]:
            params = dict(zip(body.region.params, (counter, *state[0])))
            self.flags |= {param: x for param, x in params.items() if param.dtype is BOOL}
            with self.scope({param: x for param, x in params.items() if param.dtype is not BOOL}):
                return self.run(body, state[1])

        begin, end, *first = map(self.carried, step.node.args)
        return lax.fori_loop(begin, end, once, (first, turns))

    def compute(self, node: Node, axis: int) -> Array:
        own = sum_of(node, self.uses)
        return super().compute(node, axis) if own is None else self.multiplied([self.operands(own)], [own])[0]

    def read(self, load: Node) -> Array:
        return self.cells[load][...]

    def reciprocal(self, x: Array) -> Array:
        """Of a matrix, by one instruction. A division takes five."""
        if self.interpret or x.ndim < 2:
            return 1 / x
        layout = plgpu.Layout.WGMMA

        @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout))
        def instruction(_: Any, registers: Any) -> Any:
            def of_element(one: Any, _: Any) -> Any:
                return llvm.inline_asm(one.type, [one], "rcp.approx.ftz.f32 $0, $1;", "=f,f")

            return registers.foreach(of_element, create_array=True)

        return instruction(x)

    def operand(self, node: Node, product: Product, side: int) -> Any:
        load, is_transposed = product.loads[side], product.transposes[side]
        if load is None:
            return self.value(node.args[side]).astype(product.dtype.numpy)
        if self.reads_plainly:
            return self.read(load).T if is_transposed else self.read(load)
        return self.cells[load].transpose((1, 0)) if is_transposed else self.cells[load]

    def operands(self, own: Accumulation) -> _Operands:
        a, b = (self.operand(own.product, self.design.products[own.product], side) for side in (0, 1))
        return a, b, None if own.total is None else self.value(own.total)

    def multiplied(self, operands: Sequence[Any], sums: Sequence[Accumulation], meets: bool = False) -> list[Array]:
        """All are started, the meeting is attended, and all have ended when this returns."""
        if self.reads_plainly:
            if meets:
                attend(self.meeting)
            with jax.enable_x64(True):  # or the last bits would depend on the block's shape, as wgmma's do not
                wide = (jnp.dot(a.astype(np.float64), b.astype(np.float64)) for a, b, _ in operands)
                found = [x.astype(np.float32) for x in wide]
            return [x if total is None else total + x for x, (*_, total) in zip(found, operands)]

        def start(accumulators: Sequence[Any]) -> None:
            for accumulator, (a, b, _) in zip(accumulators, operands):
                plgpu.wgmma(accumulator, a, b)
            if meets:
                attend(self.meeting)

        if all(total is None for *_, total in operands):

            def from_zero(*accumulators: Any) -> list[Array]:
                start(accumulators)
                return [own[...] for own in accumulators]

            return pl.run_scoped(from_zero, *(plgpu.ACC(squeezed(own.result.shape), np.float32) for own in sums))
        zeros = (jnp.zeros(squeezed(own.result.shape), np.float32) for own in sums)
        firsts = (x if total is None else total for x, (*_, total) in zip(zeros, operands))
        return pl.run_state(start)(list(map(plgpu.ACC.init, firsts)))

    def store(self, node: Node) -> None:
        """Straight from registers. The buffer has been padded to whole boxes."""
        shape, target = access_shape(node), self.memory[buffer_of(node)].at[self.window(node)]
        value = self.masked(self.stretched(node.args[0], shape), node, shape)
        if node.args[0].dtype is BOOL:
            value = lax.select(value, jnp.ones(value.shape, np.int32), jnp.zeros(value.shape, np.int32))
        if adds(node):
            value += target[...] if self.interpret else plgpu.load(target, optimized=False)
        if self.interpret or jax.__version_info__ < (0, 12):
            target[...] = value
        else:  # it would otherwise refuse rows that are no whole lines of the cache
            plgpu.store(target, value, optimized=False)
