"""Which lengths of a call are dynamic, and whether they are long enough for its program."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import jax

from lowering import build, ops
from lowering.buckets import bucket
from lowering.ir.intervals import bounds, upper
from lowering.ir.nodes import Node, Program, constant, postorder
from lowering.ir.types import Dim
from lowering.limits import deep_recursion
from lowering.ops.access import Access, access, indexed_shape
from lowering.options import Options
from lowering.rewriting.dynamic import Fixer
from lowering.simplify.linear import affine

_ALONE = 2
"""Up to here, each length is a bucket of its own."""


def asked(symbols: Collection[str], sizes: Mapping[str, Any], dims: Collection[str]) -> dict[str, str]:
    """By the option `dynamic`, as `Signature.bucketed` takes them. A length that no input shows stays fixed."""
    return {symbol: symbol for symbol in symbols if symbol not in dims and sizes.get(symbol, 0) > _ALONE}


def is_free(options: Options) -> bool:
    """Whether lengths can be dynamic unasked. Only native code copies no array for that."""
    return options.backend in (None, "native") and jax.default_backend() == "cpu" and not options.target


def following(lengths: Collection[str], followers: Collection[str], sizes: Mapping[str, Any]) -> dict[str, str]:
    """Each of the `followers` that is as long as one of the `lengths`, with the first such."""
    leaders = {sizes[symbol]: symbol for symbol in reversed(list(lengths))}
    return {symbol: leaders[sizes[symbol]] for symbol in followers if sizes[symbol] in leaders}


def unasked(lengths: Collection[str], followers: Collection[str], sizes: Mapping[str, Any]) -> dict[str, str]:
    """The `lengths` that end no bucket. Equal ones share a symbol, with each other and with any of the `followers`."""
    inside = [symbol for symbol in lengths if bucket(sizes[symbol]) != sizes[symbol]]
    return following(inside, (*lengths, *followers), sizes)


def _is_computed(index: Node) -> bool:
    return not any(own.effect or own.regions or isinstance(own.op, ops.Memory) for own in postorder([index]))


def _is_outside(index: Node, length: Dim) -> bool:
    """As the tracer sees it where lengths are numbers."""
    (low, high), pattern = bounds(index), affine(index)
    is_reached = pattern is not None and not pattern.base.terms
    return high < 0 or low >= upper(length) or (is_reached and (low < 0 or high >= upper(length)))


def has_index_past(program: Program, lengths: Mapping[str, int]) -> bool:
    accesses, fixer = (node for node in postorder(program.body.roots) if isinstance(node.op, Access)), Fixer(lengths)
    unmasked = (node for node in accesses if constant(access(node)[0]) is True)
    pairs = {pair for node in unmasked for pair in zip(access(node)[1], indexed_shape(node))}
    with deep_recursion(), build.setting(simplifying=True):
        known = ((x, build.index(n)) for x, n in pairs if _is_computed(x) and _is_computed(build.index(n)))
        return any(_is_outside(fixer(index), fixer(length)) for index, length in known)


def has_extent_past(program: Program, lengths: Mapping[str, int]) -> bool:
    """Whether a value has a fixed length, such as the `k` of `top_k`, between a true one and the end of its bucket."""
    shapes = (own.shape for node in postorder(program.body.roots) for own in node.types)
    extents = {extent for shape in shapes for extent in shape if isinstance(extent, int)}
    return any(lengths[symbol] < extent <= most for symbol, most in program.buckets.items() for extent in extents)
