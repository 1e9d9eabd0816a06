"""A graph as the steps that run it: its regions, and the equations that stay with XLA."""

from __future__ import annotations

import contextlib
import functools
import graphlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from intent.fusing.calls import with_calls_restored
from intent.fusing.foreign import Foreign
from intent.fusing.groups import Group, groups_of
from intent.fusing.kept import keeping_group, storing_groups
from intent.fusing.layers import passed_in
from intent.fusing.nesting import as_if_inside, bodies_of, run_around
from intent.fusing.one_hots import with_one_hots_picked
from intent.fusing.pairs import TOO_LONG, Pairs
from intent.fusing.picks import with_picks_along_rows
from intent.fusing.prefixes import with_trees_as_scans
from intent.fusing.reasons import Advice, Reason, TooLong
from intent.fusing.regions import Region, region_of
from intent.fusing.respelling import respelt
from intent.fusing.rules import Ruled
from intent.fusing.ties import parting_groups
from intent.fusing.weighing import Sites
from intent.importing.graph import Equation, Graph, Value, holds
from intent.importing.nans import Watched, sees_nan
from intent.importing.ties import Ties, may_move
from intent.importing.types import NotImportable
from intent.importing.unrolled import CUSTOM
from lowering.decisions import Decision, Schedule
from lowering.errors import require

Observer = Callable[[Region, Sequence[Any]], None]
Values = Collection[Value]
_PARTED = Reason("it compares a sum with itself, and two kernels would round it differently", Advice.PICK)
_NEEDED_WHOLE = Advice.RESPELL, Advice.RETURN_LESS
"""Where a body gives such advice, the equation around it is the better thing to name."""


@dataclass(eq=False)
class _Nested:
    """An equation whose bodies have regions. They compute its fixed operands for themselves where those are pairs."""

    equation: Equation
    bodies: list[Rewritten]
    operands: list[Value]
    results: list[Value]
    regions: list[Region]
    ruled: Ruled | None

    def run(self, arrays: Sequence[Any], observe: Observer | None) -> list[Any]:
        known = dict(zip(self.operands, arrays))
        functions = [functools.partial(body.run, around=known, observe=observe) for body in self.bodies]
        arrays = [known.get(value) for value in self.equation.operands]
        with self.equation.original.ctx.manager:
            if self.ruled:
                return self.ruled.run(lambda: functions[0](arrays), known)
            return run_around(self.equation, functions, arrays)


Step: TypeAlias = Equation | _Nested | Region


def prepared(jaxpr: Any, known: Mapping[int, Value] | None = None) -> Graph:
    """Its graph, in the spellings from which the best kernels come. Its `traced_constants` are its last inputs."""
    return with_picks_along_rows(with_trees_as_scans(Graph.of(jaxpr, known, holds_tracers=False)))


def _in_order(steps: Sequence[Step], effects: Sequence[Step]) -> list[Step]:
    making = {value: step for step in steps for value in step.results}
    order = graphlib.TopologicalSorter({step: [making[x] for x in step.operands if x in making] for step in steps})
    for earlier, later in itertools.pairwise(effects):
        order.add(later, earlier)
    return list(order.static_order())


class Rewritten:
    def __init__(
        self, graph: Graph, sites: Sites, is_watched: bool = False, is_compared: bool = False, hoisted: Values = ()
    ) -> None:
        """The flags say whether a step outside the graph can see a NaN among its outputs, or compares them.

        XLA would compute the `hoisted` values once, before the loop of which this graph is the body.
        """
        self.graph, self.sites, self.hoisted = respelt(with_one_hots_picked(graph, is_watched)), sites, hoisted
        self.pairs, self.ties = Pairs(self.graph), Ties(self.graph, is_compared)
        self.watched = Watched.of(self.graph, graph.outputs if is_watched else ())
        self.bodies: dict[Equation, list[Rewritten]] = {}
        self.refusals: dict[Equation, Reason] = {}
        """Why the bodies of each read pairs, and do not compute them."""
        self.makers: dict[Equation, Equation | _Nested] = {
            own: as_if_inside(own, functools.partial(self.nested, own)) or own for own in self.graph.equations
        }
        self.effects = [step for own, step in self.makers.items() if own.original.effects]
        groups = groups_of({own: step.operands for own, step in self.makers.items()}, self.pairs)
        self.steps: list[Step] = []
        self.names: dict[Value, str] = {}
        self.reasons: dict[Value, Reason] = {}
        """For each seed, the first that was found. Later ones follow from it."""
        taken = self.take(groups, [])
        needed = [step for step in self.steps if isinstance(step, Equation)]
        read = [*self.graph.outputs, *(x for own in self.steps if not isinstance(own, Equation) for x in own.operands)]
        if storing := [own for own in storing_groups(needed, read, self.pairs) if own.inside.isdisjoint(hoisted)]:
            self.take(storing, taken)
        try:
            self.steps = _in_order(with_calls_restored(self.steps, self.graph.outputs), self.effects)
        except graphlib.CycleError:  # a region both feeds a call and waits for it
            self.steps = _in_order(self.steps, self.effects)

    def take(self, groups: Sequence[Group], earlier: Sequence[Group]) -> list[Group]:
        """Finds the steps. Gives the groups that are among them."""
        self.names = self.sites.of(groups, self.pairs) | self.names
        objections = {own: self.sites.objection(own, self.names[self.seed(own)], self.pairs) for own in groups}
        reasons = {group: reason for group, reason in objections.items() if reason}
        while isinstance(found := self.needed(taken := [x for x in (*earlier, *groups) if x not in reasons]), dict):
            reasons |= found
        self.steps = found
        firsts = {x: reasons[own] for own in reversed(reasons) for x in own.largest_seeds(self.pairs)}
        self.reasons = firsts | self.reasons
        return taken

    def seed(self, group: Group) -> Value:
        return group.largest_seeds(self.pairs)[0]

    def nested(self, equation: Equation) -> _Nested | None:
        if not bodies_of(equation):
            return None
        bodies, read, is_loop = [], [], equation.name in ("scan", "while")
        is_watched = holds(equation.original, sees_nan) or not self.watched.anywhere.isdisjoint(equation.results)
        is_compared = not self.ties.sums.isdisjoint(equation.results)
        for body in bodies_of(equation):
            fixed = {position: equation.operands[own] for position, own in body.fixed.items()}
            moved = {k: x for k, x in fixed.items() if self.moves(x)}
            if any(x in self.pairs and may_move(x) for k, x in fixed.items() if k not in moved):
                self.refusals[equation] = _PARTED
            rewritten = self.body(body.jaxpr, moved, is_loop, is_watched, is_compared)
            if stored := {k for k, x in moved.items() if x in self.pairs and rewritten.stores(x)}:
                self.refusals[equation] = rewritten.why_stored(moved[min(stored)])
                moved = {k: x for k, x in moved.items() if k not in stored}
                rewritten = self.body(body.jaxpr, moved, is_loop, is_watched, is_compared)
            bodies.append(rewritten)
            read += [*rewritten.read_from_around(), *(x for k, x in fixed.items() if k not in moved)]
        self.bodies[equation] = bodies
        if not (regions := [region for body in bodies for region in body.regions]):
            return None
        fixed_positions = {own for body in bodies_of(equation) for own in body.fixed.values()}
        read += [x for position, x in enumerate(equation.operands) if position not in fixed_positions]
        ruled = None
        if equation.name in CUSTOM:
            rewrite = functools.partial(self.body, moved={}, is_loop=False, is_watched=False, is_compared=is_compared)
            is_pulled = equation in self.graph.differentiated
            kind = Foreign if equation.on_xla else Ruled
            ruled = kind([*self.before(moved.values()), equation], rewrite, is_watched, is_pulled)
            read += ruled.operands
        return _Nested(equation, bodies, list(dict.fromkeys(read)), equation.results, regions, ruled)

    def moves(self, x: Value) -> bool:
        """Whether a body is to compute it for itself."""
        is_unstored = x.number is not None or x in self.pairs.spelt or (x in self.pairs and may_move(x))
        return is_unstored and self.ties.sums.isdisjoint(self.pairs.unstored([x]))

    def before(self, values: Values) -> list[Equation]:
        unstored = self.pairs.unstored(values)
        return [own for own in self.graph.equations if not unstored.isdisjoint(own.results)]

    def body(
        self, jaxpr: Any, moved: Mapping[int, Value], is_loop: bool, is_watched: bool, is_compared: bool
    ) -> Rewritten:
        inner, before = prepared(jaxpr, moved), self.before(moved.values())
        inputs = [Value(x.aval) if k in moved else x for k, x in enumerate(inner.inputs)]
        graph = Graph(inputs, [*before, *inner.equations], inner.outputs)
        hoisted = {x for x in moved.values() if is_loop and x in self.pairs}.union(self.hoisted)
        return Rewritten(graph, self.sites, is_watched, is_compared, hoisted)

    def stores(self, value: Value) -> bool:
        return value in self.users and any(value in step.results for step in self.steps)

    def why_stored(self, value: Value) -> Reason:
        own = (self.reasons[x] for x in self.reasons if x in self.pairs.origins[value])
        return next(iter(self.refusals.values()), None) or next(own, None) or self.need_for(value)

    def read_from_around(self) -> list[Value]:
        made = {*self.graph.inputs, *(value for step in self.steps for value in step.results)}
        read = (*(value for step in self.steps for value in step.operands), *self.graph.outputs)
        return [value for value in read if value not in made and value.known is None]

    def needed(self, groups: Sequence[Group]) -> list[Step] | dict[Group, Reason]:
        """The steps that the outputs and the effects need. Or else some groups that cannot be among them, and why."""
        owners = {value: group for group in groups for value in group.owned}
        users: dict[Value, Equation | None] = {}
        pending: list[tuple[Value, Equation | None]] = [(value, None) for value in self.graph.outputs]
        pending += [(x, own) for own, step in self.makers.items() if step in self.effects for x in step.operands]
        while pending:
            value, user = pending.pop()
            if value not in users:
                users[value] = user
                if value in owners:
                    pending += [(own, value.maker) for own in owners[value].reach([value])[1]]
                elif value.maker in self.makers:
                    pending += [(own, value.maker) for own in self.makers[value.maker].operands]
        self.users = users
        if escaping := {group: self.need_for(seed) for group in groups if (seed := self.seed(group)) in users}:
            return escaping
        if parting := parting_groups(self.ties, groups, users.keys()):
            return dict.fromkeys(parting, _PARTED)
        steps: list[Step] = [
            step
            for own, step in self.makers.items()
            if step in self.effects or any(value in users and value not in owners for value in own.results)
        ]
        sharing: dict[str, dict[Group, Region]] = defaultdict(dict)
        for group in (own for own in groups if not users.keys().isdisjoint(own.owned)):
            try:
                sharing[self.names[self.seed(group)]][group] = self.region(group)
            except NotImportable as error:
                return {group: Reason(error.message)}
            except TooLong as error:
                return {group: Reason(str(error), Advice.SHORTEN)}
        chosen = {site: self.chosen(site, own) for site, own in sharing.items()}
        if slower := [own for site, own in sharing.items() if not chosen[site]]:
            return {group: Reason(x.reason, Advice.PREFER_MEMORY) for own in slower for group, x in own.items()}
        return [*steps, *itertools.chain(*chosen.values())]

    def region(self, group: Group) -> Region:
        results = [value for value in group.owned if value in self.users]
        with passed_in(group.inside, self.sites.varying if self.ties.sums.isdisjoint(group.inside) else ()):
            return region_of(group, results, self.seed(group), self.sites.options, self.watched, self.ties.sums)

    def chosen(self, site: str, regions: Mapping[Group, Region]) -> list[Region]:
        """Those of a site; or if they would be slower than XLA, one that keeps their products; or none."""
        if self.sites.forced.get(site) != "kept" and not self.sites.declines(site, regions, self.pairs, self.hoisted):
            return list(regions.values())
        if (whole := keeping_group(list(regions), self.pairs)) and whole.inside.isdisjoint(self.hoisted):
            with contextlib.suppress(NotImportable, TooLong):
                if not self.sites.declines(site, {whole: (region := self.region(whole))}, self.pairs, self.hoisted):
                    return [region]
        return []

    def need_for(self, value: Value) -> Reason:
        """Why XLA would compute these pairs anyway."""
        while (user := self.users[value]) is not None and user.results and user.results[0] in self.pairs:
            value = user.results[0]
        if user is None or self.pairs.is_too_long(user):
            return TOO_LONG if user else Reason("they are returned", Advice.RETURN_LESS)
        what = f"'{user.name}' at {user.source}" if user.source else f"'{user.name}'"
        if user.original.effects:
            return Reason(f"{what} has a side effect, and reads them", Advice.SHOW_LESS)
        if user in self.pairs.sinks:
            return Reason(f"{what} stays there, and reads them")
        if (refusal := self.refusals.get(user)) and (user.on_xla or refusal.advice not in _NEEDED_WHOLE):
            return refusal
        if user.name.startswith("custom_"):
            return Reason(f"{what} has a custom derivative, and needs them whole", Advice.REDUCE_INSIDE)
        return Reason(f"{what} needs them whole")

    @property
    def regions(self) -> list[Region]:
        parts = (step.regions if isinstance(step, _Nested) else [step] for step in self.steps)
        return [step for part in parts for step in part if isinstance(step, Region)]

    def site_names(self) -> list[str]:
        inner = (name for bodies in self.bodies.values() for body in bodies for name in body.site_names())
        return [*self.names.values(), *inner]

    def schedule(self) -> dict[str, str]:
        """The way of each site. Raises unless those that were forced are among them."""
        taken = {own.site: "kept" if own.keeps_products else "kernel" for own in self.regions}
        ways = dict.fromkeys(self.site_names(), "xla") | taken
        made = Schedule(tuple(Decision(site, "", way, ("xla",) * (way != "xla")) for site, way in ways.items()))
        misfit = made.misfit(tuple(self.sites.forced.items()))
        require(misfit is None, f"{self.sites.function}: the schedule does not fit, since {misfit}")
        return ways

    def run(
        self, arrays: Sequence[Any], around: Mapping[Value, Any] | None = None, observe: Observer | None = None
    ) -> list[Any]:
        values = {**(around or {}), **dict(zip(self.graph.inputs, arrays, strict=True))}

        def read(wanted: Sequence[Value]) -> list[Any]:
            return [values[value] if value.known is None else value.known for value in wanted]

        for step in self.steps:
            operands = read(step.operands)
            if observe and isinstance(step, Region):
                observe(step, operands)
            results = step.run(operands, observe) if isinstance(step, _Nested) else step.run(operands)
            values.update(zip(step.results, results, strict=True))
        return read(self.graph.outputs)
