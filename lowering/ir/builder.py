"""Making a node: checks its type, simplifies it, interns it if it is pure, and lists it in the open region if not."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from lowering.errors import IntentError, Source
from lowering.ir.leaves import Const, Param, Result
from lowering.ir.nodes import Node, Origin, Region
from lowering.ir.op import Body, Control, Op, Shaped
from lowering.ir.types import INDEX, Dim, DType, Type
from lowering.scoping import assigned

NodeLike: TypeAlias = Node | bool | int | float


class _State(threading.local):
    def __init__(self) -> None:
        self.regions: list[list[Node]] = []
        self.simplifying = True
        self.source: Source | None = None
        self.origin: Origin | None = None
        self.locate: Callable[[], Source | None] | None = None


state = _State()
RULES: dict[type[Op], Callable[[Node], Node | None]] = {}
"""Local simplifications by the op's class, filled by `simplify.rules`."""
_interned: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def setting(**values: Any) -> AbstractContextManager[None]:
    """Change `state` for a while: `simplifying`, the `source` of new nodes, or how to `locate` it."""
    return assigned(state, **values)


def here() -> Source | None:
    return state.locate() if state.locate else state.source


def emit(op: Op, *args: Node) -> Node:
    """A node without regions."""
    if isinstance(op, Shaped) and not all(isinstance(length, int) for length in op.shape):
        op = op.with_shape([dim(length) for length in op.shape])
    effect = op.is_effect
    with _lock:
        node = None if effect else _interned.get((op, args))
        if node is None:
            try:
                result = op.type_of(args)
            except IntentError as error:
                raise IntentError(error.message, here()) from None
            node = Node(op, args, () if result is None else (result,), effect=effect)
            node.source = None if node.is_shared else here()
            if effect:
                node.origin = state.origin or Origin()
            else:
                _interned[op, args] = node
    if state.simplifying:
        if "simpler" not in node.cache:
            rule = next((RULES[kind] for kind in type(op).__mro__ if kind in RULES), None)
            node.cache["simpler"] = rule and rule(node)
        if (simpler := node.cache["simpler"]) is not None:
            if node.origin and not any(own.origin is node.origin for own in state.regions[-1][-1:]):
                node.origin.is_idle = True
            return simpler
    if effect:
        state.regions[-1].append(node)
    return node


def interned(node: Node) -> Node:
    """The one object for a pure node that was not made by `emit`."""
    with _lock:
        return _interned.setdefault((node.op, node.args), node)


def restate(effect: Node, args: Sequence[Node], op: Op | None = None) -> Node:
    """The load, store or print that takes the place of `effect`."""
    with setting(origin=effect.origin, source=effect.source or state.source):
        return emit(op or effect.op, *args)


def param(type: Type, limits: tuple[int, int] | None = None, name: str = "") -> Node:
    node = Node(Param(type.shape, type.dtype, limits), (), (type,))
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


def assemble(op: Control, args: Sequence[Node], regions: Sequence[Region]) -> Node:
    """A control node from finished regions, whose parameters came from the op's `params` rule."""
    try:
        types = tuple(op.types_of(args, regions))
    except IntentError as error:
        raise IntentError(error.message, here()) from None
    node = Node(op, tuple(args), types, tuple(regions), any(part.effects for part in regions))
    node.source = here()
    if node.effect:
        state.regions[-1].append(node)
    return node


def results(node: Node) -> tuple[Node, ...]:
    return tuple(emit(Result(position), node) for position in range(len(node.types)))


def results_as_they_are(node: Node) -> tuple[Node, ...]:
    """Each is a `Result`, even where the simplifier knows its value."""
    with setting(simplifying=False):
        return results(node)


def control(op: Op, args: Sequence[Node], bodies: Sequence[Body]) -> tuple[Node, ...]:
    """The results of a control node. Each body is called once, on its region's parameters."""
    assert isinstance(op, Control)
    if state.simplifying and (known := op.shortcut(args, bodies)) is not None:
        return tuple(known)
    regions = [region(params, body) for params, body in zip(op.params(args), bodies)]
    return results(assemble(op, args, regions))


def const(value: Any, dtype: DType) -> Node:
    return emit(Const(dtype.convert(value), dtype))


def index(value: Dim) -> Node:
    return value if isinstance(value, Node) else const(value, INDEX)


def dim(length: Dim) -> Dim:
    return length.op.value if isinstance(length, Node) and isinstance(length.op, Const) else length
