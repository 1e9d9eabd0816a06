"""Second spellings, by which kernels from the published Intent dialect run unchanged."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from intent.language.math import select
from intent.language.memory import scatter_reduce
from intent.language.shapes import stack
from intent.tracing import trees
from intent.tracing.indexing import Reference
from intent.tracing.joining import Unusable
from intent.tracing.scopes import NoSuchName, fail, user_line
from intent.tracing.tensor import Tensor, tensor


def mask(value: Any, valid: Any, fill: Any) -> Any:
    """`I.select(valid, value, fill)`."""
    return select(valid, value, fill)


def fdiv(a: Any, b: Any, *, approximate: bool = False, flush_to_zero: bool = False) -> Tensor:
    """`a / b`. `approximate` and `flush_to_zero` are accepted, and change nothing."""
    return tensor(a) / b


def add(a: Any, b: Any) -> Any:
    """`a + b`; field by field for records, so that it serves as any `combine`."""
    others = trees.matching(b, a, "the second operand of add", "the first")
    return trees.rebuild(a, map(operator.add, map(tensor, trees.leaves(a).values()), others))


def join(a: Any, b: Any) -> Tensor:
    """`I.stack([a, b], axis=-1)`."""
    return stack([a, b], axis=-1)


def store(target: Any, index: Any, value: Any) -> None:
    """`target[index] = value`."""
    if not isinstance(target, Reference):
        fail("I.store writes to an Out or InOut parameter or to an I.buffer, not to a value")
    target[index] = value


def mutable_load(target: Any, index: Any) -> Tensor:
    """`target[index]`."""
    return tensor(target)[index]


def _atomic(combine: str) -> Callable[..., Tensor]:
    def update(target: Any, index: Any, value: Any, order: Any = None) -> Tensor:
        scatter_reduce(target, index, value, combine)
        reason = "iterations run in no order, so it has no one meaning. To number them, use I.cumsum"
        return Unusable(f"I.atomic.{combine} does not give the old value: {reason}")

    update.__name__ = update.__qualname__ = combine
    update.__doc__ = f"`I.scatter_reduce(target, index, value, '{combine}')`. The `order` is ignored."
    return update


class _Atomic:
    """Updates of memory that several parallel iterations may make in one place. None gives the old value."""

    add, max, min = (staticmethod(_atomic(combine)) for combine in ("add", "max", "min"))

    def __getattr__(self, name: str) -> Any:
        raise NoSuchName(f"I.atomic has add, max and min, but no {name}: use I.scatter_reduce", user_line())


atomic = _Atomic()
