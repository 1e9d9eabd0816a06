"""Pickling whatever holds nodes. Unlike a program's text, a pickle keeps source lines, and loads in milliseconds."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from lowering.ir import builder
from lowering.ir.leaves import Param
from lowering.ir.nodes import Effect, Node, Region, children, postorder

Naming = Callable[[Any], Hashable | None]
"""Gives a name to each object that stays out of the pickle, and None to all others."""


def _parts(node: Node) -> Iterator[Node]:
    yield from children(node)
    yield from (param for region in node.regions for param in region.params)
    yield from (length for own in node.types for length in own.shape if isinstance(length, Node))


def _node(op: Any, args: Any, types: Any, regions: Any, effect: bool, name: str, source: Any, origin: Any) -> Node:
    node = (Effect if effect else Node)(op, args, types, regions)
    node.name, node.source, node.origin = name, source, origin
    return node if effect or regions or isinstance(op, Param) else builder.interned(node)


def _outside(name: Hashable) -> Any:
    raise NotImplementedError("`loads` puts its own function in this one's place")


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, naming: Naming) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.naming = naming

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, Node):
            return _node, (x.op, x.args, x.types, x.regions, x.effect, x.name, x.source, x.origin)
        if isinstance(x, Region):
            return Region, (x.params, x.effects, x.results)
        return NotImplemented if (name := self.naming(x)) is None else (_outside, (name,))


class _Finder(_Pickler):
    """Lists the nodes that a value holds itself."""

    def __init__(self, naming: Naming) -> None:
        super().__init__(io.BytesIO(), naming)
        self.found: list[Node] = []

    def reducer_override(self, x: Any) -> Any:
        if not isinstance(x, Node):
            return super().reducer_override(x)
        self.found.append(x)
        return object, ()


def dumps(value: Any, naming: Naming) -> bytes:
    """The nodes come first, oldest first. So they keep their order, and pickle never recurses along a chain."""
    finder, file = _Finder(naming), io.BytesIO()
    finder.dump(value)
    _Pickler(file, naming).dump((sorted(postorder(finder.found, _parts), key=lambda node: node.serial), value))
    return file.getvalue()


def loads(content: bytes, named: Callable[[Any], Any]) -> Any:
    """`named` gives the object for a name. The value has buffers and parameters of its own."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return named if (found := super().find_class(module, name)) is _outside else found

    return Unpickler(io.BytesIO(content)).load()[1]
