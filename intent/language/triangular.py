"""Triangular systems, by forward substitution. A large one is solved in blocks of rows, so most work is products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from intent.language.shapes import flip
from intent.tracing.scopes import fail
from intent.tracing.tensor import Tensor, aligned, as_float, common_dtype, tensor
from lowering import build
from lowering.ir.nodes import Node
from lowering.ir.shapes import joint_shape
from lowering.ir.types import accumulator

_BLOCK = 32
"""Rows that are substituted one by one."""
_ROWS, _COLUMNS = -2, -1


def _positions(x: Node, axis: int) -> Node:
    return build.coordinate(x.shape, x.rank + axis)


def _at(x: Node, axis: int, positions: Node, valid: Node | None = None) -> Node:
    """Some rows or columns of a matrix; a scalar position leaves a dimension of 1. They are 0 where not `valid`."""
    return build.take(build.leading(x, x.rank + axis), [positions], valid, inside=True)


def _substituted(a: Node, b: Node, unit_diagonal: bool) -> Node:
    """Each step finishes one row of the solution, and takes its share out of the rows below."""
    rows = _positions(b, _ROWS)

    def step(row: Node, x: Node) -> Sequence[Node]:
        column, solved = _at(a, _COLUMNS, row), _at(x, _ROWS, row)
        if not unit_diagonal:
            solved = solved / _at(column, _ROWS, row)
        below = x - build.select(rows > row, column, 0) * solved
        return [build.select(rows > row, below, build.select(build.equal(rows, row), solved, x))]

    return build.loop(0, b.shape[_ROWS], [b], step)[0]


def _in_blocks(a: Node, b: Node, length: int, unit_diagonal: bool) -> Node:
    batch = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"[: a.rank - 2]
    a = build.broadcast(a, (*b.shape[:_ROWS], length, length))
    axis = b.rank + _ROWS

    def step(block: Node, x: Node) -> Sequence[Node]:
        start = block * _BLOCK
        rows, columns = (build.along(build.span(start, _BLOCK), k, a.rank) for k in (axis, axis + 1))
        band = _at(a, _ROWS, rows, rows < length)
        earlier = build.select(_positions(a, _COLUMNS) < start, band, 0)
        known = build.strong_contract(f"{batch}ik,{batch}kj->{batch}ij", earlier, x, x.dtype)
        # Past the last row, the diagonal block goes on as the identity.
        corner = _at(band, _COLUMNS, columns, columns < length)
        corner = build.select(build.equal(rows, columns) & (rows >= length), 1, corner)
        solved = _substituted(corner, _at(b, _ROWS, rows, rows < length) - known, unit_diagonal)
        grown = build.put(build.leading(x, axis), [rows], solved, rows < length, inside=True)
        return [build.unleading(grown, axis)]

    return build.loop(0, -(-length // _BLOCK), [build.full(b.type, 0)], step)[0]


def _lower_solved(a: Node, b: Node, unit_diagonal: bool) -> Node:
    length = a.shape[_ROWS]
    if isinstance(length, int) and length > 2 * _BLOCK:
        return _in_blocks(a, b, length, unit_diagonal)
    return _substituted(a, b, unit_diagonal)


def _check(a: Node, b: Node, **flags: Any) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool | np.bool_):
            fail(f"{name} must be True or False, not {flag!r}")
    if a.rank < 2 or a.shape[_ROWS] != a.shape[_COLUMNS]:
        fail(f"solve_triangular needs a square matrix [..., N, N], but a is {a.type}")
    if not b.rank or b.shape[_ROWS if b.rank > 1 else 0] != a.shape[_ROWS]:
        fail(f"a is {a.type}, so b must be a vector or a matrix with as many rows, but it is {b.type}")
    if any(x != y and 1 not in (x, y) for x, y in zip(a.shape[:_ROWS][::-1], b.shape[:_ROWS][::-1])):
        fail(f"the leading axes of {a.type} and {b.type} do not broadcast")


def solve_triangular(a: Any, b: Any, lower: bool = True, unit_diagonal: bool = False) -> Tensor:
    """The `x` for which `a @ x` is `b`. Only one triangle of `a` is read, and with `unit_diagonal` not its diagonal.

    `a` is [..., N, N], and `b` is [..., N, M] or a vector. Leading axes broadcast.
    """
    a, b = tensor(a), tensor(b)
    _check(a.node, b.node, lower=lower, unit_diagonal=unit_diagonal)
    dtype = as_float(common_dtype(a, b))
    sides = a.node, build.unreduce(b.node, [1]) if b.ndim == 1 else b.node
    matrix, known = aligned(*(build.cast(side, accumulator(dtype)) for side in sides))
    known = build.broadcast(known, (*joint_shape([matrix.shape[:_ROWS], known.shape[:_ROWS]]), *known.shape[_ROWS:]))
    if lower:
        x = _lower_solved(matrix, known, unit_diagonal)
    else:
        matrix, known = flip(Tensor(matrix), (_ROWS, _COLUMNS)).node, flip(Tensor(known), _ROWS).node
        x = flip(Tensor(_lower_solved(matrix, known, unit_diagonal)), _ROWS).node
    return Tensor(build.cast(build.view(x, range(x.rank - 1)) if b.ndim == 1 else x, dtype))
