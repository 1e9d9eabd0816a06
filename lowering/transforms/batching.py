"""`jax.vmap`: one more parallel loop around the program, and one more dimension on its buffers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program, Region
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import Buffer
from lowering.ops.access import access
from lowering.passes.tiling.barriers import linked_runs, store_across_barriers


class _Indexer(Rewriter):
    def __init__(self, grown: Mapping[Buffer, Buffer], position: Node) -> None:
        super().__init__()
        self.grown, self.position = grown, position

    def visit(self, node: Node) -> Node:
        if not isinstance(node.op, ops.Memory) or node.op.buffer not in self.grown:
            return super().visit(node)
        args = self.all(node.args)
        args.insert(len(args) - len(access(node)[1]), self.position)
        return self.remake(node, args, node.op.moved_to(self.grown[node.op.buffer]))


def batched(program: Program, size: int, mapped: Sequence[bool]) -> Program:
    program = store_across_barriers(program)
    grown: dict[Buffer, Buffer] = {}
    copies: list[Buffer] = []
    for buffer in (*(b for b, own in zip(program.inputs, mapped) if own), *program.outputs, *program.temporaries):
        initial = buffer.initial and grown.get(buffer.initial)
        grown[buffer] = dataclasses.replace(buffer, shape=(size, *buffer.shape), initial=initial)
        if buffer.initial and not initial:
            copies.append(buffer)

    def copy(position: Node) -> None:
        for buffer in copies:
            assert buffer.initial is not None
            whole = [build.coordinate(buffer.shape, k) for k in range(len(buffer.shape))]
            build.store(grown[buffer], [position, *whole], build.load(buffer.initial, whole))

    def body() -> None:
        build.parallel(0, size, copy)
        # A finished temporary may be read only by a later top-level statement.
        for effects in linked_runs(program.body.effects) if program.temporaries else [program.body.effects]:
            part = Region((), tuple(effects), ())
            build.parallel(0, size, lambda position: _Indexer(grown, position).inline(part, ()))

    with build.setting(simplifying=False):
        region = build.region((), body)
    inputs, outputs = (tuple(grown.get(b, b) for b in side) for side in (program.inputs, program.outputs))
    return dataclasses.replace(program, inputs=inputs, outputs=outputs, body=region)
