"""What one block of causal attention costs on a TPU, in Intent's kernels and in JAX's splash attention."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax

from intent.doctor.peers import splash_attention
from intent.doctor.workloads import Workload, equations
from lowering import ops
from lowering.analysis.placement import place
from lowering.ir.nodes import Program, buffer_of
from lowering.ops.access import access_shape, adds

BLOCK = 512


@dataclass(frozen=True)
class BlockCost:
    products: int = 0
    exponentials: int = 0
    """Of whole blocks."""
    copied: int = 0
    """Bytes between HBM and VMEM."""

    def __add__(self, other: BlockCost) -> BlockCost:
        return BlockCost(*(a + b for a, b in zip(vars(self).values(), vars(other).values())))


def _of_plan(plan: Program) -> BlockCost:
    """In its loop over full blocks. A sum in memory is copied in and out."""
    loops = (step for step in place(plan.body).walk() if isinstance(step.node.op, ops.Loop))
    total = BlockCost()
    for loop in (step for step in loops if step.node.op.blocks is ops.Blocks.FULL):
        nodes = [step.node for step in loop.blocks[0].walk()]
        accesses = [node for node in nodes if isinstance(node.op, ops.Memory)]
        total += BlockCost(
            sum(isinstance(node.op, ops.Contract) for node in nodes),
            sum(node.op in (ops.EXP, ops.EXP2) and node.shape == (BLOCK, BLOCK) for node in nodes),
            sum(math.prod(access_shape(x)) * buffer_of(x).dtype.bytes * (1 + adds(x)) for x in accesses),
        )
    return total


def _moves_in_every_step(mapping: Any, grid_rank: int) -> bool:
    jaxpr = mapping.index_map_jaxpr.jaxpr
    moving = {id(jaxpr.invars[grid_rank - 1])}
    for equation in jaxpr.eqns:
        if not moving.isdisjoint(map(id, equation.invars)):
            moving.update(map(id, equation.outvars))
    return not moving.isdisjoint(map(id, jaxpr.outvars))


def _of_pallas_call(call: Any) -> BlockCost:
    inner, grid = list(equations(call.params["jaxpr"])), call.params["grid_mapping"]
    blocks = [own.block_aval for own in grid.block_mappings if _moves_in_every_step(own, len(grid.grid))]
    return BlockCost(
        sum(own.primitive.name == "dot_general" for own in inner),
        sum(own.primitive.name in ("exp", "exp2") and own.outvars[0].aval.shape == (BLOCK, BLOCK) for own in inner),
        sum(math.prod(block.shape) * block.dtype.itemsize for block in blocks),
    )


def comparison(workload: Workload) -> Iterator[tuple[str, str, BlockCost]]:
    forward, backward = workload.plans({"backend": "tpu", "target": "v5e", "tile": BLOCK, "chunk": BLOCK}, True)
    splash = replace(workload, call=lambda _, *arrays: splash_attention(*arrays, BLOCK))
    traced = equations(jax.make_jaxpr(splash.function({}, True))(*workload.shapes()).jaxpr)
    first, *others = (_of_pallas_call(own) for own in traced if own.primitive.name == "pallas_call")
    yield "forward", "Intent", _of_plan(forward)
    yield "forward", "splash", first
    yield "backward", "Intent", _of_plan(backward)
    yield "backward", f"splash, in {len(others)} kernels", sum(others, BlockCost())
