"""Whether a stage suits Mosaic GPU, and what each warpgroup then does. Nothing here needs Mosaic GPU itself.

The stores are cut into groups of 64 rows, one for each warpgroup that multiplies. Every load of more than a scalar
is copied into shared memory, where the loads of one region share a *slot* of a *ring*.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from lowering import build, ops
from lowering.analysis.matrices import is_thin
from lowering.analysis.placement import Block, place
from lowering.analysis.rounding import operand_type
from lowering.analysis.work import elements
from lowering.backends.accelerator.stages import Launch, block_shapes, size, source_of
from lowering.backends.gpu import rules
from lowering.backends.gpu.hopper.boxes import box_of, check_copyable, keeps_order, loaded, passed_as
from lowering.backends.gpu.hopper.functions import supports
from lowering.devices import MATRIX_ROWS, Gpu
from lowering.errors import Unsupported
from lowering.ir.intervals import fits_32_bits
from lowering.ir.nodes import Node, Region, buffer_of, count_uses, postorder
from lowering.ir.shapes import varying
from lowering.ir.types import BF16, BOOL, F16, F32, I32, INDEX, DType, Type
from lowering.ops import control
from lowering.ops.access import access_shape, adds
from lowering.ops.contraction import labels
from lowering.rewriting.cuts import common_rows, some_rows
from lowering.rewriting.pruning import Pruner

_MOST_GROUPS, _MOST_COLUMNS, _DEEPEST_RING = 2, 256, 4
_SWIZZLE_BYTES, _LEAST_SWIZZLE_BYTES = 128, 32
_ALLOCATED = _BARRIERS = 1 << 10
"""Mosaic GPU starts each array in shared memory at a multiple of this."""
_THREADS, _MOST_REGISTERS = 128, 200
"""Of a warpgroup, and of each one's 240. The rest hold operands and addresses."""


def _refuse(why: str, node: Node | None = None) -> Unsupported:
    return Unsupported(why, None if node is None else source_of([node]))


@dataclass(frozen=True)
class Cell:
    """The part of a slot that holds one load."""

    dtype: DType
    lengths: tuple[int, ...]
    copies: int
    """One for each warpgroup, if they load different rows."""
    number: int
    """Tells apart the cells of a slot that are otherwise alike."""

    @property
    def room(self) -> tuple[int, ...]:
        """The lengths that each copy takes. A short vector is padded, so that the next one starts where a copy may."""
        least = rules.COPY_ALIGNMENT // self.dtype.bytes
        return self.lengths if len(self.lengths) > 1 else (max(self.lengths[0], least),)

    @property
    def stride(self) -> int:
        """In bytes, from one copy to the next."""
        return math.prod(self.room) * self.dtype.bytes


@dataclass(eq=False)
class Ring:
    """Serves the regions at one depth of nesting, which never run at the same time."""

    is_reused: bool = False
    """Whether any of them is a loop's."""
    cells: list[Cell] = field(default_factory=list)
    copies: int = 0
    """The most that one of the regions starts."""

    def slots(self, depth: int) -> int:
        return depth if self.is_reused else 1


@dataclass(frozen=True)
class Product:
    """A contraction as the tensor cores take it."""

    dtype: DType
    loads: tuple[Node | None, Node]
    """Of its operands. The left one may be in registers instead."""
    transposes: tuple[bool, bool]
    """Whether each lies in shared memory the other way round from `[rows, sum]` and `[sum, columns]`."""


def _product(node: Node) -> Product:
    (left, right, out), (a, b) = labels(node), map(loaded, node.args[:2])
    dtype, _ = operand_type(node, (BF16, F16), exact=False) or (F32, True)
    if node.dtype is not F32 or dtype is F32:
        raise _refuse("this contraction does not take 16-bit floats", node)
    is_plain = len(left) == len(right) == len(out) == 2 and out[0] in left and out[0] not in right
    if not is_plain or node.shape[0] != MATRIX_ROWS or node.shape[1] not in range(16, _MOST_COLUMNS + 1):
        raise _refuse("this contraction has not the shape of a warpgroup's product", node)
    a = a if a is not None and a.dtype is dtype else None
    if b is None or b.dtype is not dtype or (a is None and left[0] != out[0]):
        raise _refuse("an operand of this contraction is computed, and would have to pass through memory", node)
    turns_left = a is not None and (left[0] != out[0]) != box_of(a).is_transposed
    return Product(dtype, (a, b), (turns_left, (right[1] != out[1]) != box_of(b).is_transposed))


@dataclass(frozen=True)
class Accumulation:
    """A product, and what the tensor cores add it to."""

    result: Node
    product: Node
    total: Node | None = None

    @property
    def operands(self) -> tuple[Node, ...]:
        return (*self.product.args[:2], *([] if self.total is None else [self.total]))


def sum_of(node: Node, uses: Mapping[Node, int]) -> Accumulation | None:
    if isinstance(node.op, ops.Contract):
        return Accumulation(node, node)
    for product, total in (node.args[::-1], node.args) if node.op is ops.ADD else ():
        if isinstance(product.op, ops.Contract) and uses[product] == 1 and total.shape == product.shape == node.shape:
            return Accumulation(node, product, total)
    return None


def _waves_of(body: Block, uses: Mapping[Node, int]) -> list[list[Accumulation]]:
    """Groups of products that can start at once. A body has none if it holds a loop, or lacks the room."""
    if any(step.blocks for step in body.steps):
        return []
    nodes = [step.node for step in body.steps]
    sums = {node: own for node in nodes if (own := sum_of(node, uses)) and own.product in nodes}
    added = {own.product for own in sums.values() if own.total is not None}
    sums = {node: own for node, own in sums.items() if node not in added}
    depths: dict[Node, int] = {}
    for node in nodes:
        operands = sums[node].operands if node in sums else node.args
        depths[node] = max((depths.get(x, 0) for x in operands), default=0) + (node in sums)
    waves = [[own for node, own in sums.items() if depths[node] == k] for k in sorted({depths[node] for node in sums})]
    return waves if waves and _registers(body, waves[0]) <= _MOST_REGISTERS else []


def _registers(body: Block, first: Sequence[Accumulation]) -> int:
    """Of a thread: what the loop carries, the first wave's results, and a block that waits for its own reduction."""
    fresh = [own.result for own in first if own.total is None]
    reduced = (step.node.args[0] for step in body.steps if isinstance(step.node.op, ops.Reduce))
    waiting = max((elements(x.shape) for x in reduced if x.dtype.is_float), default=0)
    return (sum(elements(x.shape) for x in (*body.region.params, *fresh)) + waiting) // _THREADS


class Design:
    """Raises `Unsupported`, with the reason, for a stage that does not suit."""

    def __init__(self, launch: Launch, gpu: Gpu) -> None:
        stores = launch.stage.body.effects
        if launch.exact:
            raise _refuse("it approximates functions, which the precision 'highest' forbids")
        if not all(isinstance(own.op, ops.Store) and (own.op.combine is None or adds(own)) for own in stores):
            raise _refuse("it does more with memory than to store its results at the end")
        self.groups, rest = divmod(common_rows(list(map(access_shape, stores))), MATRIX_ROWS)
        if rest or not 1 <= self.groups <= _MOST_GROUPS:
            raise _refuse("its tile has not 64 or 128 rows")
        self.group = build.param(Type(INDEX), (0, self.groups - 1), "group")
        cut = some_rows(stores, self.group * MATRIX_ROWS, MATRIX_ROWS)
        if cut is None:
            raise _refuse("the rows of its tile depend on each other")
        pruner = Pruner(cut)
        body = build.region((), lambda: pruner.effects(cut))
        self.nodes = list(postorder(body.roots))
        self.outer = frozenset((*launch.stage.coordinates, self.group))
        self.block = place(Region((), body.effects, ()), self.outer)
        self.products = {node: _product(node) for node in self.nodes if isinstance(node.op, ops.Contract)}
        self.counters = {node.regions[0].params[0] for node in self.nodes if isinstance(node.op, ops.Loop)}
        if all(product.free.isdisjoint(self.counters) for product in self.products):
            raise _refuse("it has no loop over products")
        for node in self.nodes:
            self.check(node)
        if max(Counter(map(buffer_of, body.effects)).values()) > 1:
            raise _refuse("it stores twice to one buffer")
        self.uses = count_uses(self.block.region)
        self.waves = {body: _waves_of(body, self.uses) for step in self.block.walk() for body in step.blocks}
        self.takes_turns = self.groups > 1 and any(len(own) > 1 for own in self.waves.values())
        self.rings: list[Ring] = []
        self.ring_of: dict[Block, Ring] = {}
        self.cells: dict[Block, dict[Node, Cell]] = {}
        self.lay_out(self.block, 0)
        self.depth = self.deepest(gpu)
        for node, product in self.products.items():
            terms = elements(node.args[0].shape) // MATRIX_ROWS
            if terms * product.dtype.bytes % self.swizzle:
                raise _refuse("this contraction has too short a sum", node)
        for load, cell in (pair for cells in self.cells.values() for pair in cells.items()):
            swizzle = self.swizzle if len(cell.lengths) > 1 else 0
            rules.check_copy(load, cell.lengths, cell.dtype.bytes, cell.stride, swizzle)

    def check(self, node: Node) -> None:
        shapes = block_shapes(node)
        if any(len(varying(shape)) > 2 for shape in shapes):
            raise _refuse("this block has more than two axes", node)
        if not node.regions and node.types and not self.can_hold(node):
            raise _refuse(f"it cannot hold this {node.dtype}", node)
        if not self.can_run(node):
            raise _refuse(f"it has no form for this {node.op}", node)
        if isinstance(node.op, ops.Elementwise | ops.Broadcast | ops.Store) and len(varying(shapes[0])) == 2:
            columns = (arg for arg in node.args if varying(arg.shape) == varying(shapes[0])[1:])
            if any(isinstance(own.op, ops.Reduce | ops.Result | ops.Param) and own.rank for own in postorder(columns)):
                raise _refuse("a vector along the columns of this block is computed from another block", node)

    def can_hold(self, node: Node) -> bool:
        if node.dtype is BOOL:
            return is_thin(node) or not isinstance(node.op, ops.Load | ops.Param | ops.Result)
        return node.dtype in (F32, BF16, F16, I32) or (node.dtype is INDEX and fits_32_bits(node))

    def can_run(self, node: Node) -> bool:
        match node.op:
            case ops.Elementwise():
                return supports(node)
            case ops.View():
                return keeps_order(node)
            case ops.Reduce():
                is_by_row = list(node.op.axes) == varying(node.args[0].shape)[1:]
                return is_by_row and node.dtype in (F32, BOOL) and node.op.combine is not ops.MUL
            case ops.Loop():
                return all(self.is_known_to_all(end) and self.group not in end.free for end in control.head(node))
            case ops.Load() | ops.Store():
                box = box_of(node)
                is_hidden = isinstance(node.op, ops.Store) and bool(box.mask) and not adds(node)
                return all(self.is_known_to_all(index.base) for index in box.indices) and not is_hidden
        return isinstance(node.op, ops.Const | ops.Param | ops.Result | ops.Span | ops.Broadcast | ops.Contract)

    def is_known_to_all(self, scalar: Node) -> bool:
        """Whether the warpgroup that copies can compute it too. That one sees no block and no carried value."""
        parts = postorder([scalar])
        is_simple = all(not part.regions and not varying(part.shape) for part in parts)
        return is_simple and scalar.free <= self.outer | self.counters

    def copied(self, block: Block) -> Iterator[Node]:
        return (step.node for step in block.steps if isinstance(step.node.op, ops.Load) and varying(step.node.shape))

    def lay_out(self, block: Block, level: int) -> None:
        cells: dict[Node, Cell] = {}
        for load in self.copied(block):
            check_copyable(box_of(load))
            kind = passed_as(load.dtype), box_of(load).lengths, self.groups if self.group in load.free else 1
            cells[load] = Cell(*kind, sum((own.dtype, own.lengths, own.copies) == kind for own in cells.values()))
        if cells:
            self.rings += [Ring()] * (level == len(self.rings))
            ring = self.ring_of[block] = self.rings[level]
            ring.is_reused |= block is not self.block
            ring.cells += [cell for cell in cells.values() if cell not in ring.cells]
            ring.copies = max(ring.copies, sum(cell.copies for cell in cells.values()))
            self.cells[block] = cells
        for step in block.steps:
            for inner in step.blocks:
                self.lay_out(inner, level + bool(cells))

    def shared_memory(self, depth: int) -> int:
        cells = (own.stride * own.copies * ring.slots(depth) for ring in self.rings for own in ring.cells)
        return sum(-(-own // _ALLOCATED) * _ALLOCATED for own in cells) + _BARRIERS

    def deepest(self, gpu: Gpu) -> int:
        """With fewer than two slots, no copy would run beside a product."""
        for depth in range(_DEEPEST_RING, 1, -1):
            if self.shared_memory(depth) <= gpu.shared_memory:
                return depth
        raise _refuse(f"it would need {size(self.shared_memory(2))} of shared memory")

    @property
    def swizzle(self) -> int:
        """The bytes in a row of a tile. All operands must agree, and an array that it does not divide is padded."""
        loads = [load for cells in self.cells.values() for load in cells if not is_thin(load)]
        blocks = (box_of(load).lengths[-1] * load.dtype.bytes for load in loads)
        arrays = (-(-buffer_of(load).shape[-1] * load.dtype.bytes // _LEAST_SWIZZLE_BYTES) for load in loads)
        return math.gcd(_SWIZZLE_BYTES, *blocks, *(length * _LEAST_SWIZZLE_BYTES for length in arrays))
