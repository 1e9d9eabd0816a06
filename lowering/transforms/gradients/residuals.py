"""What the forward program keeps for the backward one: the final summaries of its folds, what it read back from memory
that it wrote, and the sums and products that cost less to keep than to compute again.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Sequence

from lowering import build, ops
from lowering.analysis.digits import Unseen
from lowering.analysis.placement import certain
from lowering.analysis.work import elements
from lowering.decisions import Choices
from lowering.errors import Unsupported, require
from lowering.ir.intervals import fits_32_bits
from lowering.ir.nodes import Node, Program, Region, buffer_of, buffers, constant, count_uses, inputs, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import BOOL, F32, I32, INDEX
from lowering.ops import control
from lowering.ops.dynamic import buffer_for, is_fixed, true_shape
from lowering.passes.pipeline import without_machine
from lowering.rewriting.cuts import linear_arguments
from lowering.rewriting.materialise import Home, Place, place_of
from lowering.rewriting.nests import Level, counters_of
from lowering.schedule.sites import Site
from lowering.schedule.space.storing import ANY_MACHINE, is_worth_storing, room
from lowering.thresholds import CACHED
from lowering.transforms.gradients.cotangents import new_name


def _pays(node: Node) -> bool:
    """Whether a sum or product is better kept. The backward pass is taken to need its operands anyway."""
    work = elements(node.op.domain(node))
    operations, terms = (0, work) if isinstance(node.op, ops.Contract) else (work, 0)
    return is_worth_storing(ANY_MACHINE, elements(node.shape) * node.dtype.bytes, 2, operations, terms, launches=1)


def _is_mean(quotient: Node) -> bool:
    total = quotient.args[0]
    return quotient.type == total.type and quotient.free == total.free


def _is_spread(node: Node, needed: Collection[Node]) -> bool:
    """Whether a larger value is computed from it. Any other sum has a cotangent that does not need it."""
    larger = (x for x in needed if x.types and not x.regions and elements(x.shape) > elements(node.shape))
    return node in postorder(larger, inputs)


def _passes_on(node: Node) -> bool:
    """Whether its derivative needs none of its arguments."""
    is_scaled = node.op in (ops.MUL, ops.DIV) and constant(node.args[1]) is not None
    return is_scaled or isinstance(node.op, ops.Store | ops.Cast) or bool(linear_arguments(node))


def _is_long_sum(node: Node) -> bool:
    """Whether it runs down columns, or along more than a cache holds. No tile of rows can compute it on its way."""
    if not isinstance(node.op, ops.Reduce) or node.op.combine is not ops.ADD:
        return False
    return 0 in node.op.axes or elements(node.op.domain(node)) > CACHED * elements(node.shape)


def _guesses(program: Program) -> dict[Node, bool]:
    """The whole values that may be kept or computed again, each with whether it is better kept.

    They are the long sums and the products that some derivative needs the value of. Those outlive the call, so only its
    largest array earns room.
    """
    most = room([max((buffer.size for buffer in (*program.inputs, *program.outputs)), default=0)])
    needed = certain(program.body)

    def is_whole(node: Node) -> bool:
        return node in needed and not node.free and node.dtype is F32 and all(map(is_fixed, node.shape))

    used = [arg for node in needed if not node.regions and not _passes_on(node) for arg in node.args]
    values = dict.fromkeys(postorder(used, lambda x: () if x.regions else x.args))
    sums = (x for x in needed if _is_long_sum(x) and is_whole(x))
    guesses = {x: _pays(x) for x in sums if _is_spread(x, needed) or (x in values and _pays(x))}
    products = (x for x in values if isinstance(x.op, ops.Contract))
    return guesses | {x: _pays(x) and elements(x.shape) <= most for x in products if is_whole(x)}


def _site(node: Node) -> Site:
    what = "product" if isinstance(node.op, ops.Contract) else "sum"
    subject = f"the {what}" + f" '{node.name}'" * bool(node.name) + f" at {node.source}" * bool(node.source)
    return Site.of("residual", subject, buffers([node]), node.shape)


def _field(node: Node) -> str:
    return control.fields(node.args[0])[node.op.index] if isinstance(node.op, ops.Result) else buffer_of(node).name


def _place(node: Node, nest: Sequence[Level | None], region: Region) -> Place | None:
    """Of a fold's final summary, or of a load of memory that may change. None for any other value."""
    levels = [level for level in nest if level is not None]
    if len(levels) < len(nest):
        return None
    if isinstance(node.op, ops.Load) and node in region.effects:
        return place_of(node.shape, counters_of(levels), levels)
    is_summary = isinstance(node.op, ops.Result) and isinstance(node.args[0].op, ops.Fold)
    if not is_summary or not all(level.op.parallel for level in levels):
        return None
    # JAX may hold no 64-bit arrays, and an index is cheap to find again.
    is_wide = node.dtype.bits == 64 and not node.dtype.is_float and not fits_32_bits(node)
    return None if is_wide else place_of(node.shape, node.free, levels)


class Residuals:
    def __init__(self, program: Program, forced: Choices) -> None:
        scheduler, guesses = without_machine(forced), {} if program.temporaries else _guesses(program)
        kept = [node for node, guess in guesses.items() if scheduler.agrees(_site(node), guess, about=node)]
        self.schedule = scheduler.schedule
        misfit = self.schedule.misfit(forced, "this gradient")
        require(misfit is None, f"{program.name}: the schedule does not fit, since {misfit}")
        self.saved: dict[Node, Home] = {}
        self.stored: defaultdict[Region, dict[Node, Node]] = defaultdict(dict)
        """What each region stores last, and the condition of the one iteration that does."""
        self.names = {buffer.name for buffer in (*program.inputs, *program.outputs, *program.temporaries)}
        self.elsewhere: set[Node] = set()
        """Saved in one branch, and needed in another that may run without it. They are computed again."""
        self.uses = count_uses(program.body)
        self.find(program.body, (), frozenset())
        self.saved = {node: own for node, own in self.saved.items() if node not in self.elsewhere}
        self.sums = [x for x in kept if isinstance(x.op, ops.Reduce) and _is_spread(x, certain(program.body))]
        """They are stored first, and the forward program reads them back."""
        self.stored[program.body] |= {node: build.const(True, BOOL) for node in kept if node not in self.sums}
        for node in kept:
            self.save(node, node.name or "sum", place_of(node.shape, node.free, ()))
        staged = dict.fromkeys(x.home for x in program.temporaries if not x.writable)
        self.copies = {
            x: dataclasses.replace(x, name=new_name("saved_" + x.name, self.names), initial=None)
            for x in staged
            if x in program.outputs
        }
        """Of the outputs that are read again, as a forward pass's residuals are. The backward pass gets no outputs."""
        self.buffers = [*(self.copies.get(x, x) for x in staged), *(own.buffer for own in self.saved.values())]
        self.forward = _Saver(self, program.body).program(program, outputs=(*program.outputs, *self.buffers))

    def find(self, region: Region, nest: Sequence[Level | None], around: frozenset[Node]) -> None:
        """`around` is what the regions around this one have saved. None in the nest stands for a `while`."""
        nodes: list[Node] = []
        for own in certain(region):
            nodes += build.results_as_they_are(own) if isinstance(own.op, ops.Fold) else [own]
        # A sum that is only divided is kept as that mean, which may be finite where the sum is not.
        means = {x.args[0]: x for x in nodes if x.op is ops.DIV and self.uses[x.args[0]] == 1 and _is_mean(x)}
        self.elsewhere.update(node for node in nodes if node in self.saved and node not in around)
        for found in nodes:
            node = found if found.effect else means.get(found, found)
            if node not in self.saved and (place := _place(found, nest, region)):
                self.save(node, _field(found), place)
                self.stored[region][node] = place.once_in(list(filter(None, nest)))
        for effect in region.effects:
            level = Level.of(effect) if isinstance(effect.op, ops.Iteration) else None
            for inner in effect.regions:
                inside = nest if isinstance(effect.op, ops.If) else [*nest, level]
                self.find(inner, inside, around.union(self.stored[region]))

    def save(self, node: Node, field: str, place: Place | None) -> None:
        name = new_name("saved_" + (field.replace(".", "_") or "summary"), self.names)
        if place is not None:
            buffer = buffer_for(name, I32 if node.dtype is INDEX else node.dtype, place.shape, True, Unseen)
            self.saved[node] = Home(buffer, place, node.type)


class _Saver(Rewriter):
    def __init__(self, residuals: Residuals, body: Region) -> None:
        super().__init__()
        self.residuals, self.top = residuals, body

    def effects(self, region: Region) -> None:
        homes = self.residuals.saved
        for node in self.residuals.sums if region is self.top else ():
            homes[node].store(self(node))
            self.memo[node] = homes[node].load()
        super().effects(region)
        for node, once in self.residuals.stored[region].items():
            if node in homes:
                homes[node].store(self(node), self, self(once))
        for output, copy in self.residuals.copies.items() if region is self.top else ():
            whole = build.coordinates(true_shape(output))
            build.store(copy, whole, build.load(output.finished(), whole))


class PrimalValues(Rewriter):
    """The forward program's values, as the backward program gets them: with no effects, and from the residuals."""

    def __init__(self, residuals: Residuals, program: Program) -> None:
        super().__init__()
        self.saved = residuals.saved
        self.inputs = {b: dataclasses.replace(b, writable=False, initial=None) for b in residuals.buffers}
        self.inputs |= {output: self.inputs[copy] for output, copy in residuals.copies.items()}

    def rebuilds(self, effect: Node) -> bool:
        return True

    def effects(self, region: Region) -> None:
        """Values are rebuilt when they are asked for."""

    def visit(self, node: Node) -> Node:
        if node in self.saved:
            return self.saved[node].load(self, self.inputs[self.saved[node].buffer])
        if isinstance(node.op, ops.Load) and node.effect:
            problem = f"cannot differentiate this read of '{buffer_of(node).name}' in an unbounded loop"
            raise Unsupported(f"{problem}: carry it in a variable", node.source)
        if isinstance(node.op, ops.Load) and buffer_of(node).home in self.inputs:
            return self.remake(node, self.all(node.args), ops.Load(self.inputs[buffer_of(node).home]))
        return super().visit(node)
