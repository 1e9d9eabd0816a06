"""The state of a trace: where the user's code is, and which regions are open."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import NoReturn

from lowering import build, ops
from lowering.errors import IntentError, Source
from lowering.ir.nodes import Node
from lowering.ir.types import Buffer, Dim
from lowering.scoping import assigned

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_MACHINERY = (
    *(os.path.join(_PACKAGE, part) for part in ("tracing", "language", "runtime", "kernels.py")),
    os.path.dirname(build.__file__) + os.sep,
    contextmanager.__code__.co_filename,
)
STANDARD_LIBRARY = os.path.dirname(os.__file__)
ARRAY_LIBRARIES = frozenset({"flax", "jax", "jaxlib", "ml_dtypes", "numpy", "optax", "scipy", "torch"})
MAX_NESTING = 64
MAX_CALL_DEPTH = 128
MAX_OPERATIONS = 25_000
MAX_STEPS = 100_000


class LimitError(IntentError):
    """A program that is too large or too deep. Tracing it another way would not help."""


class NoSuchName(IntentError, AttributeError):
    """A missing attribute, which `hasattr` must still be able to ask about."""


@dataclass
class ParallelLoop:
    position: Node
    """Of the current iteration, from 0."""
    length: Dim
    runs_in_order: bool = False
    """Set where its iterations must share a local buffer."""


@dataclass(eq=False)
class Scope:
    """A region being traced. A value made in it dies with it."""

    what: str
    source: Source | None
    repeats: bool = False
    """Whether it runs several times, in order, so that a load may see a store that is written below it."""
    pure: bool = False
    guards: frozenset[Node] = frozenset()
    """What decides whether it runs."""
    parallel: ParallelLoop | None = None
    open: bool = True


@dataclass
class Trace:
    scopes: list[Scope] = field(default_factory=list)
    written: set[Buffer] = field(default_factory=set)
    buffer_names: set[str] = field(default_factory=set)
    named: set[Node] = field(default_factory=set)
    operations: int = 0
    steps: int = 0
    """Calls and iterations that Python has run."""
    accesses: int = 0
    calls: int = 0
    """How many of the user's functions are running."""
    unrolled: int = 1
    """How many copies of the current line the unrolled loops around it make."""
    wraps: bool = False
    """Whether a negative runtime index counts from the end, as it does in a mask or a score."""


class _Current(threading.local):
    trace: Trace | None = None


_current = _Current()


@functools.lru_cache(maxsize=1024)
def is_machinery(filename: str) -> bool:
    return filename.startswith(_MACHINERY)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def in_array_library(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] in ARRAY_LIBRARIES


def user_line(outside: tuple[str, ...] = ()) -> Source | None:
    """The innermost line of the call stack that is not the tracer's, an array library's or in those packages."""
    frame = sys._getframe()
    while is_machinery(frame.f_code.co_filename) or in_array_library(frame) or module_of(frame).startswith(outside):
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


def refuse(message: str) -> NoReturn:
    raise LimitError(message, user_line())


def spend_step() -> None:
    state = trace()
    state.steps += 1
    if state.steps > MAX_STEPS:
        refuse(f"tracing takes more than {MAX_STEPS} calls and loop steps: loop over an I.domain, do not unroll")


def name_once(node: Node, name: str) -> None:
    """The first name in a trace holds. Nodes are interned, so an older name may be another kernel's."""
    named = trace().named
    if (
        node not in named
        and not isinstance(node.op, ops.Const)
        and not (node.name and isinstance(node.op, ops.Param | ops.Result))
    ):
        named.add(node)
        node.name = name


def calling() -> AbstractContextManager[None]:
    state = trace()
    if state.calls >= MAX_CALL_DEPTH:
        refuse(f"helpers call each other more than {MAX_CALL_DEPTH} deep: they are inlined, so use a loop")
    spend_step()
    return assigned(state, calls=state.calls + 1)


def wrapping() -> AbstractContextManager[None]:
    return assigned(trace(), wraps=True)


def enter(entered: Scope) -> Scope:
    scopes = trace().scopes
    if len(scopes) > MAX_NESTING:
        refuse(f"loops, branches and folds nest more than {MAX_NESTING} deep")
    scopes.append(entered)
    return entered


@contextmanager
def tracing() -> Iterator[None]:
    """Record a program exactly as it is written: the reference must not share the simplifier's mistakes."""
    as_written = build.setting(simplifying=False, locate=user_line, regions=[])
    with assigned(_current, trace=Trace()), as_written, scope("kernel"):
        yield


@contextmanager
def scope(
    what: str, repeats: bool = False, pure: bool = False, guards: frozenset[Node] = frozenset()
) -> Iterator[Scope]:
    scopes = trace().scopes
    entered = enter(Scope(what, user_line(), repeats, pure, guards))
    try:
        yield entered
        if scopes[-1] is not entered:
            fail("a parallel loop must run to its end: it cannot break or return", scopes[-1].source)
    finally:
        entered.open = False
        if entered in scopes:
            del scopes[scopes.index(entered) :]
