"""Hostile numbers, and the values and tangents of nodes on them."""

import ml_dtypes
import numpy as np

from lowering import build
from lowering.backends import reference
from lowering.ir.nodes import Region, postorder
from lowering.ir.types import BOOL, Type

ORDINARY = [-3.0, -1.0, -0.5, -0.0, 0.0, 0.25, 1.0, 1.5, 2.0]
"""Shifts by a half are exact, so ties stay ties."""
SPECIAL = [*ORDINARY, -np.inf, np.inf, np.nan]


def hostile(dtype):
    if dtype is BOOL:
        return np.array([False, True])
    if dtype.is_integer:
        least, greatest = dtype.limits
        numbers = {least, least + 1, -7, -1, 0, 1, 2, 7, dtype.bits, greatest - 1, greatest}
        return np.array(sorted(x for x in numbers if x >= least), dtype.numpy)
    limits = ml_dtypes.finfo(dtype.numpy)
    with np.errstate(all="ignore"):
        return np.array([*SPECIAL, -100, 100, limits.min, limits.max, limits.tiny, -limits.tiny]).astype(dtype.numpy)


def parameter(dtype, *shape, limits=None):
    return build.param(Type(dtype, shape), limits)


def evaluate(roots, values, chunk=3):
    """`values` has an array for each parameter."""
    arrays = [np.broadcast_to(np.asarray(x).astype(own.dtype.numpy), own.shape) for own, x in values.items()]
    with np.errstate(all="ignore"):
        return reference.Interpreter({}, reference.every(chunk)).call(Region(tuple(values), (), tuple(roots)), arrays)


def tangent(root, changes):
    """By the ops' own rules. `changes` has a node for each parameter that moves."""
    found = dict(changes)
    for node in postorder([root]):
        own = [found.get(arg) for arg in node.args]
        if node.dtype.is_float and not node.op.is_flat and any(change is not None for change in own):
            change = node.op.tangent(node.args, node, own)
            found[node] = None if change is None else build.broadcast(change, node.shape)
    return build.full(root.type, 0) if found.get(root) is None else found[root]


def is_same(a, b, tolerance=0.0):
    """For each element. NaN is the same as NaN."""
    a, b = np.asarray(a), np.asarray(b)
    if a.dtype.kind in "biu":
        return a == b
    with np.errstate(all="ignore"):
        return np.isclose(a.astype(float), b.astype(float), tolerance, tolerance, equal_nan=True)
