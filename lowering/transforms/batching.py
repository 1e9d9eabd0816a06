"""`jax.vmap`: one more parallel loop around the program, and one more dimension on its buffers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program, Region
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.ir.types import Buffer
from lowering.ops.access import access
from lowering.ops.dynamic import true_shape
from lowering.passes.tiling.barriers import linked_runs, store_across_barriers


def batched(program: Program, size: int, mapped: Sequence[bool]) -> Program:
    program = store_across_barriers(program)
    grown: dict[Buffer, Buffer] = {}
    copies: list[Buffer] = []
    for buffer in (*(b for b, own in zip(program.inputs, mapped) if own), *program.outputs, *program.temporaries):
        initial = buffer.initial and grown.get(buffer.initial)
        shape, symbols = (size, *buffer.shape), ("", *buffer.symbols)
        grown[buffer] = dataclasses.replace(buffer, shape=shape, initial=initial, symbols=symbols)
        if buffer.initial and not initial:
            copies.append(buffer)

    def copy(position: Node) -> None:
        for buffer in copies:
            assert buffer.initial is not None
            whole = build.coordinates(true_shape(buffer))
            build.store(grown[buffer], [position, *whole], build.load(buffer.initial, whole))

    def indexed(position: Node, new: Rewriter, node: Node) -> Node | None:
        if not isinstance(node.op, ops.Memory) or node.op.buffer not in grown:
            return None
        args = new.all(node.args)
        args.insert(len(args) - len(access(node)[1]), position)
        return new.remake(node, args, node.op.moved_to(grown[node.op.buffer]))

    def body() -> None:
        build.parallel(0, size, copy)
        # A finished temporary may be read only by a later top-level statement.
        for effects in linked_runs(program.body.effects) if program.temporaries else [program.body.effects]:
            part = Region((), tuple(effects), ())
            build.parallel(0, size, lambda position: ByRule(functools.partial(indexed, position)).inline(part, ()))

    with build.setting(simplifying=False):
        region = build.region((), body)
    inputs, outputs = (tuple(grown.get(b, b) for b in side) for side in (program.inputs, program.outputs))
    return dataclasses.replace(program, inputs=inputs, outputs=outputs, body=region)
