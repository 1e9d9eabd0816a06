"""Timing a compiled call."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import jax

_FEWEST = 3


def repeat(call: Callable[[], Any], seconds: float) -> list[float]:
    """The time of each of at least three calls, repeated for about `seconds`."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < _FEWEST or time.perf_counter() < deadline:
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return times


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    value = seconds * scale
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"
