"""The op table: everything that the compiler knows of an op, declared in one place."""

from __future__ import annotations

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


def define(name: str, kind: Kind, typing: Callable[..., Any], **rules: Any) -> None:
    OPS[name] = Op(name, kind, typing, **rules)
