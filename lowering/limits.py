"""What the compiler needs of the interpreter while it works."""

from __future__ import annotations

import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
_FRAMES = 100_000
_lock = threading.Lock()
_saved: list[int] = []
_was_collecting: list[bool] = []


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Passes recurse along chains of operations, whose length the tracer bounds. Python calls use no C stack."""
    with _lock:
        _saved.append(sys.getrecursionlimit())
        sys.setrecursionlimit(max(_saved[0], _FRAMES))
    try:
        yield
    finally:
        with _lock:
            sys.setrecursionlimit(_saved.pop())


def with_room_for_frames(function: Callable[P, T]) -> Callable[P, T]:
    """Python keeps frames in pieces of 16 KiB, and asks the system for one whenever a call passes the end of the last.

    That takes a tenth of the time of a recursive pass. A huge frame gets a piece with as much room again behind it.
    """

    def roomy(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    roomy.__code__ = roomy.__code__.replace(co_stacksize=1 << 16)
    return functools.wraps(function)(roomy)


@contextmanager
def no_collection() -> Iterator[None]:
    """A dead node that is built again has its old name and source, unless it was collected. Chance must not decide."""
    with _lock:
        _was_collecting.append(gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _lock:
            if _was_collecting.pop():
                gc.enable()
