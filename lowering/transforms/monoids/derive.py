"""From the plain formula to the fold, before axes are found and before differentiation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from lowering import build, ops
from lowering.analysis.exponents import growth
from lowering.analysis.matrices import is_thin, reads_memory
from lowering.analysis.ties import compared_sums
from lowering.analysis.work import elements
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Program, children, postorder
from lowering.ir.rewrite import copied, substitute
from lowering.ir.shapes import varying
from lowering.limits import no_collection
from lowering.ops.access import access_shape
from lowering.ops.dynamic import is_fixed
from lowering.ops.reductions import reduces_by
from lowering.options import Options
from lowering.passes.canonical.specialize import without_rules
from lowering.passes.canonical.unmerge import split_parts
from lowering.rewriting.materialise import Materialiser
from lowering.rewriting.nests import largest
from lowering.rewriting.pruning import Pruner, prune
from lowering.rewriting.slicing import Slicer
from lowering.thresholds import SHORT_AXIS
from lowering.transforms.monoids.elements import with_plain_reductions
from lowering.transforms.monoids.joining import Joiner
from lowering.transforms.monoids.later import with_later_folds
from lowering.transforms.monoids.masks import hidden, with_masks_inside
from lowering.transforms.monoids.peaks import Peak, is_extreme, outside_folds, peaks, with_extremes_shared


def _is_stored(program: Program, peak: Peak) -> bool:
    """Whether a store needs the scores along their whole axis."""
    length = peak.scores.shape[peak.axis]
    for store in (node for node in program.body.reached if isinstance(node.op, ops.Store)):
        axes = [axis for axis in varying(store.args[0].shape) if access_shape(store)[axis] == length]
        reached = Slicer(build.span(0, length), [(store.args[0], axis) for axis in axes]).reached
        if (peak.scores, peak.axis) in reached:
            return True
    return False


def _is_worth_a_fold(program: Program) -> Callable[[Peak], bool]:
    """Scores that are read from memory, or written to it, are better kept whole.

    So are those that hold a sum which is compared with itself: a fold's copy of it would have other bits.
    """

    @functools.cache
    def compared() -> set[Node]:
        sums = compared_sums(program)
        return set(sums if sums and compared_sums(without_rules(program)) else ())

    def is_worth(peak: Peak) -> bool:
        length = peak.scores.shape[peak.axis]
        parts = list(postorder([peak.scores]))
        read = max((elements(node.shape) for node in parts if isinstance(node.op, ops.Load)), default=0)
        is_computed = any(isinstance(node.op, ops.Contract) for node in parts) or elements(peak.scores.shape) > 4 * read
        is_long = is_fixed(length) and upper(length) >= SHORT_AXIS
        return is_long and is_computed and not _is_stored(program, peak) and compared().isdisjoint(parts)

    return is_worth


def _all_joined(program: Program) -> Program:
    while True:
        attempts = (Joiner(program, peak).joined() for peak in filter(_is_worth_a_fold(program), peaks(program)))
        if (changed := next(filter(None, attempts), None)) is None:
            return program
        program = changed


def _gates(program: Program) -> set[Node]:
    """The tests of whether a row has any term, where each takes a pass over a mask that comes from data."""

    def outside_hints(node: Node) -> Sequence[Node]:
        return () if node.op is ops.HINT or isinstance(node.op, ops.Chunked) else children(node)

    tests = (node for node in postorder(program.body.roots, outside_hints) if reduces_by(node, ops.OR))
    return {node for node in tests if node.rank and not is_thin(node.args[0]) and reads_memory(node)}


class _RowStager(Materialiser):
    """Stores beforehand which rows are exposed, and which have terms: a backward pass asks again for every block."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.gates = _gates(program)

    def visit(self, node: Node) -> Node:
        if node in self.gates and self.can_materialise(gate := super().visit(node)):
            return self.stored(gate, "has_terms")
        if node.op is not ops.HINT or not node.rank or not self.can_materialise(rows := self(node.args[0])):
            return super().visit(node)
        if not any(isinstance(own.op, ops.Reduce) for own in postorder([rows])):
            return super().visit(node)

        def is_shared(own: Node) -> bool:
            """As the size of the keys is by all rows, or a mask by all heads. No cut of the rows would shrink it."""
            is_smaller = isinstance(own.op, ops.Reduce) and elements(own.shape) < elements(rows.shape)
            return is_smaller and self.can_materialise(own)

        (whole,) = substitute([rows], {own: self.stored(own, "shared") for own in largest([rows], is_shared)})
        return ops.HINT(self.stored(whole, "is_exposed"))

    def stored(self, value: Node, name: str) -> Node:
        squeezed = ops.View(tuple(varying(value.shape)))
        plain = build.view(value, squeezed.dims)
        plain.name = name
        (staged,) = self.materialise([plain])
        return build.view(staged, squeezed.inverse(value.rank))


def _prepared(program: Program, keeps_asides: bool) -> Program | None:
    nodes = outside_folds(program)
    has_peaks = any(map(is_extreme, nodes)) and any(map(growth, nodes))
    return with_masks_inside(Pruner(program.body, keeps_asides).program(program)) if has_peaks else None


def with_masks(program: Program) -> Program:
    """What a program means: a score of -inf that `select` picks hides its element."""
    if (prepared := _prepared(program, keeps_asides=True)) is None:
        return program
    masked = hidden(prepared, lambda peak: False)
    return program if masked is prepared else masked


def with_folds(program: Program) -> Program:
    """The same, with a fold for each extreme and the sums that scale with it."""
    program = split_parts(with_extremes_shared(with_plain_reductions(program)))
    if (prepared := _prepared(program, keeps_asides=False)) is None:
        return program
    masked = hidden(prepared, _is_worth_a_fold(prepared))
    folded = _all_joined(masked)
    if folded is prepared:
        return program
    folded = masked if folded is masked else prune(with_later_folds(folded))
    return _RowStager(folded).program(folded)


@no_collection()
def derived(program: Program, options: Options) -> Program:
    """The reference runs the formula as it was written, and so shares no mistake with the folds."""
    is_plain = options.backend == "reference" or "derive" in options.disabled
    return (with_masks if is_plain else with_folds)(copied(program))
