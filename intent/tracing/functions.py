"""Calling the user's functions during a trace."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from intent.tracing.scopes import fail, is_machinery
from lowering.errors import Source

F = TypeVar("F", bound=Callable[..., Any])


def traceable(function: Callable[..., Any]) -> Callable[..., Any]:
    """The form of a user's function that the tracer runs."""
    return function


def fn(function: F) -> F:
    """Marks a pure helper for kernels. It is inlined where it is called."""

    @functools.wraps(function)
    def helper(*args: Any, **kwargs: Any) -> Any:
        return traceable(function)(*args, **kwargs)

    return cast(F, helper)


def call(role: str, function: Any, *args: Any) -> Any:
    """Call a function that the user passed as `role`."""
    if not callable(function):
        fail(f"{role} must be a function, not {type(function).__name__}")
    try:
        inspect.signature(function).bind(*args)
    except TypeError as error:
        fail(f"{role} is called with {len(args)} arguments: {error}")
    return traceable(function)(*args)


def return_line(function: Any) -> Source | None:
    """Where a function last returns: the line to show when its result is wrong."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or is_machinery(code.co_filename):
        return None
    returns = [step.positions for step in dis.get_instructions(code) if step.opname.startswith("RETURN")]
    lines = [place.lineno for place in returns if place and place.lineno]
    return Source(code.co_filename, max(lines, default=code.co_firstlineno))
