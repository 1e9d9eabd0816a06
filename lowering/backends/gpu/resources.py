"""The registers and the shared memory that a stage would take as a Triton kernel. Nothing here needs Triton itself."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from lowering import ops
from lowering.analysis.matrices import has_large_product, is_thin, sides
from lowering.analysis.placement import Block
from lowering.analysis.work import elements
from lowering.backends.accelerator.contractions import Unit, matrices
from lowering.backends.accelerator.footprint import peak
from lowering.backends.accelerator.stages import Launch, block_shapes, size, source_of
from lowering.devices import MATRIX_ROWS, Gpu
from lowering.errors import Unsupported
from lowering.ir.nodes import Node, buffer_of, constant
from lowering.ir.types import BF16, BOOL, F16, F32, INDEX
from lowering.ops.access import access
from lowering.ops.contraction import label_sizes

UNIT = Unit(halves=(BF16, F16), rounded_f32="tf32", merges_axes=True, products=1 << 13)
SHORTEST_SIDE = 16
"""Of a matrix on the tensor cores."""
SCORE_PART = 128
"""The terms that are added in a tree, of a sum behind a score that the tensor cores do not take."""
_MOST_ELEMENTS, _MOST_REGISTERS = 1 << 20, 1360
"""Triton's limit on any value, and a thread's values beyond which it takes minutes to compile."""
_WARPGROUP = 4


def _source(node: Node) -> Node:
    """What an operand is, behind views and a mask that its load applies."""
    while isinstance(node.op, ops.View) or (
        node.op is ops.SELECT and isinstance(node.args[1].op, ops.Load) and constant(node.args[2]) == 0
    ):
        node = node.args[node.op is ops.SELECT]
    return node


def lookups(launch: Launch, gpu: Gpu) -> set[Node]:
    """The loads from a table at an index for each pair, as of a relative bias, beside large products.

    Each thread fetches its own elements. Triton would copy every one through shared memory, in four times as long.
    """
    if not gpu.capability or not has_large_product(launch.nodes, MATRIX_ROWS):
        return set()
    operands = {_source(arg) for node in launch.nodes if isinstance(node.op, ops.Contract) for arg in node.args[:2]}
    loads = (node for node in launch.nodes if isinstance(node.op, ops.Load) and node not in operands)
    steady = (node for node in loads if buffer_of(node).home not in launch.written and node.dtype.bytes in (2, 4))
    return {node for node in steady if 0 < buffer_of(node).size < 1 << 31 and not all(map(is_thin, access(node)[1]))}


@dataclass(frozen=True)
class Resources:
    """A stage's launch parameters, and estimates of what it then takes."""

    warps: int
    stages: int
    registers: int
    shared_memory: int


class _ResourceCount:
    def __init__(self, launch: Launch, gpu: Gpu) -> None:
        self.block, self.lookups = launch.block, lookups(launch, gpu)
        self.is_cold = launch.stage.is_cold
        self.products = {
            node: found
            for node in launch.nodes
            if isinstance(node.op, ops.Contract) and (found := matrices(node, UNIT, launch.exact))
        }
        operands = (_source(arg) for node in self.products for arg in node.args[:2])
        self.staged = {x for x in operands if isinstance(x.op, ops.Load)}
        self.has_f32 = any(found.operands is F32 for found in self.products.values())
        # The tensor cores add a product to its accumulator in place.
        self.added = {arg for node in launch.nodes if node.op is ops.ADD for arg in node.args if arg in self.products}
        self.brief = self.brief_values(launch)

    def brief_values(self, launch: Launch) -> set[Node]:
        """Beside large products, the values whose elements are each summed or stored as soon as they are computed."""
        users: dict[Node, list[Node]] = defaultdict(list)
        for node in launch.nodes:
            for arg in (*node.args, *(x for region in node.regions for x in region.results)):
                users[arg].append(node)
        found: set[Node] = set()
        for node in reversed(launch.nodes) if has_large_product(self.products, MATRIX_ROWS) else ():
            consumed = (isinstance(own.op, ops.Reduce | ops.Store) or own in found for own in users[node])
            if isinstance(node.op, ops.Elementwise) and all(consumed):
                found.add(node)
        return found

    def register_bytes(self, node: Node) -> int:
        is_free = isinstance(node.op, ops.Movement | ops.Span) or _source(node) in self.staged or node in self.brief
        if node in self.added and not self.has_f32:
            return 1
        is_coordinate = node.dtype is INDEX and not isinstance(node.op, ops.Param | ops.Result | ops.Load)
        if is_free or is_coordinate or node.dtype is BOOL:
            return 0
        return elements(node.shape) * max(node.dtype.bytes, 4)

    def shared_bytes(self, block: Block, depth: int, copies: int = 1) -> int:
        """Operands of the tensor cores pass through shared memory, with a copy for each load in flight."""
        loads = {step.node for step in block.steps if isinstance(step.node.op, ops.Load)} - self.lookups
        kept = 0
        if not self.staged.isdisjoint(loads):  # a loop that feeds the tensor cores fetches its other loads early too
            kept = sum(elements(x.shape) * x.dtype.bytes * (copies if x in self.staged else copies - 1) for x in loads)
        passing = [0]
        for step in block.steps:
            node = step.node
            if step.blocks:
                is_loop = isinstance(node.op, ops.Loop) and constant(node.args[1] - node.args[0]) != 1
                passing += [self.shared_bytes(inner, depth, depth if is_loop else 1) for inner in step.blocks]
            elif found := self.products.get(node):
                sizes = cast(Mapping[str, int], label_sizes(node))
                m, n, k = (
                    max(math.prod(sizes[label] for label in group), SHORTEST_SIDE)
                    for group in (found.rows, found.columns, found.summed)
                )
                direct = [_source(x) in self.staged and x.dtype is found.operands for x in node.args[:2]]
                passing.append(((not direct[0]) * m + (not direct[1]) * n) * k * found.operands.bytes)
        return kept + max(passing)

    def warps(self, values: int) -> int:
        """A warpgroup for each 64 rows of the products. More of them would each repeat a whole product."""
        rows = max((sides(node)[0] for node in self.products), default=0)
        if rows >= MATRIX_ROWS and not self.is_cold:
            return min(rows // MATRIX_ROWS, 2) * _WARPGROUP
        return _WARPGROUP if values <= 32 << 10 and not self.is_cold else 2 * _WARPGROUP

    def resources(self, gpu: Gpu) -> Resources:
        values = peak(self.block, self.register_bytes)
        # Operands in f32 are transposed and rounded in registers.
        if self.has_f32:
            values = values * (5 if has_large_product(self.products, MATRIX_ROWS) else 8) // 3
        depths = () if self.is_cold else range(gpu.stages, 1, -1)
        depth = next((n for n in depths if self.shared_bytes(self.block, n) <= gpu.shared_memory), 1)
        warps = self.warps(values)
        return Resources(warps, depth, -(-values // (4 * 32 * warps)), self.shared_bytes(self.block, depth))


def resources(launch: Launch, gpu: Gpu) -> Resources:
    return _ResourceCount(launch, gpu).resources(gpu)


def excess(launch: Launch, own: Resources, gpu: Gpu, spills_too_much: bool) -> Unsupported | None:
    """What of the stage does not fit."""
    node, shape = max(((x, own) for x in launch.nodes for own in block_shapes(x)), key=lambda pair: elements(pair[1]))
    if own.shared_memory > gpu.shared_memory:
        problem = f"{size(own.shared_memory)} of shared memory, and the GPU has {size(gpu.shared_memory)}"
    elif spills_too_much or own.registers > _MOST_REGISTERS or elements(shape) > _MOST_ELEMENTS:
        problem = "more registers than the GPU has"
    elif math.prod(launch.stage.grid) >= 1 << 31:
        problem = "more than 2^31 programs"
    else:
        return None
    return Unsupported(f"blocks of shape {list(shape)} need {problem}", source_of([node]))
