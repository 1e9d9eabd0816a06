"""The ops that change shape, reduce, contract or touch memory. `nodes` tabulates their arguments."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from lowering.ir import degree, flow
from lowering.ir.degree import Degree
from lowering.ir.elementwise import neutral
from lowering.ir.nodes import Node
from lowering.ir.shapes import joint_shape, labels, require, show, summed_labels
from lowering.ir.table import MANY, Kind, define
from lowering.ir.types import BOOL, FROM_NUMPY, INDEX, DType, Shape, Type

Args: TypeAlias = Sequence[Node]
Attrs: TypeAlias = Mapping[str, Any]
REDUCTIONS = {"add": "sum", "mul": "prod", "maximum": "max", "minimum": "min", "or": "any", "and": "all"}
STORE_COMBINES = (None, "add", "mul", "maximum", "minimum", "ordered")
"""`ordered` overwrites, and is one step of a read-modify-write that parallel iterations may share."""


def _span_type(args: Args, attrs: Attrs) -> Type:
    require(args[0].type == Type(INDEX) and len(attrs["shape"]) == 1, "a span starts at a scalar index")
    return Type(INDEX, attrs["shape"])


def _view_type(args: Args, attrs: Attrs) -> Type:
    (x,), dims = args, attrs["dims"]
    named = [k for k in dims if k is not None]
    valid = len(set(named)) == len(named) and all(0 <= k < x.rank for k in named)
    require(valid and all(x.shape[k] == 1 for k in range(x.rank) if k not in named), f"no view {dims} of {x.type}")
    return Type(x.dtype, tuple(1 if k is None else x.shape[k] for k in dims))


def _view(xp: Any, x: Any, dims: Sequence[int | None]) -> Any:
    shape = tuple(1 if k is None else x.shape[k] for k in dims)
    moved = [k for k in dims if k is not None and x.shape[k] != 1]
    if moved != sorted(moved):
        x = x.reshape([x.shape[k] for k in sorted(moved)]).transpose([sorted(moved).index(k) for k in moved])
    return x.reshape(shape)


def _broadcast_type(args: Args, attrs: Attrs) -> Type:
    (x,), shape = args, attrs["shape"]
    require(joint_shape([x.shape, shape]) == shape, f"{x.type} does not broadcast to {show(shape)}")
    return Type(x.dtype, shape)


def _reshape_type(args: Args, attrs: Attrs) -> Type:
    def factors(shape: Shape) -> tuple[int, list[int]]:
        runtime = sorted(d.serial for d in shape if isinstance(d, Node))
        return math.prod(d for d in shape if isinstance(d, int)), runtime

    (x,), shape = args, attrs["shape"]
    require(factors(x.shape) == factors(shape), f"cannot reshape {x.type} to {show(shape)}")
    return Type(x.dtype, shape)


def _index_shape(valid: Node, indices: Args, count: int) -> Shape:
    require(valid.dtype is BOOL, f"the mask of an access must be bool, not {valid.dtype}")
    require(len(indices) == count, f"{len(indices)} indices for {count} dimensions")
    require(all(index.dtype is INDEX for index in indices), "indices must have the dtype index")
    return joint_shape(arg.shape for arg in (valid, *indices))


def _take_type(args: Args, attrs: Attrs) -> Type:
    x, valid, *indices = args
    shape = _index_shape(valid, indices, min(len(indices), x.rank))
    return Type(x.dtype, joint_shape([shape, x.shape[len(indices) :]]))


def _put_type(args: Args, attrs: Attrs) -> Type:
    x, value, *rest = args
    require(value.dtype is x.dtype, f"cannot add {value.dtype} into {x.dtype}")
    joint_shape([_take_type((x, *rest), attrs).shape, value.shape])
    return x.type


def _load_type(args: Args, attrs: Attrs) -> Type:
    return Type(attrs["buffer"].dtype, _index_shape(args[0], args[1:], len(attrs["buffer"].shape)))


def _store_type(args: Args, attrs: Attrs) -> None:
    buffer, value = attrs["buffer"], args[0]
    require(buffer.writable, f"'{buffer.name}' is an input and cannot be written")
    require(value.dtype is buffer.dtype, f"'{buffer.name}' holds {buffer.dtype}, but the value is {value.dtype}")
    require(attrs["combine"] in STORE_COMBINES, f"a store cannot combine by {attrs['combine']}")
    joint_shape([value.shape, _load_type(args[1:], attrs).shape])


def _check_combine(x: Node, combine: str, axes: Sequence[int]) -> None:
    require(combine in REDUCTIONS, f"no reduction by {combine}")
    require((combine in ("or", "and")) == (x.dtype is BOOL), f"{REDUCTIONS[combine]} does not take {x.dtype}")
    require(len(set(axes)) == len(axes) and all(0 <= k < x.rank for k in axes), f"{x.type} has no axes {axes}")


def _reduce_type(args: Args, attrs: Attrs) -> Type:
    (x,) = args
    _check_combine(x, attrs["combine"], attrs["axes"])
    return Type(x.dtype, tuple(d for k, d in enumerate(x.shape) if k not in attrs["axes"]))


def _reduce(xp: Any, x: Any, combine: str, axes: tuple[int, ...]) -> Any:
    if xp is np and combine in ("maximum", "minimum"):
        return getattr(np, combine).reduce(x, axes, initial=neutral(combine, FROM_NUMPY[x.dtype]))
    if xp is np and x.dtype == np.float32:
        x = x.astype(np.float64)
    return getattr(xp, REDUCTIONS[combine])(x, axis=axes, **({"dtype": x.dtype} if combine in ("add", "mul") else {}))


def _cumulate_type(args: Args, attrs: Attrs) -> Type:
    _check_combine(args[0], attrs["combine"], (attrs["axis"],))
    require(args[0].dtype is not BOOL and isinstance(attrs["reverse"], bool), "cannot cumulate bool")
    return args[0].type


def _cumulate(xp: Any, x: Any, combine: str, axis: int, reverse: bool) -> Any:
    if xp is not np:
        from jax import lax

        return getattr(lax, "cum" + REDUCTIONS[combine])(x, axis, reverse)
    running = getattr(np, "multiply" if combine == "mul" else combine).accumulate
    x = x.astype(np.float64) if x.dtype == np.float32 and combine == "add" else x
    return np.flip(running(np.flip(x, axis), axis), axis) if reverse else running(x, axis)


def _contract_type(args: Args, attrs: Attrs) -> Type:
    a, b, a_live, b_live = args
    operands, _, out = attrs["spec"].partition("->")
    left, _, right = operands.partition(",")
    parts = (left, right, out)
    valid = all(len(set(part)) == len(part) for part in parts) and (len(left), len(right)) == (a.rank, b.rank)
    shared = all(sum(label in part for part in parts) > 1 for label in left + right + out)
    require(valid and shared, f"no contraction {attrs['spec']} of {a.type} and {b.type}")
    sizes = dict(zip(left, a.shape))
    for label, length in zip(right, b.shape):
        require(sizes.setdefault(label, length) == length, f"cannot contract {a.type} with {b.type}: lengths differ")
    for operand, live in ((a, a_live), (b, b_live)):
        require(operand.dtype is not BOOL and attrs["dtype"] is not BOOL, "cannot contract bool: cast it first")
        require(live.dtype is BOOL and joint_shape([operand.shape, live.shape]) == operand.shape, "bad live mask")
    return Type(attrs["dtype"], tuple(sizes[label] for label in out))


def _contract(xp: Any, a: Any, b: Any, a_live: Any, b_live: Any, spec: str, dtype: DType) -> Any:
    """NumPy only: compiled back ends see no masks, and each picks its own precision."""
    wide = np.float64 if dtype.is_float else dtype.numpy
    a, b = a.astype(wide), b.astype(wide)
    if (a_live.all() or np.isfinite(b).all()) and (b_live.all() or np.isfinite(a).all()):
        return np.einsum(spec, a, b, optimize=True)
    operands, out = spec.split("->")
    left, right = operands.split(",")
    order = [label for label in left if label not in out] + list(out)

    def spread(x: Any, own: str, shape: tuple[int, ...]) -> Any:
        return _view(np, np.broadcast_to(x, shape), [own.index(k) if k in own else None for k in order])

    parts = np.broadcast_arrays(
        spread(a, left, a.shape),
        spread(b, right, b.shape),
        spread(a_live, left, a.shape),
        spread(b_live, right, b.shape),
    )
    summed = len(order) - len(out)
    total = np.zeros(parts[0].shape[summed:], wide)
    for term in np.ndindex(parts[0].shape[:summed]):
        total += np.where(parts[2][term] & parts[3][term], parts[0][term] * parts[1][term], 0)
    return total


def _reduced_degree(node: Node, x: Degree) -> Degree | None:
    combine = node.attrs["combine"]
    return x if combine in ("maximum", "minimum") or (combine == "add" and not x.shift) else None


def _contracted_degree(node: Node, a: Degree, b: Degree, a_live: Degree, b_live: Degree) -> Degree | None:
    return None if a.shift or b.shift else degree.multiplied(node, a, b)


def _taken_degree(node: Node, x: Degree, *rest: Degree) -> Degree | None:
    return x if node.attrs["inside"] and all(other == degree.STILL for other in rest) else None


def _reduced_padding(node: Node) -> list[tuple[Sequence[int], Any]]:
    return [(node.attrs.get("axes") or (node.attrs["axis"],), neutral(node.attrs["combine"], node.dtype))]


def _contracted_padding(node: Node) -> list[tuple[Sequence[int], Any]]:
    return [([own.index(label) for label in summed_labels(node)], 0) for own in labels(node)[:2]]


# fmt: off
define("const", Kind.LEAF, lambda args, attrs: Type(attrs["dtype"]), (0, 0), "value", "dtype")
define("param", Kind.LEAF, lambda args, attrs: require(False, "a parameter belongs to a region"), (0, 0))
define("gathers", Kind.LEAF, lambda args, attrs: Type(BOOL), (0, 0), array=lambda xp: xp.asarray(True))
define("span", Kind.LEAF, _span_type, (1, 1), "shape",
       flow=flow.made_here, array=lambda xp, start, shape: start + xp.arange(shape[0], dtype=start.dtype))
define("view", Kind.SHAPE, _view_type, (1, 1), "dims", flow=flow.viewed, array=_view, degree=degree.common)
define("broadcast", Kind.SHAPE, _broadcast_type, (1, 1), "shape",
       flow=flow.in_place, array=lambda xp, x, shape: xp.broadcast_to(x, shape), degree=degree.common)
define("reshape", Kind.SHAPE, _reshape_type, (1, 1), "shape",
       flow=flow.reshaped, array=lambda xp, x, shape: x.reshape(shape), degree=degree.common)
define("take", Kind.SHAPE, _take_type, (2, MANY), "inside", flow=flow.taken, degree=_taken_degree)
define("put", Kind.SHAPE, _put_type, (3, MANY), "inside", flow=flow.put)
define("reduce", Kind.REDUCE, _reduce_type, (1, 1), "combine", "axes",
       flow=flow.reduced, padding=_reduced_padding, array=_reduce, degree=_reduced_degree)
define("cumulate", Kind.REDUCE, _cumulate_type, (1, 1), "combine", "axis", "reverse",
       flow=flow.cumulated, padding=_reduced_padding, array=_cumulate, degree=_reduced_degree)
define("contract", Kind.CONTRACT, _contract_type, (4, 4), "spec", "dtype",
       flow=flow.contracted, padding=_contracted_padding, array=_contract, degree=_contracted_degree)
define("load", Kind.MEMORY, _load_type, (1, MANY), "buffer", flow=flow.in_place)
define("store", Kind.MEMORY, _store_type, (2, MANY), "buffer", "combine", flow=flow.in_place)
define("print", Kind.MEMORY, lambda args, attrs: None, (0, MANY), "text", flow=None)
# fmt: on
