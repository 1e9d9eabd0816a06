"""What selects a compiled program, and when that choice is forgotten."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Hashable, Mapping
from typing import Any

import jax
from jax.extend.backend import register_backend_cache

_DEEPEST = 16
_LOW_PRECISIONS = (None, "default", "bfloat16", "fastest")


def exactly(value: Any, depth: int = 0) -> tuple[Any, Hashable]:
    """What tells apart constants that are equal but trace differently: 1, 1.0 and True, or 0.0 and -0.0.

    It looks inside whatever compares by its contents. An object that compares by identity is its own key.
    """
    parts: Any = ()
    if isinstance(value, numbers.Number):
        return type(value), repr(value)
    if isinstance(value, frozenset | set):
        return type(value), frozenset((part, exactly(part, depth + 1)) for part in value)
    if isinstance(value, tuple | list):
        parts = value
    elif isinstance(value, Mapping):
        parts = value.items()
    elif type(value).__eq__ is object.__eq__:  # type: ignore[comparison-overlap]
        parts = ()
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif hasattr(value, "__dict__") or hasattr(value, "__slots__"):
        parts = [object.__getstate__(value)]
    return type(value), tuple([exactly(part, depth + 1) for part in parts] if depth < _DEEPEST else ())


def wants_highest_precision() -> bool:
    """Whether `jax.default_matmul_precision` asks for more than a matrix unit gives by default."""
    return jax.config.jax_default_matmul_precision not in _LOW_PRECISIONS  # type: ignore[attr-defined]


class Traces:
    """A kernel's programs, by their keys. `jax.clear_caches()` empties it, as it does those of `jax.jit`."""

    def __init__(self, name: str) -> None:
        self.known: dict[Hashable, Any] = {}
        register_backend_cache(self, name)

    def cache_clear(self) -> None:
        self.known.clear()
