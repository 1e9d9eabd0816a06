"""A key that is equal for programs that are built alike, whichever objects they are made of."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.op import Op, attributes
from lowering.ir.types import Buffer


def fingerprint(program: Program) -> Hashable:
    """Names, notes and source lines are left out: they change no result."""
    numbers: dict[Node | Buffer, int] = {}

    def described(value: Any) -> Hashable:
        if isinstance(value, Node):
            return "node", numbers.setdefault(value, len(numbers))
        if isinstance(value, Buffer):
            number = numbers.setdefault(value, len(numbers))
            return number, value.dtype, value.shape, value.symbols, value.writable, described(value.initial)
        if isinstance(value, Op):
            return value.name, described(tuple(attributes(value).values()))
        # repr tells -0.0 from 0.0, and makes NaN equal to itself.
        return tuple(map(described, value)) if isinstance(value, tuple) else repr(value)

    parts = [described((program.inputs, program.outputs, (*program.settings.items(), program.scores_in_order)))]
    for node in postorder(program.body.roots):
        regions = tuple((region.params, region.effects, region.results) for region in node.regions)
        parts.append(described((node.op, node, node.args, regions)))
    return (*parts, described((program.body.params, program.body.effects, program.body.results)))
