"""Folds and scans over a monoid."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from intent.tracing import trees
from intent.tracing.domain import Domain
from intent.tracing.functions import call, return_line
from intent.tracing.scopes import fail, scope
from intent.tracing.tensor import Tensor, aligned, axis_of, common_dtype, convert, is_weak, operand, tensor
from lowering import build, ops
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, buffers, constant
from lowering.ir.shapes import show
from lowering.ir.types import LONGEST_CHAIN, Dim, Type
from lowering.ops import control
from lowering.ops.functions import neutral
from lowering.rewriting.cascade import Cascade

Function = Callable[..., Any]
_TYPICAL_CHUNK = 64
"""Of a scan, whose real chunk is chosen long after it is traced."""
_LONGEST_LOOP = 4096


class _Sources:
    """Tensors that are cut at the same places."""

    def __init__(self, source: Any, axis: Any) -> None:
        self.tree = source
        parts = trees.leaves(source).values()
        self.nodes = [part.coordinates() if isinstance(part, Domain) else tensor(part).node for part in parts]
        axes = axis if isinstance(axis, tuple | list) else [axis] * len(self.nodes)
        if not self.nodes or len(axes) != len(self.nodes):
            fail("give at least one source, and one axis for all sources or one for each")
        self.axes = [axis_of(own, node.rank) for own, node in zip(axes, self.nodes)]
        lengths = [node.shape[own] for node, own in zip(self.nodes, self.axes)]
        if len(set(lengths)) > 1:
            fail(f"the sources have different lengths along axis {axis}: {show(tuple(lengths))}")
        self.length: Dim = lengths[0]

    @property
    def longest(self) -> int:
        """How long a chain of combinations to prepare for. A runtime length is taken to stay within the arrays."""
        if isinstance(self.length, int):
            return self.length
        lengths = [length for buffer in buffers(self.nodes) for length in buffer.shape]
        return min(upper(self.length), max(lengths, default=upper(self.length)))

    def params(self) -> list[Node]:
        """A chunk's start and size. A size that could only be 1 would become that number in some shapes but not all."""
        return control.chunk_params(build.index(max(upper(self.length), 2)))

    def chunks(self, start: Node, size: Node) -> tuple[Any, ...]:
        cut = (build.take_along(node, axis, build.span(start, size)) for node, axis in zip(self.nodes, self.axes))
        chunks = trees.wrapped(self.tree, cut)
        return chunks if isinstance(self.tree, tuple | list) else (chunks,)

    def element(self, position: Node) -> list[Node]:
        return [
            build.take(build.view(x, (axis, *(k for k in range(x.rank) if k != axis))), [position], inside=True)
            for x, axis in zip(self.nodes, self.axes)
        ]


def _checked(role: str, function: Function, value: Any, identity: Any, types: Sequence[Type]) -> list[Node]:
    """The fields of what `function` returned, which must have the identity's types."""
    source = return_line(function)
    nodes = []
    found = trees.matching(value, identity, role, "identity", source)
    for name, leaf, type in zip(trees.leaves(identity), found, types):
        node = trees.conformed(leaf, type)
        if node is None:
            field = f"field '{name}' as " if name else ""
            fail(f"{role} returns {field}{tensor(leaf).node.type}, but identity declares {type}", source)
        nodes.append(node)
    return nodes


def _summary(summarize: Function, args: Sequence[Any], identity: Any, size: Node) -> tuple[list[Node], list[Type]]:
    """A chunk's summary and its types. Where the identity is a Python number, the summary decides the type."""
    value, source = call("summarize", summarize, *args), return_line(summarize)
    types = []
    found = trees.matching(value, identity, "summarize", "identity", source)
    for leaf, declared in zip(found, trees.leaves(identity).values()):
        own = tensor(leaf).node.type
        types.append(own if trees.conformed(declared, own) is not None else tensor(declared).node.type)
        if any(isinstance(length, Node) and size in length.free for length in own.shape):
            fail(f"summarize returns {own}, which grows with the chunk: reduce that axis", source)
    return _checked("summarize", summarize, value, identity, types), types


def _combined(combine: Function, earlier: Sequence[Node], later: Sequence[Node], identity: Any) -> list[Node]:
    value = call("combine", combine, trees.wrapped(identity, earlier), trees.wrapped(identity, later))
    return _checked("combine", combine, value, identity, [node.type for node in earlier])


def _declared(node: Node, combine: Function, identity: Any, summary: Sequence[Node]) -> Node:
    """A scan's step has `combine` inlined. `intent.check` needs it apart, to test the monoid's laws."""
    count = len(summary)
    with scope("combine", pure=True):
        sides = [build.param(field.type) for field in (*summary, *summary)]
        region = build.region(sides, lambda *fields: _combined(combine, fields[:count], fields[count:], identity))
    node.cache["monoid"] = tuple(trees.leaves(identity)), tuple(summary), region
    return node


def _as_tuple(operands: Any) -> tuple[Any, ...]:
    return tuple(operands) if isinstance(operands, tuple | list) else (operands,)


def region_fold(
    source: Any, axis: Any, summarize: Function, combine: Function, identity: Any, operands: Any = ()
) -> Any:
    """Cut every source along `axis`, `summarize(*chunks, *operands)` each piece, and `combine` the results in order."""
    sources = _Sources(source, axis)
    length = build.index(sources.length)
    types: list[Type] = []

    def summarizing(start: Node, size: Node) -> list[Node]:
        with scope("summarize", pure=True):
            fields, types[:] = _summary(summarize, (*sources.chunks(start, size), *_as_tuple(operands)), identity, size)
            return fields

    def combining(*fields: Node) -> list[Node]:
        with scope("combine", pure=True):
            return _combined(combine, fields[: len(types)], fields[len(types) :], identity)

    first = build.region(sources.params(), summarizing)
    names = tuple(trees.leaves(identity))
    sides = [build.param(type, name=name.replace(".", "_")) for _ in "ab" for type, name in zip(types, names)]
    regions = [first, build.region(sides, combining)]
    empty = _checked("identity", region_fold, identity, identity, types)
    return trees.wrapped(identity, build.results(build.assemble(ops.Fold(fields=names), (length, *empty), regions)))


def region_scan(
    source: Any,
    axis: Any,
    summarize: Function,
    combine: Function,
    identity: Any,
    initial_state: Any,
    apply: Function,
    emit: Function,
    operands: Any = (),
) -> tuple[Any, Any]:
    """A fold that also gives each chunk's outputs. Returns `(outputs, final_state)`.

    `apply(prefix_summary, initial_state)` is the state that enters a chunk, and `emit(*chunks, state, *operands)` that
    chunk's outputs.
    """
    sources, operands = _Sources(source, axis), _as_tuple(operands)
    length = build.index(sources.length)
    start, size = sources.params()
    build.open_region()
    with scope("region_scan", pure=True):
        chunks = sources.chunks(start, size)
        summary, types = _summary(summarize, (*chunks, *operands), identity, size)
        empty, names = _checked("identity", region_scan, identity, identity, types), tuple(trees.leaves(identity))
        chunk_count = sources.longest // _TYPICAL_CHUNK
        cascade = Cascade(chunk_count, empty, lambda a, b: _combined(combine, a, b, identity), LONGEST_CHAIN)
        first, names = empty + cascade.initial, names + cascade.names(names)
        prefix = [build.param(value.type, name=name.replace(".", "_")) for value, name in zip(first, names)]
        state = call("apply", apply, trees.wrapped(identity, cascade.total(prefix)), initial_state)
        emitted = call("emit", emit, *chunks, state, *operands)
        joined, grown = [], []
        for piece in (tensor(leaf).node for leaf in trees.leaves(emitted).values()):
            if piece.shape.count(size) != 1:
                fail(f"emit returns {piece.type}, but an output must have the chunk's axis once", return_line(emit))
            own = piece.shape.index(size)
            shape = tuple(sources.length if d is size else d for d in piece.shape)
            joined.append(build.param(Type(piece.dtype, shape)))
            place = build.along(build.span(start, size), own, piece.rank)
            grown.append(build.unleading(build.put(build.leading(joined[-1], own), [place], piece, inside=True), own))
        following = cascade.advanced(_combined(combine, prefix[: len(types)], summary, identity) + prefix[len(types) :])
    body = build.close_region([start, size, *prefix, *joined], following + grown)
    sweep = build.assemble(ops.Sweep(fields=names), (length, *first, *(build.full(x.type, 0) for x in joined)), [body])
    results = build.results(_declared(sweep, combine, identity, summary))
    final = call("apply", apply, trees.wrapped(identity, cascade.total(results)), initial_state)
    return trees.wrapped(emitted, results[len(first) :]), final


def _builtin(combined: Node, running: Sequence[Node], elements: Sequence[Node], identity: Node) -> ops.Function | None:
    """The monoid's function, if it is one that back ends reduce on whole vectors."""
    op = combined.op
    if not isinstance(op, ops.Function) or op not in (ops.ADD, ops.MUL, ops.MAXIMUM, ops.MINIMUM):
        return None
    is_plain = len(running) == 1 and set(combined.args) == {*running, *elements} and not combined.dtype.is_narrow
    return op if is_plain and constant(identity) == neutral(op, combined.dtype) else None


def _folded(sources: _Sources, empty: Sequence[Node], extended: Function, names: tuple[str, ...]) -> Sequence[Node]:
    """A long reduction by an author's monoid is a fold, which the compiler can spread over cores and lanes."""

    def summarize(start: Node, size: Node) -> Sequence[Node]:
        return build.loop(1, size, sources.element(start), lambda k, *own: extended(own, sources.element(start + k)))

    def combine(*sides: Node) -> Sequence[Node]:
        return extended(sides[: len(empty)], sides[len(empty) :])

    op = ops.Fold(fields=names, of_elements=True)
    return build.control(op, [build.index(sources.length), *empty], [summarize, combine])


def _elementwise_monoid(
    x: Any, axis: Any, identity: Any, combine: Function, keep: bool, inclusive: bool = True, reverse: bool = False
) -> Any:
    """An ordered loop over one axis. It gives the total, or with `keep` every running value."""
    sources = _Sources(trees.rebuild(identity, trees.matching(x, identity, "x", "identity")), axis)
    length = build.index(sources.length)
    step = control.counter(build.index(0), length)
    place = length - 1 - step if reverse else step
    elements = sources.element(place)
    first = []
    for leaf, element in zip(map(operand, trees.leaves(identity).values()), elements):
        dtype = common_dtype(leaf, Tensor(element)) if is_weak(leaf) else tensor(leaf).dtype
        if dtype is not element.dtype:
            fail(f"the elements are {element.dtype}, but identity declares {dtype}: cast one of them")
        first.append(build.broadcast(aligned(convert(leaf, dtype), element)[0], element.shape))

    def extended(running: Sequence[Node], new: Sequence[Node]) -> list[Node]:
        with scope("combine", pure=True):
            return _combined(combine, *((new, running) if reverse else (running, new)), identity)

    cascade, count = Cascade(sources.longest, first, extended, LONGEST_CHAIN), len(first)
    carried = [build.param(node.type) for node in first + cascade.initial]
    stepped: list[Node] = []
    stacks = [build.param(Type(node.dtype, (sources.length, *node.shape))) for node in first] if keep else []

    def body(*_: Node) -> list[Node]:
        stepped.extend(extended(carried[:count], elements) + carried[count:])
        kept = cascade.total(stepped if inclusive else carried) if keep else ()
        return cascade.advanced(stepped) + [build.put(stack, [place], x, inside=True) for stack, x in zip(stacks, kept)]

    region = build.region([step, *carried, *stacks], body)
    builtin = None if region.effects or not inclusive else _builtin(stepped[0], carried[:count], elements, first[0])
    if builtin:
        (node,), (axis,) = sources.nodes, sources.axes
        whole = build.cumulate(node, builtin, axis, bool(reverse)) if keep else None
        return trees.wrapped(identity, [build.reduce(node, builtin, [axis]) if whole is None else whole])
    if not keep and isinstance(sources.length, int) and sources.length > _LONGEST_LOOP and not region.effects:
        return trees.wrapped(identity, _folded(sources, first, extended, tuple(trees.leaves(identity))))
    args = (build.index(0), length, *first, *cascade.initial, *(build.full(stack.type, 0) for stack in stacks))
    results = build.results(_declared(build.assemble(ops.Loop(), args, [region]), combine, identity, elements))
    if not keep:
        return trees.wrapped(identity, cascade.total(results))
    moved = zip(results[len(carried) :], sources.axes)
    return trees.wrapped(identity, (build.view(y, (*range(1, k + 1), 0, *range(k + 1, y.rank))) for y, k in moved))


def reduce_monoid(x: Any, axis: Any, identity: Any, combine: Function) -> Any:
    if axis is not None and not isinstance(axis, tuple | list):
        return _elementwise_monoid(x, axis, identity, combine, keep=False)
    rank = tensor(next(iter(trees.leaves(x).values()), None)).ndim
    for own in sorted({axis_of(k, rank) for k in (range(rank) if axis is None else axis)}, reverse=True):
        x = _elementwise_monoid(x, own, identity, combine, keep=False)
    return x


def scan(x: Any, axis: int, identity: Any, combine: Function, inclusive: bool = True, reverse: bool = False) -> Any:
    """Every prefix of `x` along `axis`, combined; with `reverse`, every suffix. `combine` gets (earlier, later)."""
    return _elementwise_monoid(x, axis, identity, combine, True, inclusive, reverse)
