"""Keep the work of a sort in proportion to what it sorts.

A value is held with room for the most that its length can be. So a loop whose turns sort runs of different lengths gets
a copy of its body for each size of run. The minimum changes nothing in its branch, and tells `pad` how little to hold.

    for g: sort(x[0:n[g]])      ->      for g: if n[g] <= 64: sort(x[0 : min(n[g], 64)])
                                               else if n[g] <= 512: sort(x[0 : min(n[g], 512)]) ...

A sort counts instead if its length has no bound, or is too short for a routine and too long for registers. A sort of a
few long lines gets a stage of its own, since later passes give the work around it several stages, each of which would
sort again.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from lowering import build, ops
from lowering.analysis.lengths import longest
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Program, Region, postorder
from lowering.ir.rewrite import Rewriter, Substitution, replaced
from lowering.ir.types import F32, I32, Type
from lowering.passes.blocks.pad import MOST_PADDED
from lowering.rewriting.blocks import wants_blocks
from lowering.rewriting.keys import as_indices, gathered, keys_of
from lowering.rewriting.materialise import Materialiser
from lowering.rewriting.nests import nodes_with
from lowering.rewriting.ranks import counted
from lowering.schedule.cost.sorting import MOST_EXCHANGED, MOST_SORTED
from lowering.thresholds import GROWTH, MOST_COUNTED


def _varying_length(body: Region) -> Node | None:
    """Of a sort, if each turn knows it from the start, and no value of that length enters or leaves the turn."""
    sorts = (node for node in postorder(body.roots) if isinstance(node.op, ops.Argsort))
    passing = {*postorder(own for x in (*body.params, *body.results) for own in x.lengths)}
    for length in (own for node in sorts if isinstance(own := node.shape[-1], Node) and own not in passing):
        if length.free & {*body.params} and length.free <= {*body.params, *body.free}:
            return length
    return None


class _Versioner(Rewriter):
    def control(self, node: Node) -> Sequence[Node]:
        length = _varying_length(node.regions[0]) if isinstance(node.op, ops.Loop) else None
        if length is None or longest(length) > MOST_PADDED:
            return super().control(node)
        return build.control(node.op, self.all(node.args), [self.versions(node.regions[0], length)])

    def versions(self, body: Region, length: Node) -> Callable[..., Sequence[Node]]:
        def turn(*params: Node) -> Sequence[Node]:
            own = build.region((), lambda: self.inline(body, params))
            (now,) = self.inline(Region(body.params, (), (length,)), params)

            def copy(held: Node) -> Sequence[Node]:
                return Substitution({now: held}).inline(own, ())

            def from_size(most: int) -> Sequence[Node]:
                if 2 * most > longest(length):
                    return copy(now)
                held = build.minimum(now, most)
                return build.branch(now <= most, lambda: copy(held), lambda: from_size(most * GROWTH))

            return from_size(MOST_COUNTED)

        return turn


def _is_unbounded(sort: Node) -> bool:
    return isinstance(sort.op, ops.Argsort) and isinstance(own := sort.shape[-1], Node) and longest(own) > MOST_PADDED


class _Placer(Materialiser):
    def first_places(self, take: Node) -> Node | None:
        """If it takes from the start of a sort that has no bound, only so many places are counted."""
        places, valid, ranks, *others = take.args
        sort, count = places.args[0] if isinstance(places.op, ops.View) else places, upper(ranks) + 1
        if others or not take.op_as(ops.Take).inside or not _is_unbounded(sort) or not 1 < count <= MOST_PADDED:
            return None
        if places is not build.leading(sort, sort.rank - 1):
            return None
        first = counted(self(sort.args[0]), int(count))
        return build.emit(take.op, build.leading(first, sort.rank - 1), self(valid), self(ranks))

    def visit(self, node: Node) -> Node:
        if isinstance(node.op, ops.Take) and (first := self.first_places(node)) is not None:
            return first
        new = super().visit(node)
        if not isinstance(node.op, ops.Argsort | ops.Sort):
            return new
        is_between = isinstance(length := new.shape[-1], int) and MOST_EXCHANGED < length <= MOST_COUNTED
        if _is_unbounded(new) or (is_between and isinstance(node.op, ops.Argsort)):
            return counted(new.args[0], new.shape[-1])
        is_alone = wants_blocks(new.shape, new.rank - 1) and self.items == 1 and self.can_materialise(new)
        return self.materialise([new])[0] if is_alone else new


def _sorted_values(sort: Node) -> Iterator[tuple[Node, Node]]:
    """The reads of values at the places of their own keys, each with the `sort` that it equals."""
    (keys,), length = sort.args, sort.shape[-1]
    for x, descending in itertools.product(postorder([keys]), (False, True)):
        is_like = not x.regions and x.types in [(Type(dtype, keys.shape),) for dtype in (F32, I32)]
        if is_like and keys_of(x, descending) is keys:
            words = build.emit(ops.Sort(descending, x.dtype is F32), build.bitcast(x, I32))
            yield gathered(x, as_indices(sort, length)), build.bitcast(words, x.dtype)


def sort_values(program: Program) -> Program:
    """For a back end with code for `sort`. It moves half as many bytes, and is used where no place is needed."""
    found: dict[Node, Node] = {}
    for sort in nodes_with(program, ops.Argsort):
        if isinstance(length := sort.shape[-1], int) and MOST_EXCHANGED < length <= MOST_SORTED:
            own = dict(_sorted_values(sort))
            found |= {} if sort in postorder(program.body.roots, within=lambda x: x not in own) else own
    return replaced(program, found)


def fit_sorts(program: Program) -> Program:
    return _Placer().program(_Versioner().program(program)) if nodes_with(program, ops.Argsort | ops.Sort) else program
