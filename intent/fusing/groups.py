"""Which equations share a kernel: the reductions of the same pairs along one axis, and the small steps between them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from intent.fusing.pairs import MOST_STEPS, TOO_LONG, Pairs
from intent.fusing.reasons import Advice, Reason
from intent.importing.graph import Equation, Value
from intent.importing.primitives import ARG_REDUCTIONS, REDUCTIONS
from lowering.thresholds import CACHED, GROWTH


@dataclass(eq=False)
class Group:
    axes: set[Hashable]
    """That it reduces. There is one for each of the pairs whose results meet."""
    sinks: list[Equation] = field(default_factory=list)
    owned: list[Value] = field(default_factory=list)
    """The small values that only its kernel computes."""
    inside: set[Value] = field(default_factory=set)
    """Those, and all that it computes on the way. Other groups, and XLA, may compute the latter too."""
    after: set[Group] = field(default_factory=set)
    """The groups whose results lead to its inputs."""
    keeps_products: bool = False

    def take_in(self, other: Group) -> None:
        self.axes |= other.axes
        self.sinks += other.sinks
        self.owned += other.owned
        self.inside |= other.inside
        self.after |= other.after

    def reach(self, outputs: Iterable[Value]) -> tuple[list[Value], list[Value]]:
        """What its kernel computes for these outputs, and what it reads."""
        seen: dict[Value, None] = {}
        pending = list(outputs)[::-1]
        while pending:
            if (value := pending.pop()) not in seen and value.number is None:
                seen[value] = None
                pending += value.maker.operands[::-1] if value in self.inside and value.maker else []
        return [value for value in seen if value in self.inside], [value for value in seen if value not in self.inside]

    def largest_seeds(self, pairs: Pairs) -> list[Value]:
        """Pairs of integers or booleans have none, and stand for themselves."""
        found = [value for value in self.reach(self.owned)[0] if value in pairs]
        found += [pairs.sinks[own][0] for own in self.sinks if own.name == "scan"]
        sizes = {value: pairs.size(value) for value in [x for x in found if x in pairs.seeds] or found}
        return [value for value in sizes if sizes[value] == max(sizes.values())]

    def why_no_candidate(self, pairs: Pairs, prefer: str) -> Reason | None:
        """What can be said before anything is planned. Scores have an extreme taken, and an activation is a product."""
        size, (computed, read) = pairs.size(self.largest_seeds(pairs)[0]), self.reach(self.owned)
        if len(computed) > MOST_STEPS:
            return TOO_LONG
        if any(pairs.size(value) > size for value in read):
            return Reason("it works on a larger array that is stored anyway", Advice.COMPUTE_INSIDE)
        if prefer == "memory":
            return None
        if size < CACHED:
            return Reason("its pairs are few enough to stay in a cache", Advice.LEAVE)
        are_scores = any(sink.name in ("reduce_max", "reduce_min") or pairs.flows[sink].gathers for sink in self.sinks)
        are_scores = are_scores or not all(map(pairs.is_product_seed, self.largest_seeds(pairs)))
        if not are_scores and size < GROWTH * max(pairs.size(sink.results[0]) for sink in self.sinks):
            return Reason("its pairs are little larger than its results, as an ordinary activation is", Advice.LEAVE)
        return None


def _leads_to(group: Group, later: Iterable[Group]) -> bool:
    seen, pending = set(), list(later)
    while pending:
        if (own := pending.pop()) not in seen:
            seen.add(own)
            pending += own.after
    return group in seen


class _Grouping:
    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs
        self.groups: list[Group] = []
        self.owners: dict[Value, Group] = {}
        self.after: dict[Value, frozenset[Group]] = {}

    def earlier(self, values: Iterable[Value]) -> frozenset[Group]:
        return frozenset().union(*(self.after.get(value, ()) for value in values))

    def add(self, equation: Equation, operands: Sequence[Value]) -> None:
        if equation in self.pairs.sinks:
            if not self.pairs.is_too_long(equation):
                self.add_sink(equation)
        elif self.pairs.is_step(equation) and equation.results[0] not in self.pairs:
            self.add_step(equation)
        elif equation.name == "transpose" and operands[0] in self.owners:
            self.joins(self.owners[operands[0]], equation, set())
        for result in equation.results:
            self.after[result] = frozenset([self.owners[result]]) if result in self.owners else self.earlier(operands)

    def add_sink(self, sink: Equation) -> None:
        cone, (x, removed) = self.pairs.cone(sink), self.pairs.sinks[sink]
        is_alone = self.pairs.flows[sink].reduces and (x in cone or sink.name == "scan")
        if (cone.isdisjoint(self.pairs.seeds) and not is_alone) or all(y in self.pairs for y in sink.results):
            return
        gathers = self.pairs.flows[sink].gathers
        is_along_axis = len(removed) == 1 if gathers else removed and sink.name not in (*ARG_REDUCTIONS, "top_k")
        axis = self.pairs.axis(x, removed[-1]) if is_along_axis else sink
        alike = [own for own in self.groups[::-1] if axis in own.axes and own.inside & cone & self.pairs.seeds]
        feeding = [own for own in alike if not _read(sink, cone).isdisjoint(own.owned)]
        for other in feeding[1:]:
            if self.merges(feeding[0], other):
                alike.remove(other)
        group = next((own for own in alike if self.joins(own, sink, cone)), None)
        if group is None:
            self.groups.append(group := Group({axis}))
            self.joins(group, sink, cone)
        group.sinks.append(sink)

    def add_step(self, step: Equation) -> None:
        """It joins the group whose results it works on, unless that would bring in another array of their size.

        A step that leads back to their pairs, as one maximum of two sets of scores does, brings in whatever it needs.
        One that sums over the rows does not: no tile could go on until all had finished.
        """
        (result,), cone = step.results, self.pairs.unstored(step.operands, with_pairs=False)
        read = _read(step, cone)
        groups = [own for own in self.groups if not read.isdisjoint(own.owned)]
        if not groups or result in self.pairs.laid_out:
            return
        others = [self.pairs.size(value) for value in read if value not in self.owners]
        is_small = len(groups) == 1 and all(size == 1 or size < self.pairs.size(result) for size in others)
        is_small = is_small and step.name not in REDUCTIONS
        seeds = [own.inside & self.pairs.seeds for own in groups]
        are_apart = len(set().union(*seeds)) == sum(map(len, seeds))
        keeps_rows = all(self.pairs.size(result) >= self.pairs.size(own.owned[0]) for own in groups)
        leads_back = are_apart and keeps_rows and all(own & self.pairs.feeds[result] for own in seeds)
        if (is_small or leads_back) and all(self.merges(groups[0], other) for other in groups[1:]):
            self.joins(groups[0], step, cone)

    def merge_sums(self) -> None:
        """Plain sums along different axes of the same pairs share a kernel, whose gradient then makes one pass."""
        firsts: dict[frozenset[Value], Group] = {}
        for group in [own for own in self.groups if all(sink.name == "reduce_sum" for sink in own.sinks)]:
            if (first := firsts.setdefault(frozenset(group.largest_seeds(self.pairs)), group)) is not group:
                self.merges(first, group)

    def merges(self, group: Group, other: Group) -> bool:
        """Makes one group of two, unless one waits for the other."""
        if _leads_to(group, other.after) or _leads_to(other, group.after):
            return False
        group.take_in(other)
        self.groups.remove(other)
        self.owners.update(dict.fromkeys(other.owned, group))
        self.after = {value: own - {other} | {group} if other in own else own for value, own in self.after.items()}
        for later in (own for own in self.groups if other in own.after):
            later.after = later.after - {other} | {group}
        return True

    def joins(self, group: Group, equation: Equation, cone: set[Value]) -> bool:
        """Adds the equation, unless the kernel would then wait for its own results."""
        earlier = self.earlier(value for value in _read(equation, cone) if self.owners.get(value) is not group)
        if _leads_to(group, earlier):
            return False
        results = [result for result in equation.results if result not in self.pairs]
        self.owners.update(dict.fromkeys(results, group))
        group.owned += results
        group.inside |= cone.union(results)
        group.after |= earlier
        return True


def _read(equation: Equation, cone: set[Value]) -> set[Value]:
    makers = (equation, *(value.maker for value in cone if value.maker))
    return {value for maker in makers for value in maker.operands} - cone


def groups_of(operands: Mapping[Equation, Sequence[Value]], pairs: Pairs) -> list[Group]:
    """`operands` has every equation, in order, with what it reads."""
    grouping = _Grouping(pairs)
    for equation, own in operands.items():
        grouping.add(equation, own)
    grouping.merge_sums()
    return grouping.groups
