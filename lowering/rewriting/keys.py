"""Values are put in order as integer keys, and then read at the places that were found."""

from __future__ import annotations

import math

import numpy as np

from lowering import build
from lowering.ir.intervals import fits_32_bits
from lowering.ir.nodes import Node
from lowering.ir.types import F64, I32, I64, INDEX, Dim, accumulator
from lowering.rewriting.slicing import fused_take


def keys_of(x: Node, descending: bool) -> Node:
    """Signed integers in the order of `x`. The two zeros are equal, and so are all NaNs, which are the greatest."""
    if x.dtype.is_float:
        whole = I64 if x.dtype is F64 else I32
        greatest, wide = whole.limits[1], accumulator(x.dtype)
        infinity = int(np.array(math.inf, wide.numpy).view(whole.numpy))
        bits = build.bitcast(build.cast(x, wide), whole)
        size = bits & greatest
        x = build.select(size > infinity, greatest, build.select(bits < 0, -size, size))
    elif x.dtype.is_narrow:
        x = build.cast(x, I32)
    elif x.dtype.kind == "unsigned":
        signed = I64 if x.dtype.bits == 64 else I32
        x = build.bitcast(x, signed) ^ signed.limits[0]
    elif x.dtype is INDEX:
        x = build.cast(x, I32 if fits_32_bits(x) else I64)
    return ~x if descending else x


def as_indices(places: Node, length: Dim) -> Node:
    """With bounds that the compiler can see. The length itself stands for no element."""
    return build.maximum(build.minimum(build.cast(places, INDEX), length), 0)


def gathered(x: Node, indices: Node) -> Node:
    """Read from memory where `x` comes from there, so that on a mesh the device that holds an element reads it."""
    return fused_take(build.take(build.leading(x, x.rank - 1), [indices], indices < x.shape[-1], inside=True))
