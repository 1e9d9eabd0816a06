"""The GPU back end: tiles on the grid, and folds as loops inside the kernel.

The largest blocks whose estimated registers and shared memory fit the device are chosen. `triton` generates the code.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from lowering import ops
from lowering.analysis.placement import Block, place
from lowering.backends.evaluator import Array
from lowering.backends.pallas import stages, triton
from lowering.backends.pallas.contractions import matrices
from lowering.backends.pallas.footprint import peak
from lowering.backends.pallas.memory import value_obstacles
from lowering.backends.pallas.places import place_of
from lowering.backends.pallas.stages import Launch, launches, size, source_of
from lowering.devices import GPUS, Gpu, gpu_described
from lowering.errors import IntentError, Unsupported
from lowering.ir.nodes import Node, Program, constant
from lowering.ir.types import BOOL, F32, INDEX, Buffer, Shape
from lowering.ops.access import access_shape
from lowering.ops.contraction import label_sizes
from lowering.options import Options
from lowering.passes.pipeline import lower
from lowering.targets import Target

_BLOCKS = (
    (128, 64, 128, 1 << 14),
    (64, 64, 64, 1 << 13),
    (64, 32, 64, 1 << 12),
    (32, 32, 32, 1 << 11),
    (32, 16, 32, 1 << 11),
    (16, 16, 16, 1 << 10),
)
"""Rows, chunk, square and elements, from the fastest to the smallest."""
_MOST_REGISTERS = {"chosen": 420, "named": 1360}
"""Beyond the first, spills make XLA the better default. Beyond the second, compiling takes minutes."""


def _elements(shape: Shape) -> int:
    return math.prod(cast(Sequence[int], shape))


def _source(node: Node) -> Node:
    """What an operand is, behind views and a mask that its load applies."""
    while isinstance(node.op, ops.View) or (
        node.op is ops.SELECT and isinstance(node.args[1].op, ops.Load) and constant(node.args[2]) == 0
    ):
        node = node.args[node.op is ops.SELECT]
    return node


@dataclass(frozen=True)
class Resources:
    """A stage's launch parameters, and estimates of what it then takes."""

    warps: int
    stages: int
    registers: int
    shared_memory: int


class _Estimate:
    def __init__(self, launch: Launch) -> None:
        self.block = place(launch.body, frozenset(launch.stage.coordinates))
        self.products = {
            node: found
            for node in launch.nodes
            if isinstance(node.op, ops.Contract) and (found := matrices(node, triton.UNIT, launch.exact))
        }
        self.staged = {
            _source(arg) for node in self.products for arg in node.args[:2] if isinstance(_source(arg).op, ops.Load)
        }
        self.has_f32 = any(found.operands is F32 for found in self.products.values())
        # The tensor cores add a product to its accumulator in place.
        self.added = {arg for node in launch.nodes if node.op is ops.ADD for arg in node.args if arg in self.products}

    def register_bytes(self, node: Node) -> int:
        is_free = isinstance(node.op, ops.Movement | ops.Span) or _source(node) in self.staged
        if node in self.added and not self.has_f32:
            return 1
        if (
            is_free
            or node.dtype is BOOL
            or (node.dtype is INDEX and not isinstance(node.op, ops.Param | ops.Result | ops.Load))
        ):
            return 0
        return _elements(node.shape) * max(node.dtype.bytes, 4)

    def shared_bytes(self, block: Block, depth: int, copies: int = 1) -> int:
        """Operands of the tensor cores pass through shared memory, with a copy for each load in flight."""
        loads = {step.node for step in block.steps if step.node in self.staged}
        kept = sum(_elements(x.shape) * x.dtype.bytes * copies for x in loads)
        if loads:  # a loop that feeds the tensor cores fetches its other loads early too
            others = [
                step.node for step in block.steps if isinstance(step.node.op, ops.Load) and step.node not in loads
            ]
            kept += sum(_elements(x.shape) * x.dtype.bytes * (copies - 1) for x in others)
        passing = [0]
        for step in block.steps:
            node = step.node
            if step.blocks:
                is_loop = isinstance(node.op, ops.Loop) and constant(node.args[1] - node.args[0]) != 1
                passing += [self.shared_bytes(inner, depth, depth if is_loop else 1) for inner in step.blocks]
            elif found := self.products.get(node):
                sizes = cast(Mapping[str, int], label_sizes(node))
                m, n, k = (
                    max(math.prod(sizes[label] for label in group), triton.SHORTEST_SIDE)
                    for group in (found.rows, found.columns, found.summed)
                )
                direct = [_source(x) in self.staged and x.dtype is found.operands for x in node.args[:2]]
                passing.append(((not direct[0]) * m + (not direct[1]) * n) * k * found.operands.bytes)
        return kept + max(passing)

    def resources(self, gpu: Gpu) -> Resources:
        values = peak(self.block, self.register_bytes)
        # Operands in f32 are transposed and rounded in registers.
        values = values * 8 // 3 if self.has_f32 else values
        warps = 4 if values <= 32 << 10 else 8
        depth = next((n for n in range(gpu.stages, 1, -1) if self.shared_bytes(self.block, n) <= gpu.shared_memory), 1)
        return Resources(warps, depth, -(-values // (4 * 32 * warps)), self.shared_bytes(self.block, depth))


def resources(plan: Program) -> list[Resources]:
    """For each launch."""
    gpu = _device(plan)
    return [_Estimate(launch).resources(gpu) for launch in launches(plan)]


def _device(plan: Program) -> Gpu:
    name = str(plan.settings.get("target", "gpu"))
    if name not in GPUS:
        raise IntentError(f"the gpu back end has no target '{name}'; there are: {', '.join(GPUS)}")
    return GPUS[name]


def _shape(node: Node) -> Shape:
    return (
        access_shape(node) if isinstance(node.op, ops.Store) else node.shape if node.types and not node.regions else ()
    )


def _excess(plan: Program, found: Sequence[Resources], options: Options) -> Unsupported | None:
    gpu, most = _device(plan), _MOST_REGISTERS["named" if options.backend else "chosen"]
    for launch, own in zip(launches(plan), found):
        largest = max(launch.nodes, key=lambda node: _elements(_shape(node)))
        if own.shared_memory > gpu.shared_memory:
            problem = f"{size(own.shared_memory)} of shared memory, and the GPU has {size(gpu.shared_memory)}"
        elif own.registers > most or _elements(_shape(largest)) > triton.MOST_ELEMENTS:
            problem = "more registers than the GPU has"
        elif math.prod(launch.stage.grid) >= 1 << 31:
            problem = "more than 2^31 programs"
        else:
            continue
        return Unsupported(f"blocks of shape {list(_shape(largest))} need {problem}", source_of([largest]))
    return None


def _is_serial(node: Node) -> bool:
    if isinstance(node.op, ops.Store) and node.op.combine not in (None, ops.Overwrite.ORDERED):
        return any(True for _ in place_of(node).colliding())
    return isinstance(node.op, ops.Indexing) and any(True for _ in value_obstacles(place_of(node)))


def plan(program: Program, options: Options, device: str, after: str | None) -> Program:
    name = stages.device_name(device, options, gpu_described)
    gpu, tried = GPUS[name], []
    for rows, chunk, square, elements in _BLOCKS:
        # Tiles are halved until each worker has two, and one for each core is enough.
        target = Target(
            "gpu", name, gpu.cores // 2, rows, chunk, square, elements, longest_sum=256, longest_row=1 << 12,
            alignment=triton.SHORTEST_SIDE, powers_of_two=True, small_branches=True, shares_accumulators=False,
            rounds_products=options.precision != "highest", gathers=False,
        )  # fmt: skip
        lowered = stages.with_options(lower(program, target, options), options)
        found = resources(lowered)
        excess, registers = _excess(lowered, found, options), max((own.registers for own in found), default=0)
        tried.append((excess is not None, registers, target, lowered, found, excess))
        if (excess is None and registers <= gpu.registers) or (options.tile and options.chunk):
            break
    *_, target, lowered, found, excess = min(tried, key=lambda attempt: attempt[:2])
    triton.check_addressable(lowered)
    if after is not None:
        return lower(program, target, options, after)
    notes = [
        f"kernel {k + 1}: {own.warps} warps, {own.stages} stages, an estimated {size(own.shared_memory)} of shared "
        f"memory and {own.registers} registers a thread for values"
        for k, own in enumerate(found)
    ]
    serial = [node for launch in launches(lowered) for node in launch.nodes if _is_serial(node)]
    return stages.finished(lowered, options, triton.UNIT, notes, serial, excess)


def run(plan: Program, arrays: Sequence[Array]) -> list[Array]:
    def call(launch: Launch, contents: Mapping[Buffer, Array]) -> Sequence[Array]:
        own = _Estimate(launch).resources(_device(plan))
        return triton.call(launch, contents, _device(plan), own.warps, own.stages)

    triton.check_addressable(plan)
    return stages.run(plan, arrays, call)


def check(plan: Program) -> None:
    stages.check_compiles(plan, run)


def scratch_bytes(plan: Program) -> int:
    return max((own.shared_memory for own in resources(plan)), default=0)
