"""One stage as XLA operations on many grid items at once, between the kernels of a plan for a GPU or a TPU."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax

from lowering import build, ops
from lowering.analysis.matrices import has_large_product, is_retry
from lowering.analysis.work import Work
from lowering.backends import xla
from lowering.backends.accelerator.stages import Launch, largest_block, source_of
from lowering.backends.evaluator import Array
from lowering.errors import Unsupported
from lowering.ir.intervals import bounds, lower
from lowering.ir.nodes import Node, Region, buffer_of
from lowering.ir.types import BOOL, Buffer
from lowering.ops import control
from lowering.ops.access import access, access_shape, adds
from lowering.options import Options
from lowering.rewriting.nests import statements
from lowering.rewriting.stages import extents

_ELEMENTS_AT_ONCE = 1 << 24
_MOST_ITEMS = 1 << 24


@dataclass(frozen=True)
class _Stores:
    """Those of one region, which are made for every value of the counters at which the conditions hold."""

    stores: tuple[Node, ...]
    counters: tuple[Node, ...]
    conditions: tuple[Node, ...]


def _has_no_order(loop: Node) -> bool:
    inner = (own for own, _ in statements(loop.regions[0]) if not own.regions)
    return control.is_parallel(loop) or (not loop.types and all(map(adds, inner)))


def _groups(region: Region, counters: tuple[Node, ...], conditions: tuple[Node, ...]) -> Iterator[_Stores | None]:
    """None for effects that depend on their order."""
    if all(isinstance(own.op, ops.Store) and (own.op.combine is None or adds(own)) for own in region.effects):
        yield from [_Stores(region.effects, counters, conditions)] if region.effects else []
        return
    for effect in region.effects:
        if isinstance(effect.op, ops.Store):
            yield from _groups(Region((), (effect,), ()), counters, conditions) if not effect.op.combine else [None]
        elif isinstance(effect.op, ops.If) and not effect.types:
            for inner, test in zip(effect.regions, (effect.args[0], ~effect.args[0])):
                yield from _groups(inner, counters, (*conditions, test))
        elif isinstance(effect.op, ops.Loop) and _has_no_order(effect) and lower(effect.args[0]) >= 0:
            counter = effect.regions[0].params[0]
            inside = (effect.args[0] <= counter) & (counter < effect.args[1])
            yield from _groups(effect.regions[0], (*counters, counter), (*conditions, inside))
        else:
            yield None


def suits(launch: Launch) -> bool:
    """A loop that may not end must not run for the items whose conditions are false."""
    groups = list(_groups(launch.body, launch.stage.coordinates, ()))
    ends = not any(isinstance(node.op, ops.While) for node in launch.nodes)
    return ends and all(own is not None and math.prod(extents(own.counters)) <= _MOST_ITEMS for own in groups)


class Serial:
    """The accesses that a kernel would make in a loop. With no back end named, their stages go to XLA.

    That needs large products in the other stages, and none in these. Otherwise the whole plan is better off there.
    """

    def __init__(
        self, found: Sequence[Launch], accesses: Sequence[Sequence[Node]], options: Options, side: int
    ) -> None:
        # A second attempt is rare, and may be slow.
        slow = {launch: own for launch, own in zip(found, accesses) if own and not is_retry(launch.stage)}
        large = {launch for launch in found if has_large_product(launch.nodes, side)}
        can_leave = options.backend is None and large and large.isdisjoint(slow) and all(map(suits, slow))
        self.left = slow if can_leave else {}
        self.remaining = [] if can_leave else [node for own in slow.values() for node in own]

    def why(self, launch: Launch) -> str | None:
        if launch not in self.left:
            return None
        first = self.left[launch][0]
        return f"XLA, since the {first.op} at {source_of([first]) or 'an unknown line'} has no parallel form"


def _written(group: _Stores, launch: Launch, memory: Mapping[Buffer, Array]) -> list[Array]:
    """The new contents of the stage's buffers."""
    holds = functools.reduce(operator.and_, group.conditions, build.const(True, BOOL))
    lengths, elements = extents(group.counters), max(Work(()).elements(largest_block(launch)[1]), 1)

    def each(nodes: Sequence[Node]) -> list[Array]:
        def at(item: Array) -> list[Array]:
            known = dict(zip(group.counters, jnp.unravel_index(item, lengths)))
            return xla.values(nodes, known, memory, launch.exact)

        items = jnp.arange(math.prod(lengths), dtype=np.int32)
        return lax.map(at, items, batch_size=min(max(_ELEMENTS_AT_ONCE // elements, 1), len(items)))

    def write() -> list[Array]:
        changed = dict(memory)
        for store, (value, valid, *indices) in zip(group.stores, _split(each(_operands(group, holds)), group)):
            array = changed[buffer_of(store)][None]
            inside = functools.reduce(operator.and_, (x >= 0 for x in indices), valid)
            # The leading index is out of bounds where nothing is to be written.
            place = array.at[(jnp.where(inside, 0, 1), *indices)]
            changed[buffer_of(store)] = (place.add if adds(store) else place.set)(value, mode="drop")[0]
        return [changed[buffer] for buffer in launch.written]

    if bounds(holds)[0]:
        return write()
    return lax.cond(each([holds])[0].any(), write, lambda: [memory[buffer] for buffer in launch.written])


def _operands(group: _Stores, holds: Node) -> list[Node]:
    parts = ((store, (store.args[0], access(store)[0] & holds, *access(store)[1])) for store in group.stores)
    return [build.broadcast(x, access_shape(store)) for store, own in parts for x in own]


def _split(arrays: Sequence[Array], group: _Stores) -> Iterator[list[Array]]:
    supply = iter(arrays)
    return ([next(supply) for _ in store.args] for store in group.stores)


def call(launch: Launch, contents: Mapping[Buffer, Array]) -> Sequence[Array]:
    """Run one stage, and give the buffers that it writes."""
    if not suits(launch):
        raise Unsupported(f"the items of {launch.name} cannot run at once on XLA")
    memory = {buffer: jnp.zeros(buffer.shape, buffer.dtype.numpy) for buffer in launch.written} | dict(contents)
    for group in _groups(launch.body, launch.stage.coordinates, ()):
        assert group is not None
        memory.update(zip(launch.written, _written(group, launch, memory)))
    return [memory[buffer] for buffer in launch.written]
