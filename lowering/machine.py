"""What the compiler knows of the machine that a plan is for. One type describes a CPU, a GPU and a TPU."""

from __future__ import annotations

from dataclasses import dataclass

LINE = 64
"""Bytes of a line of a processor's cache."""


@dataclass(frozen=True)
class MatrixUnit:
    rows: int
    """Those from which it runs at its full speed. The loops that feed it must not branch."""
    rounds: bool
    """Whether it may round f32 operands, which outweighs the rounding of any sum of its products."""
    columns: int = 0
    """The most columns of a product that a worker can sum over a loop; 0 if there is no limit."""
    takes_f16: bool = False
    """Beside bf16. Other operands must first be scaled into that narrow range."""
    terms: float = 512
    """The multiply-adds of 16-bit operands that it finishes in a cycle. Rounded f32 operands get half."""
    shortest_side: int = 16
    """A shorter side of a product is padded to this."""


@dataclass(frozen=True)
class Machine:
    name: str
    workers: int
    """Items of the grid that run at once."""
    lanes: int = 1
    """The 32-bit elements that one instruction of a worker takes."""
    matrix: MatrixUnit | None = None
    has_f64: bool = True
    keeps_denormals: bool = False

    clock: float = 3.8e9
    """Cycles a second."""
    instructions: float = 2
    """The vector instructions that a worker starts in a cycle."""
    bf16_terms: int = 1
    int8_terms: int = 1
    """The multiply-adds that a lane finishes in one instruction: more than 1 where it has a dot product."""
    launch_seconds: float = 4e-6
    waking: float = 30_000
    """Cycles until the other workers of a CPU have joined a launch."""

    near_bytes: int = 0
    """Of the cache that a worker has to itself; 0 if a plan cannot count on one."""
    shared_bytes: int = 24 << 20
    """Of the cache that workers share, as far as a stage can count on it."""
    near_bandwidth: float = 64
    shared_bandwidth: float = 28
    memory_bandwidth: float = 5.2
    """Bytes a cycle, for one worker."""

    blocks_in_registers: bool = False
    """If not, they lie in memory, where reading one at computed places costs as much as reading it in order."""
    caches_stores: bool = True
    """Whether adding into the same memory again and again is cheap. If not, repeating work costs less."""
    spreads_ops: bool = False
    """Whether each op is a launch over the whole device, so that a parallel loop runs as one batch of wide ops."""

    @property
    def matrix_rows(self) -> int:
        return self.matrix.rows if self.matrix else 0

    @property
    def widest_sum(self) -> int:
        return self.matrix.columns if self.matrix else 0

    @property
    def rounds_products(self) -> bool:
        return self.matrix is not None and self.matrix.rounds

    @property
    def multiplies_f16(self) -> bool:
        return self.matrix is not None and self.matrix.takes_f16

    @property
    def is_wide(self) -> bool:
        """Whether so much runs at once that even the chunks of one scan must run side by side."""
        return self.spreads_ops or not self.caches_stores
