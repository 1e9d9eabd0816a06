"""A graph as the steps that run it: its regions, and the equations that stay with XLA."""

from __future__ import annotations

import functools
import graphlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from jax import lax

from intent.fusing.calls import with_calls_restored
from intent.fusing.groups import Group, groups_of
from intent.fusing.nesting import as_if_inside, bodies_of, run_around
from intent.fusing.pairs import FEWEST_PAIRS, TOO_LONG, Pairs
from intent.fusing.picks import with_picks_along_rows
from intent.fusing.regions import Region, region_of
from intent.fusing.ties import parting_groups
from intent.fusing.weighing import MUCH_MEMORY, Weights, weigh
from intent.importing.graph import Equation, Graph, Value, holds, traced
from intent.importing.nans import Watched, sees_nan
from intent.importing.ties import Ties
from intent.importing.types import NotImportable
from intent.runtime.call import Call
from lowering.errors import Source
from lowering.options import Options

Observer = Callable[[Region, Sequence[Any]], None]


@dataclass(frozen=True)
class Declined:
    """Pairs that stay with XLA."""

    source: Source | None
    shape: tuple[int, ...]
    reason: str

    def __str__(self) -> str:
        return f"{self.source or 'a library'}: the pairs {list(self.shape)} stay with XLA, since {self.reason}"


@dataclass(eq=False)
class _Nested:
    """An equation whose bodies have regions. They compute its fixed operands for themselves where those are pairs."""

    equation: Equation
    bodies: list[Rewritten]
    operands: list[Value]

    @property
    def results(self) -> list[Value]:
        return self.equation.results

    def run(self, arrays: Sequence[Any], observe: Observer | None) -> list[Any]:
        known = dict(zip(self.operands, arrays))
        functions = [functools.partial(body.run, around=known, observe=observe) for body in self.bodies]
        with self.equation.original.ctx.manager:
            return run_around(self.equation, functions, [known.get(value) for value in self.equation.operands])


Step: TypeAlias = Equation | _Nested | Region


def prepared(jaxpr: Any, known: Mapping[int, Value] | None = None) -> Graph:
    """Its graph, in the spellings from which the best kernels come."""
    return with_picks_along_rows(Graph.of(jaxpr, known))


def _with_sums_split(graph: Graph) -> Graph:
    """A sum of pairs along several axes leaves the rows to XLA, so that a kernel has them to cut into tiles."""
    pairs, equations = Pairs(graph), []
    for equation in graph.equations:
        x, removed = pairs.sinks.get(equation, (None, ()))
        if x is None or equation.name != "reduce_sum" or len(removed) < 2:
            equations.append(equation)
            continue
        last = max(removed[::-1], key=lambda axis: min(x.shape[axis], 128))
        others = tuple(axis - (axis > last) for axis in equation.params["axes"] if axis != last)
        (rows, total), _ = traced(lambda own: lax.reduce_sum(lax.reduce_sum(own, (last,)), others), [x], equation)
        equation.become(total)
        equations += [rows, equation]
    return Graph(graph.inputs, equations, graph.outputs)


def _in_order(steps: Sequence[Step], effects: Sequence[Step]) -> list[Step]:
    making = {value: step for step in steps for value in step.results}
    order = graphlib.TopologicalSorter({step: [making[x] for x in step.operands if x in making] for step in steps})
    for earlier, later in itertools.pairwise(effects):
        order.add(later, earlier)
    return list(order.static_order())


class Rewritten:
    def __init__(
        self,
        graph: Graph,
        options: Options,
        prefer: str,
        is_watched: bool = False,
        is_compared: bool = False,
        hoisted: Collection[Value] = (),
    ) -> None:
        """The flags say whether a step outside the graph can see a NaN among its outputs, or compares them.

        XLA would compute the `hoisted` values once, before the loop of which this graph is the body.
        """
        self.graph, self.options, self.prefer = _with_sums_split(graph), options, prefer
        self.pairs, self.ties = Pairs(self.graph), Ties(self.graph, is_compared)
        self.watched = Watched.of(self.graph, graph.outputs if is_watched else ())
        self.hoisted, self.weights = hoisted, dict[tuple[Call, ...], Weights]()
        self.left: list[Declined] = []
        """Those of its own equations, and of the bodies that have no regions."""
        self.makers: dict[Equation, Equation | _Nested] = {
            own: as_if_inside(own, functools.partial(self.nested, own)) or own for own in self.graph.equations
        }
        groups = groups_of({own: step.operands for own, step in self.makers.items()}, self.pairs)
        reasons = {group: reason for group in groups if (reason := group.why_no_candidate(self.pairs, prefer))}
        while True:
            try:
                self.steps = self.ordered([group for group in groups if group not in reasons])
                break
            except _Declines as declines:
                reasons |= declines.reasons
        self.explain(groups, reasons)

    def nested(self, equation: Equation) -> _Nested | None:
        if not bodies_of(equation):
            return None
        bodies, read, is_loop = [], [], equation.name in ("scan", "while")
        is_watched = holds(equation.original, sees_nan) or not self.watched.anywhere.isdisjoint(equation.results)
        is_compared = not self.ties.sums.isdisjoint(equation.results)
        for body in bodies_of(equation):
            fixed = {position: equation.operands[own] for position, own in body.fixed.items()}
            moved = {k: x for k, x in fixed.items() if x.number is not None or x in self.pairs or x in self.pairs.spelt}
            moved = {k: x for k, x in moved.items() if not self.ties.sources[x] & self.ties.compared}
            rewritten = self.body(body.jaxpr, moved, is_loop, is_watched, is_compared)
            if stored := {k for k, x in moved.items() if x in self.pairs and rewritten.stores(x)}:
                moved = {k: x for k, x in moved.items() if k not in stored}
                rewritten = self.body(body.jaxpr, moved, is_loop, is_watched, is_compared)
            bodies.append(rewritten)
            read += [*rewritten.read_from_around(), *(x for k, x in fixed.items() if k not in moved)]
        if not any(body.regions for body in bodies):
            self.left += [own for body in bodies for own in body.declined]
            return None
        fixed_positions = {own for body in bodies_of(equation) for own in body.fixed.values()}
        read += [x for position, x in enumerate(equation.operands) if position not in fixed_positions]
        return _Nested(equation, bodies, list(dict.fromkeys(read)))

    def body(
        self, jaxpr: Any, moved: Mapping[int, Value], is_loop: bool, is_watched: bool, is_compared: bool
    ) -> Rewritten:
        inner, unstored = prepared(jaxpr, moved), self.pairs.unstored(moved.values())
        before = [own for own in self.graph.equations if not unstored.isdisjoint(own.results)]
        inputs = [Value(x.aval) if k in moved else x for k, x in enumerate(inner.inputs)]
        graph = Graph(inputs, [*before, *inner.equations], inner.outputs)
        hoisted = {x for x in moved.values() if is_loop and x in self.pairs}
        return Rewritten(graph, self.options, self.prefer, is_watched, is_compared, hoisted)

    def stores(self, value: Value) -> bool:
        return value in self.users and any(value in step.results for step in self.steps)

    def read_from_around(self) -> list[Value]:
        made = {*self.graph.inputs, *(value for step in self.steps for value in step.results)}
        read = (*(value for step in self.steps for value in step.operands), *self.graph.outputs)
        return [value for value in read if value not in made and value.known is None]

    def ordered(self, groups: Sequence[Group]) -> list[Step]:
        """The steps that the outputs and the effects need. Raises `_Declines` for groups that cannot be among them."""
        owners = {value: group for group in groups for value in group.owned}
        effects = [step for own, step in self.makers.items() if own.original.effects]
        users: dict[Value, Equation | None] = {}
        pending: list[tuple[Value, Equation | None]] = [(value, None) for value in self.graph.outputs]
        pending += [(value, own) for own, step in self.makers.items() if step in effects for value in step.operands]
        while pending:
            value, user = pending.pop()
            if value not in users:
                users[value] = user
                if value in owners:
                    pending += [(own, value.maker) for own in owners[value].reach([value])[1]]
                elif value.maker in self.makers:
                    pending += [(own, value.maker) for own in self.makers[value.maker].operands]
        self.users = users
        if escaping := {group: why for group in groups if (why := self.escape(group))}:
            raise _Declines(escaping)
        if parting := parting_groups(self.ties, groups, users.keys()):
            reason = "it compares a sum with itself, and two kernels would round it differently"
            raise _Declines(dict.fromkeys(parting, reason))
        steps: list[Step] = [
            step
            for own, step in self.makers.items()
            if step in effects or any(value in users and value not in owners for value in own.results)
        ]
        sharing: dict[Value, dict[Group, Region]] = defaultdict(dict)
        for group in groups:
            if results := [value for value in group.owned if value in users]:
                seed = group.largest_seeds(self.pairs)[0]
                try:
                    sharing[seed][group] = region_of(group, results, seed, self.options, self.watched, self.ties.sums)
                except NotImportable as error:
                    raise _Declines({group: error.message}) from None
                steps.append(sharing[seed][group])
        if slower := {group: own[group].reason for own in sharing.values() if self.is_slower(own) for group in own}:
            raise _Declines(slower)
        try:
            return _in_order(with_calls_restored(steps, self.graph.outputs), effects)
        except graphlib.CycleError:  # a region both feeds a call and waits for it
            return _in_order(steps, effects)

    def is_slower(self, regions: Mapping[Group, Region]) -> bool:
        """Of those that share their pairs. It gives each its reason. Equal layers are weighed once."""
        if self.prefer == "memory" or self.options.backend:
            reason, is_slower = "you prefer memory" if self.prefer == "memory" else "you name its back end", False
        elif any(region.saved_bytes >= MUCH_MEMORY for region in regions.values()):
            reason, is_slower = f"its pairs take {MUCH_MEMORY >> 20} MiB or more", False
        else:
            if (calls := tuple(region.call for region in regions.values())) not in self.weights:
                self.weights[calls] = weigh(regions, self.pairs, self.hoisted)
            reason, is_slower = str(self.weights[calls]), self.weights[calls].fused > self.weights[calls].plain
        for region in regions.values():
            region.reason = reason
        return is_slower

    def escape(self, group: Group) -> str | None:
        """Why XLA would compute the group's pairs anyway."""
        seed = group.largest_seeds(self.pairs)[0]
        return self.need_for(seed) if seed in self.users else None

    def need_for(self, value: Value) -> str:
        while (user := self.users[value]) is not None and user.results and user.results[0] in self.pairs:
            value = user.results[0]
        if user and self.pairs.is_too_long(user):
            return TOO_LONG
        if user is None:
            return "they are returned"
        what = f"'{user.name}' at {user.source}" if user.source else f"'{user.name}'"
        if user.original.effects:
            return f"{what} has a side effect, and reads them"
        if user in self.pairs.sinks:
            return f"{what} stays there, and reads them"
        if user.name.startswith("custom_"):
            return f"{what} has a custom derivative, and needs them whole"
        return f"{what} needs them whole"

    def explain(self, groups: Sequence[Group], reasons: Mapping[Group, str]) -> None:
        found = {x: reasons[own] for own in groups[::-1] if own in reasons for x in own.largest_seeds(self.pairs)}
        for equation in self.graph.equations:
            for seed in (x for x in equation.results if x in self.pairs.seeds and x in self.users):
                if seed in found or self.pairs.size(seed) >= FEWEST_PAIRS:
                    self.left.append(Declined(equation.source, seed.shape, found.get(seed) or self.need_for(seed)))

    def all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for body in step.bodies if isinstance(step, _Nested) else ():
                yield from body.all_steps()

    @property
    def regions(self) -> list[Region]:
        return [step for step in self.all_steps() if isinstance(step, Region)]

    @property
    def declined(self) -> list[Declined]:
        bodies = (body for step in self.steps if isinstance(step, _Nested) for body in step.bodies)
        return list(dict.fromkeys([*self.left, *(own for body in bodies for own in body.declined)]))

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


class _Declines(Exception):
    def __init__(self, reasons: dict[Group, str]) -> None:
        self.reasons = reasons
