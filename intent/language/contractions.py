"""Matrix products, all spelled as one contraction."""

from __future__ import annotations

import itertools
import math
import re
import string
from collections.abc import Sequence
from typing import Any

from intent.tracing.scopes import fail
from intent.tracing.tensor import DTypeLike, Tensor, as_dtype, common_dtype, tensor
from lowering import build, ops
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node
from lowering.ir.types import BOOL, I32, accumulator
from lowering.ops.dynamic import is_fixed

_TYPICAL_LENGTH = 128
"""Stands for a runtime length, where an order of contractions is chosen."""


def _contract(left: str, right: str, out: str, a: Tensor, b: Tensor, acc_dtype: DTypeLike, stretch: str) -> Tensor:
    """The labels in `stretch` may have length 1 on one side."""
    dtype = accumulator(common_dtype(a, b)) if acc_dtype is None else as_dtype(acc_dtype)
    if not dtype.is_float and (dtype is BOOL or a.dtype.is_float or b.dtype.is_float):
        fail(f"a contraction of {a.dtype} and {b.dtype} cannot give {dtype}")
    wide = accumulator(dtype)
    nodes, own = [a.node, b.node], [left, right]
    for label in sorted(set(left) & set(right)):
        lengths = [node.shape[names.index(label)] for node, names in zip(nodes, own)]
        if lengths[0] != lengths[1]:
            if label not in stretch or 1 not in lengths:
                fail(f"cannot contract {a.node.type} with {b.node.type}: the matched lengths differ")
            side = lengths.index(1)
            nodes[side] = build.view(nodes[side], (k for k, name in enumerate(own[side]) if name != label))
            own[side] = own[side].replace(label, "")

    def prepared(node: Node, names: str, other: str) -> tuple[Node, str]:
        alone = [k for k, label in enumerate(names) if label not in other + out]
        if alone or node.dtype.is_float != wide.is_float or node.dtype is BOOL or node.dtype.bits > wide.bits:
            node = build.reduce(build.cast(node, wide), ops.ADD, alone)
        return node, "".join(label for label in names if label in other + out)

    (x, left), (y, right) = prepared(nodes[0], *own), prepared(nodes[1], *own[::-1])
    return Tensor(
        build.cast(build.strong_contract(f"{left},{right}->{out}", x, y, I32 if wide is BOOL else wide), dtype)
    )


def _batched(a: Any, b: Any, left: str, right: str, out: str, acc_dtype: DTypeLike) -> Tensor:
    a, b = tensor(a), tensor(b)
    extra = a.ndim - len(left), b.ndim - len(right)
    if min(extra) < 0:
        fail(f"this product needs operands of rank {len(left)} and {len(right)}, not {a.node.type} and {b.node.type}")
    batch = string.ascii_uppercase[: max(extra)]
    left, right = batch[len(batch) - extra[0] :] + left, batch[len(batch) - extra[1] :] + right
    return _contract(left, right, batch + out, a, b, acc_dtype, batch)


def matmul(
    a: Any, b: Any, acc_dtype: DTypeLike = None, transpose_lhs: bool = False, transpose_rhs: bool = False
) -> Tensor:
    """`a @ b` as in NumPy: leading axes broadcast, and a vector stands for one row or column."""
    left = "k" if tensor(a).ndim == 1 else "km" if transpose_lhs else "mk"
    right = "k" if tensor(b).ndim == 1 else "nk" if transpose_rhs else "kn"
    return _batched(a, b, left, right, (left + right).replace("k", ""), acc_dtype)


def matvec(a: Any, x: Any, acc_dtype: DTypeLike = None) -> Tensor:
    """A matrix times a vector: [..., M, K] with [..., K] gives [..., M]."""
    return _batched(a, x, "mk", "k", "m", acc_dtype)


def vecmat(x: Any, a: Any, acc_dtype: DTypeLike = None) -> Tensor:
    """A vector times a matrix: [..., K] with [..., K, N] gives [..., N]."""
    return _batched(x, a, "k", "kn", "n", acc_dtype)


def dot(a: Any, b: Any, acc_dtype: DTypeLike = None) -> Tensor:
    """The sum of products along the last axis: [..., K] with [..., K] gives [...]."""
    return _batched(a, b, "k", "k", "", acc_dtype)


def outer(a: Any, b: Any, acc_dtype: DTypeLike = None) -> Tensor:
    """The product of every pair: [..., M] with [..., N] gives [..., M, N]."""
    return _batched(a, b, "m", "n", "mn", acc_dtype)


def _read_spec(spec: Any, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with `...` spelled out."""
    term = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
    pattern = f"({term}(?:,{term})*)(?:->({term}))?"
    found = re.fullmatch(pattern, spec.replace(" ", "")) if isinstance(spec, str) else None
    if found is None:
        fail(f"cannot read the einsum spec {spec!r}: write it like 'mk,kn->mn'")
    terms, out = found[1].split(","), found[2]
    if out is None:
        out = "..." + "".join(sorted(c for c in found[1] if c.isalpha() and found[1].count(c) == 1))
    extra = [x.ndim - len(names.replace("...", "")) for x, names in zip(operands, terms)]
    batch = "".join(c for c in string.ascii_letters if c not in spec)[: max(*extra, 0)]
    spelt = [names.replace("...", batch[len(batch) - count :]) for names, count in zip(terms, extra)]
    out = out.replace("...", batch)
    fits = len(terms) == len(operands) and all(len(names) == x.ndim for names, x in zip(spelt, operands))
    if not fits or not set(out) <= set("".join(spelt)):
        fail(f"the einsum spec {spec!r} does not fit {' and '.join(str(x.node.type) for x in operands)}")
    if any(len(set(names)) != len(names) for names in (*spelt, out)):
        fail(f"a label repeats within one term of {spec!r}: index the diagonal first")
    return spelt, out


def _kept(terms: Sequence[str], pair: tuple[int, int], out: str) -> str:
    """The labels of two terms that the result or another term needs."""
    needed = out + "".join(names for k, names in enumerate(terms) if k not in pair)
    return "".join(label for label in dict.fromkeys(terms[pair[0]] + terms[pair[1]]) if label in needed)


def _next_pair(terms: Sequence[str], operands: Sequence[Tensor], out: str) -> tuple[int, int]:
    """The two operands whose contraction is smallest, and then cheapest."""
    lengths: dict[str, int] = {}
    for names, x in zip(terms, operands):
        for label, length in zip(names, x.node.shape):
            lengths[label] = max(lengths.get(label, 0), upper(length) if is_fixed(length) else _TYPICAL_LENGTH)

    def cost(pair: tuple[int, int]) -> list[int]:
        spaces = _kept(terms, pair, out), set(terms[pair[0]] + terms[pair[1]])
        return [math.prod(lengths[label] for label in labels) for labels in spaces]

    return min(itertools.combinations(range(len(terms)), 2), key=cost)


def einsum(spec: str, *tensors: Any, acc_dtype: DTypeLike = None) -> Tensor:
    """NumPy's einsum, contracted a pair at a time. A label may not repeat within one operand."""
    operands = [tensor(x) for x in tensors] or fail("einsum needs at least one tensor")
    terms, out = _read_spec(spec, operands)
    if len(operands) == 1:
        return _contract(terms[0], "", out, operands[0], tensor(1).astype(operands[0].dtype), acc_dtype, out)
    wide = accumulator(common_dtype(*operands) if acc_dtype is None else as_dtype(acc_dtype))
    while len(operands) > 2:
        pair = left, right = _next_pair(terms, operands, out)
        kept = _kept(terms, pair, out)
        product = _contract(terms[left], terms[right], kept, operands[left], operands[right], wide, kept)
        terms = [kept, *(names for k, names in enumerate(terms) if k not in pair)]
        operands = [product, *(x for k, x in enumerate(operands) if k not in pair)]
    return _contract(terms[0], terms[1], out, operands[0], operands[1], acc_dtype, out)
