"""Guarded loads, and stores at computed places."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from intent.tracing import trees
from intent.tracing.functions import call
from intent.tracing.indexing import Reference, read_value, resolve
from intent.tracing.scopes import fail, scope
from intent.tracing.tensor import Tensor, aligned, convert, operand, tensor
from lowering import build, ops
from lowering.ir.nodes import Node
from lowering.ir.shapes import joint_shape
from lowering.ir.types import BOOL, Type

_NAMED = {"add": ops.ADD, "sum": ops.ADD, "mul": ops.MUL, "prod": ops.MUL, "max": ops.MAXIMUM, "min": ops.MINIMUM}


def _mask(valid: Any) -> Node | None:
    if valid is True:
        return None
    node = tensor(valid).node
    return node if node.dtype is BOOL else fail(f"valid must be bool, not {node.dtype}")


def gather(x: Any, index: Any, valid: Any = True, fill: Any = 0) -> Tensor:
    """`x[index]`, except that where `valid` is false nothing is accessed and the result is `fill`."""
    x, mask = tensor(x), _mask(valid)
    found = x.read(index, mask) if isinstance(x, Reference) else read_value(x, index, mask)
    if mask is None:
        return found
    filler = ops.OPAQUE(convert(operand(fill), found.dtype))
    return Tensor(build.select(*aligned(mask, found.node, filler)))


def _target(out: Any) -> Reference:
    if not isinstance(out, Reference):
        fail("a scatter writes to an Out or InOut parameter or to an I.buffer, not to a value")
    return out


def scatter_unique(out: Any, index: Any, value: Any, valid: Any = True) -> None:
    """`out[index] = value` where `valid` holds. No two elements may go to one place."""
    _target(out).write(index, value, _mask(valid))


def scatter_reduce(out: Any, index: Any, value: Any, combine: Callable[..., Any] | str, valid: Any = True) -> None:
    """`out[index] = combine(out[index], value)` for each element. Places may repeat, across parallel iterations too.

    `combine` is a function, or one of "add", "mul", "max" and "min".
    """
    target, mask = _target(out), _mask(valid)
    if isinstance(combine, str):
        if combine not in _NAMED or target.dtype is BOOL:
            fail(f"combine must be a function or, for numbers, one of {', '.join(_NAMED)}, not {combine!r}")
        return target.write(index, value, mask, _NAMED[combine])
    a, b = (build.param(Type(target.dtype)) for _ in "ab")
    with scope("combine", pure=True):
        traced = tensor(call("combine", combine, Tensor(a), Tensor(b))).node
    if isinstance(traced.op, ops.Function) and traced.op in _NAMED.values() and set(traced.args) == {a, b}:
        return target.write(index, value, mask, traced.op)

    selection = resolve(index, target.lengths, f"'{target.buffer.name}'")
    element = trees.conformed(value, Type(target.dtype, tensor(value).node.shape))
    if element is None:
        fail(f"'{target.buffer.name}' holds {target.dtype}, but the value is {tensor(value).dtype}")
    parts = aligned(element, build.const(True, BOOL) if mask is None else mask, *selection.indices)
    shape = joint_shape(part.shape for part in parts)

    def visit(places: list[Node]) -> None:
        """One element at a time, in row-major order, since any two may share a place."""
        with scope("scatter", repeats=True):
            if len(places) < len(shape):
                build.loop(0, shape[len(places)], (), lambda place: visit([*places, place]))
                return
            new, live, *key = (build.take(build.broadcast(part, shape), places, inside=True) for part in parts)
            where = tuple(map(Tensor, key))
            target.write(
                where, call("combine", combine, target.read(where, live), Tensor(new)), live, ops.Overwrite.ORDERED
            )

    return visit([])
