"""Combining a fold across devices, in order. All of this runs on each device, inside `shard_map`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from lowering.ir.nodes import Program
from lowering.ir.types import Buffer
from lowering.passes.partition import Exchange, Partition, Split

Values: TypeAlias = Mapping[Buffer, jax.Array]
Apply: TypeAlias = Callable[[Program, Values], list[jax.Array]]
Summary: TypeAlias = list[jax.Array]


def _chosen(condition: jax.Array, a: Summary, b: Summary) -> Summary:
    return [jnp.where(condition, x, y) for x, y in zip(a, b)]


def _shifted(split: Split, distance: int, arrays: Any) -> Any:
    """What the device `distance` places earlier on the ring holds."""
    return lax.ppermute(arrays, split.group, [(k, (k + distance) % split.count) for k in range(split.count)])


def _combined(exchange: Exchange, apply: Apply, values: Values, earlier: Summary, later: Summary) -> Summary:
    return apply(exchange.combine, {**values, **dict(zip(exchange.combine.inputs, [*earlier, *later]))})


def _tree(exchange: Exchange, apply: Apply, values: Values) -> Summary:
    """All devices want the same total. Runs of neighbours double in length until the first device has it."""
    split, place = exchange.split, values[exchange.split.number]
    summary = apply(exchange.summarize, values)
    for distance in (1 << k for k in range((split.count - 1).bit_length())):
        longer = _combined(exchange, apply, values, summary, _shifted(split, -distance, summary))
        summary = _chosen(place + distance < split.count, longer, summary)
    return [lax.psum(jnp.where(place == 0, x, jnp.zeros_like(x)), split.group).astype(x.dtype) for x in summary]


def _visit(exchange: Exchange, apply: Apply, sources: Sequence[Buffer], values: Values, step: jax.Array) -> Summary:
    """The summary of the sources that lie `step` places earlier on the ring.

    They come straight from their home, so that a backward pass can fetch them again and need not keep them.
    """
    split = exchange.split
    moves = [lambda arrays: arrays, *(functools.partial(_shifted, split, k) for k in range(1, split.count))]
    fetched = lax.switch(step, moves, [values[buffer] for buffer in sources])
    origin = (values[split.number] - step) % split.count
    return apply(exchange.summarize, {**values, **dict(zip(sources, fetched)), split.number: origin})


def _ring(exchange: Exchange, apply: Apply, sources: Sequence[Buffer], values: Values) -> Summary:
    """Each device wants a total of its own, and sees the parts in the order: own, ..., first, last, ..., next.

    So each summary goes in front of a run, and the run that ends at the first part waits for the rest.
    """
    split, place = exchange.split, values[exchange.split.number]
    visit = jax.checkpoint(functools.partial(_visit, exchange, apply, sources, values), prevent_cse=False)
    combined = functools.partial(_combined, exchange, apply, values)

    def advance(runs: tuple[Summary, Summary], step: jax.Array) -> tuple[tuple[Summary, Summary], None]:
        (run, waiting), summary, wraps = runs, visit(step), step == place + 1
        return (_chosen(wraps, summary, combined(summary, run)), _chosen(wraps, run, waiting)), None

    own = apply(exchange.summarize, values)
    (run, waiting), _ = lax.scan(advance, (own, own), jnp.arange(1, split.count, dtype=jnp.int32))
    return _chosen(place == split.count - 1, run, combined(waiting, run))


def exchanged(partition: Partition, exchange: Exchange, values: Values, apply: Apply) -> Summary:
    """The summary of the whole axis."""
    split = exchange.split
    if all(other is split or other.group != split.group for other in partition.splits):
        return _tree(exchange, apply, values)
    pieces = [buffer for buffer in exchange.summarize.inputs if buffer in partition.pieces]
    return _ring(exchange, apply, [buffer for buffer in pieces if split in partition.pieces[buffer].splits], values)
