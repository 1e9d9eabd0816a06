"""A sum that is compared with itself must come from one place: one kernel, or XLA."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from intent.fusing.groups import Group
from intent.importing.graph import Equation, Value, is_float
from intent.importing.ties import Ties, passed_on

Place = Group | None
"""Where a value is computed. None is XLA."""


def _places(ties: Ties, comparison: Equation, start: Place, owners: Mapping[Value, Group]) -> list[set[Place]]:
    """For each of the sums, the places that compute it on the way to the operands of a comparison."""
    found: dict[int, set[Place]] = defaultdict(set)
    seen: set[tuple[Value, Place]] = set()
    operands, is_exact = ties.sides[comparison]
    pending = [(x, start) for x in operands if is_float(x)]
    while pending:
        value, place = pending.pop()
        place = place if place and value in place.inside else owners.get(value)
        if (value, place) not in seen and value.maker and ties.sources[value] & ties.comparisons[comparison]:
            seen.add((value, place))
            if value in ties.sums:
                found[ties.bits[value]].add(place)
            pending += [(x, place) for x in passed_on(value.maker, is_exact)]
    return list(found.values())


def parting_groups(ties: Ties, groups: Sequence[Group], stored: Collection[Value]) -> set[Group]:
    """Those that compute a sum which meets a copy from elsewhere. `stored` has the values that XLA holds."""
    if all(ties.sums.isdisjoint(own.inside) for own in groups):
        return set()
    owners = {value: group for group in groups for value in group.owned}
    found: list[set[Place]] = []
    for comparison in ties.comparisons:
        starts: list[Place] = [group for group in groups if not group.inside.isdisjoint(comparison.results)]
        starts += [None] * any(value in stored and value not in owners for value in comparison.results)
        for start in starts:
            found += _places(ties, comparison, start, owners)
    parted = {group for group in groups if not ties.parted.isdisjoint(group.inside)}
    return parted | {group for places in found if len(places) > 1 for group in places if group}
