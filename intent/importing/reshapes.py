"""Reshapes, moved towards the operands. Libraries split and merge heads, and no tile can be followed through that."""

from __future__ import annotations

import math
from collections.abc import Iterator

from lowering import build, ops
from lowering.ir.nodes import Node
from lowering.ir.types import Shape

MatchedAxes = tuple[range, range]
"""Dimensions of the old shape, and those of the new one that hold the same elements."""


def _groups(old: tuple[int, ...], new: tuple[int, ...]) -> Iterator[MatchedAxes]:
    first = last = (0, 0)
    while last != (len(old), len(new)):
        i, j = last
        held = math.prod(old[first[0] : i]), math.prod(new[first[1] : j])
        last = (i + 1, j) if i < len(old) and (held[0] <= held[1] or j == len(new)) else (i, j + 1)
        if math.prod(old[first[0] : last[0]]) == math.prod(new[first[1] : last[1]]):
            yield range(first[0], last[0]), range(first[1], last[1])
            first = last


def _stretched(x: Node, old: tuple[int, ...], new: tuple[int, ...]) -> Node:
    """Reshapes a value that broadcasts to `old`, and leaves it as small as it can stay."""
    if not x.rank:
        return x
    before: list[int] = []
    after: list[int] = []
    for dims, new_dims in _groups(old, new):
        is_flat = all(x.shape[k] == 1 for k in dims)
        before += [1 if is_flat else old[k] for k in dims]
        after += [1 if is_flat else new[k] for k in new_dims]
    return reshaped(build.broadcast(x, tuple(before)), tuple(after))


def _has_flat_group(x: Node, old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    stretched = (dims for dims, _ in _groups(old, new) if any(old[k] > 1 for k in dims))
    return any(all(x.shape[k] == 1 for k in dims) for dims in stretched)


def reshaped(x: Node, shape: Shape) -> Node:
    plain = build.reshape(x, shape)
    old, new = tuple(d for d in x.shape if isinstance(d, int)), tuple(d for d in shape if isinstance(d, int))
    if not isinstance(plain.op, ops.Reshape) or (old, new) != (x.shape, shape):
        return plain
    if (reshaped, shape) not in x.cache:
        if isinstance(x.op, ops.Elementwise):
            plain = build.emit(x.op, *[_stretched(arg, old, new) for arg in x.args])
        elif isinstance(x.op, ops.Broadcast) and _has_flat_group(x.args[0], old, new):
            plain = _stretched(x.args[0], old, new)
        x.cache[reshaped, shape] = build.broadcast(plain, shape)
    return x.cache[reshaped, shape]
