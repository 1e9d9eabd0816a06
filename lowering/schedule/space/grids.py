"""How a statement is spread over the workers: which loops go on the grid, and which buffers get private copies.

Two iterations *conflict* in a buffer if both may add into one element of it. They cannot run at once, unless each adds
into a copy of its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lowering import build, ops
from lowering.analysis.matrices import has_large_product
from lowering.analysis.work import estimate, share_of_partition
from lowering.ir.nodes import Node, buffer_of, buffers, postorder
from lowering.ir.types import Buffer
from lowering.ops import control
from lowering.ops.access import access, adds
from lowering.rewriting.conflicts import conflicts
from lowering.rewriting.materialise import MOST_STORED
from lowering.rewriting.nests import Level, NestRewriter, counters_of, statements
from lowering.rewriting.ragged import Runs, ragged_runs
from lowering.schedule.features import Work
from lowering.schedule.sites import Scheduler, Site
from lowering.simplify.linear import affine
from lowering.thresholds import CACHED, ENOUGH_ITEMS, LARGE_BLOCK, PIECES, SMALL_COPIES, VECTOR, WORTH_A_WORKER


@dataclass(frozen=True)
class Grid:
    """How one stage runs a nest of loops."""

    parallel: list[Level]
    strided: Level | None
    """A loop whose iterations are dealt out in turn to the parts that the last parallel loop counts."""
    serial: list[Level]
    private: dict[Buffer, list[Level]]
    """The buffers that have copies, and the parallel loops that pick the copy."""
    dropped: frozenset[Buffer]
    """The buffers that another stage adds to, so that this one does not."""
    run: int = 1
    """How many neighbouring iterations of `strided` a part takes in one turn."""
    windows: Runs | None = None
    """With these, each part instead visits all iterations of `strided`, and takes those that lie in its window."""


def _names(buffers: Iterable[Buffer]) -> str:
    return ", ".join(sorted(f"'{buffer.name}'" for buffer in buffers)) or "the stage"


def _with_steps_swapped(
    parallel: list[Level], serial: list[Level], keeps_longer: bool
) -> tuple[list[Level], list[Level]]:
    """Where a fold's chunks have gone on the grid and its tiles into a loop, each takes the other's step.

    The grid may keep the longer of the two, as beside products, where the matrix unit needs many rows.
    """
    on_grid = [level for level in parallel if level.role is ops.Role.CHUNK]
    in_loop = [level for level in serial if level.role is ops.Role.TILE]
    if len(on_grid) != 1 or len(in_loop) != 1 or (keeps_longer and in_loop[0].step <= on_grid[0].step):
        return parallel, serial
    steps = {on_grid[0]: in_loop[0].step, in_loop[0]: on_grid[0].step}

    def changed(level: Level) -> Level:
        return level.with_step(steps[level]) if level in steps else level

    return list(map(changed, parallel)), list(map(changed, serial))


class _Chooser:
    def __init__(
        self, nest: list[Level], effects: Sequence[Node], scheduler: Scheduler, dropped: frozenset[Buffer]
    ) -> None:
        self.nest, self.effects, self.dropped = nest, effects, dropped
        self.scheduler, self.machine = scheduler, scheduler.machine
        self.movable = [level for level in nest if level.is_fixed and not level.is_serial]
        self.conflicts = [self.conflicts_of(level) for level in self.movable]
        accesses = [node for node in postorder(effects) if isinstance(node.op, ops.Memory) and node.effect]
        self.not_summed = {buffer_of(node) for node in accesses if not adds(node)}
        self.summed = set(buffers(effects, ops.Store)) - dropped - self.not_summed
        self.small = {buffer for buffer in self.summed if self.is_small(buffer)}

    def conflicts_of(self, level: Level) -> set[Buffer]:
        return conflicts(level, self.nest, self.effects) - self.dropped

    def conflicting(self, buffer: Buffer) -> list[Level]:
        return [level for level, own in zip(self.movable, self.conflicts) if buffer in own]

    def is_small(self, buffer: Buffer) -> bool:
        """Such a buffer is copied wherever it conflicts."""
        copies = math.prod(level.steps for level in self.conflicting(buffer))
        longest = max((level.steps for level in self.conflicting(buffer)), default=0)
        if self.machine.near_bytes and buffer.size > VECTOR and longest > ENOUGH_ITEMS * self.machine.workers:
            return False  # one copy for each worker stays in its cache
        fits = buffer.size <= LARGE_BLOCK and buffer.size * copies <= SMALL_COPIES
        return self.machine.workers > 1 and ((fits and buffer.size < 8 * copies) or self.holds_bins(buffer))

    def holds_bins(self, buffer: Buffer) -> bool:
        """Whether it is small, and blocks of products are scattered into it."""
        stores = (node for node in postorder(self.effects) if adds(node) and buffer_of(node) is buffer)
        is_scattered = any(not affine(index) for store in stores for index in access(store)[1])
        has_products = has_large_product(self.effects, self.scheduler.blocking.alignment)
        return not self.machine.caches_stores and buffer.size <= LARGE_BLOCK and is_scattered and has_products

    def parallel_levels(self) -> list[Level]:
        """Those that conflict only in small buffers, as long as the copies of those stay few."""
        found: list[Level] = []
        for level in (level for level, own in zip(self.movable, self.conflicts) if own <= self.small):
            copies = (
                buffer.size * math.prod(own.steps for own in self.conflicting(buffer) if own in (*found, level))
                for buffer in self.small
            )
            if max(copies, default=0) <= SMALL_COPIES:
                found.append(level)
        return found

    def separate_sums(self) -> list[set[Buffer]]:
        """Where workers cannot share accumulators, the sums that conflict in different loops each get a stage."""
        groups: dict[tuple[bool, ...], set[Buffer]] = {}
        for buffer in self.summed - self.small:
            groups.setdefault(tuple(buffer in own for own in self.conflicts), set()).add(buffer)
        if len(groups) < 2 or self.not_summed:
            return []
        site = Site.of("separate", f"the sums into {_names(self.summed)}", self.summed)
        if not self.scheduler.agrees(site, not self.machine.caches_stores):
            return []
        first, *others = sorted(groups.values(), key=lambda group: min(buffer.name for buffer in group))
        return [first | self.small, *others]

    def loop_to_stride(self, serial: Sequence[Level], parts: int) -> Level | None:
        """Of the loops that could be dealt out to so many parts, the one that needs the least copied."""

        def copied(level: Level) -> int:
            return sum(buffer.size for buffer in self.conflicts_of(level))

        def is_possible(level: Level) -> bool:
            is_fixed = all(arg.free.isdisjoint(other.params) for arg in level.args for other in serial)
            if not is_fixed or level.is_serial or level.steps < 2 * parts:
                return False
            return self.conflicts_of(level) <= self.summed and copied(level) * parts < MOST_STORED

        return min(filter(is_possible, serial), key=copied, default=None)

    def has_light_copies(self, level: Level | None, parts: int) -> bool:
        """Whether memory sets the pace, as for a layer norm's gradient, and the copies add little to its traffic."""
        if level is None or has_large_product(self.effects, self.scheduler.blocking.alignment):
            return False
        copied = sum(buffer.size for buffer in self.conflicts_of(level))
        return copied * parts <= max(buffer.size for buffer in buffers(self.effects))

    def windows(self, strided: Level, serial: Sequence[Level]) -> Runs | None:
        """Where rows add along a buffer whose copies would cost more than to pass over the other parts' rows."""
        if not self.machine.near_bytes or len(serial) != 1 or serial[0] is not self.nest[-1] or self.not_summed:
            return None
        if any(effect.regions for effect in self.effects) or self.small or not share_of_partition(serial[0].length):
            return None
        runs = ragged_runs(serial[0], self.effects, self.conflicts_of(strided))
        if runs is None or not runs.end.free <= counters_of(self.nest):
            return None
        size = sum(buffer.size for buffer in runs.buffers)
        are_many = strided.steps >= ENOUGH_ITEMS * self.machine.workers
        pays = are_many and size > max(CACHED, PIECES * strided.steps)
        site = Site.of("windows", f"the sums into {_names(runs.buffers)}", runs.buffers)
        return runs if self.scheduler.agrees(site, pays) else None

    def grid(self) -> Grid:
        workers = self.machine.workers
        parallel = self.parallel_levels()
        serial = [level for level in self.nest if level not in parallel]
        private = {buffer: [own for own in self.conflicting(buffer) if own in parallel] for buffer in self.small}
        items = math.prod(level.steps for level in parallel)
        leaves_idle, parts = items % workers and items < 2 * workers, workers // math.gcd(items, workers)
        if not (self.machine.caches_stores or has_large_product(self.effects, self.machine.matrix_rows)):
            # With so many workers, fewer parts are still a gain.
            parts = min(parts, max((level.steps // 2 for level in serial if level in self.movable), default=0))
        strided = self.loop_to_stride(serial, parts) if parts > 1 else None
        pays = bool(leaves_idle) and (self.machine.caches_stores or self.has_light_copies(strided, parts))
        site = Site.of("copies", f"{parts} parts of {_names(self.summed)}", self.summed)
        if strided is not None and not self.scheduler.agrees(site, pays):
            strided = None
        windows = None
        if strided is not None:
            counter = build.param(strided.params[0].type, name="part")
            parallel.append(Level(ops.Loop(), (build.index(0), build.index(parts)), (counter,)))
            serial.remove(strided)
            windows = self.windows(strided, serial)
            for buffer in self.conflicts_of(strided).difference(windows.buffers if windows else ()):
                private.setdefault(buffer, []).append(parallel[-1])
        if self.machine.matrix_rows and not private:
            has_products = has_large_product(self.effects, self.scheduler.blocking.alignment)
            outer, inner = _with_steps_swapped(parallel, serial, has_products or self.machine.caches_stores)
            # A loop that had one step may conflict once it has several.
            if all(conflicts(level, outer + inner, self.effects) <= self.dropped for level in outer):
                parallel, serial = outer, inner
        copied = sorted((buffer for buffer in private if private[buffer]), key=lambda buffer: buffer.name)
        run = 1 if strided is None else self.run_of(strided, parts)
        copies = {buffer: private[buffer] for buffer in copied}
        return Grid(parallel, strided, serial, copies, self.dropped, run, windows)

    def run_of(self, level: Level, parts: int) -> int:
        """Single iterations share their cache lines with their neighbours, so every core would read them all.

        Tiles that all take as long go in one run, so that no two workers wait for the same fresh page.
        """
        is_plain = (
            self.machine.near_bytes and level.role is ops.Role.TILE and level.is_static and level is self.nest[-1]
        )
        if is_plain and not any(node.regions for node in postorder(self.effects)):
            return -(-level.steps // parts)
        is_fine = self.machine.caches_stores and isinstance(level.op, ops.Loop) and level.is_static
        return max(level.steps // (parts * ENOUGH_ITEMS), 1) if is_fine else 1


def choose_grids(
    nest: list[Level], effects: Sequence[Node], scheduler: Scheduler, dropped: frozenset[Buffer] = frozenset()
) -> list[Grid]:
    """One for each stage that the statement becomes."""
    chooser = _Chooser(nest, effects, scheduler, dropped)
    if not (groups := chooser.separate_sums()):
        return [chooser.grid()]
    return [grid for own in groups for grid in choose_grids(nest, effects, scheduler, dropped | (chooser.summed - own))]


def choose_one_stage(nest: list[Level], effects: Sequence[Node], scheduler: Scheduler) -> bool:
    """Whether statements share a stage, so that each finds in the cache what an earlier one stored."""
    loads = (node for node in postorder(effects[1:]) if isinstance(node.op, ops.Load) and node.effect)
    passed = set(map(buffer_of, loads)).intersection(buffers(effects[:-1], ops.Store))
    if not passed or not scheduler.machine.caches_stores or not all(level.is_fixed for level in nest):
        return False
    if any(level.is_serial or conflicts(level, nest, effects) for level in nest):
        return False
    site = Site.of("together", f"the statements on {_names(passed)}", passed)
    return scheduler.agrees(site, math.prod(level.steps for level in nest) >= PIECES * scheduler.machine.workers)


def choose_repeat(loop: Node, scheduler: Scheduler) -> bool:
    """Whether the parallel loops inside an ordered one become stages, which each of its steps launches."""
    if not isinstance(loop.op, ops.Loop) or loop.op.parallel or loop.types or scheduler.machine.workers == 1:
        return False
    body = loop.regions[0]
    # A stage sees no value of another, and a sum into private copies would add those of earlier steps again.
    is_linked = any(own in effect.free for effect in body.effects for own in body.effects if own is not effect)
    has_plain_bounds = not any(node.regions for node in postorder(loop.args))
    if is_linked or not has_plain_bounds or not any(map(control.is_parallel, body.effects)):
        return False
    levels = ((node, Level.of(node)) for node, _ in statements(body) if control.is_parallel(node))
    if any(conflicts(level, [level], own.regions[0].effects) for own, level in levels):
        return False
    # Each stage must have work for two.
    pays = Work(body.effects).total > 2 * WORTH_A_WORKER * len(body.effects)
    return scheduler.agrees(Site.at("repeat", "the loop", loop, build.dim(control.length(loop))), pays)


def choose_parts(fold: Node, around: NestRewriter, scheduler: Scheduler) -> int:
    """Into how many parts a fold is split, where the loops around it cannot keep the workers busy."""
    workers = scheduler.machine.workers
    if workers == 1 or scheduler.options.chunk or around.items >= workers:
        return 1
    tiles = {level.params[1]: level.step for level in around.nest if isinstance(level.op, ops.Sweep)}
    chunks = -(-estimate(fold.args[0]) // fold.op_as(ops.Fold).step)
    # More parts than workers, since a mask may leave some nothing to do. Each is started, and then joined.
    most = PIECES * workers // around.items
    preferred = min(
        most,
        chunks // PIECES,
        int(Work(build.results(fold), tiles).total) // (2 * WORTH_A_WORKER),
    )
    ways = [count for count in (1, workers, most, 4 * most) if count <= chunks]
    return scheduler.decide(Site.at("parts", "the fold", fold, build.dim(fold.args[0])), max(preferred, 1), ways)
