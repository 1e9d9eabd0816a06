"""Let two buffers take turns, where the steps of a stencil overwrite what they read.

    for i in range(n):                    spare[border] = u[border]
      u[1:-1] = f(u[:-2], u[2:])    ->    for k in range(n // 2):
                                            spare[1:-1] = f(u[:-2], u[2:])
                                            u[1:-1] = f(spare[:-2], spare[2:])
                                          if n is odd: one more step, and u[1:-1] = spare[1:-1]

A store that *flips* goes to the buffer's other home, which is the current one from then on. The old contents stay as
they were, so a load of them can wait for the store that needs it, and be cut with that store.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

from lowering import build, ops
from lowering.analysis.work import elements
from lowering.ir.nodes import Node, Program, Region, buffer_of, buffers, constant, finished_reads, postorder
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.ir.types import Buffer
from lowering.ops.access import access, access_shape
from lowering.rewriting.cuts import stores_of
from lowering.rewriting.materialise import Materialiser
from lowering.rewriting.slicing import fused_take
from lowering.simplify.linear import affine
from lowering.thresholds import WORTH_A_WORKER

Box: TypeAlias = tuple[range, ...]


def _box(store: Node) -> Box | None:
    """What a store overwrites, if that is a box which fills most of a large buffer."""
    if not isinstance(store.op, ops.Store) or store.op.combine is not None or constant(store.args[1]) is not True:
        return None
    buffer, shape, box = buffer_of(store), access_shape(store), []
    if buffer.symbols or len(shape) != len(buffer.shape):
        return None
    for axis, (index, length, whole) in enumerate(zip(access(store)[1], shape, buffer.shape)):
        pattern = affine(index)
        if pattern is None or pattern.base.terms or pattern.steps != ({} if length == 1 else {axis: 1}):
            return None
        if not isinstance(length, int) or not 0 <= pattern.base.offset <= whole - length:
            return None
        box.append(range(pattern.base.offset, pattern.base.offset + length))
    # Each element is loaded and stored.
    return tuple(box) if 2 * elements(shape) >= max(WORTH_A_WORKER, buffer.size + 1) else None


def _borders(box: Box, shape: Sequence[int]) -> list[Box]:
    """The rest of a buffer."""
    sides = ((k, side) for k, own in enumerate(box) for side in (range(own.start), range(own.stop, shape[k])))
    return [(*box[:k], side, *map(range, shape[k + 1 :])) for k, side in sides if side]


def _copy(source: Buffer, target: Buffer, box: Box) -> None:
    indices = [x + own.start for x, own in zip(build.coordinates(tuple(map(len, box))), box)]
    build.store(target, indices, build.load(source, indices))


def _is_moved(load: Node, store: Node) -> bool:
    """Whether an element of the load may go to another place than its own."""
    steps = postorder(store.args[:1], within=lambda node: load in node.free and node is not load)
    return access(load)[1] != access(store)[1] or not all(isinstance(node.op, ops.Elementwise) for node in steps)


class _Step:
    """Which of a region's loads can wait, and which stores must flip for them. The `fixed` buffers stay at home."""

    def __init__(self, region: Region, fixed: set[Buffer]) -> None:
        self.region = region
        self.waiting: set[Node] = set()
        self.flips: dict[Node, Box] = {}
        effects = region.effects
        boxes = {effect: box for effect in effects if (box := _box(effect)) and buffer_of(effect) not in fixed}
        for position, load in enumerate(effects if boxes else ()):
            if not isinstance(load.op, ops.Load) or not load.rank or any(own.effect for own in load.free - {load}):
                continue
            users = [root for root in region.roots if root is not load and load in root.free]
            if not users or load in region.results or not all(user in boxes for user in users):
                continue
            steps = postorder([x for user in users for x in user.args], within=lambda node: load in node.free)
            if any(node.op.is_heavy or node.regions or (node.effect and node is not load) for node in steps):
                continue
            between = stores_of(effects[position : effects.index(users[-1]) + 1])
            writes = [store for store in between if buffer_of(store) is buffer_of(load)]
            if len(writes) <= 1 and all(store in boxes for store in writes):
                self.waiting.add(load)
                self.flips |= {own: boxes[own] for own in writes if own is not users[-1] or _is_moved(load, own)}

    @property
    def comes_back(self) -> bool:
        """Whether every buffer ends in the home in which it began."""
        return all(count % 2 == 0 for count in Counter(map(buffer_of, self.flips)).values())

    def steady_boxes(self) -> dict[Buffer, Box]:
        """For the buffers whose borders no store changes."""
        stores = stores_of(self.region.effects)
        own = ((buffer_of(flip), box) for flip, box in self.flips.items())
        return {x: box for x, box in own if all(self.flips.get(s) == box for s in stores if buffer_of(s) is x)}


class _Swapper(Materialiser):
    def __init__(self, top: _Step, loops: dict[Node, _Step]) -> None:
        super().__init__()
        self.loops, self.steps = loops, {step.region: step for step in (top, *loops.values())}
        self.homes: dict[Buffer, tuple[Buffer, Buffer]] = {}
        """The current one, and the other."""
        self.differences: dict[Buffer, Box] = {}
        """If there is one, the two homes agree outside it."""
        self.pending: dict[Buffer, Buffer] = {}
        """A load that waits is a pure one meanwhile, from another name of a home."""

    def homes_of(self, buffer: Buffer) -> tuple[Buffer, Buffer]:
        if buffer not in self.homes:
            self.homes[buffer] = buffer, self.temporary(buffer.name, buffer.dtype, buffer.shape)
        return self.homes[buffer]

    def current(self, buffer: Buffer) -> Buffer:
        return self.homes[buffer][0] if buffer in self.homes else buffer

    def share_borders(self, buffer: Buffer, box: Box) -> None:
        if self.differences.get(buffer) != box:
            for border in _borders(box, buffer.shape):
                _copy(*self.homes_of(buffer), border)
            self.differences[buffer] = box

    def settle(self, homes: dict[Buffer, Buffer]) -> None:
        for buffer, home in homes.items():
            if self.current(buffer) is not home:
                _copy(self.current(buffer), home, self.differences.get(buffer, tuple(map(range, buffer.shape))))
                self.homes[buffer] = self.homes[buffer][::-1]

    def effects(self, region: Region) -> None:
        self.entered.update(region.effects)
        step = self.steps.get(region)
        for position, effect in enumerate(region.effects):
            with build.setting(source=effect.source):
                if effect in self.loops:
                    self.memo[effect] = self.in_pairs(effect)
                elif step and step.flips and effect in step.waiting:
                    name = (home := self.current(buffer_of(effect))).finished()
                    self.pending[name], self.memo[effect] = home, build.emit(ops.Load(name), *self.all(effect.args))
                elif step and effect in step.flips:
                    is_last = region is self.top and buffer_of(effect) not in buffers(region.effects[position + 1 :])
                    self.flip(effect, step.flips[effect], is_last)
                else:
                    self.lookup(effect)
        if region is self.top:
            self.settle({buffer: buffer for buffer in self.homes})

    def flip(self, store: Node, box: Box, is_last: bool) -> None:
        """After the last flip of all, a spare gives back only the box."""
        buffer = buffer_of(store)
        if not is_last or self.current(buffer) is not buffer:
            self.share_borders(buffer, box)
        self.homes[buffer] = self.homes_of(buffer)[::-1]
        self.lookup(store)
        self.differences[buffer] = box

    def in_pairs(self, loop: Node) -> Sequence[Node]:
        step, (begin, end, *initial) = self.loops[loop], self.all(loop.args)
        steady = step.steady_boxes()
        for buffer, box in steady.items():
            self.share_borders(buffer, box)
        changing = set(buffers([loop], ops.Store)).difference(steady)
        homes = {buffer_of(flip): self.current(buffer_of(flip)) for flip in step.flips}

        def forget() -> None:
            self.differences = {buffer: box for buffer, box in self.differences.items() if buffer not in changing}

        def run(first: Node, count: int, turns: Node, values: Sequence[Node]) -> Sequence[Node]:
            def body(turn: Node, *carried: Node) -> Sequence[Node]:
                for k in range(count):
                    carried = tuple(self.inline(step.region, [first + count * turn + k, *carried]))
                self.settle(homes)
                return carried

            forget()
            results = build.loop(0, turns, values, body)
            forget()
            return results

        if step.comes_back:
            return run(begin, 1, end - begin, initial)
        trips = build.maximum(end - begin, 0)
        return run(begin + trips // 2 * 2, 1, trips % 2, run(begin, 2, trips // 2, initial))

    def loaded(self, args: Sequence[Node]) -> list[Node]:
        """The loads that waited for these values take place now."""

        def rule(new: Rewriter, node: Node) -> Node | None:
            if isinstance(node.op, ops.Load) and node.op.buffer in self.pending:
                return build.emit(ops.Load(self.pending[node.op.buffer]), *new.all(node.args))
            return None if self.waits(node) else node

        return ByRule(rule).all(args)

    def waits(self, node: Node) -> bool:
        return not self.pending.keys().isdisjoint(buffers([node]))

    def visit(self, node: Node) -> Node:
        if isinstance(node.op, ops.Memory) and node.effect:
            assert node.origin is not None
            args, buffer = self.loaded(self.all(node.args)), node.op.buffer
            if isinstance(node.op, ops.Store):
                self.differences.pop(buffer, None)
            node.origin.is_idle = True  # it has several copies, each an access of its own
            return build.emit(node.op.moved_to(self.current(buffer)), *args)
        new = super().visit(node)
        inner = new.args[0] if isinstance(new.op, ops.Broadcast) else new
        is_fused = isinstance(inner.op, ops.Take) and self.waits(inner)
        return build.broadcast(fused_take(inner), new.shape) if is_fused else new


def swap_buffers(program: Program) -> Program:
    fixed = finished_reads(program.body.roots)
    ordered = (x for x in program.body.effects if isinstance(x.op, ops.Loop) and not x.op.parallel)
    loops = {loop: step for loop in ordered if (step := _Step(loop.regions[0], fixed)).flips}
    top = _Step(program.body, fixed)
    if not loops and not top.flips:
        return program
    swapper = _Swapper(top, loops)
    swapped = swapper.program(program)
    spares = (home for buffer, homes in swapper.homes.items() for home in homes if home is not buffer)
    return dataclasses.replace(swapped, filled=(*swapped.filled, *spares))
