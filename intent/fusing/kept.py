"""The two kinds of region that do store pairs, where storing none would be slower or cannot be.

A deep product that a kernel would compute several times is computed once, and *kept* for the other passes over it.
And where XLA needs pairs whole, a kernel may still make them from larger ones, as distances are from differences.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from intent.fusing.groups import Group
from intent.fusing.pairs import Pairs
from intent.importing.graph import Equation, Value
from lowering import ops
from lowering.analysis.work import elements
from lowering.ir.nodes import Node, Program
from lowering.limits import deep_recursion
from lowering.rewriting.materialise import Materialiser
from lowering.thresholds import CACHED


class _Keeper(Materialiser):
    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        if isinstance(node.op, ops.Contract) and all(elements(x.shape) < elements(node.shape) for x in node.args[:2]):
            return self.materialise([new])[0] if self.can_materialise(new) else new
        return new


def with_products_kept(program: Program) -> Program:
    """Each goes through a temporary, which a gradient then takes as a residual."""
    with deep_recursion():
        return _Keeper().program(program)


def keeping_group(groups: Sequence[Group], pairs: Pairs) -> Group | None:
    """One for all the groups of a site, if their pairs are products and they wait for the same other groups."""
    are_products = all(pairs.is_product_seed(x) for own in groups for x in own.largest_seeds(pairs))
    if not are_products or any(own.after != groups[0].after for own in groups):
        return None
    whole = Group(set(), keeps_products=True)
    for own in groups:
        whole.take_in(own)
    return whole


def storing_groups(needed: Sequence[Equation], read: Collection[Value], pairs: Pairs) -> list[Group]:
    """XLA would run the `needed` equations, and its other steps `read` these values.

    Of the shrunk pairs, a group stores the last through which alone XLA depends on the larger ones.
    """
    shrunk = {x: larger for own in needed for x in own.results if (larger := _shrunk_from(x, pairs))}
    read = {*read, *(x for own in needed if shrunk.keys().isdisjoint(own.results) for x in own.operands)}
    groups = []
    for larger in dict.fromkeys(shrunk.values()):
        chain = [x for x in shrunk if shrunk[x] == larger]
        inside = pairs.unstored(ends := [x for x in chain if x in read])
        gates = (x for x in chain[::-1] if larger.isdisjoint(Group(set(), inside=inside - {x}).reach(ends)[0]))
        if ends and (gate := next(gates, None)):
            groups.append(Group(set(), owned=[gate], inside=pairs.unstored([gate])))
    return groups


def _shrunk_from(x: Value, pairs: Pairs) -> frozenset[Value]:
    """The seeds of at least twice its size, if it is pairs that elementwise steps and reductions make of those."""
    if x not in pairs or x in pairs.laid_out or pairs.size(x) < CACHED or not x.maker:
        return frozenset()
    larger = frozenset(seed for seed in pairs.origins[x] if pairs.size(seed) >= 2 * pairs.size(x))
    return larger if pairs.is_step(x.maker) and not any(map(pairs.is_product_seed, larger)) else frozenset()
