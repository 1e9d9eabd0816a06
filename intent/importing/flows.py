"""Where a primitive takes the axes of its operands. The importer's rule builds its ops, and those are asked."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from intent.importing.custom import is_elementwise
from intent.importing.graph import Equation
from intent.importing.primitives import ALONG_AXES
from lowering import build, ops
from lowering.errors import IntentError
from lowering.ir.nodes import Node, buffer_of, postorder
from lowering.ir.shapes import varying
from lowering.ir.types import F32, FROM_NUMPY, Buffer
from lowering.ops.reductions import reduced_axes
from lowering.rewriting.slicing import Slicer


@dataclass(frozen=True)
class Flow:
    landings: Sequence[Sequence[int | None]]
    """For each dimension of each operand, the result's dimension that it becomes."""
    made: frozenset[int] = frozenset()
    """The other dimensions along which the result varies, as those that a reshape merges."""
    is_elementwise: bool = False
    is_layout: bool = False
    """Whether it only lays out its operand, or coordinates."""
    is_product: bool = False
    reduces: bool = False
    gathers: bool = False

    @property
    def may_sink(self) -> bool:
        return self.is_product or self.reduces or self.gathers


def read_whole(buffer: Buffer) -> Node:
    return build.broadcast(build.load(buffer, places_of(buffer)), buffer.shape)


def places_of(buffer: Buffer) -> list[Node]:
    return build.coordinates(buffer.shape)


def _is_data(index: Node) -> bool:
    return any(isinstance(node.op, ops.Load) and varying(node.shape) for node in postorder([index]))


@functools.lru_cache(4096)
def _of_rule(name: str, params: tuple[Any, ...], types: tuple[Any, ...], shape: tuple[int, ...]) -> Flow | None:
    """Axes flow alike in every type. So one that cannot be imported is followed too, and is explained later."""
    buffers = [Buffer(f"x{k}", FROM_NUMPY.get(dtype, F32), own) for k, (dtype, own) in enumerate(types)]
    args, settings = list(map(read_whole, buffers)), {"dtype": F32, "precision": None, "is_watched": False}
    try:
        result = ALONG_AXES[name](*args, **{**dict(params), **settings, "shape": shape})
    except IntentError:
        return None
    axes = varying((result.args[0] if isinstance(result.op, ops.Broadcast) else result).shape)
    landings: dict[Buffer, list[int | None]] = {buffer: [None] * len(buffer.shape) for buffer in buffers}
    for axis in axes:
        for node, own in Slicer(build.span(0, shape[axis]), [(result, axis)]).reached:
            for dimension, index in enumerate(node.args[1:] if isinstance(node.op, ops.Load) else ()):
                if varying(index.shape) == [own] and not _is_data(index):
                    landings[buffer_of(node)][dimension] = axis
    steps = set(postorder([result])).difference(postorder(args))
    return Flow(
        list(landings.values()),
        frozenset(axes).difference(*landings.values()),
        is_layout=not args or all(isinstance(node.op, ops.Movement) for node in steps),
        is_product=any(isinstance(node.op, ops.Contract) for node in steps),
        reduces=any(isinstance(node.op, ops.Reduction) and reduced_axes(node) for node in steps),
        gathers=any(isinstance(node.op, ops.Load) and any(map(_is_data, node.args)) for node in steps),
    )


def flow_of(equation: Equation) -> Flow | None:
    """None for a primitive whose results are always stored."""
    if (len(equation.results) != 1 and equation.name != "top_k") or equation.original.effects:
        return None
    shape, shapes = equation.results[0].shape, [operand.shape for operand in equation.operands]
    if not all(isinstance(length, int) and length for own in (shape, *shapes) for length in own):
        return None
    if equation.name in ALONG_AXES:
        types = tuple((x.aval.dtype, x.shape) for x in equation.operands)
        return _of_rule(equation.name, tuple(equation.params.items()), types, shape)
    if equation.name == "top_k":
        return Flow([[None if k == equation.params["axis"] else k for k in range(len(shape))]], reduces=True)
    if is_elementwise(equation):
        return Flow([range(len(shape) - len(own), len(shape)) for own in shapes], is_elementwise=True)
    return None
