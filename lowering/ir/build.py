"""Constructors. They check types, simplify, intern pure nodes, and append effects to the open region."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from lowering.errors import IntentError, Source
from lowering.ir.nodes import Node, Origin, Region
from lowering.ir.table import OPS
from lowering.ir.types import BOOL, INDEX, Buffer, Dim, DType, Shape, Type

Value: TypeAlias = Node | bool | int | float
Body: TypeAlias = Callable[..., Sequence[Node] | None]


class _State(threading.local):
    def __init__(self) -> None:
        self.regions: list[list[Node]] = []
        self.simplifying = True
        self.source: Source | None = None
        self.origin: Origin | None = None
        self.locate: Callable[[], Source | None] | None = None


state = _State()
RULES: dict[str, Callable[[Node], Node | None]] = {}
"""Local simplifications by op, filled by `simplify`."""
_interned: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()
_lock = threading.RLock()


@contextmanager
def setting(**values: Any) -> Iterator[None]:
    """Change `state` for a while: `simplifying`, the `source` of new nodes, or how to `locate` it."""
    saved = {name: getattr(state, name) for name in values}
    vars(state).update(values)
    try:
        yield
    finally:
        vars(state).update(saved)


def here() -> Source | None:
    return state.locate() if state.locate else state.source


def emit(op: str, *args: Node, **attrs: Any) -> Node:
    """A node without regions."""
    if "shape" in attrs:
        attrs["shape"] = tuple(map(dim, attrs["shape"]))
    effect = op in ("store", "print") or (op == "load" and attrs["buffer"].writable)
    # repr tells -0.0 from 0.0, and makes NaN equal to itself.
    key = (op, args, (repr(attrs["value"]), attrs["dtype"]) if op == "const" else tuple(sorted(attrs.items())))
    with _lock:
        node = None if effect else _interned.get(key)
        if node is None:
            try:
                result = OPS[op].typing(args, attrs)
            except IntentError as error:
                raise IntentError(error.message, here()) from None
            node = Node(op, args, attrs, () if result is None else (result,), effect=effect)
            node.source = here()
            if effect:
                node.origin = state.origin or Origin()
            else:
                _interned[key] = node
    if state.simplifying and op in RULES:
        if "simpler" not in node.cache:
            node.cache["simpler"] = RULES[op](node)
        if (simpler := node.cache["simpler"]) is not None:
            if node.origin and not any(own.origin is node.origin for own in state.regions[-1][-1:]):
                node.origin.is_idle = True
            return simpler
    if effect:
        state.regions[-1].append(node)
    return node


def restate(effect: Node, args: Sequence[Node], **changes: Any) -> Node:
    """The load, store or print that takes the place of `effect`."""
    with setting(origin=effect.origin, source=effect.source or state.source):
        return emit(effect.op, *args, **{**effect.attrs, **changes})


def param(type: Type, bounds: tuple[int, int] | None = None, name: str = "") -> Node:
    node = Node("param", (), {"shape": type.shape, "bounds": bounds}, (type,))
    node.name = name
    return node


def open_region() -> None:
    state.regions.append([])


def close_region(params: Sequence[Node], results: Iterable[Node] = ()) -> Region:
    return Region(tuple(params), tuple(state.regions.pop()), tuple(results))


def region(params: Sequence[Node], body: Body) -> Region:
    depth = len(state.regions)
    open_region()
    try:
        return close_region(params, body(*params) or ())
    finally:
        del state.regions[depth:]


def assemble(op: str, args: Sequence[Node], regions: Sequence[Region], **attrs: Any) -> Node:
    """A control node from finished regions, whose parameters came from the op's `params` rule."""
    try:
        types = tuple(OPS[op].typing(args, attrs, regions))
    except IntentError as error:
        raise IntentError(error.message, here()) from None
    node = Node(op, tuple(args), attrs, types, tuple(regions), any(part.effects for part in regions))
    node.source = here()
    if node.effect:
        state.regions[-1].append(node)
    return node


def results(node: Node) -> tuple[Node, ...]:
    return tuple(emit("result", node, index=index) for index in range(len(node.types)))


def control(op: str, args: Sequence[Node], bodies: Sequence[Body], **attrs: Any) -> tuple[Node, ...]:
    """The results of a control node. Each body is called once, on its region's parameters."""
    if state.simplifying:
        # A branch that counts blocks stays while it can be taken.
        if op == "if" and args[0].op == "const" and not ("blocks" in attrs and args[0].attrs["value"]):
            return tuple(bodies[0 if args[0].attrs["value"] else 1]() or ())
        if op in ("loop", "sweep", "fold"):
            steps = args[1] - args[0] if op == "loop" else args[0]
            if (steps <= 0) is const(True, BOOL):
                return tuple(args[2 if op == "loop" else 1 :])
    rule = OPS[op].params
    assert rule is not None
    regions = [region(params, body) for params, body in zip(rule(args, attrs), bodies)]
    return results(assemble(op, args, regions, **attrs))


def loop(begin: Dim, end: Dim, initial: Sequence[Node], body: Body, **attrs: Any) -> tuple[Node, ...]:
    return control("loop", (index(begin), index(end), *initial), [body], **attrs)


def sweep(length: Dim, initial: Sequence[Node], body: Body, **attrs: Any) -> tuple[Node, ...]:
    return control("sweep", (index(length), *initial), [body], **attrs)


def branch(condition: Node, taken: Body, otherwise: Body, **attrs: Any) -> tuple[Node, ...]:
    return control("if", (condition,), [taken, otherwise], **attrs)


def const(value: Any, dtype: DType) -> Node:
    return emit("const", value=dtype.convert(value), dtype=dtype)


def index(value: Dim) -> Node:
    return value if isinstance(value, Node) else const(value, INDEX)


def dim(length: Dim) -> Dim:
    return length.attrs["value"] if isinstance(length, Node) and length.op == "const" else length


def full(type: Type, value: Any) -> Node:
    return broadcast(const(value, type.dtype), type.shape)


def apply(op: str, *operands: Value) -> Node:
    """An elementwise op. Python numbers take the type of the nodes beside them."""
    dtype = next((x.dtype for x in operands[op == "select" :] if isinstance(x, Node)), INDEX)
    return emit(op, *(x if isinstance(x, Node) else const(x, dtype) for x in operands))


Node.apply = staticmethod(apply)


def select(condition: Node, taken: Value, otherwise: Value) -> Node:
    return apply("select", condition, taken, otherwise)


def minimum(a: Value, b: Value) -> Node:
    return apply("minimum", a, b)


def maximum(a: Value, b: Value) -> Node:
    return apply("maximum", a, b)


def equal(a: Value, b: Value) -> Node:
    return apply("eq", a, b)


def ceil_div(a: Dim, b: int) -> Node:
    return (index(a) + (b - 1)) // b


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else emit("cast", x, dtype=dtype)


def span(start: Dim, length: Dim) -> Node:
    return emit("span", index(start), shape=(length,))


def view(x: Node, dims: Iterable[int | None]) -> Node:
    dims = tuple(dims)
    return x if dims == tuple(range(x.rank)) else emit("view", x, dims=dims)


def along(vector: Node, axis: int, rank: int) -> Node:
    """A vector laid along one dimension of `rank`."""
    return view(vector, (0 if k == axis else None for k in range(rank)))


def coordinate(shape: Shape, axis: int) -> Node:
    return along(span(0, shape[axis]), axis, len(shape))


def unreduce(x: Node, axes: Sequence[int]) -> Node:
    """Put back, as dimensions of 1, the axes that a reduction removed."""
    kept = iter(range(x.rank))
    return view(x, (None if k in axes else next(kept) for k in range(x.rank + len(axes))))


def broadcast(x: Node, shape: Shape) -> Node:
    return x if x.shape == tuple(map(dim, shape)) else emit("broadcast", x, shape=shape)


def reduce(x: Node, combine: str, axes: Iterable[int] | None = None) -> Node:
    chosen = tuple(sorted(range(x.rank) if axes is None else axes))
    return emit("reduce", x, combine=combine, axes=chosen) if chosen else x


def contract(spec: str, a: Node, b: Node, dtype: DType, a_live: Node | None = None, b_live: Node | None = None) -> Node:
    return emit("contract", a, b, _or_true(a_live), _or_true(b_live), spec=spec, dtype=dtype)


def load(buffer: Buffer, indices: Sequence[Node], valid: Node | None = None) -> Node:
    return emit("load", _or_true(valid), *indices, buffer=buffer)


def store(
    buffer: Buffer, indices: Sequence[Node], value: Node, valid: Node | None = None, combine: str | None = None
) -> Node:
    return emit("store", value, _or_true(valid), *indices, buffer=buffer, combine=combine)


def take(x: Node, indices: Sequence[Node], valid: Node | None = None, inside: bool = False) -> Node:
    """`inside` promises that every valid index is within bounds."""
    return emit("take", x, _or_true(valid), *indices, inside=inside)


def put(x: Node, indices: Sequence[Node], value: Node, valid: Node | None = None, inside: bool = False) -> Node:
    return emit("put", x, value, _or_true(valid), *indices, inside=inside)


def leading(x: Node, axis: int) -> Node:
    """`x` with `axis` in front and a 1 in its place: the form in which `take` and `put` index that axis."""
    return view(x, (axis, *(None if k == axis else k for k in range(x.rank))))


def unleading(x: Node, axis: int) -> Node:
    """The inverse of `leading`."""
    return view(x, (0 if k == axis else k + 1 for k in range(x.rank - 1)))


def take_along(x: Node, axis: int, positions: Node, inside: bool = True) -> Node:
    """`x` at a vector of `positions` along one axis."""
    return take(leading(x, axis), [along(positions, axis, x.rank)], inside=inside)


def _or_true(mask: Node | None) -> Node:
    return const(True, BOOL) if mask is None else mask
