"""From a program at fixed shapes to one with dynamic lengths.

    sum(x[0:500] * (0:500 < 499)) / 500      ->      sum(x[0:N] * (0:N < N - 1)) / N

Every use of the number becomes the symbol, whatever it stood for. So at these very lengths nothing changes, and no
proof is needed. Another length may share the result only if its own program comes out just the same.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping

from lowering import build, ops
from lowering.analysis.patterns import is_computed
from lowering.buckets import bucket
from lowering.ir.nodes import Node, Program, constant
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import Buffer, Dim, Shape
from lowering.ops.access import access, indexed_shape
from lowering.simplify.linear import affine


class _Generaliser(Rewriter):
    def __init__(self, symbols: Mapping[int, str]) -> None:
        super().__init__()
        self.symbols, self.buffer = symbols, functools.cache(self._buffer)
        self.lengths = {number: build.emit(ops.Length(own, bucket(number))) for number, own in symbols.items()}

    def _buffer(self, old: Buffer) -> Buffer:
        shape = tuple(bucket(length) if length in self.symbols else length for length in old.shape)
        symbols = tuple(self.symbols.get(length, "") for length in old.shape)
        return dataclasses.replace(old, shape=shape, symbols=symbols, initial=old.initial and self.buffer(old.initial))

    def shape(self, shape: Shape) -> Shape:
        return tuple(self.lengths.get(own, own) if isinstance(own, int) else own for own in super().shape(shape))

    def visit(self, node: Node) -> Node:
        if isinstance(node.op, ops.Memory):
            return self.remake(node, self.all(node.args), node.op.moved_to(self.buffer(node.op.buffer)))
        if isinstance(node.op, ops.Const) and not node.dtype.is_narrow:
            number = node.op.value
            if number in self.lengths:
                return build.cast(self.lengths[number], node.dtype)
            if node.dtype.is_integer and number + 1 in self.lengths:  # the last place
                return build.cast(self.lengths[number + 1] - 1, node.dtype)
        return super().visit(node)


def _needs_numbers(node: Node) -> bool:
    """Whether the passes take it apart by its lengths: a reshape, a running sum, or a piece of a concatenation."""
    if isinstance(node.op, ops.Indexing):
        valid, indices = access(node)
        return constant(valid) is None and all(map(affine, indices))
    return isinstance(node.op, ops.Reshape | ops.Cumulate)


def _rigid_lengths(node: Node) -> Iterator[Dim]:
    """They also include an axis that is read in pieces, as at an index that is clamped or wraps."""
    if _needs_numbers(node):
        yield from (length for x in (node, *node.args) for length in x.shape)
    elif isinstance(node.op, ops.Access):
        axes = zip(access(node)[1], indexed_shape(node))
        yield from (length for index, length in axes if is_computed(index) and not affine(index))


def generalised(program: Program, lengths: Iterable[int]) -> Program:
    """With symbols for those of the `lengths` that some input has."""
    rigid = {length for node in program.body.reached for length in _rigid_lengths(node)}
    able = {length for buffer in program.inputs for length in buffer.shape} - rigid
    chosen = dict.fromkeys(length for length in lengths if length in able)
    if not chosen:
        return program
    new = _Generaliser({length: f"N{k or ''}" for k, length in enumerate(chosen)})
    inputs, outputs = tuple(map(new.buffer, program.inputs)), tuple(map(new.buffer, program.outputs))
    return new.program(program, inputs=inputs, outputs=outputs)
