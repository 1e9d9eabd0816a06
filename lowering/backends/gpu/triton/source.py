"""A kernel as Triton source, with all that its compiler and its launcher must know."""

from __future__ import annotations

from dataclasses import dataclass

IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
LEAST_NORMAL, GREATEST = 2.0**-126, (2 - 2.0**-23) * 2.0**127
"""Of f32. Triton takes a literal beyond these for an f64."""


@dataclass(frozen=True)
class TritonSource:
    name: str
    text: str
    """Functions, of which the last is the kernel. They need the `IMPORTS`."""
    dtypes: tuple[str, ...]
    """NumPy's name for what each parameter points to."""
    programs: int
    warps: int
    stages: int
    """How many iterations of a loop have their loads in flight, if shared memory allows."""

    def __repr__(self) -> str:
        return self.name
