"""Tracing a function that is written on scalars, for every pair of a query and a key."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from intent.tracing.scopes import fail, wrapping
from intent.tracing.tensor import Tensor, tensor
from lowering import build, ops
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, buffers, constant, postorder
from lowering.ir.shapes import joint_shape
from lowering.ir.types import INDEX, Type
from lowering.ops.access import access
from lowering.ops.movement import with_batch
from lowering.rewriting.batching import Batcher, Divergent


def _check_reach(role: str, result: Node, swept: Sequence[Node]) -> None:
    """An operand that is too short for a coordinate would otherwise go unnoticed in compiled code."""
    for load in postorder([result], lambda node: node.operands):
        if not isinstance(load.op, ops.Load) or constant(access(load)[0]) is not True:
            continue
        shape = list(load.op.buffer.shape)
        for axis, index in enumerate(access(load)[1]):
            if index in swept and 0 < shape[axis] < (needed := bounds(index)[1] + 1):
                fail(f"{role} reads {needed} places along axis {axis} of an array of shape {shape}", load.source)


def over_pairs(
    role: str, function: Callable[..., Any], arguments: Sequence[Tensor], operands: Sequence[Any], visible: Any = None
) -> Tensor:
    """`function(*arguments, *operands)` for each element of the arguments, which are scalars or of rank 2.

    It is traced once on true scalars, so it may branch, and may reduce rows of its operands. An access that could be
    out of bounds is not made for pairs that are not `visible`. A negative index counts from the end.
    """
    nodes = [argument.node for argument in arguments]
    scalars = [build.param(Type(x.dtype), bounds(x) if x.dtype is INDEX else None) if x.rank else x for x in nodes]
    with wrapping():
        returned = function(*map(Tensor, scalars), *operands)
    if not isinstance(returned, Tensor | bool | int | float) or tensor(returned).shape:
        found = returned.node.type if isinstance(returned, Tensor) else type(returned).__name__
        fail(f"{role} must return a scalar, but it returns {found}")
    result = tensor(returned).node
    _check_reach(role, result, [own for own, x in zip(scalars, nodes) if x.dtype is INDEX and not buffers([x])])
    pairs = joint_shape(x.shape for x in nodes)
    varying = {scalar: x for scalar, x in zip(scalars, nodes) if x.rank}
    try:
        with build.setting(locate=None):
            batcher = Batcher(varying, pairs, None if visible is None else visible.node)
            return Tensor(with_batch(batcher.lifted(result), pairs))
    except Divergent as error:
        fail(f"{role} cannot hold {error.message} with the query or the key", error.source)
