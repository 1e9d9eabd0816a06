"""Local rewrites that the builder applies to every new node. Each keeps the node's type and its exact value.

Floats get no algebra that NaN or infinity would break: `x * 0` stays. Broadcasts move outwards, so work is done at
the smallest shape and a constant tensor is always a broadcast scalar.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from lowering import ops
from lowering.ir.builder import RULES, const, emit, index
from lowering.ir.intervals import bounds, lower
from lowering.ir.nodes import Node, buffer_of, constant
from lowering.ir.shapes import joint_shape, varying
from lowering.ir.types import BOOL, F32, INDEX, DType
from lowering.ops import control
from lowering.ops.access import access, access_shape, adds, store
from lowering.ops.contraction import contract, label_sizes, labels
from lowering.ops.elementwise import cast
from lowering.ops.functions import neutral
from lowering.ops.movement import broadcast, full, span, unreduce, view
from lowering.ops.reductions import reduce
from lowering.simplify.linear import Linear, linear


def _narrow(node: Node) -> Node:
    return node.args[0] if isinstance(node.op, ops.Broadcast) else node


def _elementwise(node: Node) -> Node | None:
    args, is_known = node.args, True
    for arg in args:
        if isinstance(arg.op, ops.Broadcast):
            return emit(node.op, *map(_narrow, args))
        is_known = is_known and constant(arg) is not None
    if node.op is ops.OPAQUE:
        return args[0]
    if is_known:
        with np.errstate(all="ignore"):
            rounds_once = args[-1].dtype.is_narrow_float and not isinstance(node.op, ops.Bitcast)
            dtypes = (F32 if rounds_once and arg.dtype.is_float else arg.dtype for arg in args)
            arrays = (np.asarray(constant(arg), dtype.numpy) for arg, dtype in zip(args, dtypes))
            return const(np.asarray(node.op.evaluate(np, *arrays)).astype(node.dtype.numpy).item(), node.dtype)
    if not node.dtype.is_float and (ends := bounds(node))[0] == ends[1]:
        return const(ends[0], node.dtype)
    for rule in (_identities, _logic, _index_arithmetic):
        if (simpler := rule(node)) is not None:
            return simpler
    return None


@functools.cache
def _unit(op: ops.Function, dtype: DType) -> bool | int | float:
    return dtype.convert(neutral(op, dtype))


def _identities(node: Node) -> Node | None:
    args = node.args
    match node.op:
        case ops.ADD | ops.MUL | ops.MAXIMUM | ops.MINIMUM | ops.AND | ops.OR:
            unit = _unit(node.op, node.dtype)
            for a, b in (args, args[::-1]):
                if constant(a) == unit or (a is b and node.op not in (ops.ADD, ops.MUL)):
                    return b
        case ops.SUB | ops.XOR | ops.SHL | ops.SHR if constant(args[1]) == 0:
            return args[0]
        case ops.DIV | ops.FLOORDIV if constant(args[1]) == 1:
            return args[0]
        case ops.NEG | ops.NOT if args[0].op == node.op:
            return args[0].args[0]
        case ops.Cast() if args[0].dtype is node.dtype:
            return args[0]
        case ops.Cast() if isinstance(args[0].op, ops.Cast) and args[0].args[0].dtype is node.dtype:
            middle = args[0].dtype
            if middle.kind == node.dtype.kind and middle.bits > node.dtype.bits:
                return args[0].args[0]
        case ops.LT if constant(args[0]) == math.inf or constant(args[1]) == -math.inf:
            return const(False, BOOL)
    return None


def _logic(node: Node) -> Node | None:
    if node.op in (ops.AND, ops.OR) and node.dtype is BOOL:
        for a, b in (node.args, node.args[::-1]):
            if a.op in (ops.AND, ops.OR) and b in a.args:
                return a if a.op == node.op else b
    if node.op is not ops.SELECT:
        return None
    condition, a, b = node.args
    if (known := constant(condition)) is not None:
        return a if known else b
    if a is b:
        return a
    if condition.op is ops.NOT:
        return ops.SELECT(condition.args[0], b, a)
    if a.op is ops.SELECT and a.args[0] is condition:
        return ops.SELECT(condition, a.args[1], b)
    if b.op is ops.SELECT and b.args[0] is condition:
        return ops.SELECT(condition, a, b.args[2])
    if a.op is ops.SELECT and a.args[2] is b:
        return ops.SELECT(condition & a.args[0], a.args[1], b)
    if isinstance(a.op, ops.Load) and a.args[0] is condition and constant(b) == 0:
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
        case ops.ADD | ops.SUB | ops.MUL | ops.NEG if not node.rank:
            canonical = linear(node).node()
            return None if canonical is node else canonical
        case ops.ADD:
            for a, b in (node.args, node.args[::-1]):
                if isinstance(a.op, ops.Span) and not b.rank:
                    return span(a.args[0] + b, a.shape[0])
                if isinstance(a.op, ops.View) and isinstance(a.args[0].op, ops.Span) and not b.rank:
                    return view(a.args[0] + b, a.op.dims)
        case ops.EQ if node.args[0] is node.args[1] and not node.rank:
            return const(True, BOOL)
        case ops.LT | ops.LE | ops.MINIMUM | ops.MAXIMUM:
            a, b = node.args
            low, high = (linear(a) - linear(b)).bounds
            if node.op is ops.LT:
                return const(high < 0, BOOL) if high < 0 or low >= 0 else None
            if node.op is ops.LE:
                return const(high <= 0, BOOL) if high <= 0 or low > 0 else None
            if high <= 0 or low >= 0:
                return a if (high <= 0) == (node.op is ops.MINIMUM) else b
        case ops.FLOORDIV | ops.MOD if (divisor := constant(node.args[1])) is not None and divisor > 0:
            # Whole multiples of the divisor leave the division: (64 * i + 63) // 64 is i.
            form = linear(node.args[0])
            whole, rest = form.split(lambda atom: form.terms[atom] % divisor == 0)
            low, high = rest.bounds
            periods = low // divisor if low // divisor == high // divisor else None
            if periods is not None and node.op is ops.MOD:
                return (rest - Linear(periods * divisor)).node()
            quotient = Linear(0, {atom: factor // divisor for atom, factor in whole.terms.items()})
            if periods is not None:
                return (quotient + Linear(periods)).node()
            if whole.terms:
                return rest.node() % divisor if node.op is ops.MOD else quotient.node() + rest.node() // divisor
    return None


def _view(node: Node) -> Node | None:
    (x,), dims = node.args, node.op_as(ops.View).dims
    if not x.rank:
        return x
    if isinstance(x.op, ops.View):
        return view(x.args[0], (None if k is None else x.op.dims[k] for k in dims))
    if isinstance(x.op, ops.Broadcast):
        return view(x.args[0], dims) if x.args[0].rank else x.args[0]
    if not varying(x.shape) and isinstance(x.op, ops.Span):
        return x.args[0]
    if not dims and isinstance(x.op, ops.Elementwise):
        return emit(x.op, *(view(arg, ()) for arg in x.args))
    if x.shape == node.shape and all(dims[k] == k for k in varying(x.shape)):
        return x
    return None


def _broadcast(node: Node) -> Node | None:
    (x,) = node.args
    if 0 in node.shape:
        return None if constant(x) == 0 and not x.rank else const(0, node.dtype)
    return x.args[0] if isinstance(x.op, ops.Broadcast) else x if x.shape == node.shape else None


def _reshape(node: Node) -> Node | None:
    (x,) = node.args
    if (value := constant(x)) is not None:
        return const(value, node.dtype)
    old, new = varying(x.shape), varying(node.shape)
    if [x.shape[k] for k in old] == [node.shape[k] for k in new]:
        return view(x, (old[new.index(k)] if k in new else None for k in range(node.rank)))
    return emit(node.op, x.args[0]) if isinstance(x.op, ops.Reshape) else None


def _reduce(node: Node) -> Node | None:
    (x,), op = node.args, node.op_as(ops.Reduce)
    combine, axes = op.combine, op.axes
    unit = const(neutral(combine, node.dtype), node.dtype)
    if any(x.shape[k] == 0 for k in axes) or _narrow(x) is unit:
        return unit
    inner = _narrow(x)
    flat = [k for k in axes if not inner.rank or inner.shape[k] == 1]
    counted = [x.shape[k] for k in flat if x.shape[k] != 1]
    if any(lower(length) < 1 for length in counted) or (counted and combine is ops.MUL) or not (flat or x is not inner):
        return None
    if inner.rank:
        kept = [k for k in range(x.rank) if k not in flat]
        inner = reduce(view(inner, kept), combine, (kept.index(k) for k in axes if k not in flat))
    for length in counted if combine is ops.ADD else ():
        inner = inner * cast(index(length), node.dtype)
    return inner


def _cumulate(node: Node) -> Node | None:
    (x,) = node.args
    settled = constant(x) == neutral(node.op_as(ops.Cumulate).combine, node.dtype)
    return x if settled or x.shape[node.op_as(ops.Cumulate).axis] == 1 else None


def _contract(node: Node) -> Node | None:
    a, b, *live = node.args
    zeros = [constant(a) == 0, constant(b) == 0]
    sizes = label_sizes(node)
    if False in map(constant, live) or 0 in sizes.values() or (all if node.dtype.is_float else any)(zeros):
        return const(0, node.dtype)
    units = [label for label, length in sizes.items() if length == 1]
    if units:
        *own, out = labels(node)
        left, right, kept = ("".join(label for label in part if label not in units) for part in (*own, out))
        a, b, *live = (
            view(x, map(old.index, new)) if x.rank else x for x, old, new in zip(node.args, own * 2, (left, right) * 2)
        )
        inner = contract(f"{left},{right}->{kept}", a, b, node.dtype, *live)
        return view(inner, (kept.index(label) if label in kept else None for label in out))
    narrow = [_narrow(mask) for mask in live]
    return emit(node.op, a, b, *narrow) if narrow != live else None


def _read(node: Node) -> Node | None:
    (valid, indices), is_take = access(node), isinstance(node.op, ops.Take)
    if constant(valid) is False:
        return const(0, node.dtype)
    if 0 in (node.args[0] if is_take else buffer_of(node)).shape:
        return ops.SELECT(valid, const(math.nan if node.dtype.is_float else 0, node.dtype), 0)
    if is_take and node.op_as(ops.Take).inside and (value := constant(node.args[0])) is not None:
        return ops.SELECT(valid, const(value, node.dtype), 0)
    args = (*node.args[:is_take], *map(_narrow, (valid, *indices)))
    return emit(node.op, *args) if args != node.args else None


def _put(node: Node) -> Node | None:
    x, value, valid = node.args[:3]
    return x if constant(value) == 0 or constant(valid) is False or 0 in access_shape(node) else None


def _store(node: Node) -> Node | None:
    """A store that changes nothing gives way to a placeholder, and so never joins its region."""
    value, valid = node.args[:2]
    idle = constant(valid) is False or (adds(node) and constant(value) == 0)
    shape = access_shape(node)
    if idle or 0 in shape or not buffer_of(node).size:
        return const(0, INDEX)
    indices = [_narrow(place) for place in node.args[2:]]
    if indices != list(node.args[2:]) and joint_shape(x.shape for x in (value, valid, *indices)) == shape:
        return emit(node.op, value, valid, *indices)
    repeated = [k for k in varying(shape) if all(not place.rank or place.shape[k] == 1 for place in indices)]
    # Terms for one place are combined first. Floats only if they add: the derivative at a tie follows their order.
    function = node.op_as(ops.Store).function
    if not repeated or not function or value.dtype.is_narrow or (value.dtype.is_float and function is not ops.ADD):
        return None
    total = reduce(broadcast(ops.SELECT(valid, value, neutral(function, value.dtype)), shape), function, repeated)
    return store(buffer_of(node), indices, unreduce(total, repeated), _any_along(valid, repeated), function)


def _any_along(mask: Node, axes: list[int]) -> Node:
    return unreduce(reduce(mask, ops.OR, axes), axes) if mask.rank else mask


def _result(node: Node) -> Node | None:
    owner, position = node.args[0], node.op_as(ops.Result).index
    given = {region.results[position] for region in control.yielding(owner)}
    if isinstance(owner.op, ops.If):
        value = given.pop()
        return None if given or not value.free.isdisjoint(owner.regions[0].bound) else value
    first = control.initial(owner)[position]
    return first if given <= {first, *control.carried(owner)[position]} and not isinstance(owner.op, ops.Fold) else None


def _typed(rule: Callable[[Node], Node | None], node: Node) -> Node | None:
    """Rules may give a smaller shape: stretch it back."""
    if 0 in node.shape and not isinstance(node.op, ops.Broadcast):
        return full(node.type, 0)
    simpler = rule(node)
    if simpler is None:
        return None
    assert simpler.dtype is node.dtype, (node, simpler)
    stretched = broadcast(simpler, node.shape)
    return None if stretched is node else stretched


def _span(node: Node) -> Node | None:
    return node.args[0] if node.shape == (1,) else None


_OF_VALUES: dict[type[ops.Op], Callable[[Node], Node | None]] = {
    ops.Span: _span, ops.View: _view, ops.Broadcast: _broadcast, ops.Reshape: _reshape, ops.Reduce: _reduce,
    ops.Cumulate: _cumulate, ops.Contract: _contract, ops.Load: _read, ops.Take: _read, ops.Put: _put,
    ops.Result: _result, ops.Elementwise: _elementwise,
}  # fmt: skip
RULES.update({kind: functools.partial(_typed, rule) for kind, rule in _OF_VALUES.items()} | {ops.Store: _store})
RULES[ops.Dot] = lambda node: None  # its operands are words, to which no rule for numbers applies
