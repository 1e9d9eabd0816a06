"""Whether a kernel pays. It saves passes over the pairs in memory, and its gradient computes them again."""

from __future__ import annotations

import math

from intent.fusing.groups import Group
from intent.fusing.pairs import MOST_STEPS, Pairs
from intent.importing.graph import Value, is_float

FEWEST_PAIRS = 1 << 16
"""Fewer stay in a cache."""
TOO_LONG = f"its chain has more than the {MOST_STEPS:,} steps that a kernel takes"
_SHALLOW = 512
"""Terms of a product that cost less to add again than its result costs to store and to read."""
_MANY_BYTES, _MUCH_SMALLER = 32 << 20, 64
"""So much memory is worth a deeper product, if the results are that many times smaller."""


def bytes_of(value: Value) -> int:
    return math.prod(value.shape) * int(value.aval.dtype.itemsize)


def _depth(product: Value) -> int:
    assert product.maker is not None
    (summed, _), _ = product.maker.params["dimension_numbers"]
    return math.prod(product.maker.operands[0].shape[k] for k in summed)


def largest_seed(group: Group, pairs: Pairs) -> Value:
    return max((value for value in group.reach(group.owned)[0] if value in pairs.seeds), key=pairs.size)


def why_not(group: Group, pairs: Pairs) -> str | None:
    seed, (computed, read) = largest_seed(group, pairs), group.reach(group.owned)
    size, results = pairs.size(seed), max(pairs.size(sink.results[0]) for sink in group.sinks)
    if size < FEWEST_PAIRS:
        return "its pairs are few enough to stay in a cache"
    if len(computed) > MOST_STEPS:
        return TOO_LONG
    if any(pairs.size(value) > 4*size for value in computed):
        return "it works on a larger array that is stored anyway"
    if all(sink.name == "gather" for sink in group.sinks):
        return None
    # With an extreme, XLA makes several passes over the pairs. Without one it makes one or two.
    has_extreme = any(sink.name in ("reduce_max", "reduce_min") for sink in group.sinks)
    if not has_extreme and any(is_float(value) and pairs.size(value) >= size for value in read):
        return "it reads an array of its pairs' size anyway"
    if bytes_of(seed) >= _MANY_BYTES and size >= _MUCH_SMALLER * results:
        return None
    if sum(_depth(value) for value in computed if pairs.is_product_seed(value)) > _SHALLOW:
        return "its products would cost more to compute again than to store"
    if size < (2 if has_extreme else 8) * max(pairs.bases[seed], results):
        return "its pairs are little larger than its arguments and results"
    return None
