"""The control-flow ops: the parameters of their regions, and their result types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from lowering.ir.build import param
from lowering.ir.intervals import lower, upper
from lowering.ir.nodes import Node, Region
from lowering.ir.shapes import require
from lowering.ir.table import MANY, Kind, define
from lowering.ir.types import BOOL, INDEX, Type

Args: TypeAlias = Sequence[Node]
Attrs: TypeAlias = Mapping[str, Any]
HEAD = {"loop": 2, "sweep": 1, "fold": 1, "while": 0, "if": 1}
"""How many arguments come before the initial values."""


def initial(node: Node) -> tuple[Node, ...]:
    return node.args[HEAD[node.op] :]


def carried(node: Node) -> list[tuple[Node, ...]]:
    """For each result, the parameters that stand for it, in all regions."""
    count = len(node.types)
    match node.op:
        case "if":
            return [()] * count
        case "fold":
            params = node.regions[1].params
            return list(zip(params[:count], params[count:]))
    return list(zip(*(region.params[len(region.params) - count :] for region in node.regions)))


def yielding(node: Node) -> tuple[Region, ...]:
    """The regions whose results are the node's."""
    return node.regions[1:] if node.op == "while" else node.regions


def _like(values: Args) -> list[Node]:
    return [param(value.type) for value in values]


def counter(begin: Node, end: Node) -> Node:
    """The first parameter of a `loop`."""
    first = lower(begin)
    return param(Type(INDEX), (first, max(first, upper(end) - 1)))


def chunk_params(length: Node) -> list[Node]:
    """The start and the size of a chunk, which is never empty."""
    longest = max(upper(length), 1)
    return [param(Type(INDEX), (0, longest - 1)), param(Type(INDEX), (1, longest), "chunk")]


def _same_types(expected: Args, region: Region) -> list[Type]:
    types, found = [value.type for value in expected], [value.type for value in region.results]
    require(types == found, f"a region gives ({', '.join(map(str, found))}), not ({', '.join(map(str, types))})")
    return types


def _counted_types(head: int) -> Any:
    def typing(args: Args, attrs: Attrs, regions: Sequence[Region]) -> list[Type]:
        require(len(args) >= head and all(arg.type == Type(INDEX) for arg in args[:head]), "bounds are scalar indices")
        require(not attrs.get("parallel") or len(args) == head, "a parallel loop carries no values")
        return [_same_types(args[head:], region) for region in regions][0]  # noqa: RUF015 (check them all)

    return typing


def _while_types(args: Args, attrs: Attrs, regions: Sequence[Region]) -> list[Type]:
    require([value.type for value in regions[0].results] == [Type(BOOL)], "the test of a loop must be a scalar bool")
    return _same_types(args, regions[1])


def _if_types(args: Args, attrs: Attrs, regions: Sequence[Region]) -> list[Type]:
    require([arg.type for arg in args] == [Type(BOOL)], "a condition must be a scalar bool")
    return _same_types(regions[0].results, regions[1])


def _result_type(args: Args, attrs: Attrs) -> Type:
    require(bool(args[0].regions) and 0 <= attrs["index"] < len(args[0].types), "no such result")
    return args[0].types[attrs["index"]]


# fmt: off
define("loop", Kind.CONTROL, _counted_types(2), (2, MANY),
       params=lambda args, attrs: [[counter(*args[:2]), *_like(args[2:])]])
define("sweep", Kind.CONTROL, _counted_types(1), (1, MANY),
       params=lambda args, attrs: [chunk_params(args[0]) + _like(args[1:])])
define("fold", Kind.CONTROL, _counted_types(1), (1, MANY),
       params=lambda args, attrs: [chunk_params(args[0]), _like(args[1:]) + _like(args[1:])])
define("while", Kind.CONTROL, _while_types, (0, MANY), params=lambda args, attrs: [_like(args), _like(args)])
define("if", Kind.CONTROL, _if_types, (1, 1), params=lambda args, attrs: [[], []])
define("result", Kind.LEAF, _result_type, (1, 1), "index")
# fmt: on
