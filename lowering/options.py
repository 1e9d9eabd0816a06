"""What a user may ask of the compiler."""

from __future__ import annotations

from dataclasses import dataclass

from lowering.decisions import Choices


@dataclass(frozen=True)
class Options:
    backend: str | None = None
    tile: int | None = None
    chunk: int | None = None
    interpret: bool = False
    precision: str | None = None
    emitter: str | None = None
    """On a GPU: "mosaic" or "triton", for the stages that both could take."""
    target: str | None = None
    """A platform or a named device to plan for, in place of the one where the call runs."""
    too_large: int = 0
    """How many plans for a GPU have proved not to fit when compiled. Each sends the next to smaller blocks."""
    disabled: frozenset[str] = frozenset()
    """Optimising passes to leave out, for measuring what they gain."""
    schedule: Choices = ()
    """Decisions that are not left to the choosers. They are named for one program, and mean nothing for another."""
    is_tuned: bool = False
    """Whether the tile, the chunk and the schedule come from a tuning record, and not from the user."""
