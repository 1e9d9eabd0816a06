"""Where two paths meet: one type for the values of a variable, and the `if` that picks between them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from intent.tracing import scopes, trees
from intent.tracing.domain import Domain
from intent.tracing.scopes import Scope, fail
from intent.tracing.tensor import Tensor, common_dtype, convert, dtype_of, is_weak, operand
from lowering import build, ops
from lowering.ir.nodes import Node, Region
from lowering.ir.types import BOOL, Type

UNBOUND: Any = type("Unbound", (), {})()


class Unusable(Tensor):
    """Stands for a variable that has no one meaning here. Only reading it is an error."""

    def __init__(self, reason: str) -> None:
        self.reason, self.weak = reason, False

    def __repr__(self) -> str:
        return f"<unusable: {self.reason}>"

    @property
    def node(self) -> Node:
        fail(self.reason)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name.startswith("_") else self.node

    def __setitem__(self, key: Any, value: Any) -> None:
        fail(self.reason)


class _Bounds(NamedTuple):
    begin: Any
    end: Any
    table: Any


def is_missing(value: Any) -> bool:
    return value is UNBOUND or isinstance(value, Unusable)


def is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | int | float | np.number | np.bool_) and not isinstance(leaf, Unusable)


def split(value: Any) -> dict[str, Any]:
    """The leaves of a value. A domain has several."""
    opened = trees.mapped(lambda x: _Bounds(x.begin, x.end, x.table) if isinstance(x, Domain) else x, value)
    return trees.leaves(opened)


def unsplit(model: Any, parts: Mapping[str, Any]) -> Any:
    def leaf(path: str, old: Any) -> Any:
        prefix = path + "." if path else ""
        return Domain(*(parts[prefix + name] for name in _Bounds._fields)) if isinstance(old, Domain) else parts[path]

    return trees.rebuild(model, (leaf(path, old) for path, old in trees.leaves(model).items()))


def same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is Tensor:
        return a._node is b._node and a.weak == b.weak
    return isinstance(a, int | float | str | np.generic) and repr(a) == repr(b)


def describe(value: Any) -> str:
    if is_numeric(value):
        return str(WeakType.of(value).type)
    return repr(value) if value is None or isinstance(value, str | trees.Record) else f"a {type(value).__name__}"


@dataclass(frozen=True)
class WeakType:
    """A type, and whether it still gives way to another."""

    type: Type
    weak: bool
    stretches: bool

    @staticmethod
    def of(leaf: Any) -> WeakType:
        leaf = operand(leaf)
        shape = leaf.node.shape if isinstance(leaf, Tensor) else ()
        return WeakType(
            Type(dtype_of(leaf), shape), is_weak(leaf), not shape and (is_weak(leaf) or isinstance(leaf, bool))
        )

    def joined(self, other: WeakType) -> WeakType | None:
        sides = self, other
        dtype = common_dtype(*(Tensor(build.const(0, side.type.dtype), side.weak) for side in sides))
        shapes = {side.type.shape for side in sides if not side.stretches}
        if len(shapes) > 1 or any(side.type.dtype is not dtype and not side.weak for side in sides):
            return None
        return WeakType(Type(dtype, next(iter(shapes), ())), self.weak and other.weak, not shapes)

    def node(self, leaf: Any) -> Node:
        return build.broadcast(convert(operand(leaf), self.type.dtype), self.type.shape)


def outlives(type: Type, region: Region) -> bool:
    """Whether a type means something outside the region: no length of it is computed there."""
    return all(isinstance(length, int) or length.free.isdisjoint(region.bound) for length in type.shape)


def blank(value: Any, region: Region) -> Any:
    """A value of the same type for a path that never reads it, or UNBOUND if the type cannot leave the region."""
    parts = split(value)
    traced = {path: leaf for path, leaf in parts.items() if type(leaf) is Tensor}
    if not all(outlives(leaf.node.type, region) for leaf in traced.values()):
        return UNBOUND
    return unsplit(value, parts | {path: Tensor(build.full(x.node.type, 0), x.weak) for path, x in traced.items()})


def outliving(value: Any, scope: Scope) -> Any:
    """`value`, readable after `scope` has closed, for the code that makes it a result of that region."""

    def leaf(old: Any) -> Any:
        if type(old) is not Tensor or old._scope is not scope:
            return old
        new = copy.copy(old)
        new._scope = scopes.trace().scopes[-2]
        return new

    parts = split(value)
    moved = {path: leaf(old) for path, old in parts.items()}
    return value if all(moved[path] is parts[path] for path in parts) else unsplit(value, moved)


def label(name: str, path: str) -> str:
    if name.startswith("<"):
        return f"field '{path}' of the result" if path else "the result"
    return f"'{name}.{path}'" if path else f"'{name}'"


def identifier(name: str, path: str) -> str:
    return "_".join(filter(None, (name.strip("<>").split()[0], *path.split("."))))


def truth(value: Any) -> bool | Tensor:
    """A Python bool, or a runtime one."""
    if not isinstance(value, Tensor):
        return bool(value)
    if value.shape:
        fail(f"a {value.node.type} has no single truth value: use I.select, or &, | and ~, or I.reduce.any")
    return value if value.dtype is BOOL else value != 0


@dataclass(frozen=True)
class ArmVariables:
    """The variables at the end of one arm of a branch."""

    values: Mapping[str, Any]
    spare: Collection[str] = ()
    """Variables that need no value on this path."""
    dead: Collection[str] = ()
    """Variables whose values this path never reads again."""


def run_arm(condition: Tensor, arm: Callable[[], ArmVariables]) -> tuple[ArmVariables, Region]:
    outcomes = []

    def body() -> None:
        with scopes.scope("branch", guards=condition.node.free) as inside:
            outcome = arm()
            values = {name: outliving(value, inside) for name, value in outcome.values.items()}
            outcomes.append(ArmVariables(values, outcome.spare, outcome.dead))

    region = build.region((), body)
    return outcomes[0], region


def _pair(name: str, arms: Sequence[tuple[ArmVariables, Region]]) -> list[Any]:
    pair = [outcome.values[name] for outcome, _ in arms]
    for side, (outcome, _) in enumerate(arms):
        other, region = pair[1 - side], arms[1 - side][1]
        unread = name in outcome.dead or (name in outcome.spare and is_missing(pair[side]))
        if unread and other is not pair[side]:
            pair[side] = other if is_missing(other) else blank(other, region)
            break
    return pair


def _forms(name: str, a: Any, b: Any) -> dict[str, WeakType] | str:
    """The forms of the leaves that differ, or why the two values cannot be one."""
    where = f"the runtime branch at {scopes.user_line()}"
    if reason := next((side.reason for side in (a, b) if isinstance(side, Unusable)), None):
        return reason
    if a is UNBOUND or b is UNBOUND:
        return f"{label(name, '')} is set on only one side of {where}: give it a value before the branch"
    left, right = split(a), split(b)
    pairs = {path: (left[path], right[path]) for path in left} if left.keys() == right.keys() else {"": (a, b)}
    forms = {}
    for path, (x, y) in pairs.items():
        if not same(x, y):
            form = WeakType.of(x).joined(WeakType.of(y)) if is_numeric(x) and is_numeric(y) else None
            if form is None:
                sides = f"{describe(x)} on one side of {where} and {describe(y)} on the other"
                return f"{label(name, path)} is {sides}: both must be tensors or numbers of one type"
            forms[path] = form
    return forms


def join(condition: Tensor, arms: Sequence[tuple[ArmVariables, Region]], names: Iterable[str]) -> dict[str, Any]:
    """Build the `if`, and give each variable's value after it."""
    merged: dict[str, Any] = {}
    parts: dict[str, dict[str, Any]] = {}
    slots: list[tuple[str, str, WeakType, Any, Any]] = []
    for name in names:
        a, b = _pair(name, arms)
        forms = {} if a is b else _forms(name, a, b)
        merged[name] = Unusable(forms) if isinstance(forms, str) else a
        if forms and not isinstance(forms, str):
            parts[name], others = split(a), split(b)
            for path, form in forms.items():
                x, y = parts[name][path], others[path]
                if isinstance(x, bool) and isinstance(y, bool):
                    parts[name][path] = condition if x else ~condition
                else:
                    slots.append((name, path, form, x, y))
    if slots or any(region.effects for _, region in arms):
        given = [tuple(form.node(sides[k]) for _, _, form, *sides in slots) for k in range(2)]
        regions = [Region((), region.effects, results) for (_, region), results in zip(arms, given)]
        results = build.results(build.assemble(ops.If(), [condition.node], regions))
        for (name, path, form, _, _), node in zip(slots, results):
            node.name = "" if name.startswith("<") else identifier(name, path)
            parts[name][path] = Tensor(node, form.weak)
    return merged | {name: unsplit(merged[name], own) for name, own in parts.items()}
