"""Calling the user's functions during a trace."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, TypeVar, cast

from intent.tracing import hooks, rewriting, scopes, sources
from intent.tracing.scopes import fail, is_machinery
from lowering.cache import WARNING_FILTERS
from lowering.errors import IntentError, Source

F = TypeVar("F", bound=Callable[..., Any])
_LIBRARIES = sys.stdlib_module_names | scopes.ARRAY_LIBRARIES | {"pytest", "_pytest"}
_rewritten: dict[int, CodeType | None] = {}
"""By the identity of the original code: equal code objects may come from different files."""


def _rewritten_code(function: FunctionType) -> CodeType | None:
    code = function.__code__
    if id(code) not in _rewritten:
        with WARNING_FILTERS:  # both steps change them, and some versions of Python build only one tree at a time
            definition = sources.definition_of(function)
            _rewritten[id(code)] = rewriting.rewrite(definition, code) if definition else None
        weakref.finalize(code, _rewritten.pop, id(code), None)
    return _rewritten[id(code)]


def _is_library(function: FunctionType) -> bool:
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    if package in sys.stdlib_module_names:  # a user's file may be called `select` or `code` too
        return function.__code__.co_filename.startswith(("<frozen", scopes.STANDARD_LIBRARY))
    return package in _LIBRARIES or is_machinery(function.__code__.co_filename)


def traceable(function: Any) -> Any:
    """The form of a user's function that the tracer runs. Anything else is returned as it is."""
    if isinstance(function, functools.partial):
        return functools.partial(traceable(function.func), *function.args, **function.keywords)
    if isinstance(function, MethodType):
        return functools.partial(traceable(function.__func__), function.__self__)
    if not isinstance(function, FunctionType):
        method = inspect.getattr_static(type(function), "__call__", None)
        return functools.partial(traceable(method), function) if isinstance(method, FunctionType) else function
    if _is_library(function):
        return function
    code = _rewritten_code(function)
    if code is not None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        cells[rewriting.HOOKS] = CellType(_HOOKS)
        original, closure = function, tuple(cells[name] for name in code.co_freevars)
        function = FunctionType(code, original.__globals__, original.__name__, original.__defaults__, closure)
        function.__kwdefaults__ = original.__kwdefaults__
    return functools.partial(_invoke, function)


def _callee(function: Any) -> Any:
    return hooks.BUILTINS.get(id(function)) or traceable(function)


def _iterated(function: Any) -> Any:
    """The callee in a `for` statement's header."""
    return hooks.reversed_steps if function is reversed else _callee(function)


_HOOKS = SimpleNamespace(**{name: getattr(hooks, name) for name in hooks.__all__}, callee=_callee, iterated=_iterated)
"""What rewritten code calls."""


def _invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with scopes.calling():
        return function(*args, **kwargs)


def fn(function: F) -> F:
    """Marks a pure helper for kernels. It is inlined where it is called."""
    if not callable(function):
        raise IntentError(f"@intent.fn goes on a function, not on {type(function).__name__}")
    if isinstance(function, FunctionType):
        sources.pin(function)

    @functools.wraps(function)
    def helper(*args: Any, **kwargs: Any) -> Any:
        return (traceable(function) if scopes.is_tracing() else function)(*args, **kwargs)

    return cast(F, helper)


def call(role: str, function: Any, *args: Any) -> Any:
    """Call a function that the user passed as `role`."""
    if not callable(function):
        fail(f"{role} must be a function, not {type(function).__name__}")
    try:
        inspect.signature(function).bind(*args)
    except ValueError:  # builtins such as `max` state no signature
        pass
    except TypeError as error:
        fail(f"{role} is called with {len(args)} arguments: {error}")
    return _callee(function)(*args)


def return_line(function: Any) -> Source | None:
    """Where a function last returns: the line to show when its result is wrong."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or is_machinery(code.co_filename):
        return None
    returns = [step.positions for step in dis.get_instructions(code) if step.opname.startswith("RETURN")]
    lines = [place.lineno for place in returns if place and place.lineno]
    return Source(code.co_filename, max(lines, default=code.co_firstlineno))
