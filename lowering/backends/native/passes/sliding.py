"""Reduce a window that slides along a line by doubling, so that neighbouring windows share their work.

    max(x[i + k] for k in range(6))      ->      twos[i] = max(x[i], x[i + 1]);  fours[i] = max(twos[i], twos[i + 2])
                                                 max(fours[i], twos[i + 4])

Each result still combines just the terms of its window, so only their order changes. Nothing is subtracted.

Windows that start several elements apart would shuffle each term. The line is dealt out into its *phases* once instead.

    x[2 * i + k]      ->      phases[p, i] = x[2 * i + p];  phases[k % 2, i + k // 2]
"""

from __future__ import annotations

import functools
import itertools

from lowering import build, ops
from lowering.analysis.exponents import sums_in_exponents
from lowering.analysis.work import estimate
from lowering.ir.nodes import Node, Program, buffer_of, constant, postorder
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.ir.shapes import varying
from lowering.ir.types import INDEX, Dim
from lowering.ops.access import access
from lowering.rewriting.nests import nodes_with
from lowering.simplify.linear import affine
from lowering.thresholds import VECTOR


def _on_line(terms: Node, along: int, window: int, length: Dim) -> Node | None:
    """Terms that depend on two axes only through the sum of their places, at so many such sums."""

    @functools.cache
    def moved(node: Node) -> Node | None:
        if {along, window}.isdisjoint(varying(node.shape)):
            return node
        if isinstance(node.op, ops.Load) and not node.effect and constant(access(node)[0]) is True:
            return rebuilt(node)
        if node.dtype is INDEX and (pattern := affine(node)) and pattern.steps == {along: 1, window: 1}:
            return pattern.base.node() + build.along(build.span(0, length), along, node.rank)
        return rebuilt(node) if isinstance(node.op, ops.Elementwise) else None

    def rebuilt(node: Node) -> Node | None:
        args = [own for own in map(moved, node.args) if own is not None]
        return build.emit(node.op, *args) if len(args) == len(node.args) else None

    return moved(terms)


def _on_lines(total: Node, terms: Node) -> tuple[Node, list[tuple[int, int]]]:
    """The terms without their repeats; and each axis along which windows slide, with that of a window's terms."""
    op, shape, found = total.op_as(ops.Reduce), terms.shape, list[tuple[int, int]]()
    if op.combine is ops.MUL or total.dtype.is_narrow:  # a product might overflow in another order
        return terms, found
    windows = [k for k in op.axes if isinstance(shape[k], int) and 2 * estimate(shape[k]) >= VECTOR]
    lines = [k for k in varying(shape) if k not in op.axes and estimate(shape[k]) >= VECTOR]
    for along, window in itertools.product(lines, windows):
        length = build.dim(build.index(shape[along]) + estimate(shape[window]) - 1)
        line = (
            None
            if any(along == own or window == other for own, other in found)
            else _on_line(terms, along, window, length)
        )
        if line is not None and along in varying(line.shape):
            terms, found = line, [*found, (along, window)]
    return terms, found


def _by_doubling(runs: Node, combine: ops.Function, axis: int, count: Dim, width: int) -> Node:
    def shifted(x: Node, start: int, more: int) -> Node:
        return build.take_along(x, axis, build.span(start, build.dim(build.index(count) + more)))

    parts = []
    for run in (1 << level for level in range(width.bit_length())):
        if width & run:
            parts.append(shifted(runs, width % run, 0))
        if 2 * run <= width:
            runs = combine(*(shifted(runs, start, width - 2 * run) for start in (0, run)))
    return functools.reduce(combine, parts)


def _from_phases(load: Node) -> Node | None:
    if not isinstance(load.op, ops.Load) or load.effect or not load.rank or constant(access(load)[0]) is not True:
        return None
    *rows, last = access(load)[1]
    if (pattern := affine(last)) is None or len(pattern.steps) != 2:
        return None
    window, along = sorted(pattern.steps, key=pattern.steps.__getitem__)
    step, width, rank = pattern.steps[along], load.shape[window], load.rank
    is_shared = pattern.steps[window] == 1 < step and isinstance(width, int) and width > 2 * step
    if (
        not is_shared
        or estimate(load.shape[along]) < VECTOR
        or any({along, window} & {*varying(x.shape)} for x in rows)
    ):
        return None
    length = build.dim(build.index(load.shape[along]) + (estimate(width) - 1) // step)
    starts, phases = build.along(build.span(0, length), along, rank), build.along(build.span(0, step), window, rank)
    line = build.load(buffer_of(load), [*rows, pattern.base.node() + starts * step + phases])
    turned = build.view(line, (window, along, *(None if k in (window, along) else k for k in range(rank))))
    term, start = (build.coordinate(load.shape, axis) for axis in (window, along))
    return build.take(turned, [term % step, start + term // step], inside=True)


def slide_windows(program: Program) -> Program:
    """A score keeps its order, since another plan must find the same bits."""

    def rule(new: Rewriter, node: Node) -> Node | None:
        if node in strided:
            return _from_phases(Rewriter.visit(new, node))
        if node not in windows:
            return None
        op, terms = node.op_as(ops.Reduce), new(node.args[0])
        totals, axes = _on_lines(node, terms)
        for along, window in axes:
            totals = _by_doubling(totals, op.combine, along, terms.shape[along], estimate(terms.shape[window]))
        return build.reduce(totals, op.combine, op.axes)

    windows = {node for node in nodes_with(program, ops.Reduce) if _on_lines(node, node.args[0])[1]}
    windows -= sums_in_exponents(program) if windows else set()
    terms = (x.args[0] for x in nodes_with(program, ops.Reduce))
    parts = postorder(terms, lambda x: x.args if isinstance(x.op, ops.Elementwise) else ())
    strided = {node for node in parts if _from_phases(node) is not None}
    return ByRule(rule).program(program) if windows or strided else program
