"""Timing several ways to one result by turns, so that a change in the machine's speed meets them all."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

ROUNDS = 5
_BURST_SECONDS, _LONGEST_BURST = 0.01, 50
"""Calls follow each other without waiting, as in a training step, so that a device's latency is not counted."""


@dataclass(frozen=True)
class Contestant:
    calls: Sequence[Callable[[], Any]]
    """Forward, and with gradients."""
    wait: Callable[[Any], Any]
    memory: int | None
    samples: Sequence[np.ndarray[Any, Any]] = ()
    fallback: str = ""

    def seconds(self, which: int, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = self.calls[which]()
        self.wait(result)
        return (time.perf_counter() - start) / count


@dataclass(frozen=True)
class Timing:
    seconds: Sequence[float]
    """The medians, forward and with gradients."""
    samples: Sequence[np.ndarray[Any, Any]] = ()
    """Of the result and the gradients, which are too large for the reference."""
    memory: int | None = None
    """The bytes that it needs with gradients, beside its arguments and results."""
    fallback: str = ""
    """Why some of it ran on XLA, if it was not asked to."""


def race(contestants: Mapping[str, Contestant]) -> dict[str, Timing]:
    bursts = {
        (name, which): min(int(_BURST_SECONDS / min(own.seconds(which, 1), own.seconds(which, 1))) + 1, _LONGEST_BURST)
        for name, own in contestants.items()
        for which in (0, 1)
    }
    rounds = [{key: contestants[key[0]].seconds(key[1], count) for key, count in bursts.items()} for _ in range(ROUNDS)]
    medians = {key: statistics.median(times[key] for times in rounds) for key in bursts}
    return {
        name: Timing([medians[name, 0], medians[name, 1]], own.samples, own.memory, own.fallback)
        for name, own in contestants.items()
    }
