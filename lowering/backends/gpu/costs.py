"""A cost model for a GPU: the seconds that a stage would take as a kernel.

Its constants come from data sheets and from published timings. None has been fitted to Intent's own kernels.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from lowering import build, ops
from lowering.analysis.matrices import is_rare, reads_memory, sides
from lowering.analysis.placement import Block, place
from lowering.analysis.work import Work, estimate
from lowering.backends.accelerator.contractions import matrices
from lowering.backends.accelerator.stages import Launch
from lowering.backends.gpu.resources import SHORTEST_SIDE, UNIT
from lowering.backends.xla.costs import CLOCKS_A_SECOND, DEAREST_OP, LANES, LAUNCH_SECONDS, STEPS_OF_A_WHILE
from lowering.devices import MATRIX_ROWS, Gpu
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, buffer_of, constant, postorder
from lowering.ir.rewrite import substitute
from lowering.ir.types import F32, Buffer
from lowering.ops import control
from lowering.ops.access import access
from lowering.simplify.linear import linear

_CACHE_BYTES_A_CLOCK = 40
"""From the cache that all cores share, to one of them."""
_CACHE_OVER_MEMORY = 2
"""That cache is taken to be at least so many times as fast as the memory behind it."""
_FED_A_CLOCK = 700
"""Terms of a product with too few rows for a warpgroup, whose operands a core moves in one clock."""
_LOAD_CLOCKS, _STEP_CLOCKS = 600, 150
"""What a step of a loop waits: for loads that nothing fetches ahead, and otherwise for its barriers and products."""
_RESIDENT = 4
"""Small programs that a core runs at once, each while the others wait."""


def _trips(node: Node, around: Mapping[Node, float]) -> float:
    """For a loop in the middle of those around it, whose trips are given by their counters."""
    if isinstance(node.op, ops.While):
        return STEPS_OF_A_WHILE
    inner = (own.op.blocks for own in node.regions[0].nodes if isinstance(own.op, ops.Loop))
    blocks = node.op_as(ops.Loop).blocks
    if blocks is ops.Blocks.TESTED and any(inner):
        return 1  # most masks leave one run of blocks
    (length,) = substitute([control.length(node)], {counter: _middle(counter) for counter in around})
    if constant(length) is not None:
        return max(constant(length), 0)
    if blocks is ops.Blocks.MIXED:
        return 2
    most = max(estimate(length), 0)
    if blocks is None and all(_is_extreme(end) for end in node.args[:2]):
        return min(most, STEPS_OF_A_WHILE)
    return _share_of_a_group(node, most, around)


def _is_extreme(end: Node) -> bool:
    """Whether a loop's bound is the least or the greatest of some numbers, which seldom lie far apart."""
    return any(isinstance(x.op, ops.Reduce) and x.op.combine in (ops.MINIMUM, ops.MAXIMUM) for x in postorder([end]))


def _share_of_a_group(loop: Node, most: int, around: Mapping[Node, float]) -> float:
    """Ragged groups divide an array among them, if data says where each begins. Any other loop goes all its way."""
    counter = loop.regions[0].params[0]
    tables = [node for node in postorder(loop.args[:2]) if isinstance(node.op, ops.Load) and not node.rank]
    numbers = frozenset().union(*(node.free for node in tables))
    accesses = (node for node in postorder([loop]) if isinstance(node.op, ops.Memory))
    walks = [own for x in accesses for own in zip(access(x)[1], buffer_of(x).shape) if counter in own[0].free]
    is_placed = reads_memory(loop.args[0]) or any(reads_memory(x) and not numbers.isdisjoint(x.free) for x, _ in walks)
    if len(tables) == len(set(map(buffer_of, tables))) and (loop.op_as(ops.Loop).blocks or not is_placed):
        return most
    strides = ((abs(linear(x).terms.get(counter, 0)), length) for x, length in walks)
    most = min((-(-length // stride) for stride, length in strides if stride), default=most)
    most = min(most, bounds(control.length(loop))[1])
    counters = [own for own in numbers if own in around]
    if most == 1:  # it tests whether this is the group, among those that the loops around it visit
        return 1 / math.prod(max(around[own], 1) for own in counters)
    return max(most / math.prod(bounds(own)[1] - bounds(own)[0] + 1 for own in counters), 1)


def _middle(counter: Node) -> Node:
    return build.index(sum(bounds(counter)) // 2)


def _blocks(block: Block, around: Mapping[Node, float], times: float = 1) -> Iterator[tuple[Block, float]]:
    """Each block, with how often it runs. Of two branches, the first is taken."""
    yield block, times
    for step in (step for step in block.steps if step.blocks and not is_rare(step.node)):
        if isinstance(step.node.op, ops.If):
            yield from _blocks(step.blocks[0], around, times)
            continue
        trips, counters = _trips(step.node, around), step.blocks[0].region.params[: isinstance(step.node.op, ops.Loop)]
        yield from _blocks(step.blocks[-1], {**around, **dict.fromkeys(counters, trips)}, times * trips)


def _elements(node: Node) -> int:
    return Work(()).elements(node.op.domain(node))


def _bytes(node: Node) -> int:
    return _elements(node) * (buffer_of(node).dtype if isinstance(node.op, ops.Memory) else node.dtype).bytes


def _tensor_flops(product: Node, gpu: Gpu, exact: bool) -> float | None:
    """That one core's tensor cores finish in a clock. None if they do not take it."""
    found = matrices(product, UNIT, exact)
    if found is None or (found.operands is F32 and exact):
        return None
    return gpu.tensor_flops / 2 if found.operands is F32 else gpu.tensor_flops


@dataclass(frozen=True)
class Cost:
    """Of one launch."""

    flops: float
    """On the tensor cores."""
    loaded: float
    stored: float
    """The bytes that all programs move, counted for each of them."""
    least_seconds: float
    """If the tensor cores and the memory were all that took time."""
    seconds: float


def kernel_cost(launch: Launch, gpu: Gpu, spilled_share: float = 0, fetches_ahead: bool = True) -> Cost:
    """`spilled_share` is of the values, which then go to memory and back."""
    stage, programs = launch.stage, math.prod(launch.stage.grid)
    around = dict(zip(stage.coordinates, stage.grid))
    flops = tensor = arithmetic = waits = loaded = stored = 0.0
    touched: dict[Buffer, float] = {}
    for block, times in _blocks(place(launch.body, frozenset(stage.coordinates)), around):
        nodes = [step.node for step in block.steps if not step.blocks]
        rates = {x: _tensor_flops(x, gpu, launch.exact) for x in nodes if isinstance(x.op, ops.Contract)}
        for node in nodes:
            if rate := rates.get(node):
                rows, columns = sides(node)
                padding = max(MATRIX_ROWS / max(rows, columns), SHORTEST_SIDE / min(rows, columns), 1)
                flops += 2 * _elements(node) * times
                tensor += 2 * _elements(node) * times * padding / rate
                arithmetic += _elements(node) * times / _FED_A_CLOCK * (rows < MATRIX_ROWS)
            elif isinstance(node.op, ops.Memory):
                moved = _bytes(node) * times
                loaded, stored = (
                    (loaded, stored + moved) if isinstance(node.op, ops.Store) else (loaded + moved, stored)
                )
                touched[buffer_of(node).home] = touched.get(buffer_of(node).home, 0) + moved * programs
            elif node.op.cost:
                arithmetic += min(node.op.cost, DEAREST_OP) * max(_elements(node) / LANES, 1) * times
        has_loads = any(isinstance(node.op, ops.Load) for node in nodes)
        waits += times * (_STEP_CLOCKS if any(rates.values()) and fetches_ahead else _LOAD_CLOCKS * has_loads)
    rounds = math.ceil(programs / gpu.cores)
    cache = max(_CACHE_BYTES_A_CLOCK, _CACHE_OVER_MEMORY * gpu.bandwidth / gpu.cores / CLOCKS_A_SECOND)
    computing, moving = tensor + arithmetic * (1 + DEAREST_OP * spilled_share), (loaded + stored) / cache
    if not tensor:  # such a kernel waits for the cache, through which its spills go too
        moving *= 1 + DEAREST_OP * spilled_share
    busy = max(computing, moving) if fetches_ahead else computing + moving
    clocks = rounds * busy + waits * (rounds if tensor else math.ceil(rounds / _RESIDENT))
    memory = sum(min(moved, buffer.bytes) for buffer, moved in touched.items()) / gpu.bandwidth
    least = max(tensor * programs / gpu.cores / CLOCKS_A_SECOND, memory) + LAUNCH_SECONDS
    seconds = max(clocks / CLOCKS_A_SECOND, memory) + LAUNCH_SECONDS
    return Cost(flops * programs, loaded * programs, stored * programs, least, seconds)


def scatter_cost(launch: Launch, gpu: Gpu) -> Cost:
    """Of a stage that is left to XLA, which spreads it over the device whatever its grid, and adds by atomics."""
    own = kernel_cost(launch, gpu)
    seconds = (own.loaded + 2 * own.stored) / gpu.bandwidth + LAUNCH_SECONDS
    return Cost(own.flops, own.loaded, own.stored, seconds, seconds)
