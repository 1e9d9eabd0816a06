"""Which custom rules are the same Python code on the same values, and so agree in every order of derivative."""

from __future__ import annotations

import functools
import itertools
import numbers
import types
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import jax

from intent.importing.graph import Equation
from lowering.jax_internals import register_backend_cache, written_rule

_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class Itself:
    """A key that compares by identity, and keeps its object alive."""

    value: Any

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Itself) and other.value is self.value


def _contents(cell: types.CellType) -> tuple[Any, ...]:
    return () if cell == types.CellType() else (cell.cell_contents,)


def _key(value: Any, seen: dict[Itself, int]) -> Hashable:
    if isinstance(value, numbers.Number | str | types.NoneType):
        return type(value).__name__, repr(value)
    if type(value) is tuple:
        return tuple([_key(part, seen) for part in value])
    if Itself(value) in seen:
        return seen[Itself(value)]
    seen[Itself(value)] = len(seen)
    if isinstance(value, types.FunctionType):
        held = *map(_contents, value.__closure__ or ()), value.__defaults__, *(value.__kwdefaults__ or {}).items()
        return _key((value.__code__, value.__globals__, *held), seen)
    if isinstance(value, functools.partial):
        return "partial", _key((value.func, value.args, *value.keywords.items()), seen)
    if isinstance(value, jax.custom_jvp):
        return "custom_jvp", _key((value.fun, value.jvp, value.nondiff_argnums), seen)
    return Itself(value)


@functools.lru_cache(1024)
def _number(key: Hashable) -> int:
    """No number is given twice, so a key that is forgotten only compiles again."""
    return next(_numbers)


register_backend_cache(_number, "custom rules")


def origin(call: Equation) -> int:
    return _number(_key(written_rule(call.params), {}))
