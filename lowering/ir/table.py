"""The op table: everything that the compiler knows of an op, declared in one place."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Kind(Enum):
    LEAF = auto()
    ELEMENTWISE = auto()
    SHAPE = auto()
    REDUCE = auto()
    CONTRACT = auto()
    MEMORY = auto()
    CONTROL = auto()


@dataclass(frozen=True)
class Op:
    name: str
    kind: Kind
    typing: Callable[..., Any]
    """`(args, attrs) -> Type`. For control flow, `(args, attrs, regions) -> types`."""
    operands: tuple[int, float]
    """The fewest and the most."""
    attributes: tuple[str, ...] = ()
    """Those that every node must have."""
    flow: Callable[..., Any] | None = None
    """`(node, axis) ->` the dimension of each argument that becomes that axis of the result: see `flow.py`."""
    padding: Callable[..., Any] | None = None
    """`node ->` for its leading arguments, the dimensions that it mixes, and what their padding must hold."""
    array: Callable[..., Any] | None = None
    """`(xp, *arrays, **attrs) -> array`, where `xp` is `numpy` or `jax.numpy`."""
    derivative: Callable[..., Any] | None = None
    """`(result, *args) -> partials`. A boolean partial passes the cotangent where it is true; None passes nothing."""
    interval: Callable[..., Any] | None = None
    """`(algebra, *(low, high)) -> (low, high) or None`, over numbers or over nodes."""
    degree: Callable[..., Any] | None = None
    """`(node, *degrees) -> degree or None`: how the result moves when a fold's frame does."""
    params: Callable[..., Any] | None = None
    """Control flow only. `(args, attrs) ->` fresh parameters for each region."""
    cost: float = 1
    """Rough vector instructions an element."""


OPS: dict[str, Op] = {}
MANY = math.inf
_NEEDED = {
    Kind.LEAF: (),
    Kind.ELEMENTWISE: ("flow", "array"),
    Kind.SHAPE: ("flow",),
    Kind.REDUCE: ("flow", "padding", "array"),
    Kind.CONTRACT: ("flow", "padding", "array"),
    Kind.MEMORY: ("flow",),
    Kind.CONTROL: ("params",),
}
"""The rules without which a pass would have to guess."""


def define(
    name: str, kind: Kind, typing: Callable[..., Any], operands: tuple[int, float], *attributes: str, **rules: Any
) -> None:
    if missing := [rule for rule in _NEEDED[kind] if rule not in rules]:
        raise TypeError(f"the op {name} lacks the rules: {', '.join(missing)}")
    OPS[name] = Op(name, kind, typing, operands, attributes, **rules)
