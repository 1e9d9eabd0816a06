"""Whether a row has a cliff: how Intent's time grows when the work grows about tenfold."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.harness import INTENT, Figure, Rows, Settings, warm_times

UNIT = "times as fast as the work"


def _growth(settings: Settings, *builds: Callable[[], Any]) -> Figure:
    usual, tenfold = (build() for build in builds)
    seconds = warm_times({"usual": usual.contestants[INTENT], "tenfold": tenfold.contestants[INTENT]}, settings)
    work = tenfold.work / usual.work
    details = {**{f"{name}, ms": own * 1e3 for name, own in seconds.items()}, "work, x": work}
    return Figure(seconds["tenfold"] / seconds["usual"] / work, UNIT, most=1, details=details)


def rows(kind: Callable[[Settings], Rows], settings: Settings) -> Rows:
    usual, tenfold = (kind(dataclasses.replace(settings, with_peers=False, growth=n)) for n in (1, 10))
    for (name, small), (_, large) in zip(usual, tenfold, strict=True):
        yield name, partial(_growth, settings, small, large)
