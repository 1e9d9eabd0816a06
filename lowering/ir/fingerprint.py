"""A key that is equal for programs that are built alike, whichever objects they are made of."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.op import Op, attributes
from lowering.ir.types import Buffer


def _described(numbers: dict[Node | Buffer, int], value: Any) -> Hashable:
    if isinstance(value, tuple):
        return tuple([_described(numbers, part) for part in value])
    if isinstance(value, Node):
        return "node", numbers.setdefault(value, len(numbers))
    if isinstance(value, Buffer):
        number = numbers.setdefault(value, len(numbers))
        return number, value.dtype, value.shape, value.symbols, value.writable, _described(numbers, value.initial)
    if isinstance(value, Op):
        return value.name, _described(numbers, tuple(attributes(value).values()))
    return repr(value)  # which tells -0.0 from 0.0, and makes NaN equal to itself


def fingerprint(program: Program) -> Hashable:
    """Names, notes and source lines are left out: they change no result."""
    described = functools.partial(_described, {})
    parts = [described((program.inputs, program.outputs, (*program.settings.items(), program.scores_in_order)))]
    for node in postorder(program.body.roots):
        regions = tuple((region.params, region.effects, region.results) for region in node.regions)
        parts.append(described((node.op, node, node.args, regions)))
    return (*parts, described((program.body.params, program.body.effects, program.body.results)))
