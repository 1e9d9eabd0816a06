"""Find the buffers whose every element is written exactly once. They need no zeros first, and an add is a plain store.

The plan's `filled` setting lists them.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import ops
from lowering.ir.nodes import Node, Program, buffer_of, constant
from lowering.ir.rewrite import Rewriter
from lowering.ir.shapes import varying
from lowering.ir.types import Buffer
from lowering.ops.access import access, access_shape
from lowering.rewriting.nests import Level, statements
from lowering.simplify.linear import coordinate_axis, linear


def _fills(store: Node, nest: Sequence[Level | None]) -> bool:
    levels = {level.params[0]: level for level in nest if level is not None and level.is_static}
    (valid, indices), shape = access(store), access_shape(store)
    if len(levels) < len(nest) or constant(valid) is not True or store.op_as(ops.Store).combine not in (None, ops.ADD):
        return False
    unused: set[Node | int] = {*levels, *varying(shape)}
    for index, length in zip(indices, buffer_of(store).shape):
        form, digits = linear(index), []
        first = form.offset
        for atom, factor in form.terms.items():
            axis, level = coordinate_axis(atom), levels.get(atom)
            if (atom if axis is None else axis) not in unused:
                return False
            unused.remove(atom if axis is None else axis)
            if level is not None:
                first += factor * constant(level.args[0]) * (isinstance(level.op, ops.Loop))
                digits.append((factor, constant(level.length)))
                paired = [k for other, k in form.terms.items() if level.params[-1] in other.shape]
                if isinstance(level.op, ops.Sweep) and paired != [factor]:
                    return False
            elif axis is not None and isinstance(shape[axis], int):
                digits.append((factor, shape[axis]))
            elif not any(levels[own].params[-1] in atom.shape for own in form.terms if own in levels):
                return False
        reached = 1
        for factor, count in sorted(digits):
            reached = reached * count if factor == reached else 0
        if first or reached != length:
            return False
    return not unused


class _Overwriter(Rewriter):
    def __init__(self, filled: Sequence[Buffer]) -> None:
        super().__init__()
        self.filled = filled

    def visit(self, node: Node) -> Node:
        if isinstance(node.op, ops.Store) and buffer_of(node) in self.filled:
            return self.remake(node, self.all(node.args), ops.Store(node.op.buffer))
        return super().visit(node)


def find_fills(program: Program, *_: object) -> Program:
    touches: dict[Buffer, list[bool]] = {}
    for effect, nest in statements(program.body):
        if isinstance(effect.op, ops.Memory):
            touches.setdefault(buffer_of(effect), []).append(isinstance(effect.op, ops.Store) and _fills(effect, nest))
    filled = [buffer for buffer, own in touches.items() if own == [True] and buffer.initial is None]
    if not filled:
        return program
    return _Overwriter(filled).program(
        program, settings={**program.settings, "filled": " ".join(b.name for b in filled)}
    )
