"""What a GPU demands of a kernel, and what no compiler checks on its way there.

The limits are those of NVIDIA's programming guide and its PTX manual. To break one is to fail at the launch, or to read
the wrong memory without a word.
"""

from __future__ import annotations

from lowering import ops
from lowering.backends.accelerator.stages import Launch, size, source_of
from lowering.errors import TooLarge, Unsupported
from lowering.ops.access import access_shape

WARP = 32
_MOST_THREADS, _MOST_PROGRAMS = 1024, (1 << 31) - 1


def check_blocks(launch: Launch) -> None:
    """Triton's own rule, which a plan that was edited may break."""
    for node in launch.nodes:
        for shape in [access_shape(node)] if isinstance(node.op, ops.Store) else [own.shape for own in node.types]:
            if any(isinstance(length, int) and length & length - 1 for length in shape):
                problem = f"every length in a GPU's kernel must be a power of two, and this block is {list(shape)}"
                raise Unsupported(problem, source_of([node]))


def check_launch(name: str, programs: int, threads: int, shared_memory: int, room: int) -> None:
    broken = {
        f"{programs} programs, and a grid has at most {_MOST_PROGRAMS}": programs > _MOST_PROGRAMS,
        f"{threads} threads, and a program has at most {_MOST_THREADS}": threads > _MOST_THREADS,
        f"{size(shared_memory)} of shared memory, and the GPU has {size(room)}": shared_memory > room,
    }
    for problem in (problem for problem, is_broken in broken.items() if is_broken):
        raise TooLarge(f"{name} needs {problem}")
