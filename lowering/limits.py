"""Room for the compiler's recursion."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_FRAMES = 100_000
_lock = threading.Lock()
_saved: list[int] = []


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
