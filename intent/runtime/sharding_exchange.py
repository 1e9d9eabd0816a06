"""Combining a fold across devices, in order. All of this runs on each device, inside `shard_map`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from lowering.ir.nodes import Program
from lowering.ir.types import Buffer
from lowering.transforms.sharding.partition import Exchange, Partition, Split

DeviceArrays: TypeAlias = Mapping[Buffer, jax.Array]
Apply: TypeAlias = Callable[[Program, DeviceArrays], list[jax.Array]]
DeviceSummary: TypeAlias = list[jax.Array]


def _chosen(condition: jax.Array, a: DeviceSummary, b: DeviceSummary) -> DeviceSummary:
    return [jnp.where(condition, x, y) for x, y in zip(a, b)]


def _shifted(split: Split, distance: int, arrays: Any) -> Any:
    """What the device `distance` places earlier on the ring holds."""
    return lax.ppermute(arrays, split.group, [(k, (k + distance) % split.count) for k in range(split.count)])


def _combined(
    exchange: Exchange, apply: Apply, values: DeviceArrays, earlier: DeviceSummary, later: DeviceSummary
) -> DeviceSummary:
    return apply(exchange.combine, {**values, **dict(zip(exchange.combine.inputs, [*earlier, *later]))})


def _tree(exchange: Exchange, apply: Apply, values: DeviceArrays) -> DeviceSummary:
    """All devices want the same total. Runs of neighbours double in length until the first device has it."""
    split, place = exchange.split, values[exchange.split.number]
    summary = apply(exchange.summarize, values)
    for distance in (1 << k for k in range((split.count - 1).bit_length())):
        longer = _combined(exchange, apply, values, summary, _shifted(split, -distance, summary))
        summary = _chosen(place + distance < split.count, longer, summary)
    return [lax.psum(jnp.where(place == 0, x, jnp.zeros_like(x)), split.group).astype(x.dtype) for x in summary]


def _visitor(program: Program, split: Split, apply: Apply, sources: Sequence[Buffer], values: DeviceArrays) -> Any:
    """Runs the program on the sources that lie some steps earlier on the ring.

    They come straight from their home, so that a backward pass can fetch them again and need not keep them.
    """
    moves: list[Any] = [lambda arrays: arrays, *(functools.partial(_shifted, split, k) for k in range(1, split.count))]

    def visit(step: jax.Array) -> DeviceSummary:
        fetched = lax.switch(step, moves, [values[buffer] for buffer in sources])
        origin = (values[split.number] - step) % split.count
        return apply(program, {**values, **dict(zip(sources, fetched)), split.number: origin})

    return jax.checkpoint(visit, prevent_cse=False)


def _ring(exchange: Exchange, apply: Apply, sources: Sequence[Buffer], values: DeviceArrays) -> DeviceSummary:
    """Each device wants a total of its own, and sees the parts in the order: own, ..., first, last, ..., next.

    So each summary goes in front of a run, and the run that ends at the first part waits for the rest.
    """
    split, place = exchange.split, values[exchange.split.number]
    visit = _visitor(exchange.summarize, split, apply, sources, values)
    combined = functools.partial(_combined, exchange, apply, values)

    def advance(
        runs: tuple[DeviceSummary, DeviceSummary], step: jax.Array
    ) -> tuple[tuple[DeviceSummary, DeviceSummary], None]:
        (run, waiting), summary, wraps = runs, visit(step), step == place + 1
        return (_chosen(wraps, summary, combined(summary, run)), _chosen(wraps, run, waiting)), None

    own = apply(exchange.summarize, values)
    (run, waiting), _ = lax.scan(advance, (own, own), jnp.arange(1, split.count, dtype=jnp.int32))
    return _chosen(place == split.count - 1, run, combined(waiting, run))


def _sum(exchange: Exchange, apply: Apply, sources: Sequence[Buffer] | None, values: DeviceArrays) -> DeviceSummary:
    """The sum of every part's terms."""
    assert exchange.terms is not None
    split = exchange.split
    if sources is None:
        return lax.psum(apply(exchange.terms, values), split.group)
    visit = _visitor(exchange.terms, split, apply, sources, values)
    zeros = [jnp.zeros(buffer.shape, buffer.dtype.numpy) for buffer in exchange.terms.outputs]
    steps = jnp.arange(split.count, dtype=jnp.int32)
    return lax.scan(lambda sums, step: ([a + b for a, b in zip(sums, visit(step))], None), zeros, steps)[0]


def exchanged(partition: Partition, exchange: Exchange, values: DeviceArrays, apply: Apply) -> DeviceSummary:
    """The summary of the whole axis."""
    split, sources, held = exchange.split, None, tuple(values)
    if any(other is not split and other.group == split.group for other in partition.splits):
        pieces = [buffer for buffer in exchange.summarize.inputs if buffer in partition.pieces]
        sources = [buffer for buffer in pieces if split in partition.pieces[buffer].splits]

    def total(*arrays: jax.Array) -> DeviceSummary:
        given = dict(zip(held, arrays))
        return _tree(exchange, apply, given) if sources is None else _ring(exchange, apply, sources, given)

    if exchange.terms is None:
        return total(*values.values())
    as_sum = jax.custom_jvp(total)

    def derivative(arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[DeviceSummary, DeviceSummary]:
        summary = as_sum(*arrays)
        fixed = {**dict(zip(held, arrays)), **dict(zip(exchange.total, lax.stop_gradient(summary)))}
        moving = {buffer: x for buffer, x in zip(held, tangents) if not isinstance(x, SymbolicZero)}

        def sums(*moved: jax.Array) -> DeviceSummary:
            return _sum(exchange, apply, sources, {**fixed, **dict(zip(moving, moved))})

        found = dict(zip(exchange.summed, jax.jvp(sums, [fixed[buffer] for buffer in moving], [*moving.values()])[1]))
        return summary, [found[k] if k in found else zero_from_primal(x) for k, x in enumerate(summary)]

    as_sum.defjvp(derivative, symbolic_zeros=True)
    return as_sum(*values.values())
