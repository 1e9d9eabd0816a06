"""Making a node: checks its type, simplifies it, interns it if it is pure, and lists it in the open region if not."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from lowering.errors import IntentError, Source
from lowering.ir.leaves import Const, Param, Result
from lowering.ir.nodes import Effect, Node, Origin, Region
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


class _Entry(weakref.ref[Node]):
    __slots__ = ("key",)
    key: tuple[Any, ...]


_interned: dict[tuple[Any, ...], _Entry] = {}
"""The pure nodes, by their op and the ids of their arguments. A key that held those would keep dead cycles alive."""
_recent: deque[Node] = deque(maxlen=1 << 13)
"""Keeps the latest shared nodes, such as constants and their sums, which every pass would simplify again."""
_lock = threading.RLock()
_UNKNOWN = object()


def _forget(entry: _Entry, table: dict[tuple[Any, ...], _Entry] = _interned, lock: Any = _lock) -> None:
    """The defaults outlast the module's names when Python exits."""
    with lock:
        if (found := table.pop(entry.key, entry)) is not entry:
            table[entry.key] = found


def _enter(key: tuple[Any, ...], node: Node) -> Node:
    """The node that has this key from now on. Another thread may have been first."""
    entry = _Entry(node, _forget)
    entry.key = key
    with _lock:
        if (first := _interned.setdefault(key, entry)()) is not None:
            return first
        _interned[key] = entry
    return node


def _simpler(node: Node) -> Node | None:
    for kind in type(node.op).__mro__:
        if kind in RULES:
            return RULES[kind](node)
    return None


def setting(**values: Any) -> AbstractContextManager[None]:
    """Change `state` for a while: `simplifying`, the `source` of new nodes, or how to `locate` it."""
    return assigned(state, **values)


def here() -> Source | None:
    return state.locate() if state.locate else state.source


def emit(op: Op, *args: Node) -> Node:
    """A node without regions."""
    if isinstance(op, Shaped):
        for length in op.shape:
            if isinstance(length, Node) and isinstance(length.op, Const):
                op = op.with_shape([dim(own) for own in op.shape])
                break
    key = (op, *map(id, args))
    entry = _interned.get(key)
    if entry is None or (node := entry()) is None:
        try:
            result = op.type_of(args)
        except IntentError as error:
            raise IntentError(error.message, here()) from None
        node = (Effect if op.is_effect else Node)(op, args, () if result is None else (result,))
        if node.is_shared:
            _recent.append(node)
        else:
            node.source = here()
        if node.effect:
            node.origin = state.origin or Origin()
        else:
            node = _enter(key, node)
    if state.simplifying:
        simpler = node.cache.get("simpler", _UNKNOWN)
        if simpler is _UNKNOWN:
            simpler = node.cache["simpler"] = _simpler(node)
        if simpler is not None:
            if node.origin and not any(own.origin is node.origin for own in state.regions[-1][-1:]):
                node.origin.is_idle = True
            return simpler
    if node.effect:
        state.regions[-1].append(node)
    return node


def interned(node: Node) -> Node:
    """The one object for a pure node that was not made by `emit`."""
    return _enter((node.op, *map(id, node.args)), node)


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
    node = (Effect if any(part.effects for part in regions) else Node)(op, tuple(args), types, tuple(regions))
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


@functools.lru_cache(1 << 10)
def _const(value: int | float, dtype: DType) -> Node:
    return emit(Const(dtype.convert(value), dtype))


def const(value: Any, dtype: DType) -> Node:
    is_a_key = isinstance(value, int) or (isinstance(value, float) and value != 0)  # -0.0 equals 0.0
    return (_const if is_a_key else _const.__wrapped__)(value, dtype)


def index(value: Dim) -> Node:
    return value if isinstance(value, Node) else const(value, INDEX)


def dim(length: Dim) -> Dim:
    return length.op.value if isinstance(length, Node) and isinstance(length.op, Const) else length
