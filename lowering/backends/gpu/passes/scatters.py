"""Compute the terms of a scatter in parallel, into a temporary, and scatter them in a statement of its own.

    y[tokens[:], :] += x[:, :] @ w[:, :]      ->      terms[:, :] += x[:, :] @ w[:, :]
                                                      y[tokens[:], :] += terms[:, :]

Two terms may go to one address, so one worker would otherwise have to compute them all. The temporary has an element
for each address that the indices name. The statement does nothing else to the buffer, so only the order of the
additions changes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

from lowering import build, ops
from lowering.analysis.matrices import reads_memory
from lowering.analysis.placement import may_not_end
from lowering.analysis.work import is_light
from lowering.ir.nodes import Node, Program, buffer_of, buffers, postorder
from lowering.ir.rewrite import Substitution
from lowering.ir.shapes import joint_shape, varying
from lowering.ir.types import BOOL, Type
from lowering.ops.access import access
from lowering.ops.reductions import reduced_axes
from lowering.rewriting.materialise import MOST_STORED, Home, Materialiser, Place, place_of
from lowering.rewriting.nests import Level, can_follow, counters_of, reopen, sums_of
from lowering.schedule.space.storing import room
from lowering.simplify.linear import affine


def scattered(store: Node) -> list[Node]:
    """The indices that data decides for each element."""
    return [x for x in access(store)[1] if varying(x.shape) and not affine(x) and reads_memory(x)]


def _sums(node: Node) -> bool:
    return bool(node.regions) or (isinstance(node.op, ops.Reduction) and bool(reduced_axes(node)))


def _scatters(statement: Node) -> Iterator[tuple[Node, list[Level]]]:
    """Those whose terms are worth storing and whose indices can be computed again, with the loops around each."""
    for store, nest in sums_of(statement):
        levels = [level for level in nest if level is not None]
        params = counters_of(levels)
        is_plain = all(x.free <= params and is_light(x) and not may_not_end(x) for x in access(store)[1])
        # A term that needs no sum is as cheap to compute as to load, unless loops that data bounds must find it.
        is_worth = any(map(_sums, postorder(store.args[:1]))) or not all(level.is_static for level in levels)
        if scattered(store) and is_plain and is_worth and can_follow(statement, access(store)[1]):
            yield store, levels


def _type_of_terms(store: Node) -> Type:
    return Type(buffer_of(store).dtype, joint_shape(x.shape for x in access(store)[1]))


def _place_of_terms(store: Node, levels: Sequence[Level]) -> Place | None:
    """None if the terms would take more room than the arrays do, unless they are rows that a table lists."""
    place = place_of(_type_of_terms(store).shape, frozenset().union(*(x.free for x in access(store)[1])), levels)
    if place is None or not all(level.is_static for level in place.levels):
        return None
    places = [place_of(x.shape, x.free, levels) for x in scattered(store)]
    listed = sum(buffer.size for buffer in buffers(scattered(store)))
    is_listed = all(own is not None and own.size <= listed for own in places)
    most = MOST_STORED if is_listed else room(buffer.size for buffer in buffers([store]))
    return place if place.size <= most else None


class _Terms(Materialiser):
    homes: Mapping[Node, Home]

    def statement(self, statement: Node) -> None:
        self.homes = {
            store: Home(self.temporary("terms", buffer_of(store).dtype, place.shape), place, _type_of_terms(store))
            for store, levels in _scatters(statement)
            if (place := _place_of_terms(store, levels))
        }
        self.lookup(statement)
        for store, home in self.homes.items():
            self.notes.append(f"the terms of the scatter at {store.source} are stored first, and then scattered")
            reopen([level.in_any_order() for level in home.place.levels], functools.partial(self.scatter, store))

    def visit(self, node: Node) -> Node:
        if node not in self.homes:
            return super().visit(node)
        self.homes[node].store(self(node.args[0]), self, self(node.args[1]), adds=True)
        return node

    def scatter(self, store: Node, mapped: Substitution, _: list[Level]) -> None:
        """What was masked adds 0, or is dropped if its index is out of bounds."""
        build.restate(store, [self.homes[store].load(mapped), build.const(True, BOOL), *mapped.all(access(store)[1])])


def stage_scatters(program: Program) -> Program:
    if not any(any(_scatters(own)) for own in program.body.effects):
        return program
    return _Terms().program(program)
