"""Find the buffers whose every element is written exactly once. They need no zeros first, and an add is a plain store.

The plan's `filled` setting lists them.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering.ir.linear import coordinate_axis, linear
from lowering.ir.nodes import Node, Program, constant
from lowering.ir.rewrite import Rewriter
from lowering.ir.shapes import access, access_shape, varying
from lowering.ir.types import Buffer
from lowering.rewriting.nests import Level, statements


def _fills(store: Node, nest: Sequence[Level | None]) -> bool:
    levels = {level.params[0]: level for level in nest if level is not None and level.is_static}
    (valid, indices), shape = access(store), access_shape(store)
    if len(levels) < len(nest) or constant(valid) is not True or store.attrs["combine"] not in (None, "add"):
        return False
    unused: set[Node | int] = {*levels, *varying(shape)}
    for index, length in zip(indices, store.attrs["buffer"].shape):
        form, digits = linear(index), []
        first = form.offset
        for atom, factor in form.terms.items():
            axis, level = coordinate_axis(atom), levels.get(atom)
            if (atom if axis is None else axis) not in unused:
                return False
            unused.remove(atom if axis is None else axis)
            if level is not None:
                first += factor * constant(level.args[0]) * (level.op == "loop")
                digits.append((factor, constant(level.length)))
                paired = [k for other, k in form.terms.items() if level.params[-1] in other.shape]
                if level.op == "sweep" and paired != [factor]:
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
        if node.op == "store" and node.attrs["buffer"] in self.filled:
            return self.remake(node, self.all(node.args), combine=None)
        return super().visit(node)


def find_fills(program: Program, *_: object) -> Program:
    touches: dict[Buffer, list[bool]] = {}
    for effect, nest in statements(program.body):
        if "buffer" in effect.attrs:
            touches.setdefault(effect.attrs["buffer"], []).append(effect.op == "store" and _fills(effect, nest))
    filled = [buffer for buffer, own in touches.items() if own == [True] and buffer.initial is None]
    if not filled:
        return program
    return _Overwriter(filled).program(
        program, settings={**program.settings, "filled": " ".join(b.name for b in filled)}
    )
