"""The sizes from which every first guess starts. A back end offers one or several, and the site `blocks` picks."""

from __future__ import annotations

from dataclasses import dataclass

from lowering.ir.types import LONGEST_CHAIN


@dataclass(frozen=True)
class Blocking:
    rows: int
    chunk: int
    """The tile and the chunk of a fold whose block has both axes."""
    square: int
    """The side of a tile of a contraction that is cut along both of its free axes."""
    elements: int
    """The most that one value of a block should hold."""
    longest_sum: int
    longest_row: int
    """A longer contraction, or a longer reduction, becomes a fold."""
    alignment: int = 1
    """No tile is cut shorter, unless it is cut to 1."""
    product: tuple[int, int, int] | None = None
    """The rows, columns and depth of a block of a product whose rows are read in place, if that is a gain."""
    strip: tuple[int, int, int] | None = None
    """The rows, depth and columns of a block of a few vectors times a matrix, if long runs of memory are a gain."""
    scan: int = 128
    """The longest chunk of a scan that holds contractions."""
    has_long_scans: bool = False
    """Whether those chunks are `scan` long even if a block is shorter."""
    tree: int = 2048
    """The chunk of a fold that combines its elements pairwise. All its levels stay in the first cache."""
    carried: int = 256
    """The tile of a loop that only computes on its carried values."""
    longest_chain: int = LONGEST_CHAIN
    """The most terms that one float accumulator takes, one after another. Rounding grows with their number."""

    @property
    def after_tiling(self) -> tuple[tuple[str, int], ...]:
        """All that a GPU's block passes read, since every loop has its step by then."""
        return tuple((name, getattr(self, name)) for name in ("alignment", "elements", "longest_chain"))

    def __str__(self) -> str:
        return f"{self.rows}x{self.chunk}x{self.square} in {self.elements}" + " with long scans" * self.has_long_scans
