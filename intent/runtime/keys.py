"""What selects a compiled program, and when that choice is forgotten."""

from __future__ import annotations

import dataclasses
import numbers
import re
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import jax

from lowering.jax_internals import register_backend_cache

_DEEPEST, _MOST_TRACES = 16, 128
_AT_MOST_BF16 = r"default|fastest|bfloat16|bf16_bf16_(bf16|f32)|any_f8_\w+"
_AT_MOST_TF32 = r"high|tensorfloat32|bfloat16_3x|tf32_tf32_f32|f16_f16_(f16|f32)"
"""JAX's names for precisions, and for the algorithms of products, by the digits that operands keep."""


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


def precision_for(*asked: Any) -> str | None:
    """The least value of the option `precision` that gives what these precisions of JAX's ask for."""
    names = [str(getattr(own, "name", own)).lower() for own in jax.tree.leaves(asked)]
    finer = [name for name in names if not re.fullmatch(_AT_MOST_BF16, name)]
    if not finer:
        return None
    return "high" if all(re.fullmatch(_AT_MOST_TF32, name) for name in finer) else "highest"


def matmul_precision() -> str | None:
    """What `jax.default_matmul_precision` has set."""
    return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]


class _Recent(OrderedDict[Hashable, Any]):
    """It forgets what has gone longest without being set or got."""

    def get(self, key: Hashable, default: Any = None) -> Any:
        try:
            self.move_to_end(key)
            return self[key]
        except KeyError:
            return default

    def __setitem__(self, key: Hashable, value: Any) -> None:
        super().__setitem__(key, value)
        if len(self) > _MOST_TRACES:
            self.popitem(last=False)


class Traces:
    """A kernel's latest programs, by their keys. `jax.clear_caches()` empties it, as it does those of `jax.jit`."""

    def __init__(self, name: str) -> None:
        self.known = _Recent()
        register_backend_cache(self, name)

    def cache_clear(self) -> None:
        self.known.clear()
