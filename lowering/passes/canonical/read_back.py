"""Let a kernel that reads what it wrote be cut like one that does not.

A load of writable memory is an effect, and stays where it is, whole. Three rewrites remove the need for that.

    y[:] = f(x); t = y[:]; y[:] = t + 1      ->      y[:] = f(x) + 1            a load sees the store before it
    cache[n] = x; out[:] = g(cache[:])       ->      ... g(cache_done[:])       nothing writes the buffer later
    u[1:] = u[1:] - u[:-1]                   ->      t[:] = u[1:] - u[:-1]      pieces would read each other's results
                                                     u[1:] = t[:]
"""

from __future__ import annotations

from lowering import build, ops
from lowering.analysis.verifier import is_inside
from lowering.analysis.work import elements, is_light
from lowering.ir.nodes import Node, Program, Region, buffer_of, constant
from lowering.ir.shapes import joint_shape, varying
from lowering.ir.types import Buffer
from lowering.ops.access import access, access_shape
from lowering.ops.dynamic import is_fixed, true_shape
from lowering.rewriting.cuts import stores_of
from lowering.rewriting.materialise import Materialiser
from lowering.rewriting.nests import nodes_with, statements
from lowering.simplify.linear import affine
from lowering.thresholds import WORTH_A_WORKER


def _is_plain(store: Node) -> bool:
    """Whether it overwrites every element that it names, each once and within bounds."""
    valid, indices = access(store)
    patterns = [affine(index) for index in indices]
    axes = [axis for pattern in patterns if pattern and len(pattern.steps) == 1 for axis in pattern.steps]
    is_whole = sorted(axes) == varying(access_shape(store)) and None not in patterns and constant(valid) is True
    is_whole = is_whole and joint_shape(index.shape for index in indices) == access_shape(store)
    return store.op == ops.Store(buffer_of(store)) and is_whole and is_inside(indices, true_shape(buffer_of(store)))


def _touched(effect: Node) -> set[Buffer]:
    own = (node for node, _ in statements(Region((), (effect,), ())))
    return {node.op.buffer for node in own if isinstance(node.op, ops.Memory)}


def _forwarded(region: Region) -> tuple[dict[Node, Node], set[Node]]:
    """The loads that see just what a store wrote, and the stores that are overwritten before anything else reads."""
    seen, dead, last = {}, set(), dict[Buffer, Node]()
    for effect in region.effects:
        store = last.get(buffer_of(effect)) if isinstance(effect.op, ops.Memory) else None
        is_same = store is not None and access(store) == access(effect)
        if store is not None and is_same and isinstance(effect.op, ops.Load):
            seen[effect] = store
            continue
        for buffer in _touched(effect):
            last.pop(buffer, None)
        if isinstance(effect.op, ops.Store) and _is_plain(effect):
            last[effect.op.buffer] = effect
            dead.update([store] if store is not None and is_same else [])
    # A value that is also stored for good would be computed twice.
    return {load: store for load, store in seen.items() if store in dead or is_light(store.args[0])}, dead


def _overlaps(store: Node) -> bool:
    """Whether a large store reads its own buffer at other places than it writes."""
    reads = (node for node in store.free if isinstance(node.op, ops.Load) and node.op.buffer is buffer_of(store))
    is_shifted = any(node.rank and access(node)[1] != access(store)[1] for node in reads)
    shape = access_shape(store)
    # Each element is loaded and stored. A smaller store is as quick on one worker.
    is_large = all(map(is_fixed, shape)) and 2 * elements(shape) >= WORTH_A_WORKER
    return is_shifted and is_large and _is_plain(store)


class _Reader(Materialiser):
    def __init__(self) -> None:
        super().__init__()
        self.done: dict[Buffer, Buffer] = {}
        """The buffers that no later statement writes, under the names by which they are then read."""

    def effects(self, region: Region) -> None:
        self.entered.update(region.effects)
        seen, dead = _forwarded(region)
        written = [set(map(buffer_of, stores_of([effect]))) for effect in region.effects]
        for position, effect in enumerate(region.effects):
            if effect in seen:
                self.memo[effect] = build.broadcast(self(seen[effect].args[0]), self.shape(effect.shape))
            elif effect in dead:
                assert effect.origin is not None
                effect.origin.is_idle = True
            elif isinstance(effect.op, ops.Store) and _overlaps(effect) and self.is_outermost:
                self.through_temporary(effect)
            else:
                self.lookup(effect)
            if region is self.top:
                finished = written[position].difference(*written[position + 1 :])
                self.done.update((buffer, buffer.finished()) for buffer in finished)

    @property
    def is_outermost(self) -> bool:
        """Whether only one worker can be here, so that one temporary is enough."""
        return not any(level.op.parallel for level in self.nest)

    def through_temporary(self, store: Node) -> None:
        value, *place = self.all(store.args)
        home = self.home(build.broadcast(value, access_shape(store)), (), name=buffer_of(store).name)
        with build.setting(source=store.source):
            home.store(value)
            build.restate(store, [home.load(source=home.buffer), *place])

    def visit(self, node: Node) -> Node:
        if isinstance(node.op, ops.Load) and node.op.buffer in self.done:
            return build.emit(ops.Load(self.done[node.op.buffer]), *self.all(node.args))
        return super().visit(node)


def read_back(program: Program) -> Program:
    reads_back = any(load.effect for load in nodes_with(program, ops.Load))
    return _Reader().program(program) if reads_back else program
