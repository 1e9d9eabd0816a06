"""Launching a stage as a Mosaic GPU kernel. This needs JAX 0.11 or later."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu

from lowering import ops
from lowering.backends.accelerator.stages import Launch, described
from lowering.backends.gpu.hopper.boxes import box_of, passed_as
from lowering.backends.gpu.hopper.design import Design
from lowering.backends.gpu.hopper.rings import Slots
from lowering.backends.gpu.hopper.values import Values
from lowering.backends.gpu.hopper.warpgroups import Multiplier, Producer
from lowering.backends.gpu.order import coordinates
from lowering.backends.gpu.rules import ROW_BYTES, TILE_ROWS
from lowering.devices import Gpu
from lowering.ir.nodes import buffer_of
from lowering.ir.op import Array
from lowering.ir.types import Buffer

plgpu: Any = mosaic_gpu  # the JAX against which types are checked has an earlier form of it
_COPIER_REGISTERS, _MULTIPLIER_REGISTERS = 24, 240
"""Of each thread, where three warpgroups share the 65,536 of a core."""


def _padded_shapes(design: Design) -> dict[Buffer, tuple[int, ...]]:
    """The copy engine reads whole tiles, and a store has no mask."""
    shapes: dict[Buffer, tuple[int, ...]] = {}
    for node in (node for node in design.nodes if isinstance(node.op, ops.Memory)):
        buffer, box = buffer_of(node).home, box_of(node)
        shape = list(shapes.get(buffer, buffer.shape))
        if isinstance(node.op, ops.Store):
            shape = list(map(max, shape, box.ends()))
        elif box.axes:
            row = (design.swizzle if len(box.axes) == 2 else ROW_BYTES) // passed_as(buffer.dtype).bytes
            for dim, unit in zip(box.axes[::-1], (row, TILE_ROWS)):
                shape[dim] = -(-shape[dim] // unit) * unit
        shapes[buffer] = tuple(shape)
    return shapes


def _padded(x: Array, shape: Sequence[int]) -> Array:
    return jnp.pad(x, [(0, new - old) for new, old in zip(shape, x.shape)]) if shape else x.reshape(1)


def call(launch: Launch, contents: Mapping[Buffer, Array], device: Gpu) -> Sequence[Array]:
    """Run one stage, and give the buffers that it writes."""
    design = Design(launch, device)
    shapes = _padded_shapes(design)
    read = [buffer for buffer in launch.read if buffer in shapes]
    fresh = [buffer for buffer in launch.written if buffer not in contents]

    def passed(buffer: Buffer) -> Array:
        return _padded(contents[buffer].astype(passed_as(buffer.dtype).numpy), shapes[buffer])

    operands = list(map(passed, read))

    def kernel(*refs: Any, rings: Sequence[Sequence[Any]], meetings: Sequence[Any]) -> None:
        memory = dict(zip(read + fresh, refs)) | changed
        slots = {ring: Slots(ring, design, own) for ring, own in zip(design.rings, rings)}
        group = lax.axis_index("group")
        item, place = coordinates(launch.stage, device)
        scalars = Values({}, {item: lax.axis_index("item")})
        known = {coordinate: scalars.value(own) for coordinate, own in place.items()}

        def copy() -> None:
            if design.groups > 1:
                plgpu.set_max_registers(_COPIER_REGISTERS, action="decrease")
            Producer(design, slots, memory, known).start()

        def multiply() -> None:
            if design.groups > 1:
                plgpu.set_max_registers(_MULTIPLIER_REGISTERS, action="increase")
            Multiplier(design, slots, memory, known | {design.group: group}).start(launch.interpret, *meetings)

        lax.cond(group < design.groups, multiply, copy)

    with jax.enable_x64(False), described(launch, "gpu", device.kind):
        changed = {own: jax.new_ref(passed(own)) for own in launch.written if own not in fresh}
        results = plgpu.kernel(
            kernel,
            out_type=[jax.ShapeDtypeStruct(shapes[buffer], passed_as(buffer.dtype).numpy) for buffer in fresh],
            scratch_types={
                "rings": [Slots.needs(ring, design) for ring in design.rings],
                "meetings": [plgpu.Barrier(num_arrivals=design.groups)] if design.takes_turns else [],
            },
            grid=(math.prod(launch.stage.grid),),
            grid_names=("item",),
            num_threads=design.groups + 1,
            thread_name="group",
            kernel_name=launch.name,
            compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
            interpret=plgpu.InterpretGPUParams(detect_races=True) if launch.interpret else None,
        )(*operands)
        written = dict(zip(fresh, results)) | {buffer: jax.freeze(ref) for buffer, ref in changed.items()}
    return [lax.slice(written[own], [0] * len(own.shape), own.shape).astype(own.dtype.numpy) for own in launch.written]
