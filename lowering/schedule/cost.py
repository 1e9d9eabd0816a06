"""The one cost model: the seconds that a stage takes on a `Machine`, from its inventory and its trips.

A stage runs in one of three ways, which the machine's fields tell apart: as vector code over caches, as a kernel whose
blocks lie in registers, or as one launch for each op. Only the constants of vector code are fitted to timings, which
`benchmarks/model.py` repeats. The others come from data sheets. Being wrong costs speed alone.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from lowering import ops
from lowering.analysis.matrices import sides
from lowering.analysis.rounding import operand_type
from lowering.errors import Source
from lowering.ir.nodes import Node, Program, buffer_of, constant
from lowering.ir.shapes import varying
from lowering.ir.types import BF16, F16, F32, I8, Buffer, Dim
from lowering.machine import Machine
from lowering.ops import control
from lowering.ops.contraction import label_sizes, labels
from lowering.schedule.features import Inventory, Traffic, chain, inventories, is_gathered, sums_rows, unviewed
from lowering.schedule.trips import Place, Trips, Turn

# Vector code. Times are in cycles.
_TURN, _ITEM, _NEST, _ACROSS_LANES = 2, 36, 4, 24
"""A turn of a loop, an item of the grid, the start of a loop nest, and a sum of one vector."""
_GATHERED, _TRANSPOSED = 1.3, 0.3
"""An element that moves alone, and one of a copy that lies the other way."""
_LATENCY, _DEEPEST_OP = 2, 16
"""Of an instruction that waits for the one before it; and the most instructions of one op that wait so."""
_FRESH_BYTE = 0.4
"""What the system takes to supply a byte of a new array."""
_WRITTEN_BACK = 1.8
"""A store to main memory, against a load: its line is read first."""
_CALL = 12
"""The remainder of two floats, for which each lane calls the C library."""
_LINE = 64
_NEAR_JUMP, _FAR_JUMP = 10, 128
"""To another place in the shared cache, or in main memory, until the prefetcher follows."""
_LONG_RUN = 256
"""Bytes. The jumps to shorter runs overlap in part, since the processor sees several at once."""
_STREAMS = 32
"""Runs that the prefetcher follows at once."""
_OVERLAP = 0.4
"""The part of the lesser of arithmetic and waiting for memory that is not hidden behind the greater."""
_WAKING = 30_000
"""Until the other workers have joined a launch."""

# Kernels, and XLA's ops.
_DEAREST_OP = 8
"""Instructions. An accelerator has units of its own for the dear functions."""
_FED_A_LANE = 700 / 128
"""Terms of a product with too few rows for the matrix unit, whose operands a lane moves in one cycle."""
_LOAD_WAIT, _STEP_WAIT = 600, 150
"""The cycles that a step of a loop waits: for loads that nothing fetches ahead, or else for barriers and products."""
_RESIDENT = 4
"""Small programs that a worker runs at once, each while the others wait."""
_SHORTEST_SUM = 5
_LIBRARY_SHARE = 0.8
"""Of the peak, which XLA's products reach."""
_HOST_LAUNCHES = 10 / 3
"""Fetching the test of a loop whose length XLA does not know takes as long as so many launches, in every step."""


class Cause(Enum):
    """Of time that is spent on something other than the arithmetic and the bytes that a program asks for."""

    LANES = auto()
    GATHER = auto()


class Charge(NamedTuple):
    cycles: float
    """On one worker."""
    source: Source | None = None
    cause: Cause | None = None
    node: Node | None = None


def misses(touched: float, machine: Machine) -> float:
    """The share of some bytes that the shared cache has no room for."""
    return max(1 - machine.shared_bytes / max(touched, 1), 0)


def streaming(moved: float, touched: float, machine: Machine) -> float:
    """The seconds in which all workers move some bytes in order, to or from so many that are `touched`."""
    far = misses(touched, machine)
    cycles = moved * (far / machine.memory_bandwidth + (1 - far) / machine.shared_bandwidth)
    return cycles / machine.workers / machine.clock


class Estimate:
    """Of one stage, over all its launches. `steps` are given by their chunks' sizes, and replace the stage's own."""

    def __init__(self, stage: Inventory, machine: Machine, steps: Mapping[Node, int] | None = None) -> None:
        self.stage, self.machine = stage, machine
        self.trips = Trips([*stage.inside.nest, *stage.loops], steps or {}, machine.matrix is not None)
        self.runs: Callable[[Place], float] = self.trips.runs
        self.turns, self.length = self.trips.turns, self.trips.length
        self.launches = self.runs(stage.launch)

    def elements(self, shape: Iterable[Dim]) -> int:
        return math.prod(map(self.length, shape))

    def size(self, node: Node) -> int:
        return self.elements(node.op.domain(node))

    def matrix_terms(self, node: Node) -> float | None:
        """Those of a contraction that the matrix unit finishes in a cycle. None if it does not take them."""
        unit = self.machine.matrix
        if unit is None or not isinstance(node.op, ops.Contract) or min(sides(node)) <= 1:
            return None
        found = operand_type(node, (BF16, F16) if unit.takes_f16 else (BF16,), not unit.rounds)
        if found is None or self.size(node) < _SHORTEST_SUM * self.elements(node.shape):
            return None
        return unit.terms if found[0] is not F32 else unit.terms / 2 if unit.rounds else None

    def instructions(self, node: Node) -> float:
        """For each element or term. A packed operand has fewer terms already."""
        if isinstance(node.op, ops.Contract) and node.args[0].dtype is node.args[1].dtype:
            return 1 / {BF16: self.machine.bf16_terms, I8: self.machine.int8_terms}.get(node.args[0].dtype, 1)
        if _is_a_call(node) and not self.machine.matrix:
            return _CALL * self.machine.lanes * self.machine.instructions
        return min(node.op.cost, _DEAREST_OP) if self.machine.matrix else node.op.cost

    def peak_cycles(self, node: Node) -> float:
        """With its unit at full speed."""
        rate = self.matrix_terms(node)
        each = 1 / rate if rate else self.instructions(node) / self.machine.lanes / self.machine.instructions
        return each and each * self.size(node)

    @functools.cached_property
    def work(self) -> dict[Source | None, float]:
        """The seconds of its arithmetic at the whole machine's peak, by the user's line."""
        found: defaultdict[Source | None, float] = defaultdict(float)
        for place, node in self.stage.of_kind(ops.Op):
            if node.op.cost:
                found[node.source] += self.runs(place) * self.peak_cycles(node)
        return {source: cycles / self.machine.workers / self.machine.clock for source, cycles in found.items()}

    def moved(self, kind: type[ops.Memory] = ops.Memory) -> dict[Buffer, float]:
        """The bytes that all items access."""
        found: defaultdict[Buffer, float] = defaultdict(float)
        for place, node in self.stage.of_kind(kind):
            found[buffer_of(node).home] += self.runs(place) * self.size(node) * buffer_of(node).dtype.bytes
        return found

    @property
    def memory_seconds(self) -> float:
        """If each launch moves a byte once at the most."""
        touched = sum(min(moved, buffer.bytes * self.launches) for buffer, moved in self.moved().items())
        return streaming(touched, touched / (self.launches or 1), self.machine)

    @property
    def launch_seconds(self) -> float:
        return self.launches * self.machine.launch_seconds

    @property
    def least_seconds(self) -> float:
        """What other steps could hardly beat."""
        return max(sum(self.work.values()), self.memory_seconds) + self.launch_seconds

    @property
    def busy(self) -> float:
        """The workers that have an item, on average."""
        items = max(self.runs(self.stage.inside) / (self.launches or 1), 1)
        return items / math.ceil(items / self.machine.workers)

    @property
    def charges(self) -> list[Charge]:
        """What the workers spend their cycles on, where that is told apart."""
        return []

    @property
    def seconds(self) -> float:
        raise NotImplementedError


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
        loads, is_reused = sum(1 / min(side or 1, 4) for side in (rows, columns)), min(rows, columns) >= 16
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
                return _NEST + min(2 * _LATENCY * length * lines, _ACROSS_LANES * self.vectors(x.shape))
            case ops.Copy():
                turned = sum(lane != varying(x.shape)[-1] for lane in node.op.lanes)
                return self.vectors(x.shape) + turned * _TRANSPOSED * self.elements(x.shape)
            case ops.Indexing() if is_gathered(node):
                return _GATHERED * self.size(node)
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
        each = _GATHERED if is_lone else max(self.run_bytes(access) / self.machine.near_bandwidth / 2, 0.5)
        times = self.runs(access.place) * (2 if isinstance(node.op, ops.Store) and node.op.combine else 1)
        return Charge(times * runs * each, node.source, Cause.GATHER if is_lone else None, node)

    def held(self) -> float:
        """Cycles for the blocks in scratch memory."""
        sizes = [(place, self.elements(type.shape) * type.dtype.bytes) for place, type in self.stage.held]
        spills = sum(size for _, size in sizes) > self.machine.near_bytes // 2
        bandwidth = self.machine.shared_bandwidth / 2 if spills else 2 * self.machine.near_bandwidth
        cycles = sum(self.runs(place) * size / bandwidth for place, size in sizes)
        for place, node in self.stage.transposed:  # each worker's block and its copy may outgrow the shared cache
            both = 2 * self.size(node) * node.dtype.bytes
            missed = misses(both * self.machine.workers, self.machine)
            cycles += self.runs(place) * both * missed / self.machine.memory_bandwidth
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
        for place, node in (own for own in stage.of_kind(ops.Function) if _is_a_call(own[1])):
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
                lines = self.bytes(access) * max(_LINE / self.run_bytes(access), 1) * math.prod(map(self.turns, inner))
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
        each, jump = run if goes_on else max(run, _LINE), 0.0
        if not goes_on and not is_in_flight:
            jump = _FAR_JUMP if access.buffer.bytes > machine.shared_bytes / 3 else _NEAR_JUMP
            jump *= math.sqrt(min(run / _LONG_RUN, 1))
        box = self.elements(access.box) * access.buffer.dtype.bytes
        moved = min(runs * each, box) if access.is_scattered and box <= machine.near_bytes else runs * each
        far = (_WRITTEN_BACK if isinstance(access.node.op, ops.Store) else 1) / machine.memory_bandwidth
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
        return buffer.bytes * (2 if is_scattered else 1) * (3 / self.machine.memory_bandwidth + _FRESH_BYTE)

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
                return workers, _WAKING
        return items / math.ceil(items / workers), 0

    @property
    def busy(self) -> float:
        return self.spread[0]

    @functools.cached_property
    def seconds(self) -> float:
        working, waiting = sum(own.cycles for own in self._working()), self.memory()
        alone = max(working, waiting) + _OVERLAP * min(working, waiting) + self.spread[1] * self.launches
        return alone / self.busy / self.machine.clock + self.launch_seconds


class InRegisters(Estimate):
    """A program for each item. Its products run on the matrix unit, and its loads come through the shared cache."""

    def __init__(
        self, stage: Inventory, machine: Machine, spilled_share: float = 0, fetches_ahead: bool = True
    ) -> None:
        """`spilled_share` is of the values, which then go to memory and back."""
        super().__init__(stage, machine)
        self.spilling, self.fetches_ahead = 1 + _DEAREST_OP * spilled_share, fetches_ahead
        self.flops = self.matrix_cycles = self.vector_cycles = self.waits = 0.0
        """Of all items. The flops are those on the matrix unit."""
        for place, nodes in stage.nodes.items():
            has_products = any([self.add(node, self.runs(place)) for node in nodes])
            has_loads = any(isinstance(node.op, ops.Load) for node in nodes)
            self.waits += self.runs(place) * (_STEP_WAIT if has_products and fetches_ahead else _LOAD_WAIT * has_loads)

    def add(self, node: Node, runs: float) -> bool:
        """Says whether the matrix unit takes it."""
        unit, rate = self.machine.matrix, self.matrix_terms(node)
        if unit and rate:
            (rows, columns), terms = sides(node), runs * self.size(node)
            self.flops += 2 * terms
            padding = max(unit.rows / max(rows, columns), unit.shortest_side / min(rows, columns), 1)
            self.matrix_cycles += terms * padding / rate
            self.vector_cycles += terms / _FED_A_LANE / self.machine.lanes * (rows < unit.rows)
        elif node.op.cost and not isinstance(node.op, ops.Memory):
            vectors = max(self.size(node) / self.machine.lanes, 1)
            self.vector_cycles += runs * vectors * self.instructions(node) / self.machine.instructions
        return bool(rate)

    @property
    def charges(self) -> list[Charge]:
        """The waits of loops whose values fill no vector."""
        loops = ((own, self.stage.nodes.get(own, ())) for own in self.stage.loops)
        narrow = ((own, nodes) for own, nodes in loops if all(2 * self.size(x) < self.machine.lanes for x in nodes))
        loading = (own for own, nodes in narrow if any(isinstance(x.op, ops.Load) for x in nodes))
        return [Charge(self.runs(own) * _LOAD_WAIT * self.exposed, own.loop.source, Cause.LANES) for own in loading]

    @property
    def exposed(self) -> float:
        """The share of its waits during which no other program runs."""
        rounds = max(math.ceil(self.runs(self.stage.inside) / (self.launches or 1) / self.machine.workers), 1)
        return 1 if self.matrix_cycles else math.ceil(rounds / _RESIDENT) / rounds

    @property
    def least_seconds(self) -> float:
        """If the matrix unit and the memory were all that took time."""
        multiplying = self.matrix_cycles / self.machine.workers / self.machine.clock
        return max(multiplying, self.memory_seconds) + self.launch_seconds

    @functools.cached_property
    def seconds(self) -> float:
        machine = self.machine
        computing = self.matrix_cycles + self.vector_cycles * self.spilling
        moving = sum(self.moved().values()) / machine.shared_bandwidth
        if not self.matrix_cycles:  # such a kernel waits for the cache, through which its spills go too
            moving *= self.spilling
        cycles = (max(computing, moving) if self.fetches_ahead else computing + moving) + self.waits * self.exposed
        return max(cycles / self.busy / machine.clock, self.memory_seconds) + self.launch_seconds


class Scatter(Estimate):
    """A stage among kernels that is left to XLA, which spreads it over the device and adds by atomics."""

    @property
    def busy(self) -> float:
        return self.machine.workers

    @property
    def least_seconds(self) -> float:
        return self.seconds

    @functools.cached_property
    def seconds(self) -> float:
        moved = sum(self.moved().values()) + sum(self.moved(ops.Store).values())
        return streaming(moved, moved, self.machine) + self.launch_seconds


class OpByOp(Estimate):
    """Each product, reduction and store is a launch that uses the whole machine, with its operands in memory."""

    @property
    def busy(self) -> float:
        return self.machine.workers

    @functools.cached_property
    def launch_seconds(self) -> float:
        loops = (*self.stage.inside.nest, *self.stage.loops)
        steps = sum(self.runs(own) * _launches_of_a_step(own.loop) for own in loops)
        launches = sum(self.runs(place) * sum(map(_is_a_launch, nodes)) for place, nodes in self.stage.nodes.items())
        return (steps + launches) * self.machine.launch_seconds

    def op_cycles(self, node: Node) -> float:
        cycles = self.peak_cycles(node) / (_LIBRARY_SHARE if self.matrix_terms(node) else 1)
        if not _is_a_launch(node):
            return cycles
        values = node.args[1:2] if isinstance(node.op, ops.Put) else (node, *node.args[:2])
        moved = sum(self.elements(x.shape) * x.dtype.bytes for x in values if x.types)
        return max(cycles, moved / self.machine.memory_bandwidth)

    @functools.cached_property
    def seconds(self) -> float:
        cycles = sum(self.runs(place) * sum(map(self.op_cycles, nodes)) for place, nodes in self.stage.nodes.items())
        return cycles / self.machine.workers / self.machine.clock + self.launch_seconds


def _is_a_call(node: Node) -> bool:
    return node.op is ops.MOD and node.dtype.is_float


def _is_a_launch(node: Node) -> bool:
    return isinstance(node.op, ops.Reduction | ops.Cumulate | ops.Store | ops.Put)


def _launches_of_a_step(loop: Node) -> float:
    if isinstance(loop.op, ops.While):
        return _HOST_LAUNCHES
    return 1 + _HOST_LAUNCHES * (constant(control.length(loop)) is None)


def estimates(program: Program, machine: Machine) -> list[Estimate]:
    """Of each stage of a tiled program or of a plan."""
    kind = OpByOp if machine.spreads_ops else InRegisters if machine.blocks_in_registers else VectorCode
    return [kind(stage, machine) for stage in inventories(program.body.effects)]


def seconds(program: Program, machine: Machine, stages: Iterable[Estimate] | None = None) -> float:
    """Of a tiled program, or of a plan. A back end that knows more of its `stages` may give them."""
    fresh = sum(buffer.bytes for buffer in program.temporaries if buffer.writable)
    stages = estimates(program, machine) if stages is None else stages
    return sum(stage.seconds for stage in stages) + _supplying(fresh, machine)


def _supplying(size: float, machine: Machine) -> float:
    return _FRESH_BYTE * size / machine.workers / machine.clock if machine.near_bytes else 0


def storing(size: float, machine: Machine) -> float:
    """The seconds in which a new array of so many bytes is written to main memory."""
    return _supplying(size, machine) + streaming(_WRITTEN_BACK * size, math.inf, machine)


def _as_written(program: Program, machine: Machine) -> list[Estimate]:
    return [Estimate(stage, machine) for stage in inventories(program.body.effects, skips=False)]


def work_seconds(program: Program, machine: Machine) -> float:
    """Of the arithmetic of a logical program, at the machine's peak. What a mask hides counts too."""
    return sum(sum(stage.work.values()) for stage in _as_written(program, machine))


def least_seconds(program: Program, machine: Machine) -> float:
    """What no schedule can beat without skipping: its arithmetic, or one pass over what it reads and writes."""
    stages = _as_written(program, machine)
    moves = [stage.moved() for stage in stages]
    ends = {buffer: sum(own.get(buffer, 0) for own in moves) for buffer in (*program.inputs, *program.outputs)}
    touched = sum(min(moved, buffer.bytes) for buffer, moved in ends.items())
    return max(sum(sum(stage.work.values()) for stage in stages), streaming(touched, touched, machine))
