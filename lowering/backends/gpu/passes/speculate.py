"""Run a stage as if every number were finite, and run it again, as it was, wherever a result is not.

    grid tile:                              grid tile:  x = shortcuts(f); out[tile] = x; probe[tile] = sum(x * 0)
      out[tile] = f(...)          ->        grid tile:  if any(probe[tile] is NaN): out[tile] = f(...)

Each shortcut gives an element either its right value, up to rounding, or NaN or infinity. It is taken only where
`analysis.faults` proves that such a fault reaches a value that is probed.

- A contraction ignores its live masks. The strong zeros are then ordinary ones, and the loop has no branch.
- A weight that is masked by an exponent of -inf is not masked again.
- Vectors that scale or mask a block are multiplied together first, and leave the 16-bit operands of products.
  Where that could underflow, the vector is NaN.
- `exp(product * scale - top)` takes one multiply-add and `exp2`.

One more is exact for a positive scale, and the probe is NaN for any other: the maximum of `product * scale` is scaled
once it is found.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence

from lowering import build, ops
from lowering.analysis.exponents import growth, infinity
from lowering.analysis.faults import FaultFlow
from lowering.analysis.matrices import has_large_product, is_thin
from lowering.analysis.placement import Stage, may_not_end
from lowering.analysis.predicates import conjuncts
from lowering.analysis.rounding import operand_type
from lowering.ir.nodes import Node, Program, Region, buffer_of, constant, inputs, postorder
from lowering.ir.op import Fault
from lowering.ir.rewrite import Rewriter
from lowering.ir.shapes import varying
from lowering.ir.types import BOOL, F16, F32
from lowering.machine import Machine
from lowering.ops import control
from lowering.ops.access import access_shape, adds
from lowering.ops.reductions import reduces_by
from lowering.rewriting.cuts import common_rows, row_axis, some_rows
from lowering.rewriting.factors import factored, joined, with_bare_operands
from lowering.rewriting.nests import replay
from lowering.rewriting.pruning import Pruner
from lowering.rewriting.stages import Known, StageRewriter, Table, extents
from lowering.schedule.features import Work
from lowering.schedule.sites import Scheduler

_EXPONENTIALS = ops.EXP, ops.SIGMOID
_LOG2_E = math.log2(math.e)
_LARGEST_SHIFT = 2.0**12
"""Of an exponent that is scaled before the subtraction. Up to here, that changes a weight by under a thousandth."""
_LARGEST_DIVISOR = 2.0**60
"""That joins a scale. Its reciprocal is far from both ends of f32."""


class _Shortcuts(Rewriter):
    def __init__(
        self, known: Known, tolerances: Mapping[Node, Fault], machine: Machine, may_assume: bool = False
    ) -> None:
        super().__init__(known)
        self.tolerances, self.machine = tolerances, machine
        self.causes: dict[Node, Fault] = {}
        self.coordinates, self.may_assume = set(known.values()), may_assume
        self.assumed = build.const(True, BOOL)
        scaled = ((x.args[0], constant(x.args[1]) or 0) for x in tolerances if x.op is ops.MUL)
        self.units = {x: factor for x, factor in scaled if 2.0**-32 <= factor < 1 and tolerances[x] is Fault.NOT_FINITE}
        """The constant by which each of some values is scaled down."""

    def visit(self, node: Node) -> Node:
        new, tolerance = super().visit(node), self.tolerances.get(node, Fault.NONE)
        if not node.types or node.dtype is not F32 or new.op != node.op:
            return new
        if isinstance(new.op, ops.Contract):
            new = self.weights_rounded(node, new)
        if self.may_assume and reduces_by(new, ops.MAXIMUM) and new.args[0].op is ops.MUL:
            return self.scaled_last(new)
        ways = [(Fault.NAN, _without_live_masks), (Fault.NAN, lambda x: self.masked_once(node, x))]
        if self.machine.rounds_products:
            ways += [
                (Fault.NAN, lambda x: _fused_exponential(x, self.units.get(node, 1))),
                (Fault.NAN, _in_base_two),
                (Fault.NOT_FINITE, _with_factors_joined),
            ]
        for fault, shortcut in ways:
            if fault <= tolerance and (shorter := shortcut(new)) is not new:
                new, self.causes[node] = shorter, fault
        return new

    def scaled_last(self, top: Node) -> Node:
        """Rounding keeps the order of numbers, so the result has the same bits."""
        scale, product = sorted(top.args[0].args, key=lambda arg: arg.rank)
        is_fixed = not scale.rank and scale.free <= self.coordinates and not any(x.regions for x in postorder([scale]))
        if not is_fixed or not isinstance(product.op, ops.Contract) or (constant(scale) or 1) < 0:
            return top
        self.assumed = self.assumed & (scale > 0) & (scale < math.inf)
        return build.emit(top.op, product) * scale

    def masked_once(self, old: Node, new: Node) -> Node:
        """Leaves out the conditions of a mask where the value is 0 without them."""
        if old.op is not ops.SELECT or constant(old.args[2]) != 0 or old.args[1].shape != old.shape or is_thin(old):
            return new
        parts = conjuncts(old.args[0])
        kept = [part for part in parts if not _vanishes(old.args[1], part)]
        mask = functools.reduce(operator.and_, self.all(kept), build.const(True, BOOL))
        return new if kept == parts else build.select(mask, self(old.args[1]), 0)

    def weights_rounded(self, old: Node, new: Node) -> Node:
        """After the shortcuts, it could no longer be proved that f16 has the range for these weights."""
        may_round = self.machine.multiplies_f16 and self.machine.rounds_products
        if not may_round or operand_type(old, [F16], exact=False) != (F16, False):
            return new
        return build.emit(new.op, *(build.cast(x, F16) for x in new.args[:2]), *new.args[2:])


def _is_masked_exponent(x: Node) -> bool:
    return x.op is ops.SELECT and constant(x.args[2]) == -math.inf


def _vanishes(x: Node, mask: Node) -> bool:
    """Whether a value is 0 or NaN wherever the mask is false, as is a multiple of `exp(select(mask, s, -inf) - m)`."""
    factors = postorder([x], lambda node: node.args if node.op is ops.MUL else ())
    return any(growth(own) and infinity(own.args[0], mask) < 0 for own in factors)


def _without_live_masks(x: Node) -> Node:
    return build.contract(x.op.spec, x.args[0], x.args[1], x.dtype) if isinstance(x.op, ops.Contract) else x


def _with_factors_joined(x: Node) -> Node:
    if isinstance(x.op, ops.Contract):
        return with_bare_operands(x)
    return build.cast(factored(x).node, F32) if x.op in (ops.MUL, ops.SELECT) else x


def _scaled(x: Node, scale: Node) -> tuple[Node, Node]:
    """A block, and the scale joined with the vectors and scalars that multiply it and the constants that divide it."""
    if x.op is ops.MUL and any(map(is_thin, x.args)) and not is_thin(x):
        block, factor = sorted(x.args, key=is_thin)
        return _scaled(block, joined(scale, factor))
    if x.op is ops.DIV and 1 / _LARGEST_DIVISOR <= abs(constant(x.args[1]) or 0) <= _LARGEST_DIVISOR:
        return _scaled(x.args[0], scale / x.args[1] if constant(scale) else joined(scale, 1 / x.args[1]))
    return x, scale


def _in_base_two(x: Node) -> Node:
    """The change of base joins a scale that the argument has anyway."""
    if x.op not in _EXPONENTIALS or is_thin(x):
        return x
    block, scale = _scaled(x.args[0], build.const(_LOG2_E if x.op is ops.EXP else -_LOG2_E, F32))
    if block is x.args[0] or scale.rank:
        return x
    return ops.EXP2(block * scale) if x.op is ops.EXP else 1 / (1 + ops.EXP2(block * scale))


def _fused_exponential(x: Node, unit: float) -> Node:
    """Only of a product, whose own rounding is as large as what this adds.

    The `unit` that will scale it goes into the exponent. Its reciprocal stays outside, where the two cancel.
    """
    if x.op not in (ops.EXP, ops.EXP2) or x.args[0].op is not ops.SUB or not is_thin(top := x.args[0].args[1]):
        return x
    base = _LOG2_E if x.op is ops.EXP else 1.0
    exponent, change = x.args[0].args[0], build.const(base, F32)
    product, scale = _scaled(exponent.args[1] if _is_masked_exponent(exponent) else exponent, change)
    if not isinstance(product.op, ops.Contract) or is_thin(product) or not is_thin(scale):
        return x
    shift = build.select(ops.ABS(top) <= _LARGEST_SHIFT, top * -base + math.log2(unit), math.nan)
    fused = ops.FMA(exponent, change, shift) if _is_masked_exponent(exponent) else ops.FMA(product, scale, shift)
    return ops.EXP2(fused) * (1 / unit)


class _Unmarked(Rewriter):
    """The blocks of a second attempt are not counted."""

    def control(self, node: Node) -> Sequence[Node]:
        op = node.op
        if isinstance(op, ops.Loop | ops.If):
            op = dataclasses.replace(op, blocks=None)
        if isinstance(op, ops.Loop):
            op = dataclasses.replace(op, chunks=None)
        return build.control(op, self.all(node.args), [self.body(region) for region in node.regions])


def _can_be_repeated(stage: Stage) -> bool:
    """Whether it only stores, and each buffer is either overwritten or added to."""
    effects = stage.body.effects
    if not all(isinstance(own.op, ops.Store) and (adds(own) or own.op.combine is None) for own in effects):
        return False
    summed, overwritten = ({buffer_of(own) for own in effects if adds(own) == way} for way in (True, False))
    return summed.isdisjoint(overwritten) and not any(map(may_not_end, effects))


def _probe(x: Node, fault: Fault, by_row: bool) -> Node:
    """A sum that is NaN just if an element has the fault."""
    terms = build.cast(x, F32) * 0 if fault is Fault.NOT_FINITE else ops.ABS(build.cast(x, F32))
    kept = row_axis(x.shape) if by_row else None
    return build.reduce(terms, ops.ADD, [axis for axis in range(x.rank) if axis != kept])


def _is_sound(probe: Node, store: Node) -> Node:
    """For each element that the store writes."""
    shape = access_shape(store)
    probe = build.along(probe, varying(shape)[0], len(shape)) if probe.rank else probe
    return build.equal(probe, probe)


def _written(store: Node, value: Node, valid: Node) -> Node:
    return build.broadcast(build.select(valid, value, 0), access_shape(store))


def _in_small_parts(stores: Sequence[Node], rows: int) -> None:
    """A few rows at a time, so that the room which a second attempt needs sets no limit to the tiles of the first."""
    parts, rest = divmod(common_rows(list(map(access_shape, stores))), rows)
    part = control.counter(build.index(0), build.index(parts))
    part.name = "part"
    cut = None if rest or parts < 2 else some_rows(stores, part * rows, rows)
    if cut is None:
        return replay(stores)
    body = Region((part,), cut.effects, ())
    build.parallel(0, parts, Pruner(body).body(body))


class _Speculation(StageRewriter):
    def __init__(self, plan: Program, scheduler: Scheduler, least_work: int) -> None:
        super().__init__(plan)
        self.machine, self.fewest_rows, self.least_work = scheduler.machine, scheduler.blocking.alignment, least_work

    def rewrite(self, stage: Stage) -> None:
        if not _can_be_repeated(stage) or not has_large_product(stage.body.roots, self.machine.matrix_rows):
            return self.keep(stage)
        if Work(stage.loops[:1]).total < self.least_work:
            return self.keep(stage)
        flow, stores = FaultFlow(stage.body), stage.body.effects
        watched = self.watched(stage, flow)
        tolerances = flow.tolerances(watched)
        trial = _Shortcuts({}, tolerances, self.machine)
        trial.all(store.args[0] for store in stores)
        if not any(isinstance(node.op, ops.Contract) or node.op in _EXPONENTIALS for node in trial.causes):
            return self.keep(stage)

        faults = {x: flow.fault_in(x, trial.causes, watched) for x in watched}
        faults |= {x: flow.fault_in(x.args[0], trial.causes, watched) for x in stores if x.args[0] not in watched}
        probed = {x: fault for x, fault in faults.items() if fault}
        shapes = [access_shape(x) if x.effect else x.shape for x in (*probed, *filter(adds, stores))]
        rows = [common_rows(shapes)] if common_rows(shapes) else []
        table = self.table("probe", F32, (*extents(stage.coordinates), *rows))

        # A second attempt could not undo a store to the wrong place.
        places = postorder(arg for store in stores for arg in store.args[1:])
        may_assume = self.machine.rounds_products and not any(isinstance(own.op, ops.Contract) for own in places)

        def place(known: Known) -> list[Node]:
            return [*known.values(), *(build.span(0, length) for length in rows)]

        def first(known: Known) -> None:
            fast = _Shortcuts(known, tolerances, self.machine, may_assume)
            fast.all(store.args[0] for store in stores)
            values = {x: _written(x, *fast.all(x.args[:2])) if x.effect else fast(x) for x in probed}
            probe = functools.reduce(operator.add, (_probe(values[x], probed[x], bool(rows)) for x in probed))
            probe = build.select(fast.assumed, probe, math.nan)
            for store in stores:
                value, *rest = fast.all(store.args)
                build.restate(store, [build.select(_is_sound(probe, store), value, 0) if adds(store) else value, *rest])
            table.store(place(known), probe)

        self.notes.append("a stage takes shortcuts that need finite numbers, and the next repeats what they spoil")
        self.launch(stage.coordinates, first)
        self.launch(stage.coordinates, lambda known: self.second(stores, known, table, place(known)), is_cold=True)

    def watched(self, stage: Stage, flow: FaultFlow) -> list[Node]:
        """The results of loops whose faults might not reach a store. A sum into memory must show its own faults."""
        stores = stage.body.effects
        if any(map(adds, stores)):
            return []
        tolerances = flow.tolerances()
        after_loops = postorder(stores, lambda node: () if isinstance(node.op, ops.Result) else inputs(node))
        results = (node for node in after_loops if isinstance(node.op, ops.Result) and node.dtype is F32)
        return [node for node in results if tolerances[node] < Fault.NOT_FINITE]

    def second(self, stores: Sequence[Node], known: Known, table: Table, place: Sequence[Node]) -> None:
        probe = table.load(place)

        def at_once() -> None:
            careful = _Unmarked(known)
            for store in stores:
                value, valid, *indices = careful.all(store.args)
                build.restate(store, [value, valid & ~_is_sound(probe, store) if adds(store) else valid, *indices])

        def again() -> None:
            _in_small_parts(build.region((), at_once).effects, self.fewest_rows)

        build.branch(build.reduce(build.equal(probe, probe), ops.AND), lambda: None, again, ops.If(likely=True))


def speculate(program: Program, scheduler: Scheduler, least_work: int) -> Program:
    return _Speculation(program, scheduler, least_work).run()
