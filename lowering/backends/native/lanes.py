"""Chooses the dimension that each nest and each stored value spreads across the vector lanes.

A nest wants a dimension that fills its vectors and needs no horizontal reduction; neighbours want to agree, since a
disagreement costs a transposed copy. The choice is a local search, started from each choice of the busiest nest.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from lowering import ops
from lowering.backends.native.addresses import is_woven, offset_of, shuffled_step, step_along
from lowering.backends.native.flat import flat_dims
from lowering.backends.native.fusion import SCATTERED, Dims, Fusion, LoopNest, StoredValue, lane_of, summed_operands
from lowering.cpus import Cpu
from lowering.ir.nodes import Node
from lowering.ir.shapes import varying
from lowering.machine import Machine
from lowering.schedule.cost.lanes import ADDITION, GATHER, HORIZONTAL, register_block, running_across, transposing
from lowering.schedule.cost.sorting import MOST_EXCHANGED
from lowering.thresholds import FAR_ROWS, MANY_USES, NEAR

LaneOwner = StoredValue | LoopNest
"""What has a lane of its own: a stored value, or a nest that writes to a buffer."""


def width(length: int, cpu: Cpu, bits: int = 32) -> int:
    return min(8 * cpu.vector_bytes // bits, 1 << max(length - 1, 0).bit_length())


def sides(nest: LoopNest, lane: int) -> tuple[int | None, int | None]:
    """The dimensions that a contraction's accumulators run along: down, and across. Operands are shared along both."""
    assert nest.summed is not None
    found, _ = summed_operands(nest.summed, nest.summed_dims, nest.outer_rank)
    a, b = ({d for d in dims if d is not None and d < nest.outer_rank} for _, dims in (found[0], found[-1]))

    def longest(dims: set[int]) -> int | None:
        return max(sorted(dims), key=lambda d: nest.shape[d], default=None)

    if lane >= nest.outer_rank:
        down = longest(a - b or a)
        return down, longest((b - a) - {down}) if down is not None else longest(b)
    return longest((a - b if lane in b - a else b - a if lane in a - b else set()) or (a | b) - {lane}), lane


def _is_near(store: Node, lane: int) -> bool:
    return 0 < abs(step_along(offset_of(store), lane) or 0) <= NEAR


def _running(nest: LoopNest) -> ops.Cumulate | None:
    """The op whose running values a nest computes, and does not only copy."""
    op = nest.node.op
    return op if isinstance(op, ops.Cumulate) and nest.out is not None and nest.out.node is nest.node else None


class _LaneSearch:
    def __init__(self, fusion: Fusion, cpu: Cpu, in_order: bool) -> None:
        self.cpu, self.nests, self.in_order = cpu, fusion.nests, in_order
        self.options: dict[LaneOwner, list[int | None]] = {}
        self.touching: dict[LaneOwner, dict[LoopNest, None]] = {}
        for nest in self.nests:
            own = nest.out or nest
            allowed = [d for d in reversed(varying(nest.shape[: nest.outer_rank])) if self.allows(nest, d)]
            self.options[own] = [d for d in self.options.get(own, allowed) if d in allowed] or [None]
            for choice in (own, *(tensor for tensor, _ in nest.reads if not tensor.is_buffer)):
                self.touching.setdefault(choice, {})[nest] = None
        self.base: dict[tuple[LoopNest, int | None], float] = {}

    def allows(self, nest: LoopNest, lane: int) -> bool:
        node = nest.node
        if flat := flat_dims(nest):
            return lane == flat[1]
        if (running := _running(nest)) and lane == running.axis:
            # A product stays in one lane: some of its factors might overflow by themselves.
            return running.combine is not ops.MUL and nest.shape[lane] >= self.cpu.vector_bytes // 4
        if isinstance(node.op, ops.Ordering) and nest.out is not None and nest.out.node is node:
            is_short = isinstance(node.op, ops.Argsort) and nest.shape[-1] <= MOST_EXCHANGED
            return (lane == node.rank - 1) != is_short
        if isinstance(node.op, ops.Store) and node.op.combine is not None:
            return _is_near(node, lane)
        return True

    def arithmetic(self, nest: LoopNest, lane: int | None) -> float:
        shape, count = nest.shape, math.prod(nest.shape)
        if lane is None:
            return count * nest.cost
        results, each = math.prod(shape[: nest.outer_rank]), nest.cost / Machine.instructions
        vectors = -(-shape[lane] // width(shape[lane], self.cpu))
        steps = count // shape[lane] * vectors
        total = HORIZONTAL * results if lane >= nest.outer_rank else 0
        if isinstance(nest.node.op, ops.Store) and (lane >= nest.outer_rank or not _is_near(nest.node, lane)):
            total += GATHER * results
        elif isinstance(nest.node.op, ops.Store) and abs(step_along(offset_of(nest.node), lane) or 0) > 1:
            # Masked stores that overlap take a cycle for each element.
            total += NEAR * steps if is_woven(nest.node, shape, lane) and nest.summed is None else results
        if running := _running(nest):
            total += steps * (running_across(width(shape[lane], self.cpu)) if lane == running.axis else ADDITION)
        if not nest.contracts:
            return total + steps * each
        rows, columns = (1 if d is None else vectors if d == lane else shape[d] for d in sides(nest, lane))
        scalar_epilogue = results * each * (lane >= nest.outer_rank)
        return total + scalar_epilogue + steps / (rows * columns) * register_block(rows, columns, self.cpu.registers)[2]

    def moving(self, nest: LoopNest, lane: int | None, tensor: StoredValue, dims: Dims, own: int | None) -> float:
        if lane_of(dims, lane) in (None, own):
            return 0
        if tensor.is_buffer and own is None:
            return GATHER * math.prod(tensor.shape) * nest.frequency
        if tensor.is_buffer and (step := shuffled_step(tensor.node, lane_of(dims, lane), self.cpu)):
            return step / width(nest.shape[lane or 0], self.cpu) * math.prod(tensor.shape) * tensor.frequency
        often = tensor.frequency if tensor.block else nest.frequency
        each = GATHER if own is None else transposing(width(tensor.shape[own], self.cpu))
        return each * math.prod(tensor.shape) * min(often, nest.frequency)

    def best(self, nest: LoopNest, chosen: Mapping[LaneOwner, int | None]) -> tuple[float, int | None]:
        own, found = nest.out or nest, []
        in_order = self.in_order and nest.sums_scores
        summed = [d for d in varying(nest.shape) if d >= nest.outer_rank and not in_order]
        for lane in [*([chosen[own]] if own in chosen else self.options[own]), *summed]:
            if (nest, lane) not in self.base:
                self.base[nest, lane] = self.arithmetic(nest, lane) * nest.frequency
            transposes = nest.source is not None and nest.source.lane not in (None, lane) and lane is not None
            cost = 0 if transposes else self.base[nest, lane]
            for tensor, dims in nest.reads:
                if tensor.is_buffer or tensor in chosen:
                    cost += self.moving(nest, lane, tensor, dims, tensor.lane if tensor.is_buffer else chosen[tensor])
            found.append((cost, lane))
        return min(found, key=lambda option: option[0])

    def settle(self, choice: LaneOwner, chosen: dict[LaneOwner, int | None]) -> None:
        def cost(lane: int | None) -> float:
            chosen[choice] = lane
            return sum(self.best(nest, chosen)[0] for nest in self.touching[choice])

        options = self.options[choice]
        chosen[choice] = options[0] if len(options) == 1 else min(options, key=cost)

    def grown(self, seed: LaneOwner, lane: int | None) -> dict[LaneOwner, int | None]:
        """Choose outwards from the seed, along the heaviest connections first, then revisit every choice."""
        chosen, last = {seed: lane}, seed
        pull = {choice: 0.0 for choice in self.options if choice is not seed}
        while pull:
            for nest in self.touching[last]:
                for other in (nest.out or nest, *(tensor for tensor, _ in nest.reads)):
                    if other in pull:
                        pull[other] += nest.frequency * min(math.prod(other.shape), math.prod(last.shape))
            last = max(pull, key=pull.__getitem__)
            del pull[last]
            self.settle(last, chosen)
        for choice in [*chosen, *chosen]:
            self.settle(choice, chosen)
        return chosen


def choose_lanes(fusion: Fusion, cpu: Cpu, in_order: bool) -> None:
    """Sets the `lane` of every nest and tensor. The terms of scores that are added `in_order` get no lanes."""
    search = _LaneSearch(fusion, cpu, in_order)
    if not fusion.nests:
        return
    busiest = max(fusion.nests, key=lambda nest: math.prod(nest.shape) * nest.frequency)
    seed = busiest.out or busiest
    trials = [search.grown(seed, lane) for lane in search.options[seed]]
    chosen = min(trials, key=lambda trial: sum(search.best(nest, trial)[0] for nest in fusion.nests))
    for choice, lane in chosen.items():
        choice.lane = lane
    for nest in fusion.nests:
        nest.lane = search.best(nest, chosen)[1]


def choose_copies(fusion: Fusion, cpu: Cpu) -> dict[Node, set[int]]:
    """The further copies that the nests which run often want, once all have their lanes."""
    found: dict[Node, set[int]] = {}
    for nest in fusion.nests:
        for tensor, dims in () if nest.is_rare else nest.reads:
            if (lane := _wanted_copy(nest, tensor, dims, cpu)) is not None:
                found.setdefault(tensor.result.node if tensor.result else tensor.node, set()).add(lane)
    return found


def can_be_copied(tensor: StoredValue) -> bool:
    """A copy of a carried value would go stale, until its loop is over."""
    return tensor.result is not None or (tensor.block is not None and not isinstance(tensor.node.op, ops.Put))


def _wanted_copy(nest: LoopNest, tensor: StoredValue, dims: Dims, cpu: Cpu) -> int | None:
    """A nest without the copy that it wants gathers."""
    wanted = lane_of(dims, nest.lane)
    is_early = tensor.result is not None and nest.time < tensor.result.time
    if not can_be_copied(tensor) or is_early or SCATTERED in dims or tensor is nest.source:
        return None
    reuse = nest.points * nest.frequency / (math.prod(tensor.shape) * tensor.frequency)
    if tensor.is_buffer and wanted != tensor.lane and reuse <= 1 and shuffled_step(tensor.node, wanted, cpu):
        return None
    if wanted is not None and wanted != tensor.lane and (tensor.lane is not None or reuse > 1):
        return wanted
    if tensor.is_buffer and wanted is not None and isinstance(nest.node.op, ops.Least) and reuse >= MANY_USES:
        return wanted if step_along(offset_of(tensor.node), wanted) != 1 else None  # every line would shuffle it
    if tensor.is_buffer and tensor.lane is not None and nest.summed is not None and reuse >= MANY_USES:
        # Rows that lie far apart share cache sets and pages, so a block that is read again and again is packed.
        summed = (k for k, d in enumerate(dims) if d is not None and d >= nest.outer_rank)
        if any(abs(step_along(offset_of(tensor.node), k) or 0) * tensor.node.dtype.bytes >= FAR_ROWS for k in summed):
            return tensor.lane
    return None
