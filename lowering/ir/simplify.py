"""Local rewrites that the builder applies to every new node. Each keeps the node's type and its exact value.

Floats get no algebra that NaN or infinity would break: `x * 0` stays. Broadcasts move outwards, so work is done at
the smallest shape and a constant tensor is always a broadcast scalar.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from lowering.ir import build, control, elementwise, structural
from lowering.ir.build import RULES, broadcast, const, emit, full
from lowering.ir.intervals import bounds, lower
from lowering.ir.linear import Linear, linear
from lowering.ir.nodes import Node, constant
from lowering.ir.shapes import access_shape, joint_shape, label_sizes, labels, varying
from lowering.ir.table import OPS, Kind
from lowering.ir.types import BOOL, INDEX

assert structural  # its ops must be in the table before the rules are attached


def _narrow(node: Node) -> Node:
    return node.args[0] if node.op == "broadcast" else node


def _elementwise(node: Node) -> Node | None:
    args = tuple(map(_narrow, node.args))
    if args != node.args:
        return emit(node.op, *args, **node.attrs)
    values = [constant(arg) for arg in args]
    if node.op == "ordinary":
        return args[0]
    if None not in values:
        array = OPS[node.op].array
        assert array is not None
        with np.errstate(all="ignore"):
            arrays = (np.asarray(value, arg.dtype.numpy) for value, arg in zip(values, args))
            return const(np.asarray(array(np, *arrays, **node.attrs)).astype(node.dtype.numpy).item(), node.dtype)
    if not node.dtype.is_float and (ends := bounds(node))[0] == ends[1]:
        return const(ends[0], node.dtype)
    for rule in (_identities, _logic, _index_arithmetic):
        if (simpler := rule(node)) is not None:
            return simpler
    return None


def _identities(node: Node) -> Node | None:
    args = node.args
    match node.op:
        case "add" | "mul" | "maximum" | "minimum" | "and" | "or":
            unit = node.dtype.convert(elementwise.neutral(node.op, node.dtype))
            for a, b in (args, args[::-1]):
                if constant(a) == unit or (a is b and node.op not in ("add", "mul")):
                    return b
        case "sub" | "xor" | "shl" | "shr" if constant(args[1]) == 0:
            return args[0]
        case "div" | "floordiv" if constant(args[1]) == 1:
            return args[0]
        case "neg" | "not" if args[0].op == node.op:
            return args[0].args[0]
        case "cast" if args[0].dtype is node.dtype:
            return args[0]
        case "cast" if args[0].op == "cast" and args[0].args[0].dtype is node.dtype:
            middle = args[0].dtype
            if middle.kind == node.dtype.kind and middle.bits > node.dtype.bits:
                return args[0].args[0]
        case "lt" if constant(args[0]) == math.inf or constant(args[1]) == -math.inf:
            return const(False, BOOL)
    return None


def _logic(node: Node) -> Node | None:
    if node.op in ("and", "or") and node.dtype is BOOL:
        for a, b in (node.args, node.args[::-1]):
            if a.op in ("and", "or") and b in a.args:
                return a if a.op == node.op else b
    if node.op != "select":
        return None
    condition, a, b = node.args
    if (known := constant(condition)) is not None:
        return a if known else b
    if a is b:
        return a
    if condition.op == "not":
        return build.select(condition.args[0], b, a)
    if a.op == "select" and a.args[0] is condition:
        return build.select(condition, a.args[1], b)
    if b.op == "select" and b.args[0] is condition:
        return build.select(condition, a, b.args[2])
    if a.op == "select" and a.args[2] is b:
        return build.select(condition & a.args[0], a.args[1], b)
    if a.op == "load" and a.args[0] is condition and constant(b) == 0:
        return a
    if node.dtype is BOOL and constant(b) is not None:
        return ~condition | a if constant(b) else condition & a
    if node.dtype is BOOL and constant(a) is not None:
        return condition | b if constant(a) else ~condition & b
    return None


def _index_arithmetic(node: Node) -> Node | None:
    if node.args[0].dtype is not INDEX:
        return None
    match node.op:
        case "add" | "sub" | "mul" | "neg" if not node.rank:
            canonical = linear(node).node()
            return None if canonical is node else canonical
        case "add":
            for a, b in (node.args, node.args[::-1]):
                if a.op == "span" and not b.rank:
                    return build.span(a.args[0] + b, a.shape[0])
                if a.op == "view" and a.args[0].op == "span" and not b.rank:
                    return build.view(a.args[0] + b, a.attrs["dims"])
        case "lt" | "le" | "minimum" | "maximum":
            a, b = node.args
            low, high = (linear(a) - linear(b)).bounds
            if node.op == "lt":
                return const(high < 0, BOOL) if high < 0 or low >= 0 else None
            if node.op == "le":
                return const(high <= 0, BOOL) if high <= 0 or low > 0 else None
            if high <= 0 or low >= 0:
                return a if (high <= 0) == (node.op == "minimum") else b
        case "floordiv" | "mod" if (divisor := constant(node.args[1])) is not None and divisor > 0:
            # Whole multiples of the divisor leave the division: (64 * i + 63) // 64 is i.
            form = linear(node.args[0])
            whole, rest = form.split(lambda atom: form.terms[atom] % divisor == 0)
            low, high = rest.bounds
            periods = low // divisor if low // divisor == high // divisor else None
            if periods is not None and node.op == "mod":
                return (rest - Linear(periods * divisor)).node()
            quotient = Linear(0, {atom: factor // divisor for atom, factor in whole.terms.items()})
            if periods is not None:
                return (quotient + Linear(periods)).node()
            if whole.terms:
                return rest.node() % divisor if node.op == "mod" else quotient.node() + rest.node() // divisor
    return None


def _view(node: Node) -> Node | None:
    (x,), dims = node.args, node.attrs["dims"]
    if not x.rank:
        return x
    if x.op == "view":
        return build.view(x.args[0], (None if k is None else x.attrs["dims"][k] for k in dims))
    if x.op == "broadcast":
        return build.view(x.args[0], dims) if x.args[0].rank else x.args[0]
    if not varying(x.shape) and x.op == "span":
        return x.args[0]
    if not dims and x.kind is Kind.ELEMENTWISE:
        return emit(x.op, *(build.view(arg, ()) for arg in x.args), **x.attrs)
    if x.shape == node.shape and all(dims[k] == k for k in varying(x.shape)):
        return x
    return None


def _broadcast(node: Node) -> Node | None:
    (x,) = node.args
    if 0 in node.shape:
        return None if constant(x) == 0 and not x.rank else const(0, node.dtype)
    return x.args[0] if x.op == "broadcast" else x if x.shape == node.shape else None


def _reshape(node: Node) -> Node | None:
    (x,) = node.args
    if (value := constant(x)) is not None:
        return const(value, node.dtype)
    old, new = varying(x.shape), varying(node.shape)
    if [x.shape[k] for k in old] == [node.shape[k] for k in new]:
        return build.view(x, (old[new.index(k)] if k in new else None for k in range(node.rank)))
    return emit("reshape", x.args[0], **node.attrs) if x.op == "reshape" else None


def _reduce(node: Node) -> Node | None:
    (x,), combine, axes = node.args, node.attrs["combine"], node.attrs["axes"]
    unit = const(elementwise.neutral(combine, node.dtype), node.dtype)
    if any(x.shape[k] == 0 for k in axes) or _narrow(x) is unit:
        return unit
    inner = _narrow(x)
    flat = [k for k in axes if not inner.rank or inner.shape[k] == 1]
    counted = [x.shape[k] for k in flat if x.shape[k] != 1]
    if any(lower(length) < 1 for length in counted) or (counted and combine == "mul") or not (flat or x is not inner):
        return None
    if inner.rank:
        kept = [k for k in range(x.rank) if k not in flat]
        inner = build.reduce(build.view(inner, kept), combine, (kept.index(k) for k in axes if k not in flat))
    for length in counted if combine == "add" else ():
        inner = inner * build.cast(build.index(length), node.dtype)
    return inner


def _cumulate(node: Node) -> Node | None:
    (x,) = node.args
    settled = constant(x) == elementwise.neutral(node.attrs["combine"], node.dtype)
    return x if settled or x.shape[node.attrs["axis"]] == 1 else None


def _contract(node: Node) -> Node | None:
    a, b, *live = node.args
    zeros = [constant(a) == 0, constant(b) == 0]
    if False in map(constant, live) or 0 in label_sizes(node).values() or (all if node.dtype.is_float else any)(zeros):
        return const(0, node.dtype)
    units = [label for label, length in label_sizes(node).items() if length == 1]
    if units:
        *own, out = labels(node)
        left, right, kept = ("".join(label for label in part if label not in units) for part in (*own, out))
        a, b, *live = (
            build.view(x, map(old.index, new)) if x.rank else x
            for x, old, new in zip(node.args, own * 2, (left, right) * 2)
        )
        inner = build.contract(f"{left},{right}->{kept}", a, b, node.dtype, *live)
        return build.view(inner, (kept.index(label) if label in kept else None for label in out))
    narrow = [_narrow(mask) for mask in live]
    return emit("contract", a, b, *narrow, **node.attrs) if narrow != live else None


def _load(node: Node) -> Node | None:
    if constant(node.args[0]) is False:
        return const(0, node.dtype)
    if not node.attrs["buffer"].size:
        return build.select(node.args[0], const(math.nan if node.dtype.is_float else 0, node.dtype), 0)
    args = tuple(map(_narrow, node.args))
    return emit("load", *args, **node.attrs) if args != node.args else None


def _take(node: Node) -> Node | None:
    x, valid, *indices = node.args
    if constant(valid) is False:
        return const(0, node.dtype)
    if 0 in x.shape:
        return build.select(valid, const(math.nan if node.dtype.is_float else 0, node.dtype), 0)
    if node.attrs["inside"] and (value := constant(x)) is not None:
        return build.select(valid, const(value, node.dtype), 0)
    args = [_narrow(arg) for arg in (valid, *indices)]
    return emit("take", x, *args, **node.attrs) if args != [valid, *indices] else None


def _put(node: Node) -> Node | None:
    x, value, valid = node.args[:3]
    return x if constant(value) == 0 or constant(valid) is False or 0 in access_shape(node) else None


def _store(node: Node) -> Node | None:
    """A store that changes nothing gives way to a placeholder, and so never joins its region."""
    value, valid = node.args[:2]
    idle = constant(valid) is False or (node.attrs["combine"] == "add" and constant(value) == 0)
    shape = access_shape(node)
    if idle or 0 in shape or not node.attrs["buffer"].size:
        return const(0, INDEX)
    indices = [_narrow(index) for index in node.args[2:]]
    if indices != list(node.args[2:]) and joint_shape(x.shape for x in (value, valid, *indices)) == shape:
        return build.emit("store", value, valid, *indices, **node.attrs)
    repeated = [k for k in varying(shape) if all(not index.rank or index.shape[k] == 1 for index in indices)]
    if node.attrs["combine"] != "add" or not repeated or value.dtype.bits < 32:
        return None
    total = build.reduce(broadcast(build.select(valid, value, 0), shape), "add", repeated)
    return build.store(
        node.attrs["buffer"], indices, build.unreduce(total, repeated), _any_along(valid, repeated), "add"
    )


def _any_along(mask: Node, axes: list[int]) -> Node:
    return build.unreduce(build.reduce(mask, "or", axes), axes) if mask.rank else mask


def _result(node: Node) -> Node | None:
    owner, position = node.args[0], node.attrs["index"]
    given = {region.results[position] for region in control.yielding(owner)}
    if owner.op == "if":
        value = given.pop()
        return None if given or not value.free.isdisjoint(owner.regions[0].bound) else value
    first = control.initial(owner)[position]
    return first if given <= {first, *control.carried(owner)[position]} and owner.op != "fold" else None


def _typed(rule: Callable[[Node], Node | None], node: Node) -> Node | None:
    """Rules may give a smaller shape: stretch it back."""
    if node.op != "broadcast" and 0 in node.shape:
        return full(node.type, 0)
    simpler = rule(node)
    if simpler is None:
        return None
    assert simpler.dtype is node.dtype, (node, simpler)
    stretched = broadcast(simpler, node.shape)
    return None if stretched is node else stretched


_STRUCTURAL = {
    "view": _view, "broadcast": _broadcast, "reshape": _reshape, "reduce": _reduce, "cumulate": _cumulate,
    "contract": _contract, "load": _load, "take": _take, "put": _put, "result": _result,
    "span": lambda node: node.args[0] if node.shape == (1,) else None,
}  # fmt: skip
for _name, _op in OPS.items():
    if _op.kind is Kind.ELEMENTWISE or _name in _STRUCTURAL:
        RULES[_name] = functools.partial(_typed, _STRUCTURAL.get(_name, _elementwise))
RULES["store"] = _store
