"""The two primitives with several results that a kernel takes: `top_k`, as a fold, and `scan`, as a loop."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from intent.importing.flows import places_of
from intent.importing.graph import Equation, Graph, Value, is_float
from intent.importing.indexing import picked, with_derivative_of
from intent.importing.nans import Watched
from intent.importing.primitives import Importer
from intent.importing.ties import Ties
from intent.importing.types import NotImportable, dtype_of
from intent.language.ordering import selected
from lowering import build, ops
from lowering.analysis.work import elements, estimate
from lowering.ir.nodes import Node, Region, constant
from lowering.ir.rewrite import Rewriter, substitute
from lowering.ir.types import F64, I32, I64, INDEX, Buffer, Type, accumulator
from lowering.jax_internals import scan_counts
from lowering.rewriting.cuts import cuts
from lowering.rewriting.pruning import Pruner
from lowering.rewriting.slicing import Slicer
from lowering.schedule.space.axes import is_free
from lowering.thresholds import MOST_CARRIED, MOST_COUNTED, SHORT_AXIS

_LOSING_ZEROS = frozenset({"add", "sub", "exp", "dot_general", "reduce_sum"})


def _flipped(bits: Node) -> Node:
    """Between the bits of floats and integers in the same total order, which is `top_k`'s."""
    return build.select(bits < 0, bits ^ bits.dtype.limits[1], bits)


def _top_k(x: Node, k: int, axis: int, **_: Any) -> list[Node]:
    """The values are those that were ranked. Only their derivatives are computed from the picked elements."""
    if k > MOST_COUNTED or x.dtype.kind not in ("float", "signed"):
        raise NotImportable(f"a kernel picks at most {MOST_COUNTED}, and only signed numbers")
    order = [*(own for own in range(x.rank) if own != axis), axis]
    x, wide, whole = build.view(x, order), accumulator(x.dtype), I64 if x.dtype in (F64, I64) else I32
    if x.dtype.is_float:
        keys, places = selected(~_flipped(build.bitcast(build.cast(ops.STOP_GRADIENT(x), wide), whole)), k)
        last = build.maximum(build.minimum(build.cast(places, INDEX), build.index(x.shape[-1]) - 1), 0)
        picks = [*(build.coordinate(places.shape, own) for own in range(x.rank - 1)), last]
        values = with_derivative_of(picked(x, picks, x.rank), build.cast(build.bitcast(_flipped(~keys), wide), x.dtype))
    else:
        keys, places = selected(~build.cast(x, whole), k)
        values = build.cast(~keys, x.dtype)
    return [build.view(own, map(order.index, range(x.rank))) for own in (values, places)]


def _is_masked_product(x: Value) -> bool:
    """Whether the zeros of one can reach it. XLA gives those either sign, by which `top_k` would order them."""
    pending, seen = [(x, False)], set()
    while pending:
        value, is_factor = own = pending.pop()
        if is_factor and value.aval.dtype == bool:
            return True
        if own not in seen and is_float(value) and value.maker and value.maker.name not in _LOSING_ZEROS:
            seen.add(own)
            is_factor = value.maker.name == "mul" or (is_factor and len(value.maker.operands) == 1)
            pending += [(operand, is_factor) for operand in value.maker.operands]
    return False


class RegionImporter(Importer):
    """A scan's results are parameters, for which `store` puts in each step's values."""

    scan: Equation | None = None

    def equation(self, equation: Equation, result: Value, args: Sequence[Node], shape: Any) -> Node:
        if equation.name == "top_k":
            if _is_masked_product(equation.operands[0]):
                raise NotImportable("'top_k' could tell the signs of a mask's zeros: mask with where")
            found = _top_k(args[0], **equation.params)
        elif equation.name == "scan":
            if self.scan:
                raise NotImportable("it needs two scans")
            self.scan, found = equation, [build.param(Type(dtype_of(x.aval.dtype), x.shape)) for x in equation.results]
        else:
            return super().equation(equation, result, args, shape)
        self.nodes.update(zip(equation.results, found))
        return self.nodes[result]

    def store(self, results: Sequence[Node], buffers: Sequence[Buffer]) -> None:
        def stores() -> None:
            whole = dict(zip(buffers, results))
            for buffer, y in self.scanned(self.scan, whole) if self.scan else whole.items():
                build.store(buffer, places_of(buffer), y)

        return _in_tiles(build.region((), stores)) if self.scan else stores()

    def scanned(self, scan: Equation, results: Mapping[Buffer, Node]) -> list[tuple[Buffer, Node]]:
        """Stores those that run along its steps, and gives the rest."""
        body, length = Graph.of(scan.params["jaxpr"]), scan.params["length"]
        constants, carried = scan_counts(scan.params)
        operands, made = [self.nodes[x] for x in scan.operands], [self.nodes[x] for x in scan.results]
        stacked = [(own, 0) for own in made[carried:]]
        is_watched = not self.watched.anywhere.isdisjoint([*scan.operands, *scan.results])
        watched = Watched(*[{x for own in body.equations for x in own.results}] * 2) if is_watched else None
        if Ties(body).comparisons or body.captured():
            raise NotImportable("its scan compares a sum with itself, or holds an array")

        def steps_along(y: Node) -> int | None:
            reached = (Slicer(build.span(0, own), [(y, k)]).reached for k, own in enumerate(y.shape))
            return next((k for k, own in enumerate(reached) if own.keys() & stacked), None)

        axes = {buffer: axis for buffer, y in results.items() if (axis := steps_along(y)) is not None}

        def step(count: Node, *carry: Node) -> list[Node]:
            now = build.span(length - 1 - count if scan.params["reverse"] else count, 1)
            parts = [Slicer(now, [(x, 0)]).cut(x, 0) for x in operands[constants + carried :]]
            inputs = [*operands[:constants], *carry, *(build.view(x, range(1, x.rank)) for x in parts)]
            outputs = list(map(Importer(dict(zip(body.inputs, inputs)).get, watched=watched), body.outputs))
            known = {slot: build.unreduce(y, [0]) for slot, y in zip(stacked, outputs[carried:])}
            for buffer, axis in axes.items():
                y = Slicer(now, [(results[buffer], axis)], known).cut(results[buffer], axis)
                places = places_of(buffer)
                places[axis] = build.along(now, axis, y.rank)
                build.store(buffer, places, _free_of(y, made))
            return outputs[:carried]

        last = dict(zip(made, build.loop(0, length, operands[constants : constants + carried], step)))
        return [(own, _free_of(substitute([y], last)[0], made)) for own, y in results.items() if own not in axes]


class _InRuns(Rewriter):
    """A loop over runs of steps. Its gradient tapes the start of each run, and then one run's steps at a time."""

    def control(self, node: Node) -> Sequence[Node]:
        if not isinstance(node.op, ops.Loop) or constant(node.args[0]) != 0:
            return super().control(node)
        steps = math.isqrt(length := constant(node.args[1]))

        def run(count: Node, *carry: Node) -> Sequence[Node]:
            def step(place: Node, *carry: Node) -> Sequence[Node]:
                return self.inline(node.regions[0], [count * steps + place, *carry])

            return build.loop(0, build.minimum(length - count * steps, steps), carry, step)

        return build.loop(0, -(-length // steps), self.all(node.args[2:]), run)


def _in_tiles(region: Region) -> None:
    """Cuts a loop's states before its gradient is taken, which tapes them as they are."""
    shapes = [own.shape for effect in region.effects if effect.regions for own in effect.types]
    size = max(map(elements, shapes), default=0)
    if size <= MOST_CARRIED and all(estimate(own) <= SHORT_AXIS for shape in shapes for own in shape):
        _InRuns().inline(region, [])
        return
    for cut in filter(is_free, cuts(region.effects, ())):
        length = estimate(cut.length)
        most = min(SHORT_AXIS, max(length * MOST_CARRIED // int(size), 1))
        if (tile := next(own for own in range(most, 0, -1) if not length % own)) < length:
            part = functools.partial(_part, cut.region, tile)
            build.parallel(0, length // tile, part)
            return
    raise NotImportable("its scan's state cannot be cut into tiles")


def _part(region: Region, tile: int, count: Node) -> None:
    _in_tiles(build.region((), lambda: Pruner(region).inline(region, [count * tile, build.index(tile)])))


def _free_of(y: Node, params: Sequence[Node]) -> Node:
    if not y.free.isdisjoint(params):
        raise NotImportable("it needs the states of several steps of a scan at once")
    return y
