"""The native back end's face: a plan for a processor, and one custom call for each of its stages."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lowering import build, cpus, ops
from lowering.analysis.exponents import sums_in_exponents
from lowering.analysis.lengths import note_ends
from lowering.analysis.placement import stages
from lowering.backends.native.arithmetic import TABLE
from lowering.backends.native.denormals import makes_denormals
from lowering.backends.native.dots import packed
from lowering.backends.native.launcher import LARGE, launch, obstacle
from lowering.backends.native.llvm import LlvmFunction, Register, constant
from lowering.backends.native.memory import buffer_pointer
from lowering.backends.native.stage import StageCode, generate
from lowering.backends.native.target import target_of
from lowering.backends.native.transfers import Transfers, marked, unmarked
from lowering.backends.xla import backend as xla
from lowering.devices import cpu_machine
from lowering.errors import Unavailable, Unsupported
from lowering.ir.nodes import Node, Program, Region, buffers, postorder
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.ir.types import Buffer
from lowering.ops.dynamic import lengths_in
from lowering.ops.movement import unflattened
from lowering.options import Options
from lowering.passes.pipeline import lower
from lowering.rewriting.dynamic import Fixer
from lowering.rewriting.slicing import gather
from lowering.schedule import cost

supports = TABLE.supports
_MOST_SCRATCH = 1 << 34
_generated: weakref.WeakKeyDictionary[Region, list[tuple[int, StageCode]]] = weakref.WeakKeyDictionary()


def _indexed(new: Rewriter, node: Node) -> Node | None:
    """Stored rows are padded, so a reshape is index arithmetic."""
    if not isinstance(node.op, ops.Reshape):
        return None
    picks = unflattened(build.coordinates(node.shape), node.shape, node.args[0].shape)
    return build.broadcast(gather(new(node.args[0]), picks, node.rank), node.shape)


def _processor(name: object) -> cpus.Cpu:
    named = cpus.CPUS.get(str(name))
    return cpus.host() if named is None else dataclasses.replace(named, cores=cpus.host().cores)


def _in_native_ops(plan: Program, cpu: cpus.Cpu) -> Program:
    has_reshapes = any(isinstance(node.op, ops.Reshape) for node in postorder(plan.body.roots))
    return packed(ByRule(_indexed).program(plan) if has_reshapes else plan, cpu)


def _emitted(bare: Program, cpu: cpus.Cpu, transfers: Transfers) -> list[tuple[int, StageCode]]:
    facts = makes_denormals(bare), sums_in_exponents(bare)
    note_ends(bare)
    return [generate(own, bare, cpu, transfers, *facts) for own in stages(bare)]


def code(plan: Program) -> list[tuple[int, StageCode]]:
    """Each stage's number of items, and its code."""
    if plan.body not in _generated:  # it was read from a text
        cpu = _processor(plan.settings["target"])
        bare, stated = unmarked(_in_native_ops(plan, cpu))
        _generated[plan.body] = _emitted(bare, cpu, stated)
    return _generated[plan.body]


def adopt(plan: Program, emitted: list[tuple[int, StageCode]]) -> None:
    """Takes the plan's `code` as it was written earlier."""
    _generated[plan.body] = emitted


def plan(program: Program, options: Options, device: str, after: str | None) -> Program:
    cpu = _processor(device)
    lowered = lower(program, target_of(cpu, device), options, after)
    if after is not None:
        return lowered
    lowered = dataclasses.replace(lowered, scores_in_order=options.repeats_scores)
    bare, transfers = _in_native_ops(lowered, cpu), Transfers()
    emitted = _emitted(bare, cpu, transfers)
    stated = marked(bare, transfers)
    adopt(stated, emitted)
    return stated


def scratch_bytes(plan: Program) -> int:
    return max((stage.scratch_bytes for _, stage in code(plan)), default=0)


def _zeros(shapes: Sequence[jax.ShapeDtypeStruct], cpu: cpus.Cpu, name: str, after: Sequence[Any]) -> list[Any]:
    """On all cores, and on huge pages. Depending on `after` keeps XLA from making them early, or sharing them."""
    f, sizes = LlvmFunction(), [np.int64(x.size * x.dtype.itemsize) for x in shapes]
    for position in range(len(after), len(after) + len(shapes)):
        size = f.op(f"load i64, {buffer_pointer(f, position)}", "i64")
        each = f.binary("udiv", f.binary("add", size, cpu.cores - 1), cpu.cores)
        start = f.binary("mul", Register("%item", "i64"), each)
        count = f.intrinsic("smax", f.intrinsic("smin", f.binary("sub", size, start), each), 0)
        where = f.op(f"getelementptr i8, {buffer_pointer(f, position + len(shapes))}, {start}", "ptr")
        f.call("llvm.memset.p0.i64", [where, constant(0, "i8"), count, constant(False, "i1")])
    f.line("ret void")
    return launch(f.text(), cpu, name + "_zeros", cpu.cores, 0, [*after, *map(jnp.asarray, sizes)], shapes)


def check(plan: Program) -> None:
    if reason := obstacle():
        raise Unavailable(f"native code cannot be loaded on this system ({reason})")
    if scratch_bytes(plan) > _MOST_SCRATCH:
        raise Unsupported(f"{plan.name}: one block of this plan needs {scratch_bytes(plan) >> 30} GiB")


class _Contents:
    """The arrays that stand for a plan's buffers, as its stages are launched one after another."""

    def __init__(self, plan: Program, arrays: Sequence[Any]) -> None:
        self.name, self.cpu = plan.name, _processor(plan.settings["target"])
        self.filled = plan.filled
        self.arrays: dict[Buffer, Any] = dict(zip(plan.inputs, map(jnp.asarray, arrays)))
        self.lengths = lengths_in(plan.inputs, arrays)
        self.scalars = [jnp.asarray(self.lengths[symbol], np.int64) for symbol in plan.buckets]

    def type_of(self, buffer: Buffer) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(buffer.shape_at(self.lengths), buffer.dtype.numpy)

    def contents(self, buffer: Buffer) -> Any:
        if buffer in self.arrays:
            return self.arrays[buffer]
        return self.arrays[buffer.initial] if buffer.initial else jnp.zeros_like(self.type_of(buffer))

    def launch(self, items: int, stage: StageCode) -> None:
        if not items or not stage.writes:
            return
        reads, fresh = list(map(self.contents, stage.reads)), [b for b in stage.writes if b not in self.arrays]
        if blank := [b for b in fresh if b not in self.filled and not b.initial and b.bytes >= LARGE]:
            self.arrays.update(zip(blank, _zeros(list(map(self.type_of, blank)), self.cpu, self.name, reads)))
        writes = [self.type_of(b) if b in fresh and b in self.filled else self.contents(b) for b in stage.writes]
        results = launch(
            stage.text,
            self.cpu,
            self.name,
            items,
            stage.scratch_bytes,
            self.scalars + reads,
            writes,
            is_even=stage.is_even,
        )
        self.arrays.update(zip(stage.writes, results))

    def repeat(self, loop: Node, launches: Sequence[tuple[int, StageCode]]) -> None:
        written = list(dict.fromkeys(buffer for _, stage in launches for buffer in stage.writes))
        fixer = Fixer(self.lengths)
        memory = {fixer.buffer(buffer.home): self.contents(buffer.home) for buffer in buffers(loop.args)}
        begin, end = xla.scalars(fixer.all(loop.args), memory)

        def step(counter: Any, carried: list[Any]) -> list[Any]:
            self.arrays.update(zip(written, carried))
            self.arrays.update((stage.reads[-1], counter) for _, stage in launches)
            for own in launches:
                self.launch(*own)
            return [self.arrays[buffer] for buffer in written]

        self.arrays.update(zip(written, jax.lax.fori_loop(begin, end, step, list(map(self.contents, written)))))


def run(plan: Program, arrays: Sequence[Any]) -> list[Any]:
    check(plan)
    memory = _Contents(plan, arrays)
    for repeat, run in itertools.groupby(zip(stages(plan), code(plan)), lambda pair: pair[0].repeat):
        launches = [own for _, own in run]
        if repeat is not None:
            memory.repeat(repeat, launches)
            continue
        for own in launches:
            memory.launch(*own)
    return list(map(memory.contents, plan.outputs))


def estimates(plan: Program) -> list[cost.Estimate]:
    name = str(plan.settings["target"])
    return cost.estimates(plan, cpu_machine(_processor(name), name))
