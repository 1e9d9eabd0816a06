"""A stage as vector code over caches. Times are in cycles, and fitted to timings: see `benchmarks/model.py`."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from lowering import ops
from lowering.ir.nodes import Node
from lowering.ir.shapes import varying
from lowering.ir.types import Buffer, Dim
from lowering.machine import LINE, Machine
from lowering.ops.access import adds
from lowering.ops.contraction import label_sizes, labels
from lowering.ops.movement import unviewed
from lowering.schedule.cost.estimate import Cause, Charge, Estimate, is_a_call, misses
from lowering.schedule.cost.lanes import ADDITION, GATHER, HORIZONTAL, transposing
from lowering.schedule.cost.sorting import sorting, sorting_values
from lowering.schedule.features import Inventory, Traffic, chain, is_gathered, sums_rows
from lowering.schedule.trips import Turn
from lowering.thresholds import MANY_USES, PIECES

_TURN, _ITEM, _NEST = 2, 36, 4
"""A turn of a loop, an item of the grid, and the start of a loop nest."""
_ACROSS_LANES = HORIZONTAL * ADDITION
"""A sum of one vector, each of whose steps waits for the last."""
_LATENCY, _DEEPEST_OP = 2, 16
"""Of an instruction that waits for the one before it; and the most instructions of one op that wait so."""
FRESH_BYTE = 0.4
"""What the system takes to supply a byte of a new array."""
WRITTEN_BACK = 1.8
"""A store to main memory, against a load: its line is read first."""
_NEAR_JUMP, _FAR_JUMP = 10, 128
"""To another place in the shared cache, or in main memory, until the prefetcher follows."""
CONTENDED = _FAR_JUMP / 2
"""A line comes from another worker as slowly as from main memory. Half the time, that worker was the last to use it."""
LEAD = int(_FAR_JUMP * Machine.near_bandwidth)
"""The bytes that a core reads from its near cache while one line comes from main memory."""
_LONG_RUN = 256
"""Bytes. The jumps to shorter runs overlap in part, since the processor sees several at once."""
_STREAMS = 32
"""Runs that the prefetcher follows at once."""
_OVERLAP = 0.4
"""The part of the lesser of arithmetic and waiting for memory that is not hidden behind the greater."""


class VectorCode(Estimate):
    """Arithmetic at vector width, padding included; the bytes that come from each level of memory; and idle workers."""

    def __init__(self, stage: Inventory, machine: Machine, steps: Mapping[Node, int] | None = None) -> None:
        super().__init__(stage, machine, steps)
        self.footprint, self.run = functools.cache(self._footprint), functools.cache(self._run)

    def vectors(self, shape: Iterable[Dim]) -> float:
        """With the lanes along whichever dimension fills them best."""
        lengths, lanes = list(map(self.length, shape)), self.machine.lanes
        return math.prod(lengths) * min((-(-n // lanes) / n for n in lengths if n), default=1)

    def product_cycles(self, node: Node) -> float:
        (left, right, _), sizes = labels(node), label_sizes(node)
        rows, columns = (self.elements(d for k, d in sizes.items() if k not in other) for other in (right, left))
        # An operand is read once for every few results in registers, and a result is written once.
        loads, is_reused = sum(1 / min(side or 1, 4) for side in (rows, columns)), min(rows, columns) >= MANY_USES
        each = max(loads, 1) * (self.instructions(node) if is_reused else 1) / self.machine.instructions
        packing = sum(self.vectors(x.shape) for x in node.args[:2]) * is_reused
        return self.vectors(sizes.values()) * each + 2 * self.vectors(node.shape) + packing

    def block_cycles(self, node: Node) -> float:
        x, instruction = node.args[0], 1 / self.machine.instructions
        match node.op:
            case ops.Contract():
                return _NEST + self.product_cycles(node)
            case ops.Cumulate():
                length = self.length(x.shape[node.op.axis])
                lines = math.ceil(self.elements(x.shape) / max(length, 1) / self.machine.lanes)
                return _NEST + min(ADDITION * length * lines, _ACROSS_LANES * self.vectors(x.shape))
            case ops.Argsort():
                return self.elements(x.shape[:-1]) * sorting(self.length(x.shape[-1]), x.dtype, self.machine.lanes)
            case ops.Sort():
                return self.elements(x.shape[:-1]) * sorting_values(self.length(x.shape[-1]), self.machine.lanes)
            case ops.Least():
                return _ACROSS_LANES * self.elements(node.shape[:-1]) + self.vectors(node.op.domain(node)) * instruction
            case ops.Copy():
                turned = sum(lane != varying(x.shape)[-1] for lane in node.op.lanes)
                return self.vectors(x.shape) + turned * transposing(self.machine.lanes) * self.elements(x.shape)
            case ops.Indexing() if is_gathered(node):
                return GATHER * self.size(node)
            case ops.Take() if isinstance(unviewed(x).op, ops.Load):  # its operand is first copied to scratch
                return 3 * self.vectors(node.shape)
            case ops.Indexing() | ops.Pack():
                return self.vectors(node.op.domain(node)) * max(node.op.cost, 2) * instruction
        across = self.vectors(x.shape) * instruction + _ACROSS_LANES * self.elements(node.shape)
        down = self.vectors(node.shape) * self.elements(x.shape) / max(self.elements(node.shape), 1) * instruction
        return _NEST + (across if sums_rows(node) else min(across, down))

    def _run(self, access: Traffic) -> tuple[int, Turn | None]:
        """The bytes that it moves in order, and the loop whose next turn goes on where those end."""
        elements = 1
        for taken, whole, loop in access.run:
            elements *= max(self.length(taken), 1)
            if self.length(taken) < whole:
                return elements * access.buffer.dtype.bytes, loop
        return elements * access.buffer.dtype.bytes, None

    def run_bytes(self, access: Traffic) -> int:
        return self.run(access)[0]

    def bytes(self, access: Traffic) -> int:
        return self.elements(access.shape) * access.buffer.dtype.bytes

    def is_lone(self, access: Traffic) -> bool:
        """Whether it moves several elements, each by itself."""
        return self.bytes(access) > self.run_bytes(access) == access.buffer.dtype.bytes

    def access_charge(self, access: Traffic) -> Charge:
        """What it costs even from the near cache."""
        node, runs = access.node, self.bytes(access) / self.run_bytes(access)
        is_lone = self.is_lone(access)
        each = GATHER if is_lone else max(self.run_bytes(access) / self.machine.near_bandwidth / 2, 0.5)
        each += CONTENDED * self.is_contended(access)
        times = self.runs(access.place) * (2 if isinstance(node.op, ops.Store) and node.op.combine else 1)
        return Charge(times * runs * each, node.source, Cause.GATHER if is_lone else None, node)

    def is_contended(self, access: Traffic) -> bool:
        """Whether it adds to scattered rows that workers divide within a line, which then goes to and fro."""
        run, loop = self.run(access)
        if not adds(access.node) or not access.is_scattered or loop is None or self.stage.shared.get(loop) != set():
            return False
        row = access.buffer.shape[-1] * access.buffer.dtype.bytes
        return self.machine.workers > 1 and run < row and math.gcd(run, row) % LINE > 0

    def held(self) -> float:
        """Cycles for the blocks in scratch memory."""
        sizes = [(place, self.elements(type.shape) * type.dtype.bytes) for place, type in self.stage.held]
        spills = sum(size for _, size in sizes) > self.machine.near_bytes // 2
        bandwidth = self.machine.shared_bandwidth / 2 if spills else 2 * self.machine.near_bandwidth
        cycles = sum(self.runs(place) * size / bandwidth for place, size in sizes)
        for place, node in self.stage.transposed:  # a large block and its copy leave the cache, and are not prefetched
            both = 2 * self.size(node) * node.dtype.bytes
            if both > self.machine.near_bytes // PIECES:
                cycles += self.runs(place) * both / self.machine.memory_bandwidth
        return cycles

    def stalls(self, loop: Turn) -> float:
        """Cycles of a turn in which the arithmetic waits for the turn before, since too few vectors are in flight."""
        waits = ((x, _LATENCY - self.vectors(x.op.domain(x)) / self.machine.instructions) for x in chain(loop.loop))
        return sum(min(x.op.cost, _DEEPEST_OP) * max(wait, 0) for x, wait in waits)

    def _working(self) -> Iterator[Charge]:
        stage, lanes = self.stage, self.machine.lanes
        for (place, shape, source), cost in stage.arithmetic.items():
            cycles = self.runs(place) * self.vectors(shape) * cost / self.machine.instructions
            is_narrow = 2 * self.elements(shape) < self.vectors(shape) * lanes
            yield Charge(cycles, source, Cause.LANES if is_narrow else None)
        for place, node in (own for own in stage.of_kind(ops.Function) if is_a_call(own[1])):
            yield Charge(self.runs(place) * self.peak_cycles(node), node.source)
        for place, node in stage.blockwise:
            cause = Cause.GATHER if isinstance(node.op, ops.Indexing) and is_gathered(node) else None
            yield Charge(self.runs(place) * self.block_cycles(node), node.source, cause, node)
        yield from map(self.access_charge, stage.traffic)
        for loop in stage.loops:
            yield Charge(self.runs(loop) * max(self.stalls(loop), _TURN), loop.loop.source, Cause.LANES)
        yield Charge(self.held() + _ITEM * self.runs(stage.inside))

    @property
    def charges(self) -> list[Charge]:
        lone = filter(self.is_lone, self.stage.traffic)
        return [*self._working(), *(Charge(self.waiting(x), x.node.source, Cause.GATHER, x.node) for x in lone)]

    def _footprint(self, nest: tuple[Turn, ...]) -> float:
        """The bytes that one turn of the innermost of these loops touches."""
        most: dict[Buffer, float] = {}
        for access in self.stage.traffic:
            if access.place.nest[: len(nest)] == nest:
                inner = [loop for loop in access.place.nest[len(nest) :] if loop in access.moves_with]
                lines = self.bytes(access) * max(LINE / self.run_bytes(access), 1) * math.prod(map(self.turns, inner))
                most[access.buffer] = min(max(most.get(access.buffer, 0), lines), access.buffer.bytes)
        return sum(most.values())

    def stays_near(self, nest: tuple[Turn, ...]) -> bool:
        return self.footprint(nest) <= self.machine.near_bytes * 0.75

    def waiting(self, access: Traffic) -> float:
        """Cycles for what it takes from beyond the near cache."""
        nest, machine, run = access.place.nest, self.machine, self.run_bytes(access)
        fetches = self.runs(access.place)
        for depth, loop in enumerate(nest, 1):
            if loop not in access.moves_with and self.stays_near(nest[:depth]):
                fetches /= max(self.turns(loop), 1)
        runs = self.bytes(access) / run
        innermost = next((loop for loop in nest[::-1] if loop in access.moves_with and self.turns(loop) > 1), None)
        continues = innermost is None or innermost is self.run(access)[1]
        missed = self.misses * (access.buffer.bytes > machine.near_bytes)
        goes_on = continues and runs <= _STREAMS
        is_in_flight = access.is_scattered or access.is_prefetched  # beside many other loads
        each, jump = run if goes_on else max(run, LINE), 0.0
        if not goes_on and not is_in_flight:
            jump = _FAR_JUMP if access.buffer.bytes > machine.shared_bytes / 3 else _NEAR_JUMP
            jump *= math.sqrt(min(run / _LONG_RUN, 1))
        box = self.elements(access.box) * access.buffer.dtype.bytes
        moved = min(runs * each, box) if access.is_scattered and box <= machine.near_bytes else runs * each
        far = (WRITTEN_BACK if isinstance(access.node.op, ops.Store) else 1) / machine.memory_bandwidth
        return fetches * (runs * jump + moved * (missed * far + (1 - missed) / machine.shared_bandwidth))

    @functools.cached_property
    def misses(self) -> float:
        return misses(sum(buffer.bytes for buffer in {access.buffer for access in self.stage.traffic}), self.machine)

    def memory(self) -> float:
        """Accesses to one buffer find each other's lines, if little else comes between them."""
        by_buffer: defaultdict[Buffer, dict[tuple[Turn, ...], float]] = defaultdict(dict)
        for access in self.stage.traffic:
            own = by_buffer[access.buffer]
            own[access.place.nest] = max(own.get(access.place.nest, 0), self.waiting(access))
        cycles = 0.0
        for own in by_buffer.values():
            common = tuple(loops[0] for loops in itertools.takewhile(lambda loops: len(set(loops)) == 1, zip(*own)))
            cycles += max(own.values()) if self.stays_near(common) else sum(own.values())
        return cycles

    def copy_cycles(self, buffer: Buffer) -> float:
        """A private copy is cleared, added to, and read. One that takes scattered terms is usually widened to f64."""
        is_scattered = any(access.buffer is buffer and access.is_scattered for access in self.stage.traffic)
        return buffer.bytes * (2 if is_scattered else 1) * (3 / self.machine.memory_bandwidth + FRESH_BYTE)

    @functools.cached_property
    def spread(self) -> tuple[float, float]:
        """How many workers will be busy on average, and the cycles that private copies of buffers add for that."""
        shared, workers = self.stage.shared, self.machine.workers
        items = max(math.prod(self.turns(loop) for loop, buffers in shared.items() if not buffers), 1)
        if items < workers:
            copied = [buffers for loop, buffers in shared.items() if buffers and self.turns(loop) >= workers]
            if copied:
                return workers, workers * min(sum(map(self.copy_cycles, buffers)) for buffers in copied)
            if any(self.turns(fold) >= 4 * workers for fold in self.stage.folds):
                return workers, self.machine.waking
        return items / math.ceil(items / workers), 0

    @property
    def busy(self) -> float:
        return self.spread[0]

    @functools.cached_property
    def seconds(self) -> float:
        working, waiting = sum(own.cycles for own in self._working()), self.memory()
        alone = max(working, waiting) + _OVERLAP * min(working, waiting) + self.spread[1] * self.launches
        return alone / self.busy / self.machine.clock + self.launch_seconds
