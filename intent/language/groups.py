"""Groups of different lengths, stored one after another."""

from __future__ import annotations

from typing import Any

from intent.language.math import clamp
from intent.tracing.domain import Domain, as_domain, position
from intent.tracing.scopes import fail
from intent.tracing.tensor import Tensor, exposed, tensor
from lowering.ir.types import INDEX


class Ragged:
    def __init__(self, outer: Domain, members: Domain, offsets: Tensor, table: Tensor | None) -> None:
        self.outer = outer
        self._members, self._offsets, self._table = members, offsets, table

    def _offset(self, place: Any) -> Tensor:
        """Bounded, so that loops over a group are. A wrong offset still reaches one place outside the members."""
        return clamp(self._offsets[place].astype(INDEX), -1, exposed(self._members.length) + 1)

    def __getitem__(self, group: Any) -> Domain:
        if isinstance(place := position(group, "a group's number"), int) and place < 0:
            fail(f"a group's number cannot be {place}")
        part = self._members[self._offset(group) : self._offset(group + 1)]
        return Domain(part.begin, part.end, self._table)

    def __iter__(self) -> Any:
        fail("a ragged relation is not looped over: loop over its `.outer`, and index it with each group")


def _integer_vector(name: str, value: Any) -> Tensor:
    vector = tensor(value)
    if vector.ndim != 1 or not vector.dtype.is_integer:
        fail(f"{name} must be a vector of integers, not {vector.node.type}")
    return vector


def ragged(outer: Any, members: Any, offsets: Any, indices: Any = None) -> Ragged:
    """For each `g` of the domain `outer`, the group `members[offsets[g]:offsets[g + 1]]`."""
    outer, offsets = as_domain(outer), _integer_vector("offsets", offsets)
    groups, count = outer.end, offsets.shape[0]
    if isinstance(groups, int) and isinstance(count, int) and count <= groups and outer.length != 0:
        fail(f"{groups} groups need {groups + 1} offsets, but there are {count}")
    table = None if indices is None else _integer_vector("indices", indices)
    return Ragged(outer, as_domain(members), offsets, table)


def members(group: Domain) -> Tensor:
    """A group's coordinates as an `index` vector, mapped through its relation's `indices` if there are any."""
    if not isinstance(group, Domain):
        fail(f"I.members takes a group of a ragged relation, as in I.members(r[g]), not {type(group).__name__}")
    return Tensor(group.coordinates()) if group.table is None else group.table[group].astype(INDEX)
