"""What the forward program keeps for the backward one: the final summaries of its folds, what it read back from memory
that it wrote, and the sums and products that cost less to keep than to compute again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from lowering import build, ops
from lowering.analysis.digits import Unseen
from lowering.analysis.placement import certain
from lowering.analysis.work import Work, estimate
from lowering.errors import Unsupported
from lowering.ir.intervals import fits_32_bits
from lowering.ir.nodes import Node, Program, Region, buffer_of, constant, count_uses, inputs, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import F32, I32, INDEX, Buffer
from lowering.ops import control
from lowering.rewriting.cuts import linear_arguments
from lowering.rewriting.nests import Level, StagedPlace, first_iteration, place_of

_MANY_TERMS, _LONG_COLUMN, _DEEP = 1 << 20, 64, 256


@dataclass(frozen=True)
class Saved:
    buffer: Buffer
    place: StagedPlace
    once: Node
    """True in the one iteration that stores it."""


def _is_a_pass_of_its_own(node: Node) -> bool:
    """Whether it is a sum that no tile of rows can compute again on its way."""
    if not isinstance(node.op, ops.Reduce) or node.op.combine is not ops.ADD or node.dtype is not F32 or node.free:
        return False
    shape = node.args[0].shape
    is_large = all(isinstance(length, int) for length in shape) and Work(()).elements(shape) >= _MANY_TERMS
    return is_large and 0 in node.op.axes and estimate(shape[0]) >= _LONG_COLUMN


def _is_mean(quotient: Node) -> bool:
    total = quotient.args[0]
    return quotient.type == total.type and quotient.free == total.free


def _sums_to_keep(body: Region) -> list[Node]:
    """Only those from which something large is computed: the others have cotangents that do not need them."""
    needed = certain(body)
    large = [x for x in needed if x.types and not x.regions and Work(()).elements(x.shape) >= _MANY_TERMS]
    return [node for node in postorder(large, inputs) if node in needed and _is_a_pass_of_its_own(node)]


def _products_to_keep(program: Program) -> list[Node]:
    """Deep ones that are little larger than an argument or a result, and that some derivative needs the value of."""
    most = 2 * max((buffer.size for buffer in (*program.inputs, *program.outputs)), default=0)
    needed, work = certain(program.body), Work(())

    def pays(node: Node) -> bool:
        if not isinstance(node.op, ops.Contract) or node.free or node.dtype is not F32 or node not in needed:
            return False
        size, terms = work.elements(node.shape), work.elements(node.op.domain(node))
        is_fixed = all(isinstance(length, int) for length in node.shape)
        return is_fixed and size <= most and terms >= max(_DEEP * size, _MANY_TERMS)

    def passes_on(node: Node) -> bool:
        """Whether its derivative needs none of its arguments."""
        is_scaled = node.op in (ops.MUL, ops.DIV) and constant(node.args[1]) is not None
        return is_scaled or isinstance(node.op, ops.Store | ops.Cast) or bool(linear_arguments(node))

    used = [arg for node in needed if not node.regions and not passes_on(node) for arg in node.args]
    return list(filter(pays, postorder(used, lambda node: () if node.regions else node.args)))


class Residuals:
    def __init__(self, program: Program) -> None:
        self.saved: dict[Node, Saved] = {}
        self.stored: dict[Region, list[Node]] = {}
        self.names = {buffer.name for buffer in (*program.inputs, *program.outputs, *program.temporaries)}
        self.elsewhere: set[Node] = set()
        """Saved in one branch, and needed in another that may run without it. They are computed again."""
        self.uses = count_uses(program.body)
        self.find(program.body, (), frozenset())
        self.saved = {node: own for node, own in self.saved.items() if node not in self.elsewhere}
        self.stored = {region: [x for x in nodes if x in self.saved] for region, nodes in self.stored.items()}
        self.sums = [] if program.temporaries else _sums_to_keep(program.body)
        """They are stored first, and the forward program reads them back."""
        products = [] if program.temporaries else _products_to_keep(program)
        self.stored.setdefault(program.body, []).extend(products)
        self.saved |= {node: self.whole(node) for node in (*self.sums, *products)}
        staged = [buffer.home for buffer in program.temporaries if not buffer.writable]
        self.buffers = [
            *dict.fromkeys(b for b in staged if b not in program.outputs),
            *(own.buffer for own in self.saved.values()),
        ]
        self.forward = _Saver(self, program.body).program(program, outputs=(*program.outputs, *self.buffers))

    def find(self, region: Region, nest: Sequence[Level | None], around: frozenset[Node]) -> None:
        """`around` is what the regions around this one have saved."""
        levels = [level for level in nest if level is not None]
        is_parallel = all(level.op.parallel for level in levels)
        with build.setting(simplifying=False):
            nodes = [
                x for own in certain(region) for x in (build.results(own) if isinstance(own.op, ops.Fold) else [own])
            ]
        # A sum that is only divided is kept as that mean, which may be finite where the sum is not.
        means = {x.args[0]: x for x in nodes if x.op is ops.DIV and self.uses[x.args[0]] == 1 and _is_mean(x)}
        self.elsewhere.update(node for node in nodes if node in self.saved and node not in around)
        for found in nodes:
            is_summary = isinstance(found.op, ops.Result) and isinstance(found.args[0].op, ops.Fold) and is_parallel
            node = means.get(found, found) if is_summary else found
            if node in self.saved or not (is_summary or (isinstance(node.op, ops.Load) and node in region.effects)):
                continue
            # JAX may hold no 64-bit arrays, and an index is cheap to find again.
            if None in nest or (
                is_summary and node.dtype.bits == 64 and not node.dtype.is_float and not fits_32_bits(node)
            ):
                place = None
            else:
                place = place_of(
                    node.shape, frozenset(p for own in levels for p in own.params) if node.effect else node.free, levels
                )
            if place is not None:
                name = self.unique(
                    control.fields(found.args[0])[found.op_as(ops.Result).index] if is_summary else buffer_of(node).name
                )
                buffer = Unseen(name, I32 if node.dtype is INDEX else node.dtype, place.shape, writable=True)
                self.saved[node] = Saved(
                    buffer, place, first_iteration([own for own in levels if own not in place.levels])
                )
                self.stored.setdefault(region, []).append(node)
        for effect in region.effects:
            own = (
                [Level.of(effect)]
                if isinstance(effect.op, ops.Iteration)
                else [None]
                if isinstance(effect.op, ops.While)
                else []
            )
            for inner in effect.regions:
                self.find(inner, [*nest, *own], around.union(self.stored.get(region, ())))

    def whole(self, node: Node) -> Saved:
        place = place_of(node.shape, node.free, ())
        assert place is not None
        buffer = Unseen(self.unique(node.name or "sum"), node.dtype, place.shape, writable=True)
        return Saved(buffer, place, first_iteration(()))

    def unique(self, field: str) -> str:
        name = "saved_" + (field.replace(".", "_") or "summary")
        while name in self.names:
            name += "_"
        self.names.add(name)
        return name


class _Saver(Rewriter):
    def __init__(self, residuals: Residuals, body: Region) -> None:
        super().__init__()
        self.residuals, self.body_of_program = residuals, body

    def store_sums(self) -> None:
        for node in self.residuals.sums:
            saved = self.residuals.saved[node]
            build.store(saved.buffer, saved.place.indices, self(node))
            self.memo[node] = build.broadcast(build.load(saved.buffer.finished(), saved.place.indices), node.shape)

    def effects(self, region: Region) -> None:
        if region is self.body_of_program:
            self.store_sums()
        super().effects(region)
        for node in self.residuals.stored.get(region, ()):
            saved = self.residuals.saved[node]
            build.store(
                saved.buffer,
                self.all(saved.place.indices),
                build.cast(self(node), saved.buffer.dtype),
                self(saved.once),
            )


class Primal(Rewriter):
    """The forward program's values, as the backward program gets them: with no effects, and from the residuals."""

    def __init__(self, residuals: Residuals, program: Program) -> None:
        super().__init__()
        self.saved = residuals.saved
        read = {buffer.home for buffer in program.temporaries if not buffer.writable}
        self.inputs = {b: dataclasses.replace(b, writable=False, initial=None) for b in (*residuals.buffers, *read)}

    def rebuilds(self, effect: Node) -> bool:
        return True

    def effects(self, region: Region) -> None:
        """Values are rebuilt when they are asked for."""

    def visit(self, node: Node) -> Node:
        if node in self.saved:
            saved = self.saved[node]
            found = build.cast(build.load(self.inputs[saved.buffer], self.all(saved.place.indices)), node.dtype)
            return build.broadcast(found, self.shape(node.shape))
        if isinstance(node.op, ops.Load) and node.effect:
            name = buffer_of(node).name
            raise Unsupported(
                f"cannot differentiate this read of '{name}' in an unbounded loop: carry it in a variable",
                node.source,
            )
        if isinstance(node.op, ops.Load) and buffer_of(node).home in self.inputs:
            return self.remake(node, self.all(node.args), ops.Load(self.inputs[buffer_of(node).home]))
        return super().visit(node)
