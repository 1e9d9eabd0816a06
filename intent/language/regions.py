"""Folds and scans over a monoid."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from intent.language.prefixes import BlockedScan
from intent.tracing import trees
from intent.tracing.domain import Domain
from intent.tracing.functions import call, return_line
from intent.tracing.scopes import fail, scope
from intent.tracing.tensor import Tensor, aligned, axis_of, common_dtype, convert, is_weak, operand, tensor
from lowering import build, ops
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Region, buffers, constant
from lowering.ir.shapes import show
from lowering.ir.types import LONGEST_CHAIN, Dim, Type
from lowering.ops import control
from lowering.ops.dynamic import is_fixed
from lowering.ops.functions import neutral
from lowering.rewriting.batching import Divergent
from lowering.rewriting.blocks import wants_blocks
from lowering.rewriting.cascade import Cascade
from lowering.thresholds import VECTOR

UserFunction = Callable[..., Any]
_TYPICAL_CHUNK = 64
"""Of a scan, whose real chunk is chosen long after it is traced."""
_BUILTINS: dict[Any, ops.Function] = {op: op for op in (ops.ADD, ops.MUL, ops.MAXIMUM, ops.MINIMUM)}
_BUILTINS |= {ops.FMAX: ops.MAXIMUM, ops.FMIN: ops.MINIMUM}  # of the elements that are no NaN


def _leading(node: Node, axis: int) -> Node:
    return build.view(node, (axis, *(k for k in range(node.rank) if k != axis)))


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
        if is_fixed(self.length):
            return upper(self.length)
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
        return [build.take(x, [position], inside=True) for x in map(_leading, self.nodes, self.axes)]


def _checked(role: str, function: UserFunction, value: Any, identity: Any, types: Sequence[Type]) -> list[Node]:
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


def _summary(summarize: UserFunction, args: Sequence[Any], identity: Any, size: Node) -> tuple[list[Node], list[Type]]:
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


def _combined(combine: UserFunction, earlier: Sequence[Node], later: Sequence[Node], identity: Any) -> list[Node]:
    value = call("combine", combine, trees.wrapped(identity, earlier), trees.wrapped(identity, later))
    return _checked("combine", combine, value, identity, [node.type for node in earlier])


def _declared(node: Node, combine: UserFunction, identity: Any, summary: Sequence[Node]) -> Node:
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
    source: Any, axis: Any, summarize: UserFunction, combine: UserFunction, identity: Any, operands: Any = ()
) -> Any:
    """Cuts every source along `axis`, calls `summarize(*chunks, *operands)` on each piece, and combines in order.

    `source` is a tensor or a tuple of them. A summary is a tensor, a record or a tuple, of the type of `identity`. The
    compiler chooses the cuts, so summarizing two adjacent chunks as one must equal `combine` of their summaries.
    `intent.check` tests that.
    """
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
    summarize: UserFunction,
    combine: UserFunction,
    identity: Any,
    initial_state: Any,
    apply: UserFunction,
    emit: UserFunction,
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


def _folded(sources: _Sources, empty: Sequence[Node], extended: UserFunction, names: tuple[str, ...]) -> Sequence[Node]:
    """A long reduction by an author's monoid is a fold, which the compiler can spread over cores and lanes."""

    def summarize(start: Node, size: Node) -> Sequence[Node]:
        return build.loop(1, size, sources.element(start), lambda k, *own: extended(own, sources.element(start + k)))

    def combine(*sides: Node) -> Sequence[Node]:
        return extended(sides[: len(empty)], sides[len(empty) :])

    op = ops.Fold(fields=names, of_elements=True)
    return build.control(op, [build.index(sources.length), *empty], [summarize, combine])


class _Monoid:
    """An author's monoid on the elements of some sources. With `reverse`, it runs from the last of them."""

    def __init__(self, sources: _Sources, identity: Any, combine: UserFunction, reverse: bool) -> None:
        self.identity, self.combine, self.reverse = identity, combine, reverse
        self.empty = []
        elements = sources.element(control.counter(build.index(0), build.index(sources.length)))
        for leaf, element in zip(map(operand, trees.leaves(identity).values()), elements):
            dtype = common_dtype(leaf, Tensor(element)) if is_weak(leaf) else tensor(leaf).dtype
            if dtype is not element.dtype:
                fail(f"the elements are {element.dtype}, but identity declares {dtype}: cast one of them")
            self.empty.append(build.broadcast(aligned(convert(leaf, dtype), element)[0], element.shape))

    def extended(self, running: Sequence[Node], new: Sequence[Node]) -> list[Node]:
        with scope("combine", pure=True):
            return _combined(self.combine, *((new, running) if self.reverse else (running, new)), self.identity)

    @functools.cached_property
    def step(self) -> Region:
        """From the running value and an element, to the next running value."""
        count, sides = len(self.empty), [build.param(field.type) for field in self.empty * 2]
        return build.region(sides, lambda *fields: self.extended(fields[:count], fields[count:]))

    def builtin(self, x: Node) -> tuple[ops.Function, Node] | None:
        """Its function, if back ends reduce by that on whole vectors, and the elements to give it in place of `x`."""
        combined = self.step.results[0]
        op = _BUILTINS.get(combined.op)
        if op is None or self.step.effects or len(self.empty) != 1 or set(combined.args) != set(self.step.params):
            return None
        if constant(self.empty[0]) != neutral(op, combined.dtype) or (op is combined.op and combined.dtype.is_narrow):
            return None
        return op, x if op is combined.op else build.select(build.equal(x, x), x, neutral(op, x.dtype))

    def in_order(self, sources: _Sources, keep: bool, inclusive: bool) -> Sequence[Node]:
        """An ordered loop. It gives the total, or with `keep` every running value, along a first axis."""
        length, count = build.index(sources.length), len(self.empty)
        step = control.counter(build.index(0), length)
        place = length - 1 - step if self.reverse else step
        elements = sources.element(place)
        cascade = Cascade(sources.longest, self.empty, self.extended, LONGEST_CHAIN)
        carried = [build.param(node.type) for node in self.empty + cascade.initial]
        stacks = [build.param(Type(x.dtype, (sources.length, *x.shape))) for x in self.empty] if keep else []

        def body(*_: Node) -> list[Node]:
            stepped = self.extended(carried[:count], elements) + carried[count:]
            kept = cascade.total(stepped if inclusive else carried) if keep else ()
            grown = [build.put(stack, [place], x, inside=True) for stack, x in zip(stacks, kept)]
            return cascade.advanced(stepped) + grown

        args = (build.index(0), length, *self.empty, *cascade.initial, *(build.full(x.type, 0) for x in stacks))
        loop = build.assemble(ops.Loop(), args, [build.region([step, *carried, *stacks], body)])
        results = build.results(_declared(loop, self.combine, self.identity, elements))
        return results[len(carried) :] if keep else cascade.total(results)

    def total(self, sources: _Sources) -> Sequence[Node]:
        if is_fixed(sources.length) and upper(sources.length) > VECTOR and not self.step.effects:
            return _folded(sources, self.empty, self.extended, tuple(trees.leaves(self.identity)))
        return self.in_order(sources, keep=False, inclusive=True)

    def prefixes(self, sources: _Sources, inclusive: bool) -> Sequence[Node]:
        """Along a first axis."""
        fields = list(map(_leading, sources.nodes, sources.axes))
        if not self.step.effects and all(wants_blocks(field.shape, 0) and not field.free for field in fields):
            with contextlib.suppress(Divergent):
                blocks = BlockedScan(fields, self.empty, self.step, self.reverse)
                totals = _Sources([Tensor(build.emit(ops.Copy(), total)) for total in blocks.totals()], 0)
                before = self.in_order(totals, keep=True, inclusive=False)
                return blocks.prefixes([build.emit(ops.Copy(), x) for x in before], inclusive)
        return self.in_order(sources, keep=True, inclusive=inclusive)


def _elementwise_monoid(
    x: Any, axis: Any, identity: Any, combine: UserFunction, keep: bool, inclusive: bool = True, reverse: bool = False
) -> Any:
    """The total along one axis, or with `keep` every running value."""
    sources = _Sources(trees.rebuild(identity, trees.matching(x, identity, "x", "identity")), axis)
    monoid = _Monoid(sources, identity, combine, bool(reverse))
    if inclusive and (found := monoid.builtin(sources.nodes[0])):
        (builtin, node), (axis,) = found, sources.axes
        whole = build.cumulate(node, builtin, axis, bool(reverse)) if keep else build.reduce(node, builtin, [axis])
        return trees.wrapped(identity, [whole])
    if not keep:
        return trees.wrapped(identity, monoid.total(sources))
    moved = zip(monoid.prefixes(sources, inclusive), sources.axes)
    return trees.wrapped(identity, (build.view(y, (*range(1, k + 1), 0, *range(k + 1, y.rank))) for y, k in moved))


def reduce_monoid(x: Any, axis: Any, identity: Any, combine: UserFunction) -> Any:
    if axis is not None and not isinstance(axis, tuple | list):
        return _elementwise_monoid(x, axis, identity, combine, keep=False)
    rank = tensor(next(iter(trees.leaves(x).values()), None)).ndim
    for own in sorted({axis_of(k, rank) for k in (range(rank) if axis is None else axis)}, reverse=True):
        x = _elementwise_monoid(x, own, identity, combine, keep=False)
    return x


def scan(x: Any, axis: int, identity: Any, combine: UserFunction, inclusive: bool = True, reverse: bool = False) -> Any:
    """Every prefix of `x` along `axis`, combined; with `reverse`, every suffix. `combine` gets (earlier, later)."""
    return _elementwise_monoid(x, axis, identity, combine, True, inclusive, reverse)
