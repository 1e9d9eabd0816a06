"""Choose the `step` of every sweep and fold. Any step gives the same result, so this is only about speed.

An axis along which a block reuses its operands gets a side of that block. One that only repeats the work (a batch) gets
1. The rest start whole. Then axes are halved until the largest value fits the target and every worker has work.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from lowering import build, ops
from lowering.analysis.matrices import product_axes
from lowering.analysis.predicates import candidates, has_masks
from lowering.analysis.work import elements, estimate, share_of_partition
from lowering.ir.nodes import Node, Program, Region, buffer_of, constant, postorder
from lowering.ir.shapes import varying
from lowering.ir.types import LONGEST_CHAIN, Dim
from lowering.machine import Machine
from lowering.ops import control
from lowering.ops.access import access, access_shape
from lowering.ops.contraction import label_sizes, labels
from lowering.ops.dynamic import is_fixed
from lowering.ops.reductions import reduced_axes
from lowering.schedule.features import Work
from lowering.schedule.sites import Scheduler, Site
from lowering.schedule.space.moves import better_steps
from lowering.schedule.space.streams import adds_up, repeated_sums
from lowering.simplify.linear import affine
from lowering.thresholds import ENOUGH_ITEMS, PIECES, TOLERATED_SHARE, VECTOR, WORTH_A_SEARCH, WORTH_A_WORKER


def _power_below(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def _even_step(length: int, most: int) -> int:
    """A step that leaves no tail, unless that would be far shorter than `most`."""
    return next((step for step in range(most, most // 4, -1) if length % step == 0), most)


def _has_sides(product: Node) -> bool:
    left, right, _ = labels(product)
    return set(left) != set(right)


def wants_tree(fold: Node, machine: Machine) -> bool:
    """Whether a fold of single elements is to combine them pairwise: its summary alone fills no vector, or would be
    gathered from as many rows."""
    if not isinstance(fold.op, ops.Fold) or not fold.op.of_elements:
        return False
    is_short = all(elements(type.shape) < machine.lanes for type in fold.types)
    return machine.spreads_ops or ((is_short or _runs_along_rows(fold)) and not machine.blocks_in_registers)


def _runs_along_rows(fold: Node) -> bool:
    start = fold.regions[0].params[0]
    loads = [x for x in postorder(fold.regions[0].results) if isinstance(x.op, ops.Load) and start in x.free]
    return bool(loads) and all(start in last.free and not last.rank for x in loads for last in access(x)[1][-1:])


def _tree_step(length: int, most: int) -> int:
    """A last, short chunk takes as long as a whole one."""
    steps = (most >> shift for shift in range(most.bit_length()))
    return next(step for step in steps if -length % step <= TOLERATED_SHARE * length)


def _lengths(region: Region) -> set[Dim]:
    return {length for node in region.nodes if isinstance(node.op, ops.Reduce) for length in node.args[0].shape}


def _walked_blocks(loop: Node) -> list[Node]:
    """Those that are loaded before a loop, which takes one of their rows in each step."""
    takes = (node for region in loop.regions for node in region.nodes if isinstance(node.op, ops.Take))
    return [x for x in (node.args[0] for node in takes) if isinstance(x.op, ops.Load) and x.free <= loop.free | {x}]


class _Statement:
    def __init__(self, root: Node, scheduler: Scheduler, repeated: set[Node]) -> None:
        machine, blocking, options = scheduler.machine, scheduler.blocking, scheduler.options
        self.root, self.machine, self.blocking, self.work = root, machine, blocking, Work([root])
        # Outer loops first.
        self.loops = {node.regions[0].params[1]: node for node in self.work.nodes if isinstance(node.op, ops.Chunked)}
        self.lengths = {size: max(estimate(loop.args[0]), 1) for size, loop in self.loops.items()}
        self.tiles = [size for size, loop in self.loops.items() if control.role(loop) is ops.Role.TILE]
        self.steps: dict[Node, int] = dict(self.lengths)
        self.fixed: set[Node] = set()
        self.settled: set[Node] = set()
        """Tiles that suit the first cache, of which the cost model knows nothing."""
        self.sides: set[Node] = set()
        self.contractions = sorted(
            (n for n in self.work.nodes if isinstance(n.op, ops.Contract)), key=self.work.of, reverse=True
        )
        self.accesses = [node for node in self.work.nodes if isinstance(node.op, ops.Memory)]
        self.block_sides()
        self.fit_ragged_axes()
        for size, loop in self.loops.items():
            if isinstance(loop.op, ops.Fold) and loop.op.of_elements:
                self.fit_fold_of_elements(size, loop)
        self.pinned = {size for size, loop in self.loops.items() if adds_up(loop, repeated)}
        """Another plan sums these scores too, and must add the same parts."""
        self.steps |= {size: min(self.lengths[size], LONGEST_CHAIN) for size in self.pinned}
        self.fixed |= self.pinned
        for size, loop in self.loops.items():
            tile = options.tile if size in self.sides or not self.sides else None
            if forced := loop.op_as(ops.Chunked).step or (tile if size in self.tiles else options.chunk):
                self.steps[size] = min(forced, self.lengths[size])
                self.fixed.add(size)
        self.shrink()
        if machine.near_bytes and not self.contractions:
            self.shorten_carried_tiles()

    def cap(self, size: Dim, most: int) -> None:
        if isinstance(size, Node) and size in self.steps and size not in self.sides:
            self.steps[size] = min(self.steps[size], max(most, 1))
            self.sides.add(size)

    def fit_fold_of_elements(self, size: Node, fold: Node) -> None:
        blocking, largest = self.blocking, max((type.shape for type in fold.types), key=elements)
        self.fixed.add(size)
        if not wants_tree(fold, self.machine):
            self.steps[size] = min(self.steps[size], blocking.longest_chain)
        elif self.machine.spreads_ops:
            room = blocking.elements // max(elements(largest), 1)
            self.steps[size] = min(self.steps[size], max(_power_below(room), 2))
        else:
            tiles = [d for d in self.tiles if d in largest and d not in self.sides]
            rows = elements(largest, self.steps | dict.fromkeys(tiles, 1))
            most = _power_below(blocking.tree // max(rows // self.machine.lanes, 1))
            self.steps[size] = min(self.steps[size], _tree_step(self.lengths[size], most))
            for d in tiles:
                others = elements(largest, self.steps) // self.steps[d] * self.steps[size]
                self.steps[d] = min(self.steps[d], _power_below(blocking.tree // max(others, 1)))
            self.settled.update(tiles)

    def block_sides(self) -> None:
        products = list(filter(_has_sides, self.contractions))
        for node in products:
            self.contraction_sides(node)
        settled = {d for node in products for d in node.shape} if self.sides else set()
        for node in (node for node in self.work.nodes if isinstance(node.op, ops.Reduce)):
            # A value with two axes, whose operands each lack one of them: pairs without a contraction.
            own = [d for d in node.args[0].shape if d in self.loops and d not in settled]
            loads = [x.shape for x in postorder(node.args) if isinstance(x.op, ops.Load)]
            lacking = [d for d in own if any(d not in shape and set(own) & set(shape) for shape in loads)]
            for d in lacking if len(lacking) > 1 else ():
                self.cap(d, self.blocking.rows if d in self.tiles else self.blocking.chunk)
        for size in self.tiles if self.sides else ():
            if size not in self.sides and not self.is_contiguous(size):
                self.steps[size] = 1

    def contraction_sides(self, node: Node) -> None:
        machine, blocking, (left, right, out), sizes = self.machine, self.blocking, labels(node), label_sizes(node)
        free = [[sizes[k] for k in out if k not in other] for other in (right, left)]
        streamed = [d for d in sizes.values() if isinstance(d, Node) and d in self.loops and d not in self.tiles]
        chunks = [d for d in streamed if control.role(self.loops[d]) is not ops.Role.SUM]
        wants_tall_tiles = self.wants_tall_tiles(chunks)
        if blocking.product and not chunks and (axes := product_axes(node, self.loops.values())):
            self.cap(axes[0], math.gcd(self.lengths[axes[0]], blocking.product[0]))
            self.cap(axes[1], blocking.product[1])
            for d in streamed:
                self.cap(d, _even_step(self.lengths[d], blocking.product[2]))
        if blocking.strip and not chunks:
            self.read_in_strips(node, streamed, *blocking.strip)
        fixed = math.prod(estimate(length) for length, _ in reduced_axes(node) if is_fixed(length))
        for length, _ in reduced_axes(node) if fixed > 1 else ():
            if length in streamed and length not in chunks:
                self.cap(length, _power_below(blocking.longest_sum // fixed))
        # Where a fold's product is summed in parts, each block packs both operands anew. It takes all the room, then.
        side = math.isqrt(blocking.elements) if blocking.product and 0 < len(chunks) < len(streamed) else 0
        for d in streamed:
            # The work within a scan's chunk grows with the square of its length.
            is_scan = isinstance(self.loops[d].op, ops.Sweep) and control.role(self.loops[d]) is ops.Role.WRITTEN
            chunk = min(blocking.chunk, blocking.scan) if is_scan else max(blocking.chunk, _power_below(side))
            self.cap(d, chunk if d in chunks else blocking.square)
        plain_sides = (blocking.rows, blocking.chunk) if machine.matrix_rows else (blocking.square, blocking.square)
        for own, plain in zip(free, plain_sides):
            rows = max(plain if wants_tall_tiles or not chunks else blocking.rows, side)
            rows //= math.prod(self.size(d) for d in own if d not in self.tiles)
            tiles = [d for d in reversed(own) if d in self.tiles]
            if machine.matrix_rows:  # rows that come from one axis make a plain matrix
                tiles.sort(key=lambda d: self.lengths[d] < rows)
            for d in tiles:
                self.cap(d, _power_below(rows))
                rows //= self.size(d)
                if machine.matrix_rows and rows <= 1:
                    break

    def read_in_strips(self, product: Node, streamed: Sequence[Node], vectors: int, depth: int, width: int) -> None:
        """A few vectors times a matrix sum down its columns. Only a few long rows at once come at full speed."""
        matrix = max((x.shape for x in product.args[:2]), key=elements)
        is_thin = elements(product.op.domain(product)) <= vectors * elements(matrix)
        loads = (x for x in self.accesses if isinstance(x.op, ops.Load) and set(x.shape) >= set(matrix))
        rows = [d for load in loads for last in access(load)[1][-1:] for d in last.shape if d in self.tiles]
        if is_thin and rows and streamed:
            self.cap(rows[0], width)
            self.cap(streamed[0], depth)

    def fit_ragged_axes(self) -> None:
        """Half of a length's last piece is padding. Short rows that gather their elements gain nothing from pieces."""
        for size, loop in self.loops.items():
            if share := share_of_partition(loop.args[0]):
                gathers = any(size in x.shape and not affine(x) for node in self.accesses for x in access(node)[1])
                step = max(_power_below(share // PIECES), self.blocking.alignment)
                is_short = share <= PIECES * self.blocking.alignment and not self.machine.spreads_ops
                self.steps[size] = (
                    1 if gathers and is_short and not self.machine.blocks_in_registers else min(self.steps[size], step)
                )
            elif self.machine.spreads_ops and constant(loop.args[0]) is None:  # its bound may be far too high
                share = _power_below(int(TOLERATED_SHARE * self.blocking.elements) // self.parallel_items())
                self.steps[size] = min(self.steps[size], max(share, self.blocking.scan))

    def shorten_carried_tiles(self) -> None:
        """A loop that only computes on its carried values runs fastest while those stay in the first cache.

        One that runs until its whole tile is done takes only a few vectors, and so does one that goes once through
        a block, a row in each step.
        """
        for loop in (node for node in self.work.nodes if isinstance(node.op, ops.Loop | ops.While) and node.types):
            tiles = [size for size in self.tiles if any(size in type.shape for type in loop.types)]
            inside = (node for region in loop.regions for node in region.nodes if isinstance(node.op, ops.Memory))
            waits_for_all = isinstance(loop.op, ops.While) and not set(tiles).isdisjoint(_lengths(loop.regions[0]))
            counters = loop.free & {own.regions[0].params[0] for own in self.work.nodes if isinstance(own.op, ops.Loop)}
            walks = any(set(tiles) & set(block.shape) and counters <= block.free for block in _walked_blocks(loop))
            if waits_for_all or walks or not any(set(tiles) & set(access_shape(node)) for node in inside):
                most = 2 * VECTOR if walks else PIECES * self.machine.lanes if waits_for_all else self.blocking.carried
                while elements(tuple(tiles), self.steps) > most and self.halve(tiles):
                    self.settled.update(tiles)

    def limits(self) -> dict[Node, int]:
        """The longest step of each loop that the cost model may change. A longer sum would lose digits."""
        settled = self.fixed | self.settled
        free = [size for size, x in self.loops.items() if size not in settled and not share_of_partition(x.args[0])]
        chunks = {size: max(self.steps[size], self.blocking.longest_sum) for size in free if size not in self.tiles}
        return {size: min(self.lengths[size], chunks.get(size, self.lengths[size])) for size in free}

    def balanced(self, steps: Mapping[Node, int]) -> dict[Node, int]:
        """As many tiles, of nearly one size, so that the last is not mostly padding. Masks want them aligned."""
        if not self.machine.near_bytes or has_masks([self.root]):
            return dict(steps)
        found = dict(steps)
        for size in self.tiles:
            length, unit = self.lengths[size], self.blocking.alignment
            if size not in self.fixed and steps[size] > unit and constant(self.loops[size].args[0]) is not None:
                pieces = math.ceil(length / steps[size])
                found[size] = min(steps[size], math.ceil(length / pieces / unit) * unit)
        return found

    def wants_tall_tiles(self, chunks: Sequence[Dim]) -> bool:
        """Whether a taller tile pays by reading a fold's sources less often: they outgrow the caches, or each chunk
        of a long one must be widened or packed."""
        unit = dict.fromkeys(self.tiles, 1)
        sources = [
            x for x in self.accesses if isinstance(x.op, ops.Load) and x.dtype.is_float and set(chunks) & set(x.shape)
        ]
        read = sum(elements(x.shape, unit) for x in sources)
        is_copied = any(
            x.dtype.is_narrow or any(set(chunks) & set(i.shape) for i in access(x)[1][:-2]) for x in sources
        )
        is_long = all(self.lengths[d] >= 16 * self.blocking.rows for d in self.loops if d in chunks)
        pays = self.machine.near_bytes and (read > self.machine.near_bytes or (is_copied and is_long))
        return bool(pays) and not any(self.is_masked(self.loops[d]) for d in self.loops if d in chunks)

    def is_masked(self, loop: Node) -> bool:
        """Whether a mask bounds each row on both sides, so that a tall tile would waste work at its edges."""
        pairs = [node.args for node in candidates(loop.regions[0]) if node.op in (ops.AND, ops.OR)]
        return any(all(len(varying(arg.shape)) > 1 for arg in pair) for pair in pairs)

    def size(self, length: Dim) -> int:
        return elements((length,), self.steps)

    def is_contiguous(self, size: Node) -> bool:
        return any(size in index.shape for node in self.accesses for index in access(node)[1][-1:])

    def has_passing_terms(self, total: Node) -> bool:
        """Whether no value as large as a reduction's terms waits for it, so that vector code need store none."""
        later = (
            node for node in self.work.nodes if node.types and not node.regions and node.shape == total.args[0].shape
        )
        return isinstance(total.op, ops.Reduce) and not self.contractions and total not in postorder(list(later))

    def shrink(self) -> None:
        machine, blocking = self.machine, self.blocking
        reads_count = not self.sides or not machine.near_bytes
        shapes = [access_shape(node) for node in self.accesses if isinstance(node.op, ops.Store) or reads_count]
        shapes += [node.shape for node in self.work.nodes if isinstance(node.op, ops.Combining)]
        terms = [node for node in self.work.nodes if isinstance(node.op, ops.Reduce | ops.Cumulate)]
        passing = list(filter(self.has_passing_terms, terms)) if machine.near_bytes and self.sides else []
        shapes += [node.args[0].shape for node in terms if node not in passing]
        budget = blocking.elements if self.contractions else blocking.elements // 4
        if machine.spreads_ops:  # nothing is cut while no value is larger than the arrays are anyway
            arrays = max((buffer_of(node).size for node in self.accesses), default=0)
            budget = arrays if all(elements(x, self.steps) <= arrays for x in shapes) else blocking.elements
        budgets = {node.args[0].shape: max(machine.near_bytes // 4, budget) for node in passing}
        budgets |= dict.fromkeys(shapes, budget)
        for shape in sorted(budgets, key=elements, reverse=True):
            while elements(shape, self.steps) > budgets[shape] and self.halve([d for d in self.loops if d in shape]):
                pass
        outer = self.parallel_items()
        wanted = 1 if machine.workers == 1 else min(2 * machine.workers, int(self.work.total) // WORTH_A_WORKER)
        shortest = self.shortest_side()
        while outer * math.prod(-(-self.lengths[d] // self.steps[d]) for d in self.tiles) < wanted:
            if not self.halve(self.tiles, shortest):
                break

    def parallel_items(self) -> int:
        loops = (n for n in self.work.nodes if isinstance(n.op, ops.Loop) and control.is_parallel(n))
        return math.prod(max(estimate(n.args[1] - n.args[0]), 1) for n in loops)

    def shortest_side(self) -> int:
        """A matrix unit wastes a short tile. Where a long fold can be split, its parts keep the workers busy."""
        if not self.contractions or not self.machine.matrix_rows:
            return 0
        folds = (size for size, loop in self.loops.items() if isinstance(loop.op, ops.Fold))
        can_split = any(self.lengths[size] >= ENOUGH_ITEMS * self.steps[size] for size in folds)
        return self.blocking.rows if can_split else self.machine.matrix_rows

    def halve(self, sizes: Sequence[Node], shortest_side: int = 0) -> bool:
        def least(size: Node) -> int:
            if size in self.sides and shortest_side:
                return shortest_side
            is_batch = size in self.tiles and size not in self.sides and not self.is_contiguous(size)
            return 1 if is_batch else self.blocking.alignment

        able = [size for size in sizes if size not in self.fixed and self.steps[size] > least(size)]
        if not able:
            return False
        rank = lambda d: (d in self.sides, self.is_contiguous(d), -self.steps[d] * (d in self.sides))  # noqa: E731
        chosen = min(able, key=rank)
        self.steps[chosen] = max(_power_below(self.steps[chosen] - 1), least(chosen))
        return True


def _ways(length: int, preferred: int) -> list[int]:
    """The steps that are worth a try: powers of two near the preferred one, and the whole axis if it is as near."""
    near = [_power_below(preferred) << 3 >> shift for shift in range(6)]
    return sorted({min(step, length) for step in near if step} | {preferred} | ({1} if preferred <= 16 else set()))


def choose_steps(program: Program, scheduler: Scheduler) -> dict[Node, int]:
    """For each sweep and fold, the most elements in one of its chunks."""
    guesses: dict[Node, int] = {}
    found: dict[Node, int] = {}
    limits: dict[Node, int] = {}
    fixed: set[Node] = set()
    repeated = repeated_sums(program, scheduler)
    for effect in program.body.effects:
        statement = _Statement(effect, scheduler, repeated)
        own, most = statement.steps, statement.limits()
        guesses |= statement.balanced(own)
        is_searched = scheduler.machine.near_bytes and most and not scheduler.options.is_strict
        if is_searched and statement.work.total > WORTH_A_SEARCH * scheduler.machine.clock:
            own = better_steps(effect, own, most, scheduler.machine)
        found |= statement.balanced(own)
        limits |= most
        fixed |= statement.fixed - statement.pinned
    steps = {}
    for loop in reversed([node for node in program.body.reached if isinstance(node.op, ops.Chunked)]):
        size, length, usual = loop.regions[0].params[1], loop.args[0], scheduler.blocking.chunk
        kind = "tile" if control.role(loop) is ops.Role.TILE else "chunk"
        ways = [] if size in fixed else _ways(max(estimate(length), 1), guesses.get(size, usual))
        site = Site.at(kind, f"the {kind}s", loop, build.dim(length))
        steps[loop] = scheduler.step(site, loop, found.get(size, usual), ways, max([*ways, limits.get(size, 1)]))
    return steps
