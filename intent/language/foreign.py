"""Helpers that are written in JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from intent.tracing.foreign import call_jax
from intent.tracing.scopes import fail, is_tracing


def from_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    """A JAX function, as a helper that takes a kernel's values. Its operations keep JAX's meaning."""
    if not callable(function):
        fail(f"I.from_jax takes a function, not {type(function).__name__}")

    @functools.wraps(function, updated=())
    def helper(*args: Any, **kwargs: Any) -> Any:
        return call_jax(function, args, kwargs) if is_tracing() else function(*args, **kwargs)

    return helper
