"""What a GPU demands of a kernel, and what no compiler checks on its way there.

The limits are those of NVIDIA's programming guide and its PTX manual. To break one is to fail at the launch, or to read
the wrong memory without a word.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from lowering.backends.accelerator.stages import Launch, block_shapes, size, source_of
from lowering.errors import TooLarge, Unsupported
from lowering.ir.nodes import Node, buffer_of

WARP = 32
_MOST_THREADS, _MOST_PROGRAMS = 1024, (1 << 31) - 1
COPY_ALIGNMENT = 128
"""In bytes, of the place in shared memory to which the copy engine writes."""
ROW_BYTES = 16
"""Each row of a box starts at a multiple of this."""
TILE_ROWS = 8
"""A matrix lies in shared memory in tiles of so many rows."""
_LONGEST_BOX = 256
_MOST_COPIED = (1 << 20) - 1
"""Bytes that one barrier can count."""


def check_blocks(launch: Launch) -> None:
    """What a plan that was edited may break."""
    if (programs := math.prod(launch.stage.grid)) > _MOST_PROGRAMS:
        raise Unsupported(f"{launch.name} has {programs} programs, and a grid has at most {_MOST_PROGRAMS}")
    for node in launch.nodes:
        for shape in block_shapes(node):
            if any(isinstance(length, int) and length & length - 1 for length in shape):
                problem = f"every length in a GPU's kernel must be a power of two, and this block is {list(shape)}"
                raise Unsupported(problem, source_of([node]))


def check_copy(load: Node, lengths: Sequence[int], itemsize: int, stride: int, swizzle: int) -> None:
    """Of the copy engine, into slots that lie `stride` bytes apart. A matrix is tiled in rows of `swizzle` bytes."""
    box = [lengths[0] // TILE_ROWS, lengths[1] * itemsize // swizzle] if swizzle else lengths
    alignment = max(COPY_ALIGNMENT, TILE_ROWS * swizzle)
    broken = {
        f"would start at {stride} bytes, which is no multiple of {alignment}": stride % alignment,
        f"has rows that are no multiple of {ROW_BYTES} bytes": lengths[-1] * itemsize % ROW_BYTES,
        f"has a side of more than {_LONGEST_BOX}": max(box) > _LONGEST_BOX,
        "has more bytes than a barrier counts": math.prod(lengths) * itemsize > _MOST_COPIED,
    }
    for problem in (problem for problem, is_broken in broken.items() if is_broken):
        raise Unsupported(f"a copy of '{buffer_of(load).name}' {problem}", source_of([load]))


def check_launch(name: str, threads: int, shared_memory: int, room: int) -> None:
    broken = {
        f"{threads} threads, and a program has at most {_MOST_THREADS}": threads > _MOST_THREADS,
        f"{size(shared_memory)} of shared memory, and the GPU has {size(room)}": shared_memory > room,
    }
    for problem in (problem for problem, is_broken in broken.items() if is_broken):
        raise TooLarge(f"{name} needs {problem}")
