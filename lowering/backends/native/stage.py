"""Emits one stage as an LLVM function: its control flow, its scratch memory, and its nests in order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import numpy as np

from lowering import ops
from lowering.analysis.lengths import proved_bound
from lowering.analysis.placement import Block, Stage, place
from lowering.backends.native import copies, prefetch
from lowering.backends.native.denormals import call_without_flushing
from lowering.backends.native.fusion import Fusion, Item, LoopNest, Scope, StoredValue
from lowering.backends.native.groups import Group, grouped
from lowering.backends.native.lanes import can_be_copied, choose_copies, choose_lanes
from lowering.backends.native.llvm import STAGE_PARAMETERS, LlvmFunction, Register, constant, register_element
from lowering.backends.native.memory import NOWHERE, RESERVED, SCRATCH, buffer_pointer
from lowering.backends.native.nests import Finish, Nests
from lowering.backends.native.ordering import put_in_order
from lowering.backends.native.passes.slots import in_scratch
from lowering.backends.native.points import Point, Storage
from lowering.backends.native.reader import Lead, Reader
from lowering.backends.native.running import Running
from lowering.backends.native.scratch import Scratch, reads_in_place
from lowering.backends.native.shared_loops import SharedLoops
from lowering.backends.native.sums import Sum
from lowering.backends.native.transfers import Transfers
from lowering.cpus import Cpu
from lowering.ir.nodes import Node, Program, buffer_of, buffers, postorder
from lowering.ir.types import I64, Buffer
from lowering.machine import LINE
from lowering.ops import control
from lowering.schedule.features import inventories
from lowering.schedule.trips import Trips
from lowering.scoping import assigned
from lowering.thresholds import ENOUGH_ITEMS, LARGE_BLOCK, LONG_AXIS

COUNTER = Buffer("counter", I64, ())


@dataclass(frozen=True)
class StageCode:
    text: str
    scratch_bytes: int
    reads: tuple[Buffer, ...]
    """They follow a scalar for each dynamic length. In a loop of stages, the last of them holds that loop's counter."""
    writes: tuple[Buffer, ...]
    is_even: bool
    """Whether every item takes about as long."""


class _Emitter:
    def __init__(self, reader: Reader, fusion: Fusion, counters: list[Node], transfers: Transfers) -> None:
        self.reader, self.f, self.nests = reader, reader.f, Nests(reader)
        self.fusion = fusion
        self.transfers = transfers
        self.copies = transfers.copies if transfers.is_stated else choose_copies(self.fusion, reader.cpu)
        self.scratch = Scratch(self.f, reader.cpu)
        self.homes = self.scratch.homes
        self.results: dict[Node, list[Register | Storage]] = {}
        self.counters = counters
        """Of the open loops that have several turns, outermost first."""
        self.passes: Sequence[Sequence[LoopNest]] = ()
        """The nests of the open block, by the loops that they share."""
        self.streams: dict[LoopNest, list[prefetch.Stream]] = {}
        self.shared: set[Buffer] = set()
        """The buffers that no nest fetches ahead for itself: contractions do, or they lie in the scratch."""

    def fetching_ahead(self, leads: Mapping[Node, Sequence[Lead]]) -> AbstractContextManager[None]:
        def is_wanted(lead: Lead) -> bool:
            return buffer_of(lead.access).home not in self.shared and self.transfers.prefetches(lead.access)

        return assigned(self.reader, ahead={x: list(filter(is_wanted, own)) for x, own in leads.items()})

    def leads(self, nest: LoopNest, cut: tuple[int, int] | None) -> dict[Node, list[Lead]]:
        return prefetch.Fetcher(self.reader.cpu, self.counters, self.passes).leads(nest, cut)

    def run(self, nest: LoopNest, finish: Finish) -> None:
        total = None if nest.summed is None else Sum(self.nests, nest, nest.summed, self.nests.lanes(nest))
        cut = total.cuts[-1] if total and total.cuts else None
        with self.reader.nested(), self.fetching_ahead(self.leads(nest, cut)):
            if total is None:
                self.nests.elementwise(nest, finish)
            else:
                total.emit(self.streams.get(nest, ()), finish)

    def run_group(self, group: Group) -> None:
        nests, homes, leads = group.nests, {}, dict[Node, list[Lead]]()
        for nest in nests:
            if nest.out and (nest.node in self.copies or any(own not in nests for own, _ in nest.out.readers)):
                homes[nest] = self.scratch.home(nest, nest.out)
        loops = SharedLoops(self.nests, group, homes, partial(self.scratch.allocate, may_be_local=True))
        for nest in nests:
            leads |= self.leads(nest, loops.row_cut(nest))
        with self.reader.nested(), self.fetching_ahead(leads):
            loops.emit()
        for nest, value in (homes | loops.scalars).items():
            self.bind(nest.node, value)
        for nest in homes:
            assert nest.out is not None
            self.copy(nest.node, nest.out)

    def place_slot(self, buffer: Buffer, coordinates: Sequence[Node]) -> None:
        """The buffer is taken to start where this item's slot of it falls into the scratch. That is zeros at first."""
        reader = self.reader
        sizes = [math.prod(buffer.shape[k:]) * buffer.dtype.bytes for k in range(len(coordinates) + 1)]
        slot = reader.pointer(SCRATCH, "i8", (), self.scratch.reserve(sizes[-1]))
        self.f.call("llvm.memset.p0.i64", [slot, constant(0, "i8"), constant(sizes[-1]), constant(False, "i1")])
        earlier = tuple((reader.scalars[own], -size) for own, size in zip(coordinates, sizes[1:]))
        reader.pointers[buffer] = reader.pointer(slot, "i8", earlier, 0)
        self.shared.add(buffer)

    def fill(self, nest: LoopNest, storage: Storage) -> None:
        self.run(nest, lambda point: self.reader.keep(storage, point, self.reader.read(nest.node, point)))

    def scalar(self, node: Node) -> Register:
        with self.reader.nested():
            return self.reader.resized(self.reader.read(node, Point()), register_element(node.dtype))

    def step(self, item: Item) -> None:
        reader, node = self.reader, item.node
        if item.inner:
            self.results[node] = self.control(item)
        elif isinstance(node.op, ops.Result):
            self.bind(node, self.results[node.args[0]][node.op.index])
            if item.tensor is not None:
                self.copy(node, item.tensor)
        elif isinstance(node.op, ops.Store | ops.Put) and item.nests:
            if item.in_place:
                reader.stored[node] = reader.places(node.args[0])
            elif item.tensor is not None:
                self.keep(item, item.tensor)
            self.run(item.nests[-1], lambda point: reader.store(node, point))
        elif not node.rank and item.nests:
            self.run(item.nests[0], lambda point: self.bind(node, reader.read(node, point)))
        elif not node.rank:
            reader.scalars[node] = self.scalar(node)
        elif item.tensor is not None:
            self.keep(item, item.tensor)

    def bind(self, node: Node, value: Register | Storage) -> None:
        if isinstance(value, Register):
            self.reader.scalars[node] = value
        else:
            self.reader.stored[node] = [value]

    def keep(self, item: Item, tensor: StoredValue) -> None:
        node = item.node
        if not tensor.is_buffer:
            nest = item.nests[0]
            home = self.scratch.home(nest, tensor)
            if isinstance(node.op, ops.Cumulate):
                Running(self.nests, nest, partial(self.scratch.allocate, may_be_local=True)).alone(home)
            elif isinstance(node.op, ops.Ordering) and node not in self.reader.stored:
                put_in_order(self.nests, nest, home, self.scratch.allocate)
            elif nest.source is not None and nest.source.lane not in (None, home.lane):
                self.copy_into(home, nest.source.node, nest.source)
            else:
                self.fill(nest, home)
            self.bind(node, home)
        self.copy(node, tensor)

    def copy(self, node: Node, tensor: StoredValue) -> None:
        places = [] if tensor.is_buffer else [self.homes[tensor]]
        wanted = self.copies.get(node, set()) if can_be_copied(tensor) else set()
        for lane in sorted(wanted.difference(own.lane for own in places)):
            self.transfers.copies.setdefault(node, set()).add(lane)
            places.append(self.scratch.allocate(node, lane))
            self.copy_into(places[-1], node, tensor)
        if places:
            self.reader.stored[node] = places

    def copy_into(self, target: Storage, node: Node, tensor: StoredValue) -> None:
        cpu = self.reader.cpu
        lead = prefetch.later_turn(node, self.counters, cpu) if prefetch.is_streamed(tensor, cpu) else None
        with self.fetching_ahead({node: [lead] if lead else []}):
            copies.copy(self.nests, node, tensor.lane, target)

    def assign(self, nests: Sequence[LoopNest]) -> None:
        """Each value goes to its slot only when no other still needs what the slot holds."""
        reader, slots = self.reader, {nest: self.homes[nest.out] for nest in nests if nest.out}
        pending = [nest for nest in nests if reader.places(nest.node)[:1] != [slots[nest]]]
        parked: list[tuple[LoopNest, Storage]] = []

        def is_clear(nest: LoopNest) -> bool:
            reads = ((own, dims) for own in pending for x, dims in own.reads if self.homes.get(x) == slots[nest])
            return all(own is nest and reads_in_place(nest, dims) for own, dims in reads)

        while pending:
            nest = next(filter(is_clear, pending), None) or min(pending, key=lambda own: math.prod(own.shape))
            target = slots[nest]
            if not is_clear(nest):
                assert nest.out is not None
                parked.append((nest, target := self.scratch.allocate(nest.out.node, target.lane)))
            self.fill(nest, target)
            pending.remove(nest)
        for nest, storage in parked:
            shape, home = nest.shape[: nest.outer_rank], slots[nest]
            self.nests.each(shape, home.lane, lambda point: reader.keep(home, point, reader.fetch(storage, point)))

    def block(self, scope: Scope, args: Sequence[Register | Storage]) -> list[Register]:
        """Gives the scalar results; the others are left in their slots."""
        scalars, stored = self.reader.scalars.new_child(), self.reader.stored.new_child()
        with assigned(self.reader, scalars=scalars, stored=stored), assigned(self.scratch, top=self.scratch.top):
            for param, arg in zip(scope.block.region.params, args):
                self.bind(param, arg)
            steps = list(grouped(scope.items, self.copies))
            with assigned(self, passes=[step.nests for step in steps]):
                for step in steps:
                    self.run_group(step) if isinstance(step, Group) else self.step(step)
            results = [self.scalar(result) for result in scope.block.region.results if not result.rank]
            self.assign(scope.exits)
        return results

    def destination(self, item: Item, slot: StoredValue) -> Storage | None:
        """Where a branch's result will be copied next, if it can go there at once."""
        if not isinstance(item.node.op, ops.If) or len(slot.readers) != 1:
            return None
        ((nest, _),) = slot.readers
        is_copied = nest in item.scope.exits and isinstance(nest.node.op, ops.Result)
        if not is_copied or nest.out is None or nest.out.lane != slot.lane:
            return None
        target, end = self.homes[nest.out], item.inner[-1].end
        sharing = [tensor for tensor, home in self.homes.items() if home is target]
        return None if any(end < own.time <= nest.time for tensor in sharing for own, _ in tensor.readers) else target

    def share_streams(self, body: Block) -> None:
        """The contractions of each branch of an innermost loop take turns at prefetching."""
        if any(isinstance(step.node.op, ops.Loop | ops.While) for step in body.walk()):
            return
        possible = prefetch.streams(body, self.reader.cpu.second_cache)
        for block in (body, *(inner for step in body.walk() for inner in step.blocks)):
            nests = [nest for nest in self.fusion.nests if nest.block is block and nest.contracts]
            own = [stream for stream in possible if nests and self.transfers.prefetches(stream.access)]
            self.shared.update(stream.buffer for stream in own)
            self.streams.update((nest, own[k :: len(nests)]) for k, nest in enumerate(reversed(nests)))

    def control(self, item: Item) -> list[Register | Storage]:
        node, slots, first, second = item.node, item.slots, item.inner[0], item.inner[-1]
        for slot in filter(None, slots):
            self.homes[slot] = self.destination(item, slot) or self.scratch.allocate(
                slot.node, slot.lane, may_be_local=True
            )
        self.assign(item.nests)

        def mixed(scalars: Sequence[Register]) -> list[Register | Storage]:
            values = iter(scalars)
            return [next(values) if slot is None else self.homes[slot] for slot in slots]

        head = [self.scalar(arg) for arg in control.head(node)]
        start = [self.scalar(value) for value in control.initial(node) if not value.rank]
        if isinstance(node.op, ops.If):
            return mixed(self.f.branch(head[0], lambda: self.block(first, ()), lambda: self.block(second, ())))
        if isinstance(node.op, ops.While):
            test, body = (lambda x: self.block(first, mixed(x))[0]), (lambda x: self.block(second, mixed(x)))
            return mixed(self.f.repeat(start, test, body))
        if proved_bound(control.length(node)) > 1:
            self.share_streams(first.block)
        self.counters.append(node.regions[0].params[0])
        last = self.f.count(head[0], head[1], 1, start, lambda i, x: self.block(first, [i, *mixed(x)]))
        self.counters.pop()
        return mixed(last)


def _is_even(stage: Stage) -> bool:
    inner = frozenset([own for own, length in zip(stage.coordinates, stage.grid) if length > 1][1:])

    def varies(node: Node) -> bool:
        if isinstance(node.op, ops.If):
            return bool(node.op.blocks)
        if isinstance(node.op, ops.Loop):
            # The idle items past a dynamic length are spread over all shares, unless it is the outermost.
            length = control.length(node)
            return bool(length.free) and not (proved_bound(length) == 1 and length.free <= inner)
        return isinstance(node.op, ops.While)

    return not any(map(varies, postorder(stage.body.roots)))


def _in_ends(stage: Stage) -> set[Node]:
    """The counters with which a loop's end moves. A loop of one turn only guards an item past a dynamic length."""
    loops = [node for node in postorder(stage.body.roots) if isinstance(node.op, ops.Loop)]
    guards = {x.regions[0].params[0]: x.args[0].free for x in loops if proved_bound(control.length(x)) == 1}
    ends = (x.args[1] for x in loops if x.regions[0].params[0] not in guards and not buffers(x.args[1:2]))
    return {own for end in ends for counter in end.free for own in guards.get(counter, [counter])}


def _coordinates(f: LlvmFunction, stage: Stage, number: Register) -> Iterator[tuple[Node, Register]]:
    """Where a loop's end moves with a coordinate, its last values usually take longest, and so come first."""
    growing = _in_ends(stage)
    for position, (coordinate, length) in reversed(list(enumerate(zip(stage.coordinates, stage.grid)))):
        value = f.binary("urem", number, length) if position else number
        number = f.binary("udiv", number, length)
        yield coordinate, f.binary("sub", constant(length - 1), value) if coordinate in growing else value


def _mean_trips(stage: Stage) -> dict[Node, float]:
    (inventory,) = inventories(stage.loops[:1])
    trips = Trips([*inventory.inside.nest, *inventory.loops], {})
    return {turn.loop: np.mean(trips.trips(turn)) for turn in inventory.loops}


def generate(
    stage: Stage, plan: Program, cpu: Cpu, transfers: Transfers, keeps_denormals: bool, scores: set[Node]
) -> tuple[int, StageCode]:
    """The number of items, and their code.

    The `scores` are the sums in exponents. Added in order, they get the same bits in blocks of any shape.
    """
    local, stored = in_scratch(plan, stage), buffers(stage.body.roots, ops.Store)
    writes = tuple(buffer for buffer in stored if buffer not in local)
    reads = tuple(dict.fromkeys(x.home for x in buffers(stage.body.roots) if x.home not in (*stored, *local)))
    counters = stage.repeat.regions[0].params if stage.repeat is not None else ()
    reads += (COUNTER,) * len(counters)
    f = LlvmFunction(f"internal void @body{STAGE_PARAMETERS} noinline") if keeps_denormals else LlvmFunction()
    f.line(f"{NOWHERE.text} = alloca [{RESERVED} x i8], align {LINE}")
    pointers = {buffer: buffer_pointer(f, k) for k, buffer in enumerate(reads + writes, len(plan.buckets))}
    reader = Reader(f, cpu, pointers)
    for position, symbol in enumerate(plan.buckets):
        reader.lengths[symbol] = f.op(f"load i64, {buffer_pointer(f, position)}", "i64")
    for counter in counters:
        reader.scalars[counter] = f.op(f"load i64, {pointers[COUNTER]}", "i64")
    fusion = Fusion(place(stage.body, frozenset((*stage.coordinates, *counters))), _mean_trips(stage))
    for nest in fusion.nests:
        nest.sums_scores = nest.summed in scores
    choose_lanes(fusion, cpu, plan.scores_in_order)
    moving = [coordinate for coordinate, length in zip(stage.coordinates, stage.grid) if length > 1]
    emitter = _Emitter(reader, fusion, moving, transfers)

    def point(number: Register, *_: object) -> None:
        reader.scalars.update(_coordinates(f, stage, number))
        for buffer in local:
            emitter.place_slot(buffer, moving)
        emitter.block(fusion.body, [reader.scalars[stage.coordinates[-1]]])

    # A call takes as long as a short row does, so an item takes several of those.
    points, is_light = math.prod(stage.grid), sum(x.points * x.frequency for x in fusion.nests) < LARGE_BLOCK
    run, item = min(max(points // LONG_AXIS, 1), ENOUGH_ITEMS) if is_light else 1, Register("%item", "i64")
    if run > 1:
        first = f.binary("mul", item, run)
        f.count(first, f.intrinsic("smin", f.binary("add", first, run), points), 1, [], point)
    else:
        point(item)
    if keeps_denormals:
        f.line("ret void")
        f.define(f"void @stage{STAGE_PARAMETERS}")
        call_without_flushing(f, "@body", cpu)
    f.line("ret void")
    return -(-points // run), StageCode(f.text(), emitter.scratch.peak + RESERVED, reads, writes, _is_even(stage))
