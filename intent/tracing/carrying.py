"""Finding what a loop carries, and with which types.

The body is traced on fresh parameters. If that teaches something (a Python number must take a tensor's type, a variable
turns out not to change, a `break` can happen) it is traced again, until nothing is learnt.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from intent.tracing import scopes
from intent.tracing.flow import BREAK, CONTINUE, RETURN, VALUE, Checkpoint, Flow
from intent.tracing.indexing import Reference
from intent.tracing.joining import (
    UNBOUND,
    Unusable,
    WeakType,
    blank,
    describe,
    identifier,
    is_missing,
    is_numeric,
    label,
    outlives,
    outliving,
    same,
    split,
    unsplit,
)
from intent.tracing.tensor import Tensor
from lowering import build, ops
from lowering.ir.nodes import Node, Region, postorder

CarriedLeaf: TypeAlias = tuple[str, str]
"""A variable, and the path of one of its leaves."""


@dataclass(frozen=True)
class Variables:
    assigned: Collection[str]
    head: Collection[str]
    """Those that may be read after an iteration."""
    after: Collection[str]
    """Those that may be read after the loop."""


class Carry:
    """A loop's traced body, and the values that go round."""

    body: Region

    def __init__(self, flow: Flow, variables: Variables, certain: bool) -> None:
        """`certain` says that the body runs at least once."""
        self.flow, self.variables, self.start = flow, variables, Checkpoint(flow)
        self.where = f"the loop at {scopes.user_line()}"
        own = [name for name in variables.assigned if name in variables.head or name in flow.captured]
        hidden = [name for name in flow.cells if name.startswith("<") and name != CONTINUE]
        self.entry = {name: flow[name] for name in (*own, *hidden)}
        self.late = {VALUE, *(variables.after if certain else ())}
        """Variables that may get their first value inside the loop."""
        self.lost: set[str] = set()
        """Variables that the body gives another type. Reading them is an error."""
        self.forms: dict[CarriedLeaf, WeakType] = {}
        self.moving: set[CarriedLeaf] = set()
        """Slots that were seen to change, and so stay."""
        for name in own:
            if self.entry[name] is UNBOUND:
                self.entry[name] = Unusable(f"'{name}' is set only inside {self.where}: give it a value before it")
            for path, leaf in split(self.entry[name]).items():
                if is_numeric(leaf) and not isinstance(leaf, Reference):  # `out += x` stores, and carries nothing
                    self.forms[name, path] = WeakType.of(leaf)

    @property
    def slots(self) -> list[CarriedLeaf]:
        return list(self.forms)

    @property
    def initial(self) -> list[Node]:
        return [form.node(split(self.entry[name])[path]) for (name, path), form in self.forms.items()]

    def _values(self, nodes: Sequence[Node]) -> dict[str, Any]:
        parts = {name: split(self.entry[name]) for name, _ in self.forms}
        for ((name, path), form), node in zip(self.forms.items(), nodes, strict=True):
            node.name = node.name or identifier(name, path)
            parts[name][path] = Tensor(node, form.weak)
        return self.entry | {name: unsplit(self.entry[name], own) for name, own in parts.items()}

    def trace(self, leading: Sequence[Node], iteration: Callable[[], None], guards: frozenset[Node]) -> None:
        while not self._trace_once(leading, iteration, guards):
            scopes.spend_step()

    def _trace_once(self, leading: Sequence[Node], iteration: Callable[[], None], guards: frozenset[Node]) -> bool:
        """Says whether that was the last time."""
        params = [build.param(form.type) for form in self.forms.values()]
        given: dict[str, Any] = {}
        found: dict[str, Any] = {}

        def body(*_: Node) -> None:
            with scopes.scope("loop", repeats=True, guards=guards) as inside:
                given.update(self._values(params))
                self.flow.assign(given)
                iteration()
                self.start.forbid_mutation("runtime loop")
                found.update({name: outliving(self.flow[name], inside) for name in given})

        region = build.region([*leading, *params], body)
        self.flow.assign(self.start.values)
        if [name for name in given if self._learn(name, given[name], found[name], region)]:
            return False
        results = tuple(form.node(split(found[name])[path]) for (name, path), form in self.forms.items())
        self.body = Region(region.params, region.effects, results)
        return True

    def _lose(self, name: str, reason: str) -> bool:
        self.entry[name] = Unusable(reason)
        self.forms = {slot: form for slot, form in self.forms.items() if slot[0] != name}
        self.lost.add(name)
        return True

    def _learn(self, name: str, given: Any, found: Any, region: Region) -> bool:
        if name in self.lost:
            return False
        if is_missing(self.entry[name]):
            if isinstance(found, Unusable):
                self.entry[name] = found
            elif name in self.late and found is not UNBOUND and (start := blank(found, region)) is not UNBOUND:
                self.entry[name] = start
                return True
            return False
        if is_missing(found):
            return self._lose(name, found.reason if found is not UNBOUND else f"'{name}' is deleted in {self.where}")
        before, inside, after = split(self.entry[name]), split(given), split(found)
        if before.keys() != after.keys():
            before, inside, after = {"": self.entry[name]}, {"": given}, {"": found}
        learnt = False
        for path, leaf in after.items():
            slot = name, path
            if same(leaf, inside[path]) or same(leaf, before[path]):
                learnt |= slot not in self.moving and self.forms.pop(slot, None) is not None
                continue
            form = None
            if is_numeric(leaf) and is_numeric(before[path]):
                form = (self.forms.get(slot) or WeakType.of(before[path])).joined(WeakType.of(leaf))
            if form is None or not outlives(form.type, region):
                old = self.forms[slot].type if slot in self.forms else describe(before[path])
                change = f"enters {self.where} as {old} but becomes {describe(leaf)}"
                return self._lose(name, f"{label(name, path)} {change}: a carried value must keep its type")
            known = self.forms.get(slot)
            learnt |= known is None or (known.type, known.weak) != (form.type, form.weak)
            self.forms[slot] = form
            self.moving.add(slot)
        return learnt

    def finish(self, results: Sequence[Node]) -> None:
        self.flow.assign(self._values(results))

    def _static_slots(self) -> list[bool]:
        """Which slots are computed from Python numbers alone."""
        entries = [split(self.entry[name])[path] for name, path in self.forms]
        count = len(self.body.params) - len(entries)
        numbers = {param for param, x in zip(self.body.params[count:], entries) if not isinstance(x, Tensor)}
        numbers.update(self.body.params[:count])

        def is_static(node: Node) -> bool:
            return node in numbers or isinstance(node.op, ops.Const | ops.Result | ops.If | ops.Elementwise)

        return [
            name not in (BREAK, RETURN) and (form.weak or form.stretches) and all(map(is_static, postorder([result])))
            for ((name, _), form), result in zip(self.forms.items(), self.body.results)
        ]

    @property
    def has_static(self) -> bool:
        return any(self._static_slots())

    @property
    def is_all_static(self) -> bool:
        """Whether the loop does nothing that Python could not do at compile time."""
        roots = [result for result, static in zip(self.body.results, self._static_slots()) if not static]
        inert = all(
            not isinstance(node.op, ops.Load) and (not isinstance(node.op, ops.Param) or node in self.body.params)
            for node in postorder(roots)
        )
        entries = (split(self.entry[name])[path] for name, path in self.forms)
        return not self.body.effects and inert and not any(isinstance(x, Tensor) for x in entries)
