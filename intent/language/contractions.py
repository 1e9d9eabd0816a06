"""Matrix products, all spelled as one contraction."""

from __future__ import annotations

import re
import string
from typing import Any

from intent.tracing.scopes import fail
from intent.tracing.tensor import DTypeLike, Tensor, as_dtype, common_dtype, tensor
from lowering import build, ops
from lowering.ir.nodes import Node
from lowering.ir.types import BOOL, I32, accumulator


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
    """[..., M, K] with [..., K] gives [..., M]."""
    return _batched(a, x, "mk", "k", "m", acc_dtype)


def vecmat(x: Any, a: Any, acc_dtype: DTypeLike = None) -> Tensor:
    """[..., K] with [..., K, N] gives [..., N]."""
    return _batched(x, a, "k", "kn", "n", acc_dtype)


def dot(a: Any, b: Any, acc_dtype: DTypeLike = None) -> Tensor:
    """[..., K] with [..., K] gives [...]."""
    return _batched(a, b, "k", "k", "", acc_dtype)


def outer(a: Any, b: Any, acc_dtype: DTypeLike = None) -> Tensor:
    """[..., M] with [..., N] gives [..., M, N]."""
    return _batched(a, b, "m", "n", "mn", acc_dtype)


def einsum(spec: str, a: Any, b: Any, acc_dtype: DTypeLike = None) -> Tensor:
    """NumPy's einsum of two operands. A label may not repeat within one operand."""
    term = r"([a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*)"
    found = re.fullmatch(f"{term},{term}(?:->{term})?", spec.replace(" ", "")) if isinstance(spec, str) else None
    if found is None:
        fail(f"cannot read the einsum spec {spec!r}: write it like 'mk,kn->mn'")
    a, b = tensor(a), tensor(b)
    left, right, out = found.groups()
    if out is None:
        out = "..." + "".join(sorted(c for c in left + right if c != "." and (left + right).count(c) == 1))
    extra = [x.ndim - len(names.replace("...", "")) for x, names in ((a, left), (b, right))]
    batch = "".join(c for c in string.ascii_letters if c not in spec)[: max(*extra, 0)]
    left, right = (names.replace("...", batch[len(batch) - count :]) for names, count in zip((left, right), extra))
    out = out.replace("...", batch)
    if (len(left), len(right)) != (a.ndim, b.ndim) or not set(out) <= set(left + right):
        fail(f"the einsum spec {spec!r} does not fit {a.node.type} and {b.node.type}")
    if any(len(set(names)) != len(names) for names in (left, right, out)):
        fail(f"a label repeats within one term of {spec!r}: index the diagonal first")
    return _contract(left, right, out, a, b, acc_dtype, out)
