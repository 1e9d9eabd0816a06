"""Nodes, regions and programs.

A plan is a program with no fold, no sweep and no runtime length in a type. Its body is a list of stages, each a nest of
loops on the grid.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lowering.decisions import Schedule
from lowering.errors import Source
from lowering.ir.leaves import Const, Param
from lowering.ir.op import Memory, Movement, Op, Shaped, attributes
from lowering.ir.types import Buffer, DType, Shape, Type

T = TypeVar("T")
O = TypeVar("O", bound=Op)
N = TypeVar("N", "Node", "Region")
V = TypeVar("V", bound=Hashable)
_serials = itertools.count()
_NOTHING: frozenset[Node] = frozenset()


OPERATORS: dict[str, Callable[..., Node]] = {}
"""What Python's operators build from nodes, by the op's name. `ops.functions` fills it."""


def _operator(name: str, swapped: bool = False) -> Callable[..., Node]:
    def method(*operands: Any) -> Node:
        return OPERATORS[name](*(operands[::-1] if swapped else operands))

    return method


@dataclass(eq=False)
class Origin:
    """What an effect shares with every copy that passes make of it, so that the verifier can follow it."""

    is_idle: bool = False
    """Whether the simplifier has found a copy that does nothing."""


class Node:
    """A value, an effect or a piece of control flow. Build one with `build`; `==` is identity."""

    __slots__ = (
        "__weakref__", "_name", "args", "cache", "depth", "dtype", "effect", "free", "is_shared", "op", "operands",
        "origin", "rank", "regions", "serial", "shape", "source", "type", "types",
    )  # fmt: skip

    def __init__(
        self, op: Op, args: tuple[Node, ...], types: tuple[Type, ...], regions: tuple[Region, ...] = ()
    ) -> None:
        self.op, self.args, self.types = op, args, types
        self.regions, self.effect = regions, isinstance(self, Effect)
        if types:  # A store has none of these.
            self.type: Type = types[0]
            self.dtype: DType = self.type.dtype
            self.shape: Shape = self.type.shape
            self.rank: int = len(self.shape)
        self.serial = next(_serials)
        self.source: Source | None = None
        self.origin: Origin | None = None
        self._name = ""
        self.cache: dict[Any, Any] = {}
        operands, free, depth = args, _NOTHING, 0
        if isinstance(op, Shaped):
            operands += tuple([d for d in op.shape if isinstance(d, Node)])
            free = frozenset((self,)) if isinstance(op, Param) else free
        is_shared = not (free or self.effect or regions or isinstance(op, Memory))
        for operand in operands:
            if not operand.is_shared:
                is_shared, part = False, operand.free
                if part is not free and not part <= free:
                    free = part if free <= part else free | part
            if operand.depth > depth:
                depth = operand.depth
        for region in regions:
            if not region.free <= free:
                free |= region.free
        self.operands: tuple[Node, ...] = operands
        """The arguments, and the runtime lengths that the op states itself."""
        self.is_shared: bool = is_shared
        """Whether other programs can hold this very node. It then keeps no name and no source: they might be theirs."""
        self.depth: int = depth + 1
        self.free: frozenset[Node] = free
        """The parameters and effects that the value depends on: they decide where it can be computed."""

    def __repr__(self) -> str:
        return f"<{self.name or self.op}#{self.serial} {self.op} {' '.join(map(str, self.types))}>"

    def __bool__(self) -> bool:
        raise TypeError("a node has no truth value")

    @property
    def name(self) -> str:
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = "" if self.is_shared else name

    @property
    def lengths(self) -> tuple[Node, ...]:
        """The runtime lengths that the op states."""
        return self.operands[len(self.args) :]

    def op_as(self, kind: type[O]) -> O:
        """The op, for a caller that knows its kind."""
        assert isinstance(self.op, kind), f"{self!r} is no {kind.__name__}"
        return self.op

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __mod__ = _operator("floordiv"), _operator("mod")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __neg__, __invert__ = _operator("neg"), _operator("not")


class Effect(Node):
    """It is one of its own `free` nodes. If it held that set, a dead program would wait for the garbage collector."""

    __slots__ = ("_others",)

    @property
    def free(self) -> frozenset[Node]:
        return self._others | {self}

    @free.setter
    def free(self, others: frozenset[Node]) -> None:
        self._others = others


@dataclass(frozen=True, eq=False)
class Region:
    """A function body. It sees every value of the regions around it."""

    params: tuple[Node, ...]
    effects: tuple[Node, ...]
    results: tuple[Node, ...]

    @property
    def roots(self) -> tuple[Node, ...]:
        return self.effects + self.results

    @functools.cached_property
    def cache(self) -> dict[Any, Any]:
        return {}

    @functools.cached_property
    def bound(self) -> frozenset[Node]:
        return frozenset(self.params + self.effects)

    @functools.cached_property
    def free(self) -> frozenset[Node]:
        return frozenset().union(*(root.free for root in self.roots)) - self.bound

    @functools.cached_property
    def reached(self) -> tuple[Node, ...]:
        """Every node that it uses, at any depth, operands first."""
        return tuple(postorder(self.roots))

    @functools.cached_property
    def captures(self) -> tuple[Node, ...]:
        """The largest expressions in the region that depend on nothing that it binds."""
        inner = self.nodes
        reached = itertools.chain((value for node in inner for value in inputs(node)), self.results)
        return tuple(dict.fromkeys(node for node in reached if node.free.isdisjoint(self.bound)))

    @functools.cached_property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes that depend on something bound here and on nothing bound deeper, operands first."""
        return tuple(postorder(self.roots, inputs, lambda node: not node.free.isdisjoint(self.bound)))


@dataclass(frozen=True, eq=False)
class Program:
    """A kernel at fixed shapes: a logical program, or, after the passes, a plan."""

    name: str
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    body: Region
    notes: tuple[str, ...] = ()
    """What the passes concluded, for people."""
    settings: Mapping[str, str | int | bool] = field(default_factory=dict)
    """Of a plan: its `backend` and `target`, and whatever else that back end needs."""
    schedule: Schedule = field(default_factory=Schedule)
    """Of a plan: how it came to be as it is."""
    filled: tuple[Buffer, ...] = ()
    """The buffers of which every element is stored, and that need no zeros first."""
    scores_in_order: bool = False
    """Of a plan for native code: whether the terms of each sum in an exponent are added one by one."""

    @functools.cached_property
    def buckets(self) -> dict[str, int]:
        """The most that each dynamic length can be. Every one is that of some input."""
        return {symbol: most for own in self.inputs for symbol, most in zip(own.symbols, own.shape) if symbol}

    @functools.cached_property
    def temporaries(self) -> tuple[Buffer, ...]:
        """The buffers that the program alone sees."""
        declared = {*self.inputs, *self.outputs}
        accessed = (node.op.buffer for node in self.body.reached if isinstance(node.op, Memory))
        used = dict.fromkeys(part for buffer in accessed for part in (buffer.home, buffer))
        return tuple(buffer for buffer in used if buffer not in declared)


def cached(analysis: Callable[[N], T]) -> Callable[[N], T]:
    """Keep an analysis's answer on the node, or the region."""

    @functools.wraps(analysis)
    def lookup(part: N) -> T:
        cache = part.cache
        if analysis not in cache:
            cache[analysis] = analysis(part)
        return cache[analysis]

    return lookup


def cached_method(method: Callable[[Any, V], T]) -> Callable[[Any, V], T]:
    """Keep its answers on the object. A cache of the bound method would be a cycle, and keep dead nodes alive."""
    name = f"_answers_of_{method.__name__}"

    @functools.wraps(method)
    def lookup(self: Any, question: V) -> T:
        answers = vars(self).get(name) or vars(self).setdefault(name, {})
        if question not in answers:
            answers[question] = method(self, question)
        return answers[question]

    return lookup


@cached
def canonical_order(node: Node) -> tuple[Any, ...]:
    """Sorts nodes alike whatever was built before, which decides when an interned node got its serial number."""
    newest = max((own.serial for own in node.free), default=-1)
    op = "" if node in node.free else repr((node.op.name, attributes(node.op), node.types))
    return newest, node.depth, re.sub(r"#\d+", "", op), *map(canonical_order, node.operands)


def inputs(node: Node) -> tuple[Node, ...]:
    """Everything that a node needs from the scope where it stands."""
    if not node.regions:
        return node.operands
    return node.operands + tuple(value for region in node.regions for value in region.captures)


def children(node: Node) -> tuple[Node, ...]:
    """Like `inputs`, but going into regions."""
    if not node.regions:
        return node.operands
    return node.operands + tuple(root for region in node.regions for root in region.roots)


def postorder(
    roots: Iterable[V], edges: Callable[[Any], Iterable[Any]] = children, within: Callable[[V], bool] | None = None
) -> Iterator[V]:
    """Each node reached through nodes that are `within`, once, after the nodes that it uses. Any graph will do."""
    seen: set[V] = set()
    stack: list[tuple[V, Iterator[V]]] = []
    pending = iter(roots)
    while True:
        for node in pending:
            if node not in seen and (within is None or within(node)):
                seen.add(node)
                stack.append((node, pending))
                pending = iter(edges(node))
                break
        else:
            if not stack:
                return
            node, pending = stack.pop()
            yield node


def count_uses(region: Region) -> Counter[Node]:
    """How often each node is an argument or is yielded, in a region and in all that it uses."""
    nodes = region.reached
    yielded = (x for own in (region, *(inner for node in nodes for inner in node.regions)) for x in own.results)
    return Counter(itertools.chain((arg for node in nodes for arg in node.args), yielded))


def buffer_of(access: Node) -> Buffer:
    return access.op_as(Memory).buffer


def buffers(roots: Iterable[Node], kind: type[Memory] = Memory) -> tuple[Buffer, ...]:
    """The buffers that `roots` access, or only those that they load, or store."""
    return tuple(dict.fromkeys(node.op.buffer for node in postorder(roots) if isinstance(node.op, kind)))


def finished_reads(roots: Iterable[Node]) -> set[Buffer]:
    """The temporaries that are read as finished. Such a load is pure, yet it must follow every store to them."""
    return {buffer.home for buffer in buffers(roots) if buffer.home is not buffer}


def constant(node: Node) -> Any:
    """The number that fills a constant tensor, or None."""
    while isinstance(node.op, Movement):
        node = node.args[0]
    return node.op.value if isinstance(node.op, Const) else None


def is_factor(number: Any) -> bool:
    """Whether multiplying by what `constant` found keeps numbers apart: it is finite, and not zero."""
    return bool(number) and math.isfinite(number)
