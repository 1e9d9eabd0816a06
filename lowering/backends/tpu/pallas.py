"""A stage as a Mosaic TPU kernel. Buffers stay in HBM, and a loop fetches its next blocks while it works on these."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from lowering import ops
from lowering.analysis.placement import Block, Step
from lowering.backends.accelerator.arrays import Lengths, squeezed
from lowering.backends.accelerator.contractions import Unit
from lowering.backends.accelerator.kernel import StageKernel, unfused_products
from lowering.backends.accelerator.memory import Indexable
from lowering.backends.accelerator.places import Index, Place, place_of
from lowering.backends.accelerator.stages import Launch, described
from lowering.backends.evaluator import rounded_alone
from lowering.backends.tpu.pairs import iota, repeat
from lowering.backends.tpu.pieces import in_pieces, pieces_of
from lowering.backends.tpu.registers import TpuRegisters
from lowering.backends.tpu.windows import LANES, Layout, Scalars, Tiled, Window
from lowering.devices import Tpu
from lowering.ir.nodes import Node, buffer_of, children, constant, postorder
from lowering.ir.op import Array
from lowering.ir.shapes import varying
from lowering.ir.types import BF16, Buffer
from lowering.ops.access import access
from lowering.scoping import assigned

UNIT = Unit(halves=(BF16,), rounded_f32="bf16", merges_axes=False, products=1 << 17)


class Homes:
    """Where each access of a launch finds its buffer: in scalar memory, or in HBM in some layout."""

    def __init__(self, launch: Launch, device: Tpu) -> None:
        touches: dict[Buffer, list[Node]] = {buffer: [] for buffer in launch.read + launch.written}
        self.nodes = list(postorder(launch.stage.body.roots, _made_of))
        for node in (node for node in self.nodes if isinstance(node.op, ops.Memory) and pieces_of(node) is None):
            if buffer_of(node).size and 0 not in place_of(node).shape:
                touches[buffer_of(node).home].append(node)
        self.tables: list[Buffer] = []
        for buffer in sorted(launch.read, key=lambda buffer: buffer.size):
            is_wanted = any(map(_is_lookup, touches[buffer]))
            if is_wanted and sum(table.size for table in self.tables) + buffer.size <= device.smem // 4:
                self.tables.append(buffer)
        self.written = [Layout.of(buffer, list(map(place_of, touches[buffer]))) for buffer in launch.written]
        self.layouts: dict[Node, Layout] = {node: own for own in self.written for node in touches[own.buffer]}
        for buffer in launch.read:
            # Accesses that want one order share one copy of the buffer.
            groups: dict[Any, list[Node]] = {}
            for node in touches[buffer]:
                if buffer not in self.tables or not _is_lookup(node):
                    groups.setdefault(Layout.of(buffer, [place_of(node)]).order, []).append(node)
            for nodes in groups.values():
                self.layouts |= dict.fromkeys(nodes, Layout.of(buffer, list(map(place_of, nodes))))
        self.read = [layout for layout in dict.fromkeys(self.layouts.values()) if layout not in self.written]

    def layout(self, node: Node) -> Layout | None:
        """None for scalar memory. The arithmetic of an index may hold a load that the plan has in another shape."""
        buffer = buffer_of(node).home
        if node in self.layouts or (buffer in self.tables and _is_lookup(node)):
            return self.layouts.get(node)
        return next((layout for layout in self.read + self.written if layout.buffer is buffer), None)

    def is_direct(self, node: Node) -> bool:
        if (pieces := pieces_of(node)) is not None:
            return all(map(self.is_direct, pieces.loads))
        layout = self.layouts.get(node)
        if layout is None:
            return not any(index.axes for index in place_of(node).indices)
        return next(layout.obstacles(place_of(node)), None) is None

    def is_exclusive(self, store: Node) -> bool:
        """Whether a store's window holds its own elements alone."""
        place = place_of(store)
        is_whole = all(cut and not cut.is_shifted and cut.count == cut.size for cut in self.layouts[store].cuts(place))
        reaches = (index.bounds(place.shape) for index in place.indices)
        inside = all(low >= 0 and high < length for (low, high), length in zip(reaches, place.lengths))
        return is_whole and inside and self.is_direct(store) and constant(access(store)[0]) is True

    def prefetched(self, block: Block) -> list[Node]:
        """The loads of a loop's body whose addresses are known an iteration ahead."""
        later = block.region.bound - {block.region.params[0]}
        own = {step.node for step in block.steps if step.blocks}

        def is_early(node: Node) -> bool:
            bases = [index.base for index in place_of(node).indices]
            return all(base.free.isdisjoint(later) for base in bases) and own.isdisjoint(postorder(bases))

        loads = [step.node for step in block.steps if isinstance(step.node.op, ops.Load) and not step.node.effect]
        loads = [piece for load in loads for piece in in_pieces(load)]
        return [node for node in loads if node in self.layouts and self.is_direct(node) and is_early(node)]


def _made_of(node: Node) -> Sequence[Node]:
    return children(node) if pieces_of(node) is None else in_pieces(node)


def _is_lookup(node: Node) -> bool:
    return all(index.scattered or not index.steps for index in place_of(node).indices)


def is_plain_reshape(node: Node) -> bool:
    """Whether Mosaic TPU can do it: no element changes its lane."""
    old, new = (squeezed(x.shape) or (1,) for x in (node.args[0], node))
    return old[-1] == new[-1] or old[-1] % LANES == new[-1] % LANES == 0


class _TpuKernel(StageKernel):
    arrays: TpuRegisters

    def __init__(self, launch: Launch, storage: Homes, refs: Mapping[Any, Any]) -> None:
        super().__init__(TpuRegisters(launch.interpret), UNIT, launch)
        self.storage, self.refs = storage, refs
        self.arrived: dict[Node, Any] = {}
        self.unfused_products = unfused_products(launch.nodes, launch.interpret)

    def elementwise(self, node: Node) -> Array:
        found = super().elementwise(node)
        return rounded_alone(found) if node in self.unfused_products else found

    def memory(self, node: Node) -> Indexable:
        layout, buffer = self.storage.layout(node), buffer_of(node).home
        if layout is None:
            return Scalars(self.arrays, buffer, self.refs[buffer])
        return Tiled(self.arrays, layout, self.refs[layout], self.arrived.get(node))

    def load(self, node: Node) -> Array:
        if (pieces := pieces_of(node)) is None:
            return super().load(node)
        return jnp.concatenate(list(map(self.value, pieces.loads)), pieces.axis)

    def reshape(self, node: Node) -> Array:
        (x,), arrays = node.args, self.arrays
        old, new = cast(Lengths, x.shape), cast(Lengths, node.shape)
        if is_plain_reshape(node):
            plain = arrays.reshape(arrays.view(self.value(x), varying(old)), squeezed(new))
            return arrays.reshape(plain, new)
        flat = sum(iota(new, k) * int(np.prod(new[k + 1 :])) for k in range(len(new)))
        indices = []
        for length in reversed(old):
            own = lax.rem(flat, np.int32(length)) if length > 1 else jnp.zeros((), np.int32)
            indices.append(Index(own, {}, 0, length - 1))
            flat = lax.div(flat, np.int32(length))
        return self.held(x).read(Place(new, tuple(reversed(indices)), old), None)

    def supposing(self, counter: Node, value: Array) -> AbstractContextManager[None]:
        return assigned(self, values=self.values.new_child({counter: self.received(counter, value)}), arrived={})

    def loop(self, step: Step, initial: list[Array]) -> list[Array]:
        (block,), loads = step.blocks, self.storage.prefetched(step.blocks[0])
        if not loads:
            return super().loop(step, initial)
        (begin, end, counter), layouts = self.counted(step.node), [self.storage.layouts[node] for node in loads]

        def pipelined(scratches: Sequence[Any], semaphores: Any) -> list[Array]:
            def copies(k: Array) -> list[Any]:
                with self.supposing(block.region.params[0], counter(k)):
                    windows = [
                        Window(self.arrays, own, self.refs[own], self.place(x)) for x, own in zip(loads, layouts)
                    ]
                return [
                    pltpu.make_async_copy(window.ref, scratch.at[k & 1], semaphores.at[n, k & 1])
                    for n, (window, scratch) in enumerate(zip(windows, scratches))
                ]

            def start(k: Array) -> None:
                for copy in copies(k):
                    copy.start()

            def body(k: Array, values: list[Array]) -> list[Array]:
                pl.when(k + 1 < end)(functools.partial(start, k + 1))
                for copy in copies(k):
                    copy.wait()
                fetched = {node: scratch.at[k & 1] for node, scratch in zip(loads, scratches)}
                with assigned(self, arrived=self.arrived | fetched):
                    return self.run(block, [counter(k), *values])

            pl.when(begin < end)(functools.partial(start, begin))
            return list(repeat(begin, end, body, initial))

        scratches = [pltpu.VMEM((2, *own.window_shape(place_of(x))), own.dtype) for x, own in zip(loads, layouts)]
        return pl.run_scoped(pipelined, scratches, pltpu.SemaphoreType.DMA((len(loads), 2)))


def call(launch: Launch, contents: Mapping[Buffer, Array], device: Tpu) -> Sequence[Array]:
    """Run one stage, and give the buffers that it writes."""
    storage, stage = Homes(launch, device), launch.stage
    given = [layout for layout in storage.read + storage.written if layout.buffer in contents]
    arrays = [Scalars.arrange(contents[buffer], buffer) for buffer in storage.tables]
    arrays += [layout.arrange(contents[layout.buffer]) for layout in given]

    def body(*refs: Any) -> None:
        kernel = _TpuKernel(launch, storage, dict(zip((*storage.tables, *given, *storage.written), refs)))
        kernel.values.update((node, pl.program_id(axis)) for axis, node in enumerate(stage.coordinates))
        kernel.run(launch.block, ())

    # A window that is read, changed and written back may hold a neighbour's elements, so two cores must not share it.
    is_parallel = all(storage.is_exclusive(node) for node in storage.layouts if isinstance(node.op, ops.Store))
    anywhere, first = pl.BlockSpec(memory_space=pl.ANY), len(storage.tables)
    with jax.enable_x64(False), described(launch, "tpu", device.kinds[0]):
        results = pl.pallas_call(
            body,
            [jax.ShapeDtypeStruct(layout.planes + layout.shape, layout.dtype) for layout in storage.written],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                first, stage.grid, [anywhere] * len(given), [anywhere] * len(storage.written)
            ),
            input_output_aliases={first + given.index(own): k for k, own in enumerate(storage.written) if own in given},
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel" if is_parallel else "arbitrary",) * len(stage.grid),
                vmem_limit_bytes=device.vmem,
            ),
            interpret=launch.interpret,
            name=launch.name,
        )(*arrays)
    return [layout.restore(x) for layout, x in zip(storage.written, results)]
