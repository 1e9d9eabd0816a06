"""The native back end's face: a plan for a processor, and one custom call for each of its stages."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from lowering import build, ops, targets
from lowering.analysis.placement import stages
from lowering.backends.native.dots import packed
from lowering.backends.native.launcher import LARGE, launch, obstacle
from lowering.backends.native.llvm import Function, Value, constant
from lowering.backends.native.stage import Code, generate
from lowering.errors import Unavailable, Unsupported
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import Buffer
from lowering.ops.movement import unflattened
from lowering.options import Options
from lowering.passes.pipeline import lower
from lowering.rewriting.slicing import gather

_MOST_SCRATCH = 1 << 34
_generated: weakref.WeakKeyDictionary[Program, list[tuple[int, Code]]] = weakref.WeakKeyDictionary()


class _Indexed(Rewriter):
    """Stored rows are padded, so a reshape is index arithmetic."""

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        if not isinstance(new.op, ops.Reshape):
            return new
        picks = unflattened([build.coordinate(new.shape, k) for k in range(new.rank)], new.shape, new.args[0].shape)
        return build.broadcast(gather(new.args[0], picks, new.rank), new.shape)


def _processor(name: object) -> targets.Cpu:
    named = targets.CPUS.get(str(name))
    return targets.host() if named is None else dataclasses.replace(named, cores=targets.host().cores)


def code(plan: Program) -> list[tuple[int, Code]]:
    """Each stage's number of items, and its code."""
    if plan not in _generated:
        cpu = _processor(plan.settings["target"])
        own = (
            _Indexed().program(plan)
            if any(isinstance(node.op, ops.Reshape) for node in postorder(plan.body.roots))
            else plan
        )
        _generated[plan] = [(math.prod(stage.grid), generate(stage, cpu)) for stage in stages(packed(own, cpu))]
    return _generated[plan]


def plan(program: Program, options: Options, device: str, after: str | None) -> Program:
    return lower(program, targets.native(_processor(device), device), options, after)


def scratch_bytes(plan: Program) -> int:
    return max((stage.scratch_bytes for _, stage in code(plan)), default=0)


def _zeros(buffers: Sequence[Buffer], cpu: targets.Cpu, name: str, after: Sequence[Any]) -> list[Any]:
    """On all cores, and on huge pages. Depending on `after` keeps XLA from making them early, or sharing them."""
    f = Function("void @stage(ptr %buffers, ptr %scratch, i64 %item)")
    for position, buffer in enumerate(buffers, len(after)):
        each = -(-buffer.bytes // cpu.cores)
        start = f.binary("mul", Value("%item", "i64"), each)
        base = f.op(f"load ptr, {f.op(f'getelementptr ptr, ptr %buffers, i64 {position}', 'ptr')}", "ptr")
        count = f.intrinsic("smin", f.binary("sub", constant(buffer.bytes), start), constant(each))
        where = f.op(f"getelementptr i8, {base}, {start}", "ptr")
        f.call("llvm.memset.p0.i64", [where, constant(0, "i8"), count, constant(False, "i1")])
    f.line("ret void")
    shapes = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype.numpy) for buffer in buffers]
    return launch(f.text(), cpu, name + "_zeros", cpu.cores, 0, after, shapes)


def check(plan: Program) -> None:
    if reason := obstacle():
        raise Unavailable(f"native code cannot be loaded on this system ({reason})")
    if scratch_bytes(plan) > _MOST_SCRATCH:
        raise Unsupported(f"{plan.name}: one block of this plan needs {scratch_bytes(plan) >> 30} GiB")


def run(plan: Program, arrays: Sequence[Any]) -> list[Any]:
    check(plan)
    cpu, filled = _processor(plan.settings["target"]), str(plan.settings.get("filled", "")).split()
    memory: dict[Buffer, Any] = dict(zip(plan.inputs, map(jnp.asarray, arrays)))

    def contents(buffer: Buffer) -> Any:
        if buffer in memory:
            return memory[buffer]
        return memory[buffer.initial] if buffer.initial else jnp.zeros(buffer.shape, buffer.dtype.numpy)

    for items, stage in code(plan):
        blank = [
            b for b in stage.writes if b not in memory and b.name not in filled and not b.initial and b.bytes >= LARGE
        ]
        if blank and items:
            memory.update(zip(blank, _zeros(blank, cpu, plan.name, list(map(contents, stage.reads)))))
        writes = [
            jax.ShapeDtypeStruct(b.shape, b.dtype.numpy) if b.name in filled and b not in memory else contents(b)
            for b in stage.writes
        ]
        if items and writes:
            reads = list(map(contents, stage.reads))
            memory.update(
                zip(stage.writes, launch(stage.text, cpu, plan.name, items, stage.scratch_bytes, reads, writes))
            )
    return list(map(contents, plan.outputs))
