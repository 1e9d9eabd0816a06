"""What a user may ask of the compiler."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lowering.decisions import Choice, Choices

OptionsArgument = Mapping[str, Any] | None
"""What a layer or an operator takes as `options=`."""
PRECISIONS = "default", "high", "highest"


@dataclass(frozen=True)
class Options:
    backend: str | None = None
    tile: int | None = None
    chunk: int | None = None
    interpret: bool = False
    precision: str | None = None
    """One of `PRECISIONS`. Back ends see only the first and the last: `on` settles what "high" means."""
    emitter: str | None = None
    """On a GPU: "mosaic" or "triton", for the stages that both could take."""
    target: str | None = None
    """A platform or a named device to plan for, in place of the one where the call runs."""
    too_large: int = 0
    """How many plans for a GPU have proved not to fit when compiled. Each sends the next to smaller blocks."""
    disabled: frozenset[str] = frozenset()
    """Optimising passes to leave out, for measuring what they gain."""
    schedule: Choices = ()
    """Ways that are forced, by the names of their sites. Those belong to one program, and mean nothing for another."""
    residuals: Choices = ()
    """Those of a user's schedule that are for the gradient: which values its forward pass keeps."""
    repeats_scores: bool = False
    """Whether the program shares with another a softmax's scores, which both compute and which must agree."""
    is_strict: bool = False
    """Whether every one of them must fit, and all other sites take their first guesses, with no search."""
    record: str | None = None
    """The name of the tuning record from which the tile, the chunk and the schedule come, if not from the user."""

    def scheduled(self, ways: Mapping[str, Choice]) -> Options:
        residuals = tuple(entry for entry in ways.items() if entry[0].startswith("residual:"))
        others = tuple(entry for entry in ways.items() if entry not in residuals)
        return dataclasses.replace(self, schedule=others, residuals=residuals, is_strict=True)

    def unscheduled(self) -> Options:
        return dataclasses.replace(self, schedule=(), residuals=(), is_strict=False)

    def on(self, platform: str) -> Options:
        """The precision "high" asks for the digits of TF32, which only a GPU's products have by default."""
        if self.precision != "high":
            return self
        return dataclasses.replace(self, precision="default" if platform == "gpu" else "highest")
