"""The TPU back end: tiles on the grid, and folds as loops that copy in only the blocks that they visit.

The largest blocks whose estimated VMEM fits the device are chosen. `pallas` generates the code.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import cast

from lowering import ops
from lowering.analysis.placement import Block
from lowering.backends.accelerator import mapped, stages
from lowering.backends.accelerator.arrays import Lengths
from lowering.backends.accelerator.footprint import peak
from lowering.backends.accelerator.kernel import FARTHEST
from lowering.backends.accelerator.memory import value_obstacles
from lowering.backends.accelerator.places import place_of
from lowering.backends.accelerator.stages import PALLAS, XLA, Launch, device_of, launches, size, source_of
from lowering.backends.ladder import descend, with_blocks
from lowering.backends.passes.lengths import in_32_bits
from lowering.backends.tpu import pallas
from lowering.backends.tpu.pieces import in_pieces
from lowering.backends.tpu.planar import planar
from lowering.backends.tpu.registers import TABLE
from lowering.backends.tpu.target import targets_of
from lowering.backends.tpu.windows import LANES, tiled_bytes
from lowering.devices import TPUS, Tpu, tpu_described, tpu_machine
from lowering.errors import Unsupported
from lowering.ir.intervals import fits_32_bits
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.op import Array
from lowering.ir.types import F32, F64, I64, INDEX, U64
from lowering.options import Options
from lowering.passes.pipeline import Target, lower
from lowering.schedule import cost
from lowering.schedule.cost.accelerators import Scatter
from lowering.schedule.search import Candidate

supports = TABLE.supports
_LARGEST_VALUE = 16 << 20
"""Bytes. Mosaic TPU unrolls every op over the registers that its operands fill, and would take too long over more."""


def _value_bytes(node: Node) -> int:
    if not node.types or node.regions or not node.rank:
        return 0
    return tiled_bytes(cast(Lengths, node.shape)) * (2 if node.dtype is INDEX and not fits_32_bits(node) else 1)


def _window_bytes(block: Block, storage: pallas.Homes, doubled: Sequence[Node] = ()) -> int:
    def window(node: Node) -> int:
        layout = storage.layouts[node]
        return tiled_bytes(layout.window_shape(place_of(node)), layout.dtype.itemsize)

    nodes = (piece for step in block.steps for piece in in_pieces(step.node) if piece in storage.layouts)
    own = sum(window(node) * (1 + (node in doubled)) for node in nodes)
    inner = [
        _window_bytes(part, storage, storage.prefetched(part) if isinstance(step.node.op, ops.Loop) else ())
        for step in block.steps
        for part in step.blocks
    ]
    return own + max(inner, default=0)


def _vmem(launch: Launch, device: Tpu) -> int:
    """An estimate: the windows, and the values with as much again for what the compiler keeps beside them."""
    return _window_bytes(launch.block, pallas.Homes(launch, device)) + 2 * peak(launch.block, _value_bytes)


def _check_types(program: Program) -> None:
    nodes = list(postorder(program.body.roots))
    for buffer in program.inputs + program.outputs:
        uses = [node for node in nodes if isinstance(node.op, ops.Memory) and node.op.buffer is buffer]
        if buffer.dtype in (I64, U64, F64):
            raise Unsupported(f"a TPU has no 64-bit types, but '{buffer.name}' holds {buffer.dtype}", source_of(uses))
        if max(buffer.shape, default=0) >= FARTHEST // 2:
            raise Unsupported(f"a dimension of '{buffer.name}' is too long for a TPU's addresses", source_of(uses))
    computed = (node for node in nodes if node.types and not isinstance(node.op, ops.Const))
    if wide := [node for node in computed if node.dtype in (I64, U64, F64)]:
        raise Unsupported(f"a TPU has no 64-bit types, but this value is {wide[0].dtype}", source_of(wide))


def _excess(found: Sequence[Launch], device: Tpu) -> Unsupported | None:
    for launch in found:
        largest, need, limit = max(launch.nodes, key=_value_bytes), _vmem(launch, device), device.vmem
        if need > limit or _value_bytes(largest) > _LARGEST_VALUE:
            problem = f"{size(need)} of VMEM, and the TPU has {size(limit)}" if need > limit else "too much code"
            return Unsupported(f"blocks of shape {list(largest.shape)} need {problem}", source_of([largest]))
    return None


def _serial(launch: Launch, device: Tpu) -> list[Node]:
    storage = pallas.Homes(launch, device)

    def is_serial(node: Node) -> bool:
        if isinstance(node.op, ops.Indexing):
            return any(True for _ in value_obstacles(place_of(node)))
        if isinstance(node.op, ops.Reshape):
            return not pallas.is_plain_reshape(node)
        return isinstance(node.op, ops.Memory) and not storage.is_direct(node)

    return [] if launch.stage.is_cold else list(filter(is_serial, storage.nodes))


def plan(program: Program, options: Options, device: str, after: str | None) -> Program:
    program = in_32_bits(program)
    _check_types(program)
    name = stages.device_name(device, options, tpu_described)
    tpu, targets = TPUS[name], targets_of(name, options)
    most_bytes = targets[0].blocking.elements * F32.bytes

    def judge(target: Target) -> Candidate[Program]:
        lowered = stages.with_options(lower(program, target, options), options)
        found = launches(lowered)
        is_large = any(_value_bytes(node) > most_bytes for launch in found for node in launch.nodes)
        flaws = _excess(found, tpu) is not None, is_large
        return Candidate(lowered, 0, flaws, fits=not any(flaws))

    target, lowered = descend(targets, options, judge).found
    if after is not None:
        return lower(program, target, options, after)
    _check_types(lowered)
    found = launches(lowered)
    serial = {launch: _serial(launch, tpu) for launch in found}
    left = mapped.left_to_xla(serial, options, LANES)
    notes = [
        f"kernel {k + 1}: {left.get(launch) or f'an estimated {size(_vmem(launch, tpu))} of VMEM'}"
        for k, launch in enumerate(found)
    ]
    lowered = stages.with_emitters(with_blocks(lowered, target, targets), [XLA if x in left else PALLAS for x in found])
    return stages.finished(lowered, options, pallas.UNIT, notes, {} if left else serial, _excess(found, tpu))


def run(plan: Program, arrays: Sequence[Array]) -> list[Array]:
    _check_types(plan)
    by_pallas = functools.partial(pallas.call, device=device_of(plan, TPUS))
    return stages.run(planar(plan), arrays, {PALLAS: by_pallas, XLA: mapped.call})


def check(plan: Program) -> None:
    stages.check_compiles(plan, run)


def scratch_bytes(plan: Program) -> int:
    return max((_vmem(launch, device_of(plan, TPUS)) for launch in launches(plan)), default=0)


def estimates(plan: Program) -> list[cost.Estimate]:
    machine = tpu_machine(device_of(plan, TPUS), "tpu", plan.settings.get("precision") != "highest")
    return [(Scatter if own.emitter == XLA else cost.InRegisters)(own.inventory, machine) for own in launches(plan)]
