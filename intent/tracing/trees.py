"""Records, and nested values as flat lists of named leaves."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from intent.tracing.scopes import NoSuchName, fail, user_line
from intent.tracing.tensor import Tensor, common_dtype, convert, is_weak, operand, tensor
from lowering import build
from lowering.errors import Source
from lowering.ir.nodes import Node
from lowering.ir.types import Type


class Record:
    """An immutable set of named values, such as a fold's summary: `I.record(top=m, total=s).top` is `m`."""

    def __init__(self, /, **fields: Any) -> None:
        self.__dict__.update(fields)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        near = difflib.get_close_matches(name, vars(self), 1)
        advice = f"did you mean '{near[0]}'?" if near else f"it is {self!r}"
        raise NoSuchName(f"this record has no field '{name}'; {advice}", user_line())

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        fail("records are immutable: build a new one with I.record")

    def __repr__(self) -> str:
        return f"record({', '.join(vars(self))})"


def _branches(tree: Any) -> dict[str, Any] | None:
    if isinstance(tree, Record):
        return dict(vars(tree))
    if isinstance(tree, dict):
        return {str(key): branch for key, branch in tree.items()}
    if isinstance(tree, tuple | list):
        return dict(zip(getattr(tree, "_fields", None) or map(str, range(len(tree))), tree))
    return None


def leaves(tree: Any, path: str = "") -> dict[str, Any]:
    """The leaves by dotted name. A bare value has the empty name."""
    branches = _branches(tree)
    if branches is None:
        return {path: tree}
    prefix = path + "." if path else ""
    return {name: leaf for key, branch in branches.items() for name, leaf in leaves(branch, prefix + key).items()}


def rebuild(tree: Any, values: Iterable[Any]) -> Any:
    """A tree like `tree` with other leaves, in the order of `leaves`."""

    def fill(part: Any, supply: Iterator[Any]) -> Any:
        branches = _branches(part)
        if branches is None:
            return next(supply)
        filled = {key: fill(branch, supply) for key, branch in branches.items()}
        if isinstance(part, Record):
            return Record(**filled)
        if isinstance(part, dict):
            return dict(zip(part, filled.values()))
        if isinstance(part, list):
            return list(filled.values())
        return type(part)(**filled) if hasattr(part, "_fields") else tuple(filled.values())

    return fill(tree, iter(values))


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    return rebuild(tree, map(function, leaves(tree).values()))


def wrapped(tree: Any, nodes: Iterable[Node]) -> Any:
    return rebuild(tree, map(Tensor, nodes))


def matching(tree: Any, model: Any, who: str, against: str, source: Source | None = None) -> list[Any]:
    """The leaves of `tree`, in the order of `model`'s."""
    found, expected = leaves(tree), leaves(model)
    if found.keys() != expected.keys():
        names = [f"the fields ({', '.join(side)})" if "" not in side else "one value" for side in (found, expected)]
        fail(f"{who} returns {'None' if tree is None else names[0]}, but {against} declares {names[1]}", source)
    return [found[name] for name in expected]


def conformed(value: Any, type: Type) -> Node | None:
    """`value` as a node of exactly this type, if it has the type or is weak enough to take it."""
    value = operand(value)
    if is_weak(value) and common_dtype(value, Tensor(build.const(0, type.dtype))) is type.dtype:
        node = convert(value, type.dtype)
    else:
        node = tensor(value).node
    if not node.rank and (is_weak(value) or not isinstance(value, Tensor)):
        node = build.broadcast(node, type.shape)
    return node if node.type == type else None
