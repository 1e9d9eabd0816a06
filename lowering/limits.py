"""What the compiler needs of the interpreter while it works."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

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
