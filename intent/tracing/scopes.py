"""The state of a trace: where the user's code is, and which regions are open."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

from lowering.errors import IntentError, Source
from lowering.ir import build
from lowering.ir.types import Buffer

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_MACHINERY = (
    *(os.path.join(_PACKAGE, part) for part in ("tracing", "language", "runtime", "kernels.py")),
    os.path.dirname(os.path.dirname(build.__file__)) + os.sep,
    contextmanager.__code__.co_filename,
)
MAX_NESTING = 32


@dataclass(eq=False)
class Scope:
    """A region being traced. A value made in it dies with it."""

    what: str
    source: Source | None
    repeats: bool = False
    """Whether it runs several times, in order, so that a load may see a store that is written below it."""
    pure: bool = False
    open: bool = True


@dataclass
class Trace:
    scopes: list[Scope] = field(default_factory=list)
    written: set[Buffer] = field(default_factory=set)


class _Current(threading.local):
    trace: Trace | None = None


_current = _Current()


def is_machinery(filename: str) -> bool:
    return filename.startswith(_MACHINERY)


def user_line() -> Source | None:
    """The innermost line of the call stack that is not the tracer's."""
    frame = sys._getframe()
    while is_machinery(frame.f_code.co_filename):
        if frame.f_back is None:
            return None
        frame = frame.f_back
    return Source(frame.f_code.co_filename, frame.f_lineno)


def fail(message: str, source: Source | None = None) -> NoReturn:
    raise IntentError(message, source or user_line())


def is_tracing() -> bool:
    return _current.trace is not None


def trace() -> Trace:
    if _current.trace is None:
        fail("Intent's language works only inside a kernel: call this from a function marked @intent.kernel")
    return _current.trace


@contextmanager
def tracing() -> Iterator[None]:
    """Record a program exactly as it is written: the reference must not share the simplifier's mistakes."""
    saved, _current.trace = _current.trace, Trace()
    try:
        with build.setting(simplifying=False, locate=user_line, regions=[]), scope("kernel"):
            yield
    finally:
        _current.trace = saved


@contextmanager
def scope(what: str, repeats: bool = False, pure: bool = False) -> Iterator[Scope]:
    scopes = trace().scopes
    if len(scopes) > MAX_NESTING:
        fail(f"loops, branches and folds nest more than {MAX_NESTING} deep")
    entered = Scope(what, user_line(), repeats, pure)
    scopes.append(entered)
    try:
        yield entered
        if scopes[-1] is not entered:
            fail("a parallel loop must run to its end: it cannot break or return", scopes[-1].source)
    finally:
        entered.open = False
        if entered in scopes:
            del scopes[scopes.index(entered) :]
