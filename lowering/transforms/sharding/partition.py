"""Splitting a logical program into the smaller logical programs that each device runs.

Along an axis of the outputs, a device computes its own window of them. Along the axis of a fold, it runs three kinds
of program: one summarises its part of the sources into buffers, one combines two such summaries, and what is left of
the kernel reads the total.

A shard's number is a runtime scalar, so coordinates stay true and one program serves every device. An access that
provably stays within the window goes to a *piece* of its buffer; any other goes to the whole.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from lowering import build, ops
from lowering.errors import IntentError
from lowering.ir.intervals import bounds, lower
from lowering.ir.nodes import Node, Program, buffer_of, buffers, constant, inputs, postorder
from lowering.ir.rewrite import ByRule, Rewriter, inline, substitute
from lowering.ir.shapes import varying
from lowering.ir.types import BOOL, I32, INDEX, U32, Buffer, Dim, Type
from lowering.ops import control
from lowering.ops.access import access, adds
from lowering.ops.reductions import reduced_axes
from lowering.transforms.sharding.axes import Dimension, divisible_loops, loop_along, stored_sums, trips
from lowering.transforms.sharding.sums import payload_terms
from lowering.transforms.sharding.windows import TERM, Windows


@dataclass(frozen=True, eq=False)
class Split:
    """One axis, cut into `count` equal windows over the devices along `group`."""

    group: Hashable
    count: int
    number: Buffer = dataclasses.field(default_factory=lambda: Buffer("shard", I32, ()))
    """The input that says which window a program works on."""

    def shard(self) -> Node:
        return build.minimum(build.maximum(build.cast(build.load(self.number, ()), INDEX), 0), self.count - 1)


@dataclass(frozen=True)
class Piece:
    """Which part of an original buffer a device holds."""

    whole: Buffer
    splits: tuple[Split | None, ...]


@dataclass(frozen=True)
class Summaries:
    """The buffers for a fold's fields, each with leading axes for the loops around the fold."""

    loops: tuple[Node, ...]
    types: tuple[Type, ...]

    def declare(self, prefix: str, writable: bool = False) -> tuple[Buffer, ...]:
        lengths = tuple(constant(loop.args[1]) - constant(loop.args[0]) for loop in self.loops)

        def buffer(n: int, type: Type) -> Buffer:
            # JAX holds no 64-bit integers unless its x64 mode is on, so they travel as two words.
            dtype, words = (U32, (2,)) if type.dtype.is_integer and type.dtype.bits == 64 else (type.dtype, ())
            return Buffer(f"{prefix}{n}", dtype, (*words, *lengths, *map(int, type.shape)), writable)  # type: ignore[arg-type]

        return tuple(buffer(n, type) for n, type in enumerate(self.types))

    def _place(self, counters: Sequence[Node], type: Type) -> list[Node]:
        return [
            *(counter - loop.args[0] for counter, loop in zip(counters, self.loops)),
            *build.coordinates(type.shape),
        ]

    def load(self, held: Sequence[Buffer], counters: Sequence[Node]) -> list[Node]:
        values = []
        for buffer, type in zip(held, self.types):
            place = self._place(counters, type)
            if buffer.dtype is type.dtype:
                values.append(build.load(buffer, place))
            else:
                low, high = (build.cast(build.load(buffer, [build.index(k), *place]), type.dtype) for k in (0, 1))
                values.append(high << 32 | low)
        return values

    def program(self, name: str, compute: Callable[[dict[Node, Node]], Sequence[Node]], *first: Buffer) -> Program:
        """Stores the fields that `compute` gives, when it is told the new counters of the loops."""
        outputs = self.declare("summary", writable=True)

        def nest(*counters: Node) -> None:
            if len(counters) < len(self.loops):
                begin, end = self.loops[len(counters)].args[:2]
                build.parallel(begin, end, functools.partial(nest, *counters))
                return
            for buffer, value in zip(outputs, compute(dict(zip(map(_counter, self.loops), counters)))):
                place = self._place(counters, value.type)
                if buffer.dtype is value.dtype:
                    build.store(buffer, place, value)
                    continue
                for k, word in enumerate((value, value >> 32)):
                    build.store(buffer, [build.index(k), *place], build.cast(word, U32))

        return _closed(Program(name, first, outputs, build.region((), nest)))


@dataclass(frozen=True)
class Exchange:
    """A fold across devices. `combine` takes the earlier and then the later summary as its first inputs."""

    split: Split
    summarize: Program
    combine: Program
    total: tuple[Buffer, ...]
    """The inputs by which later programs read the combined summary."""
    terms: Program | None = None
    """Where the total can be differentiated as a plain sum: gives one part's terms of the `summed` fields."""
    summed: tuple[int, ...] = ()


def _counter(loop: Node) -> Node:
    return loop.regions[0].params[0]


def _closed(program: Program) -> Program:
    """The program, with every other buffer that it reads added to its inputs."""
    read = [buffer for buffer in buffers(program.body.roots) if not buffer.home.writable]
    copied = [buffer.initial for buffer in program.outputs if buffer.initial]
    return dataclasses.replace(program, inputs=tuple(dict.fromkeys((*program.inputs, *copied, *read))))


def _drift(node: Node, shard: Node, memo: dict[Node, int | None]) -> int | None:
    """How much every element grows from one shard to the next, if that is a constant."""
    if node is shard:
        return 1
    if node not in memo:
        own = [_drift(arg, shard, memo) for arg in inputs(node)]
        memo[node] = _drift_of(node, own) if any(drift != 0 for drift in own) else 0  # type: ignore[arg-type]
    return memo[node]


def _drift_of(node: Node, own: Sequence[int]) -> int | None:
    if node.regions or node.dtype is not INDEX:
        return None
    if isinstance(node.op, ops.Span | ops.View | ops.Broadcast) or (isinstance(node.op, ops.Take) and node.op.inside):
        return own[0] if not isinstance(node.op, ops.Take) or all(drift == 0 for drift in own[1:]) else None
    if None in own:
        return None
    factors = [constant(arg) for arg in node.args]
    match node.op:
        case ops.ADD | ops.SUB:
            return own[0] + own[1] if node.op is ops.ADD else own[0] - own[1]
        case ops.MUL if factors != [None, None]:
            return own[0] * factors[1] if factors[0] is None else own[1] * factors[0]
        case ops.FLOORDIV if factors[1] and own[0] % factors[1] == 0:
            return own[0] // factors[1]
    return None


def _undrifted(node: Node, shard: Node, memo: dict[Node, int | None]) -> Node:
    """The first shard's values, at this shard's lengths."""
    if node is shard:
        return build.index(0)
    if not _drift(node, shard, memo):
        return node
    with build.setting(simplifying=True):
        return build.emit(node.op, *(_undrifted(arg, shard, memo) for arg in node.args))


def _joining(node: Node) -> ops.Function:
    """What joins two devices' parts of a reduction, or of a gather, for which all but one of them give 0."""
    if isinstance(node.op, ops.Reduction):
        return node.op.function
    return ops.OR if node.dtype is BOOL else ops.ADD


def _is_fixed(loop: Node) -> bool:
    return isinstance(loop.op, ops.Loop) and None not in map(constant, loop.args[:2])


def _summed(
    program: Program, inside: Collection[Node], stores: Mapping[Node, int], written: Collection[Buffer]
) -> set[Buffer]:
    """The outputs that lack the axis, yet are written `inside` the split loops or by terms. Each must be a sum."""
    terms = {node for node in inside if isinstance(node.op, ops.Store)} | {x for x in stores if stores[x] == TERM}
    summed = {buffer_of(node) for node in terms} - set(written)
    for node in program.body.reached:
        if isinstance(node.op, ops.Memory) and (buffer := buffer_of(node).home) in summed:
            is_sum = node in terms and (node not in inside or adds(node))
            if not is_sum or buffer.initial or buffer not in program.outputs:
                raise IntentError(f"'{buffer.name}' lacks the axis, and is no plain sum over it", node.source)
    return summed


class Partition:
    """A program, as it is split step by step. Run the `exchanges` in order, and then `program`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.exchanges: list[Exchange] = []
        self.splits: list[Split] = []
        self.summed: dict[Buffer, list[Split]] = {}
        """The original outputs of which each device holds one term of a sum."""
        whole = (*program.inputs, *program.outputs, *program.temporaries)
        self.pieces = {buffer: Piece(buffer, (None,) * len(buffer.shape)) for buffer in whole}
        self._buffers = {piece: buffer for buffer, piece in self.pieces.items()}

    def _piece(self, buffer: Buffer, dimension: int, split: Split) -> Buffer:
        known = self.pieces[buffer]
        piece = Piece(known.whole, (*known.splits[:dimension], split, *known.splits[dimension + 1 :]))
        if piece not in self._buffers:
            shape = tuple(length // split.count if k == dimension else length for k, length in enumerate(buffer.shape))
            initial = buffer.initial and self._piece(buffer.initial, dimension, split)
            self._buffers[piece] = dataclasses.replace(buffer, shape=shape, initial=initial)
            self.pieces[self._buffers[piece]] = piece
        return self._buffers[piece]

    def _is_open(self, buffer: Buffer, split: Split) -> bool:
        """JAX cuts at most one dimension of an array along any axis of the mesh."""
        return buffer in self.pieces and all(own.group != split.group for own in self.pieces[buffer].splits if own)

    def _placer(self, split: Split, written: Mapping[Buffer, int]) -> Callable[..., tuple[Buffer, Sequence[Node]]]:
        shard, drifts = split.shard(), dict[Node, int | None]()

        def place(node: Node, indices: Sequence[Node], chunk: Node | None) -> tuple[Buffer, Sequence[Node]]:
            buffer = buffer_of(node)
            for k, (index, length) in enumerate(zip(indices, buffer.shape)):
                allowed = written.get(buffer.home) == k if buffer.home.writable else self._is_open(buffer, split)
                drift = _drift(index, shard, drifts)
                if allowed and drift and drift * split.count == length and self.pieces[buffer].splits[k] is None:
                    local = _undrifted(index, shard, drifts)
                    # A chunk stays within its window, which the bounds of its start and of its size do not show.
                    widest = {} if chunk is None else {chunk: build.span(0, chunk.shape[0])}
                    low, high = bounds(*substitute([local], widest))
                    if low >= 0 and high < drift:
                        return self._piece(buffer, k, split), [*indices[:k], local, *indices[k + 1 :]]
            if buffer.home in written:
                raise IntentError(f"this access to '{buffer.name}' reaches into other devices' parts", node.source)
            return buffer, indices

        return place

    def split_outputs(self, split: Split, dimensions: Collection[Dimension]) -> None:
        """Each device computes its window of these dimensions, and runs its part of the loops that go along them."""
        program, nodes = self.program, list(self.program.body.reached)
        named = {buffer: k for buffer in self.pieces for whole, k in dimensions if self.pieces[buffer].whole is whole}
        written = {buffer: k for buffer, k in named.items() if buffer.writable}
        fitting = [loop for loop in divisible_loops(nodes) if trips(loop) % split.count == 0]
        stores, loops = {}, set[Node]()
        for node in (node for node in nodes if isinstance(node.op, ops.Memory) and buffer_of(node).home in named):
            index = access(node)[1][named[buffer_of(node).home]]
            axes = varying(index.shape)
            if (loop := loop_along(index, fitting)) is not None:
                loops.add(loop)
            elif isinstance(node.op, ops.Store) and len(axes) == 1 and isinstance(length := index.shape[axes[0]], int):
                stores.update({node: axes[0]} if length % split.count == 0 else {})
        inside = {node for loop in loops for node in postorder(loop.regions[0].effects) if node.effect}
        for node in inside & {*loops, *stores}:
            raise IntentError("this runs along the axis inside a loop that does so too", node.source)
        sums = {}
        for store in (own for own in nodes if isinstance(own.op, ops.Store) and own not in inside):
            for node, length, summed_axes, reached in () if buffer_of(store) in written else stored_sums(store):
                if store not in stores and length % split.count == 0 and not named.items().isdisjoint(reached):
                    stores[store], sums[node] = TERM, summed_axes
        summed, place = _summed(program, inside, stores, written), self._placer(split, written)
        with build.setting(simplifying=False):
            windows = Windows(split.shard(), split.count, place, stores=stores, sums=sums, loops=loops)
            windows.ask(windows.effects(program.body))
            body = build.region((), lambda: windows.run(program.body))
        outputs = tuple(self._piece(x, written[x], split) if x in written else x for x in program.outputs)
        self.program = _closed(dataclasses.replace(program, inputs=(), outputs=outputs, body=body))
        self.splits.append(split)
        for buffer in summed:
            self.summed.setdefault(self.pieces[buffer].whole, []).append(split)

    def _unsplit(self, roots: Sequence[Node], split: Split, dimensions: Collection[Dimension]) -> Iterator[Node]:
        """The loads that still see the whole of one of these dimensions."""
        for node in postorder(roots):
            is_open = isinstance(node.op, ops.Load) and self._is_open(buffer_of(node), split)
            if is_open and any(whole is self.pieces[buffer_of(node)].whole for whole, _ in dimensions):
                yield node

    def split_sources(self, split: Split, dimensions: Collection[Dimension]) -> None:
        """Turns everything that folds, reduces or gathers along these dimensions of the inputs into an exchange."""
        self.splits.append(split)
        with build.setting(simplifying=False):
            while self._exchange_first(split, dimensions):
                pass
        programs = [self.program, *(own for step in self.exchanges for own in (step.summarize, step.combine))]
        for load in self._unsplit([root for own in programs for root in own.body.roots], split, dimensions):
            reason = "only a fold, a reduction or a gather that stands directly in parallel loops can span devices"
            raise IntentError(f"this reads '{buffer_of(load).name}' across its parts, and {reason}", load.source)

    def _exchange_first(self, split: Split, dimensions: Collection[Dimension]) -> bool:
        nodes = list(self.program.body.reached)
        around = {_counter(loop): loop for loop in nodes[::-1] if _is_fixed(loop)}
        for node in nodes:
            if not isinstance(node.op, ops.Reduction | ops.Fold | ops.Load) or not node.free <= around.keys():
                continue
            fixed = all(isinstance(length, int) for type in node.types for length in type.shape)
            if not fixed or not any(True for _ in self._unsplit([node], split, dimensions)):
                continue
            for length in {whole.shape[k] for whole, k in dimensions}:
                for fields in self._local_forms(node, split, length // split.count, dimensions):
                    if not any(True for _ in self._unsplit(fields, split, dimensions)):
                        loops = tuple(loop for counter, loop in around.items() if counter in node.free)
                        self._exchange(node, fields, split, Summaries(loops, node.types))
                        return True
        return False

    def _local_forms(
        self, node: Node, split: Split, step: int, dimensions: Collection[Dimension]
    ) -> Iterator[Sequence[Node]]:
        """The node over one window only, for each of its axes that might be the one to split."""
        fold = node if isinstance(node.op, ops.Fold) else None
        windows = functools.partial(Windows, split.shard(), split.count, self._placer(split, {}), fold=fold, step=step)

        def covered(length: Dim) -> bool:
            return length != 1 and lower(length) <= step * split.count

        match node.op:
            case ops.Fold() if covered(node.args[0]):
                results, narrowed = build.results(node), windows()
                narrowed.ask((result, None) for result in results)
                yield [narrowed.value(result) for result in results]
            case ops.Reduction():
                for axes in (axes for length, axes in reduced_axes(node) if covered(length)):
                    narrowed = windows()
                    narrowed.ask(zip(node.args, axes))
                    yield [narrowed.remade(node, axes)]
            case ops.Load():
                buffer = buffer_of(node)
                for k in (k for whole, k in dimensions if buffer in self.pieces and whole is self.pieces[buffer].whole):
                    index = access(node)[1][k]
                    if buffer.shape[k] == step * split.count and (not index.rank or buffers([index])):
                        yield [self._gathered(node, k, split, step)]

    def _gathered(self, load: Node, k: int, split: Split, step: int) -> Node:
        """The owner of an element reads it, and the others give 0. One out of bounds stays so on an end device."""
        (valid, indices), shard = access(load), split.shard()
        local = indices[k] - shard * step
        own = ((local >= 0) | build.equal(shard, 0)) & ((local < step) | build.equal(shard, split.count - 1))
        with build.setting(source=load.source):
            piece = self._piece(buffer_of(load), k, split)
            return build.load(piece, [*indices[:k], local, *indices[k + 1 :]], valid & own)

    def _exchange(self, node: Node, fields: Sequence[Node], split: Split, summaries: Summaries) -> None:
        name = self.program.name
        earlier, later, total = map(summaries.declare, ("earlier", "later", "total"))

        def combined(counters: dict[Node, Node]) -> list[Node]:
            sides = [*summaries.load(earlier, [*counters.values()]), *summaries.load(later, [*counters.values()])]
            if isinstance(node.op, ops.Fold):
                return inline(node.regions[1], sides, counters)
            return [_joining(node)(*sides)]

        def finished(new: Rewriter, old: Node) -> Node | None:
            owner, position = control.field_of(old, {}) or (old, 0)
            return summaries.load(total, new.all(map(_counter, summaries.loops)))[position] if owner is node else None

        summarize = summaries.program(f"{name}_summarize", functools.partial(substitute, fields))
        combine = summaries.program(f"{name}_combine", combined, *earlier, *later)
        exchange = Exchange(split, summarize, combine, total)
        if not isinstance(node.op, ops.Fold) and _joining(node) is ops.ADD and node.dtype.is_float:
            exchange = dataclasses.replace(exchange, terms=summarize, summed=(0,))
        elif isinstance(node.op, ops.Fold):
            whole = summaries.load(total, [*map(_counter, summaries.loops)])
            if found := payload_terms(self.program, node, fields, whole):
                payload = Summaries(summaries.loops, tuple(term.type for term in found.values()))
                terms = payload.program(f"{name}_terms", functools.partial(substitute, found.values()))
                exchange = dataclasses.replace(exchange, terms=terms, summed=tuple(found))
        self.exchanges.append(exchange)
        self.program = _closed(ByRule(finished).program(self.program, inputs=()))
